"""Each architecture that luce knows, as a function from a header's parts to a list of ops."""

import reprlib
from collections.abc import Callable

from luce.errors import LuceError
from luce.models.families import llama, qwen3, qwen35
from luce.models.families.parts import Parts
from luce.models.header import Header
from luce.models.ops import Network

Family = Callable[[Parts], Network]

FAMILIES: dict[str, Family] = {"llama": llama.network, "qwen3": qwen3.network, "qwen35": qwen35.network}

# Settings that change the arithmetic with no tensor to show for it, and the values at which they change nothing.
NEUTRAL_SETTINGS = {
    "rope.scaling.type": ("none",),
    "rope.scaling.factor": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "rope.scale_linear": (0, 1),
    "attention.scale": (0,),
    "attention.causal": (True,),
    "expert_count": (0,),
}


def family_of(architecture: str) -> Family:
    if architecture not in FAMILIES:
        raise LuceError(f"unknown architecture {reprlib.repr(architecture)}; use a model of {', '.join(FAMILIES)}")
    return FAMILIES[architecture]


def network_of(header: Header) -> Network:
    """The model's ops. Refuses a model that they would not compute faithfully."""
    family = family_of(header.architecture)
    if any(key.startswith("prism.hadamard") for key in header.metadata):
        raise unsupported("weights under a Hadamard rotation (prism.hadamard keys)")
    parts = Parts(header)
    for key, neutral in NEUTRAL_SETTINGS.items():
        if (value := parts.setting(key, neutral[0])) not in neutral:
            raise unsupported(f"{key} = {reprlib.repr(value)}")
    network = family(parts)
    mtp_blocks = tuple(f"blk.{block}." for block in range(parts.layers, parts.blocks))
    for name in header.tensors:
        if name not in parts.taken and not name.startswith(mtp_blocks):
            raise unsupported(f"the tensor {name!r}")
    return network


def unsupported(feature: str) -> LuceError:
    return LuceError(f"the model has {feature}, which luce does not apply, so its answers would be wrong; use another")
