"""Manifold-constrained hyper-connections (mHC), which replace the residual add in DeepSeek V4.

The residual is several streams. A sublayer F reads a weighted sum of them, and each is then remixed:

    X[c] = post[c] * F(sum_i pre[i] * X[i]) + sum_i M[i][c] * X[i]
"""

from dataclasses import dataclass

from luce.models.graph import Value, op
from luce.models.tensor import Tensor

# The columns that carry a lagged `pre`. They are padded with zeros, so that each token's row stays aligned.
LAGGED_COLUMNS = 32


@dataclass(frozen=True)
class Streams:
    """The layout of the residual: `count` streams of `size` columns, side by side.

    With `lagged`, a sublayer uses the `pre` that the sublayer before it computed, which follows the streams.
    """

    count: int
    size: int
    lagged: bool = False

    @property
    def columns(self) -> int:
        return self.count * self.size

    @property
    def width(self) -> int:
        return self.columns + (LAGGED_COLUMNS if self.lagged else 0)


@op
class ExpandStreams(Value):
    """Copies `x` to every stream. The first lagged `pre` selects stream 0."""

    x: Value
    streams: Streams

    def output_width(self) -> int:
        assert self.x.width == self.streams.size
        return self.streams.width


@op
class MixingWeights(Value):
    """Computes [pre | post | M], with M in row-major order. A `weight` with one row for each stream gives only `pre`.

    With m = weight @ RMSNorm(all streams as one vector), each of the three parts has logits scales[part] * m + bias.
    Then pre = sigmoid(logits) + eps, post = 2 * sigmoid(logits), and M starts as a softmax along each row, plus eps.
    Sinkhorn's algorithm makes M doubly stochastic. It normalizes the columns `sinkhorn_iterations` times, and the
    rows between any two of those. Each divisor has eps added.
    """

    x: Value
    streams: Streams
    weight: Tensor
    bias: Tensor
    scales: Tensor
    norm_eps: float
    eps: float
    sinkhorn_iterations: int

    def output_width(self) -> int:
        assert self.x.width == self.streams.width
        return self.weight.outputs


@op
class CollapseStreams(Value):
    """Sums the streams, each times its `pre`. That comes from `mixing`, or else from the lagged columns of `x`."""

    x: Value
    streams: Streams
    mixing: Value | None = None

    def output_width(self) -> int:
        assert self.mixing or self.streams.lagged
        return self.streams.size


@op
class MeanOfStreams(Value):
    x: Value
    streams: Streams

    def output_width(self) -> int:
        return self.streams.size


@op
class UpdateStreams(Value):
    """Remixes the streams of `x`, and adds the sublayer's output `y`. The lagged columns get the `pre` of `mixing`."""

    x: Value
    y: Value
    mixing: Value
    streams: Streams

    def output_width(self) -> int:
        assert self.y.width == self.streams.size
        return self.streams.width
