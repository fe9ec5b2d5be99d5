"""The constants of latent attention that every back end has."""

from dataclasses import dataclass

from luce.codegen.constants import InputLayout, Rotary
from luce.codegen.kernel_spec import KernelSpec


@dataclass(frozen=True, kw_only=True)
class LatentInputs(KernelSpec):
    """Describes a kernel that reads the four `latent_inputs`, and applies the latent's RMSNorm and RoPE."""

    q: InputLayout
    q_rope: InputLayout
    latent: InputLayout
    k_rope: InputLayout
    rotary: Rotary
    norm_eps: float
