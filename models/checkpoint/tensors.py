"""A checkpoint's tensors, under GGUF's names and conventions."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
from gguf import quantize
from numpy.typing import NDArray
from safetensors import safe_open

from luce.conf.model_schema import ShapesConfig
from luce.models.checkpoint.config import read_json
from luce.models.families.parts import unsupported
from luce.models.header import Header
from luce.models.layouts import role_of
from luce.models.ops import Tensor

Floats = NDArray[np.float32]

INDEX = "model.safetensors.index.json"
SLAB = 2**22  # weights converted at a time
NAMES = {
    "token_embd": "embed_tokens.weight",
    "output_norm": "norm.weight",
    "output": "lm_head.weight",
    "attn_norm": "input_layernorm.weight",
    "ffn_norm": "post_attention_layernorm.weight",
    "post_attention_norm": "post_attention_layernorm.weight",
    "ffn_gate": "mlp.gate_proj.weight",
    "ffn_up": "mlp.up_proj.weight",
    "ffn_down": "mlp.down_proj.weight",
    "attn_q": "self_attn.q_proj.weight",
    "attn_k": "self_attn.k_proj.weight",
    "attn_v": "self_attn.v_proj.weight",
    "attn_output": "self_attn.o_proj.weight",
    "attn_q_norm": "self_attn.q_norm.weight",
    "attn_k_norm": "self_attn.k_norm.weight",
    "attn_qkv": "linear_attn.in_proj_qkv.weight",
    "attn_gate": "linear_attn.in_proj_z.weight",
    "ssm_alpha": "linear_attn.in_proj_a.weight",
    "ssm_beta": "linear_attn.in_proj_b.weight",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d.weight",
    "ssm_norm": "linear_attn.norm.weight",
    "ssm_out": "linear_attn.out_proj.weight",
}
WRAPPERS = re.compile(r"^(model\.|language_model\.)+")
# The vision tower, MTP blocks, a tied head and cached RoPE tables take no part in the trunk's logits.
LEFT_OUT = re.compile(r"visual\.|mtp\.|lm_head\.weight|.*\.rotary_emb\.inv_freq")


def weight_files(folder: Path) -> list[Path]:
    if not (folder / INDEX).exists():
        return [folder / "model.safetensors"]
    return sorted({folder / Path(name).name for name in read_json(folder / INDEX)["weight_map"].values()})


def stored_tensors(folder: Path) -> dict[str, Any]:
    """Each tensor as a slice, which reads nothing until it is indexed."""
    stored: dict[str, Any] = {}
    for path in weight_files(folder):
        file: Any = safe_open(path, "numpy")
        stored |= {WRAPPERS.sub("", name): file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    return stored


class CheckpointTensors:
    def __init__(self, folder: Path, shapes: ShapesConfig) -> None:
        self._shapes = shapes
        self._stored = stored_tensors(folder)

    def check(self, header: Header) -> None:
        """That the checkpoint holds the header's tensors, and nothing else that matters."""
        wanted = {_stored_name(tensor): tensor for tensor in header.tensors.values()}
        for name, tensor in wanted.items():
            shape, kind = self._stored[name].get_shape(), self._stored[name].get_dtype()
            if np.prod(shape) != tensor.size or (shape[0], shape[-1]) != (tensor.shape[0], tensor.shape[-1]):
                raise ValueError(f"{name} has shape {tuple(shape)} where config.json implies {tensor.shape}")
            if kind not in ("F32", "F16", "BF16"):
                raise unsupported(f"{name} stored as {kind}")
        for name in self._stored:
            if name not in wanted and not LEFT_OUT.match(name):
                raise unsupported(f"the tensor {name!r}")

    def pieces(self, tensor: Tensor) -> Iterator[NDArray[Any]]:
        stored, role, rows = self._stored[_stored_name(tensor)], role_of(tensor), tensor.shape[0]
        # Only the tables with a row for each token are too large to hold as floats, and they keep their order.
        step = SLAB // tensor.shape[-1] if role in ("token_embd", "output") else rows
        for start in range(0, rows, step):
            values = stored[start : min(start + step, rows)].astype(np.float32).reshape(-1, *tensor.shape[1:])
            yield quantize(self._converted(role, values), tensor.type)

    def _converted(self, role: str, values: Floats) -> Floats:
        shapes = self._shapes
        if shapes.family == "llama" and role in ("attn_q", "attn_k"):  # from RoPE on halves to adjacent pairs
            return values.reshape(-1, 2, shapes.head_dim // 2, shapes.width).swapaxes(1, 2).reshape(values.shape)
        if shapes.family != "qwen35" or role == "ssm_norm":
            return values
        if role.endswith("norm"):
            return values + 1
        if role == "ssm_a":
            return self._dealt(-np.exp(values, dtype=np.float64).astype(np.float32))
        if role in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_dt.bias"):
            return self._dealt(values)
        if role in ("attn_qkv", "ssm_conv1d"):
            first_value = 2 * shapes.key_heads * shapes.state_dim
            return np.concatenate([values[:first_value], self._dealt(values[first_value:])])
        return self._dealt(values.T).T if role == "ssm_out" else values

    def _dealt(self, rows: Floats) -> Floats:
        """A checkpoint groups value heads by their key head; GGUF deals them to the key heads in turn."""
        key_heads, value_heads = self._shapes.key_heads, self._shapes.value_heads
        return rows.reshape(key_heads, value_heads // key_heads, -1).swapaxes(0, 1).reshape(rows.shape)


def _stored_name(tensor: Tensor) -> str:
    layer = f"layers.{tensor.name.split('.')[1]}." if tensor.name.startswith("blk.") else ""
    return layer + NAMES[role_of(tensor)]
