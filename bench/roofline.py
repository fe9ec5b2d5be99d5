"""A device's roofline for a model: the time that a step would take at the rated bandwidth and MMA rates."""

from dataclasses import dataclass

from pydantic import BaseModel, computed_field

from luce.build.builder import Build
from luce.codegen.costs import Batch, Cost, Mma, Part, StageCosts
from luce.codegen.plan import ceil_div
from luce.codegen.program import BODY, DRAFT, Program
from luce.conf.schema import Config
from luce.conf.schema.hardware import Backend, HardwareConfig
from luce.engine.startup.remedies import bandwidth_of
from luce.tables import aligned

SHORT_CONTEXT = 2048
# A longer prompt is evaluated in this many runs of chunks. Each run counts as its first chunk, which is its cheapest.
MAX_CHUNK_RUNS = 256


class Bound(BaseModel, frozen=True):
    """No kernels can be faster than `ms`, which sums the larger of each part's memory time and arithmetic time."""

    tokens: int
    ms: float
    # The time for all the reads alone, and for all the MMAs alone.
    memory_ms: float
    compute_ms: float

    @computed_field  # type: ignore[prop-decorator]
    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.ms * 1e3


class ContextBounds(BaseModel, frozen=True):
    context: int
    decode: Bound
    # This includes the drafter's pass if the build has one. Its `tokens` are those verified, not those accepted.
    speculative_step: Bound
    # The prefill of a whole prompt of `context` tokens.
    prefill: Bound


class Roofline(BaseModel, frozen=True):
    # If the MMA rates are unknown, the bounds count only memory reads.
    counts_compute: bool
    includes_drafter: bool
    assumes_uniform_routing: bool
    contexts: list[ContextBounds]


@dataclass(frozen=True)
class _Pass:
    stage: StageCosts
    batch: Batch
    times: int = 1


def roofline_of(program: Program, config: Config, context: int) -> Roofline | None:
    """Gives the bounds for one request, at a short context and at `context`. Returns None without a rated bandwidth."""
    if not config.hardware.bandwidth_gbs:
        return None
    body = StageCosts(program.stages[BODY], config)
    draft = StageCosts(program.stages[DRAFT], config) if DRAFT in program.stages else None
    verified, block = _verified_tokens(program, config), program.draft_block

    def bounds_at(length: int) -> ContextBounds:
        attended = _attended(length, config)
        drafting = [_Pass(draft, Batch(attended, block, block))] if draft else []
        verifying = _Pass(body, Batch(attended, verified, verified))
        return ContextBounds(
            context=length,
            decode=_bound(1, [_Pass(body, Batch(attended, 1, 1))], config.hardware),
            speculative_step=_bound(verified, [*drafting, verifying], config.hardware),
            prefill=_bound(length, _prefill_passes(body, length, config), config.hardware),
        )

    return Roofline(
        counts_compute=all(_tera_ops(config.hardware).values()),
        includes_drafter=draft is not None,
        assumes_uniform_routing=body.of(Batch(0, 1, 1))[Part.experts].nbytes > 0,
        contexts=[bounds_at(length) for length in sorted({min(SHORT_CONTEXT, context), context})],
    )


def roofline_lines(roofline: Roofline | None, hardware: HardwareConfig) -> list[str]:
    if roofline is None:
        is_cpu = hardware.backend is Backend.cpu
        return [] if is_cpu else ["For a roofline, name a card with hardware=, or set hardware.bandwidth_gbs"]
    verified = roofline.contexts[0].speculative_step.tokens
    step = "Speculative step" if roofline.includes_drafter else "Verification"
    table = [["Context", "Decode", f"{step} of {verified} tokens", "Prefill"]]
    for row in roofline.contexts:
        decode, prefill = (f"{bound.tokens_per_second:,.0f} tok/s" for bound in (row.decode, row.prefill))
        table.append([f"{row.context:,}", decode, f"{row.speculative_step.ms:.2f} ms", prefill])
    lines = ["Roofline: an upper bound on speed from the device's rated peaks, not a measurement"]
    lines += [f"  {line}" for line in aligned(table)]
    if not roofline.counts_compute:
        lines.append("  Only memory reads are counted; set hardware.int8_tops and hardware.fp16_fp32_tflops")
    if roofline.assumes_uniform_routing:
        lines.append("  It assumes that all experts are on the device, and that routing is uniform")
    return lines


def split_roofline_lines(build: Build) -> list[str]:
    """A decode step visits the parts in turn, so their times to read their weights add up."""
    table, total_ms = [], 0.0
    for part, own in build.parts:
        hardware, nbytes = part.config.hardware, sum(kernel.decode_bytes for kernel in own.manifest.kernels)
        gbs, source = bandwidth_of(hardware), "rated" if hardware.bandwidth_gbs else "assumed"
        total_ms += (ms := nbytes / gbs / 1e6)
        table.append([part.device.label, f"{nbytes / 1e9:.2f} GB", f"at {gbs:,.0f} GB/s ({source})", f"{ms:.2f} ms"])
    bound = f"Roofline: reading the weights bounds decoding by {1e3 / total_ms:,.0f} tok/s, which is not a measurement"
    return [bound, *(f"  {line}" for line in aligned(table))]


def _verified_tokens(program: Program, config: Config) -> int:
    """With no tree budget, a step verifies the drafter's chain."""
    limit = min(config.batch.tokens, config.batch.outputs, config.batch.tree_tokens)
    return min(limit, 1 + config.ddtree.budget if config.ddtree.budget else program.draft_block or limit)


def _attended(length: int, config: Config) -> int:
    return min(length, config.kvflash.pool or length)


def _prefill_passes(body: StageCosts, length: int, config: Config) -> list[_Pass]:
    """Only the last chunk computes logits."""
    chunk = config.batch.tokens
    earlier = (length - 1) // chunk
    stride = max(1, ceil_div(earlier, MAX_CHUNK_RUNS))
    passes = [
        _Pass(body, Batch(_attended(index * chunk, config), chunk, 0), min(stride, earlier - index))
        for index in range(0, earlier, stride)
    ]
    return [*passes, _Pass(body, Batch(_attended(earlier * chunk, config), length - earlier * chunk, 1))]


def _bound(tokens: int, passes: list[_Pass], hardware: HardwareConfig) -> Bound:
    times = [
        (each.times * cost.nbytes / hardware.bandwidth_gbs / 1e6, each.times * _compute_ms(cost, hardware))
        for each in passes
        for cost in each.stage.of(each.batch).values()
    ]
    memory_ms, compute_ms = map(sum, zip(*times, strict=True))
    return Bound(tokens=tokens, ms=sum(map(max, times)), memory_ms=memory_ms, compute_ms=compute_ms)


def _compute_ms(cost: Cost, hardware: HardwareConfig) -> float:
    """An unknown rate counts as infinite, which keeps the result a bound."""
    rates = _tera_ops(hardware)
    return sum(count / rates[mma] / 1e9 for mma, count in cost.operations.items() if rates[mma])


def _tera_ops(hardware: HardwareConfig) -> dict[Mma, float]:
    """Whatever an fp16 accumulator can do, an fp32 one can do too."""
    return {
        Mma.int8: hardware.int8_tops,
        Mma.fp16_fp32: hardware.fp16_fp32_tflops,
        Mma.fp16_fp16: max(hardware.fp16_fp16_tflops, hardware.fp16_fp32_tflops),
    }
