"""The ops that read a weight matrix."""

from luce.models.graph import Value, op
from luce.models.tensor import Tensor


@op
class Embed(Value):
    """Looks up each token's row of `table`."""

    table: Tensor
    # Whether the host may give a token's embedding instead, as it does for an image. A program sets this on one op.
    takes_given: bool = False

    def output_width(self) -> int:
        return self.table.inputs


@op
class Linear(Value):
    """Computes x @ weight.T + bias. With `max_outputs` it reads only that many leading rows of the weight."""

    x: Value
    weight: Tensor
    bias: Tensor | None = None
    max_outputs: int | None = None

    def output_width(self) -> int:
        assert self.x.width == self.weight.inputs
        return min(self.weight.outputs, self.max_outputs or self.weight.outputs)


@op
class BatchedLinear(Value):
    """Multiplies each group of `x`, such as a head, by its own matrix. `weight` is (groups, outputs, inputs)."""

    x: Value
    weight: Tensor

    def output_width(self) -> int:
        assert self.x.width == self.weight.matrices * self.weight.inputs
        return self.weight.matrices * self.weight.outputs
