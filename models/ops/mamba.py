"""Mamba-2, the selective state space layer of Nemotron-H."""

from luce.conf.schema.context import KvType
from luce.models.caches import Cache
from luce.models.graph import Value, op
from luce.models.ops.states import conv_state, recurrent_state
from luce.models.tensor import Tensor


@op
class Mamba2(Value):
    """The short convolution, the selective scan and the gated RMSNorm. Consecutive heads share a group's B and C.

    `xbc` is [x | B | C], and passes through a causal depthwise convolution with a bias, and SiLU.
    With step = softplus(dt + dt_bias), each token updates a head's state S and reads it:

        S = exp(decay * step) * S + outer(B, step * x)
        y = S.T @ C + skip * x

    The output is RMSNorm(y * silu(z); norm_weight), where each group's heads are normalized together.
    """

    xbc: Value
    z: Value
    dt: Value
    groups: int
    state_size: int
    conv_weight: Tensor
    conv_bias: Tensor
    # The paper calls these two A and D.
    decay: Tensor
    skip: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    eps: float

    @property
    def heads(self) -> int:
        return self.dt.width

    def output_width(self) -> int:
        return self.z.width

    def caches(self, kv_types: tuple[KvType, KvType]) -> tuple[Cache, ...]:
        return conv_state(self.conv_weight), recurrent_state(self.state_size, self.width)
