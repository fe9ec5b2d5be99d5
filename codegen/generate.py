"""The way in: a network and a config become source files and a manifest."""

from luce.codegen.project import Project
from luce.conf.hardware_schema import Backend
from luce.conf.schema import Config
from luce.models.ops import Network


def generate(network: Network, config: Config) -> Project:
    """Reads `config.hardware`, `config.kernels` and `config.batch`. Equal inputs give equal text."""
    if config.hardware.backend is Backend.cpu:
        from luce.codegen.cpu.project import cpu_project

        return cpu_project(network, config)
    from luce.codegen.gpu.project import gpu_project

    return gpu_project(network, config)
