"""Mixture of experts. Between routing and combining, a value has one group of columns for each chosen expert."""

from enum import StrEnum, auto

from luce.models.graph import Dtype, Value, op
from luce.models.tensor import Tensor


class Scoring(StrEnum):
    SOFTMAX = auto()
    SIGMOID = auto()
    SQRT_SOFTPLUS = auto()


@op
class Route(Value):
    """Chooses the `top_k` experts with the highest score + `selection_bias`. A tie goes to the lower expert.

    The chosen scores are normalized to sum to 1.
    Multiplied by `scaling_factor` and by each expert's entry of `expert_scales`, they weigh the experts' outputs.
    """

    logits: Value
    top_k: int
    scoring: Scoring = Scoring.SOFTMAX
    selection_bias: Tensor | None = None
    scaling_factor: float = 1.0
    expert_scales: Tensor | None = None
    # Hash routing: a token's experts are its row of this (vocab, top_k) table of integers, and scores only weigh them.
    token_table: Tensor | None = None
    # A token that stands for a given embedding has no row in the table. This takes the place of its `selection_bias`.
    image_bias: Tensor | None = None

    def output_width(self) -> int:
        return self.top_k

    def output_dtype(self) -> Dtype:
        return Dtype.ROUTE

    @property
    def experts(self) -> int:
        return self.logits.width


@op
class ExpertLinear(Value):
    """Applies each chosen expert's matrix. `x` is either one input for all of them, or a group for each."""

    x: Value
    routes: Value
    weight: Tensor
    # It is (experts, outputs).
    bias: Tensor | None = None

    def output_width(self) -> int:
        assert self.x.width in (self.weight.inputs, self.routes.width * self.weight.inputs)
        return self.routes.width * self.weight.outputs


@op
class CombineExperts(Value):
    """Sums the chosen experts' outputs, each times its routing weight."""

    x: Value
    routes: Value

    def output_width(self) -> int:
        return self.x.width // self.routes.width
