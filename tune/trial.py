"""Runs one build in a process of its own, so that a crash, a hang or a device fault ends that trial alone."""

import pickle
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
from numpy.typing import NDArray

from luce.bench.timing import Stopwatch, Workload
from luce.build.builder import Build
from luce.codegen.plan import ceil_div
from luce.conf.schema import Config
from luce.engine.runner import Runner
from luce.errors import LuceError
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
    with tempfile.TemporaryDirectory(prefix="luce-trial-") as folder:
        result = Path(folder) / "evidence"
        # -P keeps the current folder off the module path.
        command = [sys.executable, "-P", "-c", f"import {__name__} as trial; trial.main()"]
        job = pickle.dumps((build, model, config, result))
        process = subprocess.run(command, input=job, capture_output=True, check=False)
        if process.returncode == 0:
            evidence: Evidence = pickle.loads(result.read_bytes())
            return evidence
    if process.returncode == -signal.SIGALRM:
        raise TrialFailed(f"took more than tune.trial_seconds={config.tune.trial_seconds}")
    if process.returncode < 0:
        raise TrialFailed(f"crashed ({signal.strsignal(-process.returncode)})")
    last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    raise TrialFailed(f"failed ({last_line})")


def main() -> None:
    build, model, config, result = pickle.load(sys.stdin.buffer)
    # Unhandled, the signal ends the process even inside a kernel, and even when its parent has been killed.
    signal.alarm(config.tune.trial_seconds)
    try:
        result.write_bytes(pickle.dumps(_measure(build, model, config)))
    except LuceError as error:
        sys.exit(str(error))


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
