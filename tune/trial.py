"""A trial of the kernels: the times of whole passes, and the logits that show whether they are right.

No kernel is timed in a loop of its own. Between two reads of a weight a pass reads all the others, so the caches are
as cold as they are in serving.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from numpy.typing import NDArray

from luce.bench.timing import Stopwatch, Workload
from luce.build.builder import Build
from luce.codegen.plan import ceil_div
from luce.conf.schema import Config
from luce.engine.loading import usable_bytes
from luce.engine.memory import plan_memory
from luce.engine.runner import Runner
from luce.models.gguf_file import ModelFile
from luce.tune.isolation import isolated
from luce.tune.record import Speed

WARMUP = 2


@dataclass(frozen=True)
class Evidence:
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


def gather_evidence(runner: Runner, config: Config) -> Evidence:
    """Also warms the runner up."""
    stopwatch = Stopwatch(runner, users=1)
    stopwatch.prefill(min(config.tune.context, runner.pages.size * runner.manifest.limits.page_tokens // 2))
    logits, sampled = [runner.logits()], list(stopwatch.sampled)
    for rows in (1, config.tune.few_rows):
        stopwatch.step(rows)
        logits.append(runner.logits())
        sampled += stopwatch.sampled
    stopwatch.release()
    return Evidence(np.concatenate(logits), sampled)


def run_trial(build: Build, model: Path, config: Config) -> tuple[Speed, Evidence]:
    return isolated(partial(_measure, build, model, config), config.tune.trial_seconds)


def _measure(build: Build, model: Path, config: Config) -> tuple[Speed, Evidence]:
    tune = config.tune
    workload = Workload(rows=(1, tune.few_rows), context=tune.context, users=1, warmup=WARMUP, repeats=tune.repeats)
    pages = ceil_div(max(workload.longest(), 2 * tune.context), build.manifest.limits.page_tokens)
    berths = plan_memory(build.manifest, config, usable_bytes(config)).berths
    with Runner(build, ModelFile(model), pages=pages, slots=1, threads=config.hardware.units, berths=berths) as runner:
        evidence = gather_evidence(runner, config)
        times = Stopwatch(runner, workload.users).run(workload)
    speed = Speed(
        one_row_ms=round(median(times.step_ms[1]), 4),
        few_rows_ms=round(median(times.step_ms[tune.few_rows]), 4),
        prefill_tokens_per_second=round(workload.context / median(times.prefill_ms) * 1e3, 3),
    )
    return speed, evidence
