"""The entry point of code generation. A network becomes a program, the program a plan, and the plan source files.

Planning stops before the last step, and needs no templates.
"""

from collections.abc import Sequence
from dataclasses import replace

from luce.codegen.cpu.project import cpu_plan, cpu_project
from luce.codegen.extensions import GpuPass, Passes
from luce.codegen.gpu.project import gpu_plan, gpu_project
from luce.codegen.manifest import Manifest
from luce.codegen.peer import peer_program
from luce.codegen.plan import Plan
from luce.codegen.planning import manifest_of, merged_manifest
from luce.codegen.program import HOST, Program
from luce.codegen.project import Project
from luce.codegen.split import LayerGraph
from luce.conf.peer import peer_of
from luce.conf.schema import Config
from luce.conf.schema.hardware import Backend
from luce.conf.split import Part, parts_of
from luce.models.network import Network


def generate_project(network: Network, config: Config, passes: Passes) -> Project:
    """Equal inputs give equal text."""
    program = program_of(network, config, passes)
    if not (programs := part_programs(program, config)):
        return _with_peer(generate_program(program, config, passes.gpu), network, config)
    parts = tuple((part, generate_program(own, part.config, passes.gpu)) for part, own in programs)
    files = {f"{index}/{name}": text for index, (_, each) in enumerate(parts) for name, text in each.files.items()}
    return Project(files, merged_manifest([each.manifest for _, each in parts], config.split.layers), parts=parts)


def plan_manifest(network: Network, config: Config, passes: Passes) -> Manifest:
    """Returns the manifest alone, which has the sizes that memory planning needs."""
    program = program_of(network, config, passes)
    if not (programs := part_programs(program, config)):
        peer = peer_of(config)
        peer_manifest = program_manifest(peer_program(network), peer.config) if peer else None
        return program_manifest(program, config).model_copy(update={"peer": peer_manifest})
    return merged_manifest([program_manifest(own, part.config) for part, own in programs], config.split.layers)


def _with_peer(project: Project, network: Network, config: Config) -> Project:
    if not (peer := peer_of(config)):
        return project
    own = generate_program(peer_program(network), peer.config)
    return replace(project, manifest=project.manifest.model_copy(update={"peer": own.manifest}), peer=(peer, own))


def part_programs(program: Program, config: Config) -> list[tuple[Part, Program]]:
    """Cuts the program as `split.layers` says. There are no parts if one device has all the layers."""
    if not config.split.layers:
        return []
    graph, parts = LayerGraph(program), parts_of(config, config.split.layers)
    graph.require_valid([part.layers for part in parts])
    programs = [(part, graph.part(part.layers)) for part in parts] if len(parts) > 1 else []
    for part, own in programs:
        own.offloads_experts = bool(part.config.experts.offload)
        if not can_keep_embedding_on_host(program.network, part.config):
            own.weight_groups = {tensor: group for tensor, group in own.weight_groups.items() if group != HOST}
    return programs


def program_of(network: Network, config: Config, passes: Passes) -> Program:
    program = Program.forward_pass(network, offloads_experts=bool(config.experts.offload))
    program.has_peer = bool(config.experts.device)
    program.pools_slots = bool(config.memory.pool_slots)
    if config.memory.host_embedding and can_keep_embedding_on_host(network, config):
        program.weight_groups |= dict.fromkeys(network.lookup_tables, HOST)
    for extend in passes.program:
        extend(program, config)
    return program


def can_keep_embedding_on_host(network: Network, config: Config) -> bool:
    """Only a discrete GPU gains by it."""
    is_discrete = config.hardware.backend is not Backend.cpu and not config.hardware.unified_memory
    return is_discrete and bool(network.lookup_tables)


def plan_of(program: Program, config: Config) -> Plan:
    return (cpu_plan if config.hardware.backend is Backend.cpu else gpu_plan)(program, config)


def program_manifest(program: Program, config: Config) -> Manifest:
    return manifest_of(plan_of(program, config), program.network, config)


def generate_program(program: Program, config: Config, gpu_passes: Sequence[GpuPass] = ()) -> Project:
    plan = plan_of(program, config)
    manifest = manifest_of(plan, program.network, config)
    if config.hardware.backend is Backend.cpu:
        project = cpu_project(plan, manifest, config)
    else:
        project = gpu_project(plan, manifest, config, gpu_passes)
    return Project({**project.files, **program.files}, project.manifest, project.flags)
