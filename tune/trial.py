"""Runs one build in a process of its own, so that a crash, a hang or a device fault ends that trial alone."""

import multiprocessing
import signal
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

import numpy as np
from numpy.typing import NDArray

from luce.bench.timing import Stopwatch, Workload
from luce.build.builder import Build
from luce.codegen.plan import ceil_div
from luce.conf.schema import Config
from luce.engine.runner import Runner
from luce.models.gguf_file import ModelFile
from luce.tune.record import Speed

WARMUP = 2


class TrialFailed(Exception):
    """The message completes "the trial ..."."""


@dataclass(frozen=True)
class Evidence:
    speed: Speed
    # A row for the prompt's last token, for a step of one row, and for each of a step of a few. Every trial of a
    # study feeds the same tokens.
    logits: NDArray[np.float32]
    sampled: list[int]

    def fault(self, reference: "Evidence", tolerance: float) -> str | None:
        """What is wrong with these results, if anything."""
        if not np.isfinite(self.logits).all():
            return "its logits are not finite"
        errors = np.sqrt(np.square(self.logits - reference.logits).mean(axis=1))
        spreads = reference.logits.std(axis=1)
        if (errors > tolerance * spreads).any():
            return f"its logits are off by {errors.max() / spreads[errors.argmax()]:.1%} of their spread"
        if self.sampled != self.logits.argmax(axis=1).tolist():
            return "its greedy tokens are not those with the highest logits"
        return None


def workload_of(config: Config) -> Workload:
    tune = config.tune
    return Workload(rows=(1, tune.few_rows), context=tune.context, users=1, warmup=WARMUP, repeats=tune.repeats)


def run_trial(build: Build, model: Path, config: Config) -> Evidence:
    # The fork server imports once for all trials, and has never opened a device, which a fork would not survive.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__])
    answers, answer = processes.Pipe(duplex=False)
    process = processes.Process(target=_child, args=(answer, build, model, config), daemon=True)
    process.start()
    answer.close()
    result: Evidence | str | None = None
    with answers, suppress(EOFError):
        result = answers.recv()
    process.join()
    status = process.exitcode or 0
    if status == -signal.SIGALRM:
        raise TrialFailed(f"took more than tune.trial_seconds={config.tune.trial_seconds}")
    if status < 0:
        raise TrialFailed(f"crashed ({signal.strsignal(-status)})")
    if not isinstance(result, Evidence):
        raise TrialFailed(f"failed ({result or f'exit status {status}'})")
    return result


def _child(answer: Connection, build: Build, model: Path, config: Config) -> None:
    # Unhandled, these signals end the process even inside a kernel, and even when the tuner has been killed.
    for ending in (signal.SIGALRM, signal.SIGINT, signal.SIGPIPE):
        signal.signal(ending, signal.SIG_DFL)
    signal.alarm(config.tune.trial_seconds)
    try:
        answer.send(_measure(build, model, config))
    except Exception as error:
        answer.send(str(error) or type(error).__name__)


def _measure(build: Build, model: Path, config: Config) -> Evidence:
    workload = workload_of(config)
    pages = ceil_div(workload.longest(), build.manifest.limits.page_tokens)
    with Runner(build, ModelFile(model), pages=pages, slots=1, threads=config.hardware.units) as runner:
        stopwatch = Stopwatch(runner, workload.users)
        stopwatch.prefill(workload.context)
        logits, sampled = [runner.logits()], list(stopwatch.sampled)
        for rows in workload.rows:
            stopwatch.step(rows)
            logits.append(runner.logits())
            sampled += stopwatch.sampled
        times = stopwatch.run(workload)
    speed = Speed(
        one_row_ms=round(median(times.step_ms[1]), 4),
        few_rows_ms=round(median(times.step_ms[config.tune.few_rows]), 4),
        prefill_tokens_per_second=round(workload.context / median(times.prefill_ms) * 1e3, 3),
    )
    return Evidence(speed, np.concatenate(logits), sampled)
