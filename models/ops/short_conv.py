"""The gated short convolution of LFM2."""

from luce.conf.schema.context import KvType
from luce.models.caches import Cache
from luce.models.graph import Value, op
from luce.models.ops.states import conv_state
from luce.models.tensor import Tensor


@op
class GatedShortConv(Value):
    """Computes output_gate * conv(input_gate * x). The convolution is causal and depthwise, with no activation."""

    x: Value
    input_gate: Value
    output_gate: Value
    weight: Tensor

    def caches(self, kv_types: tuple[KvType, KvType]) -> tuple[Cache, ...]:
        return (conv_state(self.weight),)
