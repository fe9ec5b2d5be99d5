"""Runs a trial in a process of its own, so that a crash, a hang or a device error ends that trial alone."""

import io
import multiprocessing
import os
import signal
from collections.abc import Callable
from contextlib import redirect_stderr, suppress
from multiprocessing.connection import Connection
from typing import TypeVar

Result = TypeVar("Result")


class TrialFailed(Exception):
    """The message is the rest of a sentence that starts with "the trial"."""


def isolated(work: Callable[[], Result], seconds: int) -> Result:
    """Runs `work` in a child process, with a timeout of `seconds`. Both `work` and its result are pickled."""
    # The fork server imports luce once for all trials. It never opens a device, whose context would not survive a fork.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["luce.tune.trials.kernel_trial", "luce.tune.trials.serving_trial"])
    receiver, sender = processes.Pipe(duplex=False)
    process = processes.Process(target=_child, args=(sender, work, seconds, dict(os.environ)), daemon=True)
    process.start()
    sender.close()
    results: list[Result] = []
    error_message = None
    with receiver, suppress(EOFError):
        results, error_message = receiver.recv()
    process.join()
    status = process.exitcode or 0
    if status == -signal.SIGALRM:
        raise TrialFailed(f"took more than {seconds} s (see tune.trial_seconds)")
    if status < 0:
        raise TrialFailed(f"crashed ({signal.strsignal(-status)})")
    if not results:
        raise TrialFailed(f"failed ({error_message or f'exit status {status}'})")
    return results[0]


def _child(sender: Connection, work: Callable[[], object], seconds: int, environment: dict[str, str]) -> None:
    os.environ.clear()  # the fork server has the first trial's environment, whose LUCE_HOME may be another
    os.environ.update(environment)
    # With no handler, these signals end the process even inside a kernel, and even when the tuner has been killed.
    for signal_number in (signal.SIGALRM, signal.SIGINT, signal.SIGPIPE):
        signal.signal(signal_number, signal.SIG_DFL)
    signal.alarm(seconds)
    try:
        with redirect_stderr(io.StringIO()):  # the engine's log would repeat with every trial
            sender.send(([work()], None))
    except Exception as error:
        sender.send(([], str(error) or type(error).__name__))
