"""`luce build`: generates and compiles a model's kernels, and prints the memory plan and the roofline."""

import argparse

from luce.bench.roofline import Roofline, roofline_lines, roofline_of, split_roofline_lines
from luce.build.builder import Build, build
from luce.build.toolchain import find_toolchain
from luce.cli.arguments import add_json, add_overrides
from luce.cli.output import print_json
from luce.conf.detect.device import GIB
from luce.conf.schema import Config
from luce.engine.experts.slots import bytes_of
from luce.engine.startup.images import ImageSetup
from luce.engine.startup.memory import MemoryPlan
from luce.models.families import network_of
from luce.models.sources.resolve import header_for
from luce.pipeline import generate, plan_memory, program_of, resolve_memory
from luce.tune.profiles.resolve import resolve_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_overrides(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    config = resolve_config(args.overrides, speculate=True)
    find_toolchain(config.hardware, config.toolchain)  # a drafter with no config may have to be downloaded
    header = header_for(config.model)
    network, images = network_of(header), ImageSetup(config, header, fetch=False)
    config = resolve_memory(network, images.config)
    project = generate(network, config)
    plan = plan_memory(project.manifest, config)
    plan.require_fit()
    plan = images.add_to_plan(plan, config)
    built = build(project, config)
    roofline = None if built.parts else roofline_of(program_of(network, config), config, plan.request_context)
    if not args.json:
        print(_summary(config, built, plan, roofline))
        return
    print_json(
        {
            "model": config.model.name,
            "hardware": config.hardware.name,
            "arch": config.hardware.arch,
            "directory": built.directory,
            "library": built.library,
            "part_libraries": [own.library for _, own in built.parts],
            "memory": plan.to_json() | {"experts": plan.experts, "total": plan.total},
            "resources": {name: used.model_dump() for name, used in built.manifest.resources.items()},
            "roofline": roofline and roofline.model_dump(),
        }
    )


def _summary(config: Config, built: Build, plan: MemoryPlan, roofline: Roofline | None) -> str:
    if built.parts:
        lines = [f"{config.model.name} in {len(built.parts)} parts, in pipeline order"]
        for (part, own), own_plan in zip(built.parts, plan.part_plans, strict=True):
            layers, hardware = f"Layers {part.layers.start} to {part.layers[-1]}", part.config.hardware
            head = ", and the LM head," if part.is_main else ""
            lines.append(f"{layers}{head} on {part.device.label}: {hardware.name} ({hardware.arch})")
            lines += _device_lines(config, own, own_plan)
    else:
        lines = [f"{config.model.name} for {config.hardware.name} ({config.hardware.arch})"]
        lines += _device_lines(config, built, plan)
    if plan.cold:
        lines.append(f"A request of {plan.request_context:,} tokens keeps {plan.cold / GIB:.2f} GiB in host memory")
    elif plan.largest_context is not None:
        trained = built.manifest.trained_context
        beyond = f" (one request uses at most {trained:,})" if plan.largest_context > trained else ""
        lines.append(f"Largest context that fits: {plan.largest_context:,} tokens{beyond}")
    builds = [own for _, own in built.parts] or [built]
    if spilling := [name for own in builds for name, used in own.manifest.resources.items() if used.spill_bytes]:
        lines.append(f"Kernels that spill registers: {', '.join(spilling)}")
    lines += split_roofline_lines(built) if built.parts else roofline_lines(roofline, config.hardware)
    return "\n".join([*lines, *(f"Library: {own.library}" for own in builds)])


def _device_lines(config: Config, built: Build, plan: MemoryPlan) -> list[str]:
    cache_tokens = config.kvflash.pool * config.kvflash.pools or plan.context
    pooled = "; unused slots hold KV pages" if built.manifest.sizes.slot_pages else ""
    sizes = [
        ("weights", plan.weights, ""),
        ("experts", plan.experts, ""),
        ("drafter", plan.drafter, ""),
        ("scorer", plan.scorer, ""),
        ("encoder", plan.encoder, "from the first image on"),
        ("KV cache", plan.kv, f"for {cache_tokens:,} tokens, in {config.kv.label}"),
        ("state", plan.state, f"for {plan.slots} requests{pooled}"),
        ("scratch", plan.scratch, ""),
        ("driver", plan.driver, ""),
        ("total", plan.total, f"of {plan.capacity / GIB:.2f} GiB" if plan.capacity else ""),
    ]
    lines = [f"  {name:<9}{size / GIB:7.2f} GiB {note}".rstrip() for name, size, note in sizes if size]
    for where, counts in (("to host memory", plan.expert_slots.host), ("to disk", plan.expert_slots.on_disk)):
        if size := bytes_of(counts):
            lines.append(f"{size / GIB:.2f} GiB of experts are offloaded {where}")
    if plan.expert_slots.peer_bytes:
        lines.append(f"{plan.expert_slots.peer_bytes / GIB:.2f} GiB of experts are computed on {config.experts.device}")
    if plan.streamed_encoder:
        lines.append(f"During each image, the vision encoder borrows {plan.streamed_encoder / GIB:.2f} GiB more")
    if plan.host_weights:
        lines.append(f"The input embedding, {plan.host_weights / GIB:.2f} GiB, stays in host memory")
    return lines
