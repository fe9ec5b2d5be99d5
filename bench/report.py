"""Formats the results of `luce bench speed` as text."""

from luce.bench.results import Breakdown, Case, CasesResult, Memory, Prefill, Setup, Speculation, SpeedResult
from luce.tables import aligned

SUMMARY_WIDTH = 70


def speed_report(result: SpeedResult) -> str:
    sections = [_heading(result), _steps(result), *map(_breakdown, result.breakdowns)]
    return "\n\n".join("\n".join(lines) for lines in sections)


def cases_report(result: CasesResult) -> str:
    width = max(len(case.name) for case in result.cases)
    summaries = [f"{case.name:<{width}}  {_case_summary(case)}" for case in result.cases]
    breakdowns = [[case.name, *_breakdown(case.breakdown)] for case in result.cases if case.breakdown]
    return "\n\n".join("\n".join(lines) for lines in [_setup(result), summaries, *breakdowns])


def _case_summary(case: Case) -> str:
    if case.prefill:
        return _prefill(case.prefill)
    if case.speculation:
        return _speculation(case.speculation)
    if step := case.step:
        of_limit = f", {step.share_of_limit:.0%} of the memory limit" if step.share_of_limit else ""
        return f"{step.ms:.3f} ms, {step.tokens_per_second:,.1f} tok/s{of_limit}"
    assert case.breakdown
    return f"{sum(kernel.ms for kernel in case.breakdown.kernels):.3f} ms in kernels"


def _heading(result: SpeedResult) -> list[str]:
    speculation = [f"Speculation   {_speculation(result.speculation)}"] if result.speculation else []
    flags = [f"llama.cpp     {' '.join(result.llama_cpp_flags)}"] if result.llama_cpp_flags else []
    return [*_setup(result), *flags, f"Prefill       {_prefill(result.prefill)}", *speculation]


def _setup(setup: Setup) -> list[str]:
    settings = f"profile {setup.profile}" if setup.profile else "no profile"
    lines = [f"{setup.model} on {setup.host}, {setup.kv_type} KV, {settings}"]
    if setup.random_weights:
        lines.append("The weights are RANDOM, in the model's shapes and types: these are times, not answers.")
    if setup.split:
        lines.append(f"Layers        {', '.join(f'{part.layers} on {part.device}' for part in setup.split)}")
    if (bandwidth := setup.bandwidth) is None:
        limit = "not given for several devices" if setup.split else "unknown; set hardware.bandwidth_gbs"
    else:
        source = "rated" if bandwidth.source == "rated" else f"measured now, reading with {setup.host.units} threads"
        limit = f"{bandwidth.gbs:,.1f} GB/s ({source})"
    return [
        *lines,
        f"Load          {setup.load_seconds:.1f} s",
        f"Memory        {_memory(setup.memory)}",
        f"Memory limit  {limit}",
    ]


def _prefill(prefill: Prefill) -> str:
    speed = f"{prefill.tokens_per_second:,.0f} tok/s over {prefill.tokens:,} tokens"
    if llama_cpp := prefill.llama_cpp_tokens_per_second:
        speed += f"; llama.cpp {llama_cpp:,.0f} tok/s, luce {prefill.tokens_per_second / llama_cpp:.2f}x"
    return speed


def _speculation(step: Speculation) -> str:
    forced = f"{step.nodes} nodes, temperature {step.temperature:g}, {step.tokens:g} tokens forced"
    return f"{step.ms:.3f} ms a step with {step.draft} ({forced})"


def _memory(memory: Memory) -> str:
    parts = ", ".join(f"{name} {size / 1e9:.2f}" for name, size in memory.planned_bytes.items() if size)
    used = "" if memory.used_bytes is None else f"{memory.used_bytes / 1e9:.2f} GB used; "
    return f"{used}{sum(memory.planned_bytes.values()) / 1e9:.2f} GB planned ({parts})"


def _steps(result: SpeedResult) -> list[str]:
    tokens = "Tokens" if result.users == 1 else f"Tokens x {result.users} users"
    table = [[tokens, "Context", "ms", "tok/s", "GB read", "GB/s", "Of limit"]]
    if result.prefill.llama_cpp_tokens_per_second:
        table[0] += ["llama.cpp ms", "Speed-up"]
    for step in result.steps:
        sizes = [str(step.rows), f"{step.context:,}"]
        speeds = [f"{step.ms:.3f}", f"{step.tokens_per_second:,.1f}"]
        traffic = [f"{step.read_bytes.total / 1e9:.3f}", f"{step.gbs:,.1f}", optional(step.share_of_limit, ".0%")]
        llama_cpp = [f"{step.llama_cpp_ms:.3f}", f"{step.llama_cpp_ms / step.ms:.2f}x"] if step.llama_cpp_ms else []
        table.append(sizes + speeds + traffic + llama_cpp)
    return aligned(table)


def _breakdown(breakdown: Breakdown) -> list[str]:
    total = sum(kernel.ms for kernel in breakdown.kernels)
    table = [[f"Kernels, tokens={breakdown.rows}", "Calls", "ms", "Of step", "Floor ms", "Of limit"]]
    for kernel in breakdown.kernels:
        of_limit = kernel.floor_ms / kernel.ms if kernel.floor_ms and kernel.ms else None
        times = [f"{kernel.ms:.3f}", f"{kernel.ms / total:.0%}", optional(kernel.floor_ms, ".3f")]
        table.append([kernel.name, str(kernel.calls), *times, optional(of_limit, ".0%")])
    table.append(["KV and state", "", "", "", optional(breakdown.cache_floor_ms, ".3f"), ""])
    floor = sum(kernel.floor_ms or 0 for kernel in breakdown.kernels) + (breakdown.cache_floor_ms or 0)
    calls = sum(kernel.calls for kernel in breakdown.kernels)
    table.append(["Sum", str(calls), f"{total:.3f}", "", optional(floor, ".3f"), optional(floor / total, ".0%")])
    summaries = ["", *(kernel.summary[:SUMMARY_WIDTH] for kernel in breakdown.kernels), "", ""]
    return [f"{line}  {summary}".rstrip() for line, summary in zip(aligned(table), summaries, strict=True)]


def optional(value: float | None, form: str) -> str:
    return format(value, form) if value else "-"
