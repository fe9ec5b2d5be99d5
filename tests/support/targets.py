"""Everywhere that generated code can run: the CPU, the emulator as each instruction set, and a real GPU."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest

from luce.build.builder import build
from luce.conf.compose import load_config
from luce.engine.runtime.runner import Outputs, Runner, ScheduledSequence
from luce.pipeline import generate
from support.emulator import emulate

LIMITS = ("batch.tokens=144", "batch.outputs=96", "batch.tree_tokens=48")


@dataclass(frozen=True)
class Target:
    hardware: str
    emulated: bool = False
    settings: tuple[str, ...] = ()
    # The hardware config that `auto` stands for. The option --gpu-hardware sets it.
    local_gpu: ClassVar[str] = "auto"

    @property
    def hardware_override(self):
        return f"hardware={self.local_gpu if self.hardware == 'auto' else self.hardware}"

    @property
    def is_cpu(self):
        return self.hardware == "cpu"

    def has_int8_queries(self, head_dim):
        """Says whether attention quantizes its queries where the keys are quantized."""
        config = self.config()
        has_mma_sync = config.hardware.matrix == "mma" and not config.hardware.has_warpgroup_mma
        return has_mma_sync and head_dim in (128, 256)

    def config(self, *overrides):
        # With few SMs, a tiny model gets what a large one has: several warps in a block, and split-K.
        return load_config(
            [
                self.hardware_override,
                "hardware.compute_units=2" if self.is_cpu else "hardware.compute_units=6",
                "kernels.gpu.small_m.min_tiles=2",
                "kernels.gpu.small_m.split_k_tokens=80",
                "kernels.gpu.attention.splits=3",
                "kernels.gpu.attention.exact_trees=true",
                *LIMITS,
                *self.settings,
                *overrides,
            ]
        )

    def build(self, network, *overrides):
        config = self.config(*overrides)
        return self.compile(generate(network, config), config)

    def compile(self, project, config):
        return emulate(project) if self.emulated else build(project, config)

    def runner(self, network, weights, *overrides):
        return Runner(self.build(network, *overrides), weights, pages=24, slots=4, threads=2)


def _emulated(arch, settings=(), suffix=""):
    return pytest.param(Target(arch, True, settings), id=f"emulated-{arch}{suffix}", marks=pytest.mark.slow)


def _on_gpu(hardware, settings=(), suffix=""):
    return pytest.param(Target(hardware, False, settings), id=f"gpu-{hardware}{suffix}", marks=pytest.mark.gpu)


CPU = pytest.param(Target("cpu"), id="cpu")
# One for each set of matrix instructions. sm_90 has sm_86's, and wgmma and dependent launch besides.
EMULATED = [_emulated(arch) for arch in ("sm_90", "sm_75", "sm_61", "gfx1100", "gfx1201")]
# Ampere has the kernels that sm_90 replaces with wgmma.
EMULATED_SM_86 = _emulated("sm_86")
# A newer NVIDIA card runs the older targets through their PTX.
GPUS = [_on_gpu(hardware) for hardware in ("auto", "sm_75", "sm_86", "sm_89")]

# The emulator is slow enough to exceed any ordinary timeout.
_MEGAKERNEL = ("megakernel.enabled=true", "megakernel.max_tokens=32", "megakernel.timeout_ms=600000")
MEGAKERNELS = [
    *(_emulated(arch, _MEGAKERNEL, "-megakernel") for arch in ("sm_86", "gfx1100")),
    *(_on_gpu(hardware, _MEGAKERNEL[:2], "-megakernel") for hardware in ("auto", "sm_75")),
]

EVERY_TARGET = [CPU, *EMULATED, *GPUS]
EACH_KIND = [CPU, EMULATED[0], GPUS[0]]


def case(target, name, *, slow=False):
    """A parameter of a fixture: one of the targets above, and a name."""
    marks = [*target.marks, *[pytest.mark.slow] * slow]
    return pytest.param((*target.values, name), id=f"{target.id}-{name}", marks=marks)


def logits_of(runner, sequence, tokens, chunks):
    """Feeds the tokens in passes of these sizes, and returns every token's logits."""
    assert sum(chunks) == len(tokens)
    rows = []
    for chunk in np.split(np.asarray(tokens), np.cumsum(chunks)[:-1]):
        runner.forward([ScheduledSequence(sequence, chunk.tolist(), outputs=Outputs.ALL)])
        rows.append(runner.logits())
    return np.vstack(rows)


def row_errors(found, expected):
    """Returns each row's L2 error, relative to the expected row's norm. A NaN fails every `<` comparison."""
    return np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
