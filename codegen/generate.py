"""The way in: a network and a config become source files and a manifest."""

from luce.codegen.formats import require_supported
from luce.codegen.project import Project
from luce.conf.hardware_schema import Backend
from luce.conf.schema import Config
from luce.errors import LuceError
from luce.models.ops import Attention, DeltaNet, Embed, Network, Op, Product, tensors_of

# Kernels take rows and heads in runs of this many numbers, with no loop for a remainder.
RUN = 32


def generate(network: Network, config: Config) -> Project:
    """Reads `config.hardware`, `config.kernels` and `config.batch`. Equal inputs give equal text."""
    for op in (*network.body, *network.head):
        _require_runnable(op)
    if config.hardware.backend is Backend.cpu:
        from luce.codegen.cpu.project import cpu_project

        return cpu_project(network, config)
    from luce.codegen.gpu.project import gpu_project

    return gpu_project(network, config)


def _require_runnable(op: Op) -> None:
    for tensor in tensors_of(op):
        require_supported(tensor, packed=isinstance(op, Embed | Product))
    match op:
        case Product():
            _require_whole_runs("a width", op.x.width)
        case Attention() | DeltaNet():
            _require_whole_runs("a head size", op.head_dim)


def _require_whole_runs(what: str, size: int) -> None:
    if size % RUN:
        raise LuceError(f"the model has {what} of {size}; luce needs a multiple of {RUN}, so choose another model")
