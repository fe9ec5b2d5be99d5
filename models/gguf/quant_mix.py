"""llama.cpp's quant mixes: the type that llama-quantize gives each matrix in a file called Q4_K_M, Q8_0 and so on.

The rules are those for a model quantized without an importance matrix.
The special cases for Falcon, 70B models and models with exactly eight experts are left out.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, repeat

from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from luce.errors import LuceError, unknown
from luce.models.gguf.header import Header
from luce.models.modeling.reader import ModelReader
from luce.models.tensor import Tensor

# The mixes in which every matrix has the same type.
UNIFORM = (Type.F32, Type.F16, Type.BF16, Type.Q8_0)
# The base type of each mix, which most of its matrices have.
QUANT_MIXES = {
    **{kind.name: kind for kind in (*UNIFORM, Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1)},
    **{kind.name: kind for kind in (Type.Q6_K, Type.IQ4_NL, Type.IQ4_XS)},
    "Q4_K_M": Type.Q4_K,
    "Q5_K_M": Type.Q5_K,
    "MXFP4_MOE": Type.MXFP4,
}
# The fallback type, with blocks of 32, for a matrix whose row length is not a multiple of 256.
FALLBACK_TYPES = {
    **{Type.Q2_K: Type.Q4_0, Type.Q3_K: Type.Q4_0, Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0},
    **dict.fromkeys((Type.IQ2_XXS, Type.IQ2_XS, Type.IQ2_S, Type.IQ3_XXS, Type.IQ3_S, Type.IQ4_XS), Type.IQ4_NL),
    **dict.fromkeys((Type.IQ1_S, Type.IQ1_M), Type.IQ4_NL),
}
VALUE_ROLES = ("attn_v", "attn_qkv")
# The tensors that stack a matrix for each head, or for each group of heads.
PER_HEAD_ROLES = ("attn_k_b", "attn_v_b", "attn_output_a")
DOWN_ROLES = ("ffn_down", "ffn_down_exps", "ffn_down_shexp")
CONV_ROLES = ("ssm_conv1d", "shortconv.conv")
# Mamba-2 stores these vectors with a row for each head or group.
FOLDED_VECTOR_ROLES = ("ssm_a", "ssm_d", "ssm_norm")
# DeepSeek V4 has one of these vectors for each place in a compressed group, or for each residual stream.
STACKED_VECTOR_ROLES = (
    "attn_compressor_ape",
    "indexer_compressor_ape",
    "engram_gate",
    "engram_q_norm",
    "engram_k_norm",
)
# These small matrices steer the others, and the last holds integers.
ROUTER_ROLES = ("ffn_gate_inp", "ffn_gate_inp_shexp", "hc_attn_fn", "hc_ffn_fn", "output_hc_fn", "ffn_gate_tid2eid")
# In a config's overrides, this key names the mix that a file of any other name departs from.
BASE_MIX = "base"


def role_of(tensor: Tensor) -> str:
    """Returns the name without its layer and suffix: the role of blk.3.ffn_down.weight is `ffn_down`."""
    return re.sub(r"^blk\.\d+\.|\.weight$", "", tensor.name)


def is_router(tensor: Tensor) -> bool:
    return role_of(tensor) in ROUTER_ROLES


def is_experts(tensor: Tensor) -> bool:
    """Returns whether the tensor stacks the matrices of a layer's routed experts."""
    return role_of(tensor).endswith("_exps")


def is_vector(tensor: Tensor) -> bool:
    """The biases of a layer's experts are stacked, and still count as a vector."""
    is_stacked = tensor.name.endswith(".bias") or role_of(tensor) in (*FOLDED_VECTOR_ROLES, *STACKED_VECTOR_ROLES)
    return len(tensor.shape) == 1 or is_stacked


def is_matrix(tensor: Tensor) -> bool:
    """Returns whether the quant mix decides the tensor's type. Norms, biases, routers and convolutions stay floats."""
    if is_vector(tensor):
        return False
    rank = 3 if is_experts(tensor) or role_of(tensor) in PER_HEAD_ROLES else 2
    return len(tensor.shape) == rank and role_of(tensor) not in CONV_ROLES and not is_router(tensor)


def retype(header: Header, choose: Callable[[Tensor], Type]) -> Header:
    """Returns the header with new matrix types. `choose` is called for each matrix, in the header's order."""
    tensors = {name: replace(t, type=choose(t)) if is_matrix(t) else t for name, t in header.tensors.items()}
    return replace(header, tensors=tensors)


def has_quant_mix(quant: str, overrides: Mapping[str, str] | None = None) -> bool:
    """Tells whether the matrix types of a file called `quant` can be worked out without the file."""
    return _mix_of((overrides or {}).get(BASE_MIX, quant)) in QUANT_MIXES and bool(
        overrides or not quant.startswith("UD-")
    )


def _mix_of(quant: str) -> str:
    """Files of gpt-oss are called MXFP4, although only their experts are. unsloth's mixes depart from llama.cpp's."""
    return "MXFP4_MOE" if quant == "MXFP4" else re.sub(r"^UD-(\w+)_XL$", r"\1_M", quant).removeprefix("UD-")


def with_mxfp4_experts(header: Header) -> Header:
    return retype(header, lambda matrix: Type.MXFP4 if is_experts(matrix) else matrix.type)


def with_quant_mix(
    header: Header, quant: str, overrides: Mapping[str, str] | None = None, *, setting: str = "model.quant"
) -> Header:
    """Returns the header with the matrix types of the mix `quant`.

    `overrides` fixes the types of some roles, as llama-quantize's --tensor-type does.
    `setting` is the config key that an error message names.
    """
    if not has_quant_mix(quant, overrides):
        raise unknown(setting, quant, QUANT_MIXES)
    matrices = [tensor for tensor in header.tensors.values() if is_matrix(tensor)]
    overrides = dict(overrides or {})
    quant = overrides.pop(BASE_MIX, quant)
    roles, fixed = {role_of(matrix) for matrix in matrices}, _overridden_types(header, overrides)

    base_type, types = QUANT_MIXES[_mix_of(quant)], {}
    if base_type is Type.MXFP4:
        base_type, types = Type.Q8_0, {matrix.name: Type.MXFP4 for matrix in matrices if is_experts(matrix)}
    if base_type not in UNIFORM:
        types["output.weight" if "output.weight" in header.tensors else "token_embd.weight"] = Type.Q6_K
        types["per_layer_token_embd.weight"] = types.get("token_embd.weight", base_type)
    if GGML_QUANT_SIZES[base_type][0] > 1:
        types["per_layer_model_proj.weight"] = Type.BF16  # llama-quantize leaves it as the converter wrote it.
    for group in (VALUE_ROLES, DOWN_ROLES):
        members = [matrix for matrix in matrices if role_of(matrix) in group]
        by_layer = group == DOWN_ROLES and "ffn_down_exps" in roles
        count = header.metadata[f"{header.architecture}.block_count"] if by_layer else len(members)
        # As in llama-quantize, a matrix with an overridden type counts towards `count` but does not advance `order`.
        for order, matrix in enumerate(matrix for matrix in members if matrix.name not in fixed):
            index = int(matrix.name.split(".")[1]) if by_layer else order
            types.setdefault(matrix.name, _sensitive_type(header, base_type, group, index, count))
    chosen = {matrix.name: types.get(matrix.name, base_type) for matrix in matrices} | fixed
    tensors = {
        name: replace(tensor, type=_type_that_fits(tensor, chosen[name], setting)) if name in chosen else tensor
        for name, tensor in header.tensors.items()
    }
    return replace(header, tensors=tensors)


def _overridden_types(header: Header, overrides: Mapping[str, str]) -> dict[str, Type]:
    """An override may also name a router, which a mix leaves in F32."""
    by_role: dict[str, list[str]] = {}
    for tensor in header.tensors.values():
        if is_matrix(tensor) or (is_router(tensor) and tensor.type is not Type.I32):
            by_role.setdefault(role_of(tensor), []).append(tensor.name)
    types: dict[str, Type] = {}
    for role, runs in overrides.items():
        if role not in by_role:
            raise unknown("tensor role", role, by_role)
        types |= zip(by_role[role], _expand_runs(runs), strict=False)
    return types


def _expand_runs(runs: str) -> Iterator[Type]:
    """Expands run-length notation: `Q6_K*2 Q5_K Q4_K` gives two Q6_K, one Q5_K, and then Q4_K without end."""
    repeats = []
    for run in runs.split() or [runs]:
        name, count = match.groups() if (match := re.fullmatch(r"(\w+)\*([0-9]{1,4})", run)) else (run, 1)
        if name not in Type.__members__:
            raise unknown("quant type", name, Type.__members__)
        repeats.append(repeat(Type[name], int(count)))
    return chain(*repeats, repeat(Type[name]))


def _sensitive_type(header: Header, base_type: Type, group: tuple[str, ...], index: int, count: int) -> Type:
    """Value and down projections are the most sensitive to quantization, so llama.cpp gives some of them more bits."""
    eighth = count // 8
    # These are the first eighth, the last eighth, and every third one in between.
    gets_more_bits = index < eighth or index >= 7 * count // 8 or (index - eighth) % 3 == 2
    if base_type in (Type.Q4_K, Type.Q5_K) and gets_more_bits:
        return Type.Q6_K
    if base_type in (Type.IQ4_NL, Type.IQ4_XS):
        model = ModelReader(header)
        heads, kv_heads = (model.count(f"attention.head_count{kv}", layer=0, minimum=0) for kv in ("", "_kv"))
        sensitive = (heads >= 4 * kv_heads > 0) if group == VALUE_ROLES else (index < eighth)
        return Type.Q5_K if sensitive else base_type
    return base_type


def _type_that_fits(matrix: Tensor, kind: Type, setting: str) -> Type:
    for candidate in (kind, FALLBACK_TYPES.get(kind, kind)):
        if matrix.shape[-1] % GGML_QUANT_SIZES[candidate][0] == 0:
            return candidate
    raise LuceError(f"rows of {matrix.shape[-1]} in {matrix.name} do not fit {kind.name} blocks; set {setting}=F16")
