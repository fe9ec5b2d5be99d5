"""Applies one layer's weights. A weight is named by its role, so `attn_q` is the tensor `blk.N.attn_q.weight`."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

from luce.models.graph import Value
from luce.models.modeling.reader import ModelReader
from luce.models.ops.columns import split
from luce.models.ops.linear import Linear
from luce.models.ops.norms import RmsNorm
from luce.models.tensor import Tensor


@dataclass(frozen=True)
class LayerReader:
    model: ModelReader
    index: int

    def count(self, key: str, *, default: int | None = None, minimum: int = 1) -> int:
        return self.model.count(key, default=default, layer=self.index, minimum=minimum)

    def real(self, key: str, *, minimum: float, maximum: float, default: float | None = None) -> float:
        return self.model.real(key, minimum=minimum, maximum=maximum, default=default, layer=self.index)

    def has(self, role: str, *, usually: bool = False) -> bool:
        return self.model.has(f"blk.{self.index}.{role}.weight", usually=usually)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Reads a tensor by the whole of its name within the layer, such as `ssm_dt.bias`."""
        return self.model.tensor(f"blk.{self.index}.{name}", *shape)

    def weight(self, role: str, *shape: int) -> Tensor:
        return self.model.weight(self.index, role, *shape)

    def ignore(self, *roles: str) -> None:
        """Accepts the weights of these roles, which no logit depends on, if the file has them."""
        for role, part in product(roles, ("weight", "scale", "input_scale")):
            self.model.ignore(f"blk.{self.index}.{role}.{part}")

    def rms_norm(self, role: str, x: Value, head_dim: int | None = None) -> Value:
        """Normalizes each token, or with a `head_dim` each head."""
        size = head_dim or x.width
        return RmsNorm(x, size, self.model.eps, self.weight(role, size))

    def linear(self, role: str, x: Value, outputs: int, *, bias: bool = False) -> Value:
        weight = self.weight(role, outputs, x.width)
        return Linear(x, weight, self.tensor(f"{role}.bias", outputs) if bias else None)

    def linears(
        self, x: Value, outputs: Mapping[str, int], *, merged: str, usually_merged: bool = False, bias: bool = False
    ) -> list[Value]:
        """Projects `x` once for each role in `outputs`. A file may stack those matrices under the role `merged`."""
        if not self.has(merged, usually=usually_merged):
            return [self.linear(role, x, size, bias=bias) for role, size in outputs.items()]
        sizes = list(outputs.values())
        return split(self.linear(merged, x, sum(sizes), bias=bias), sizes)
