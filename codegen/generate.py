"""The entry point of code generation. A network becomes a program, the program a plan, and the plan source files.

Planning stops before the last step, and needs no templates.
"""

from collections.abc import Sequence

from luce.codegen.cpu.project import cpu_plan, cpu_project
from luce.codegen.extensions import GpuPass, Passes
from luce.codegen.gpu.project import gpu_plan, gpu_project
from luce.codegen.manifest import Manifest
from luce.codegen.plan import Plan
from luce.codegen.planning import manifest_of
from luce.codegen.program import HOST, Program
from luce.codegen.project import Project
from luce.conf.schema import Config
from luce.conf.schema.hardware import Backend
from luce.models.network import Network


def generate_project(network: Network, config: Config, passes: Passes) -> Project:
    """Equal inputs give equal text."""
    return generate_program(program_of(network, config, passes), config, passes.gpu)


def plan_manifest(network: Network, config: Config, passes: Passes) -> Manifest:
    """Returns the manifest alone, which has the sizes that memory planning needs."""
    return program_manifest(program_of(network, config, passes), config)


def program_of(network: Network, config: Config, passes: Passes) -> Program:
    program = Program.forward_pass(network, offloads_experts=bool(config.experts.offload))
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
