"""Gated DeltaNet, the linear attention of Qwen3.5."""

from luce.conf.schema.context import KvType
from luce.models.caches import Cache
from luce.models.graph import Value, op
from luce.models.ops.states import conv_state, recurrent_state
from luce.models.tensor import Tensor


@op
class GatedDeltaNet(Value):
    """The short convolution, the gated delta rule and the gated RMSNorm.

    `qkv` passes through a causal depthwise convolution and SiLU.
    Then q and k are L2-normalized, and q is scaled by 1 / sqrt(head_dim).
    With g = decay * softplus(alpha + dt_bias), each token updates a head's state S and reads it:

        S = exp(g) * S
        S = S + outer(k, sigmoid(beta) * (v - S.T @ k))
        output = RMSNorm(S.T @ q; norm_weight) * silu(z)
    """

    qkv: Value
    z: Value
    beta: Value
    alpha: Value
    key_heads: int
    value_heads: int
    head_dim: int
    conv_weight: Tensor
    decay: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    eps: float
    # Whether consecutive value heads share a key head. Otherwise value head h reads key head h % key_heads.
    grouped_heads: bool = False

    def output_width(self) -> int:
        return self.z.width

    def caches(self, kv_types: tuple[KvType, KvType]) -> tuple[Cache, ...]:
        return conv_state(self.conv_weight), recurrent_state(self.head_dim, self.width)
