"""Ops that treat each element by itself. `x + y` and `x * y` make the two others, Add and Mul (models/graph.py)."""

from dataclasses import dataclass
from enum import StrEnum, auto

from luce.models.graph import Value, op
from luce.models.tensor import Tensor


class Nonlinearity(StrEnum):
    SILU = auto()
    GELU_TANH = auto()
    SIGMOID = auto()
    SOFTPLUS = auto()
    SQUARED_RELU = auto()
    # The exact GELU, with the error function.
    GELU = auto()


@op
class Activation(Value):
    x: Value
    function: Nonlinearity


@dataclass(frozen=True)
class SwigluClamp:
    limit: float
    alpha: float = 1.0
    up_offset: float = 0.0


@op
class ClampedSwiglu(Value):
    """Computes g * sigmoid(alpha * g) * (u + up_offset), with g = min(gate, limit) and u = clip(up, -limit, limit)."""

    gate: Value
    up: Value
    clamp: SwigluClamp


@op
class Scale(Value):
    x: Value
    factor: float


@op
class LearnedScale(Value):
    """Multiplies by `weight`, which holds a single number."""

    x: Value
    weight: Tensor


@op
class Softcap(Value):
    """Computes cap * tanh(x / cap)."""

    x: Value
    cap: float


@op
class Clamp(Value):
    """`low` and `high` each hold a single number."""

    x: Value
    low: Tensor
    high: Tensor


@op
class Standardize(Value):
    """Computes (x - mean) * scale, with a mean and a scale for each column."""

    x: Value
    mean: Tensor
    scale: Tensor


def silu(x: Value) -> Value:
    return Activation(x, Nonlinearity.SILU)


def gelu(x: Value) -> Value:
    return Activation(x, Nonlinearity.GELU)


def gelu_tanh(x: Value) -> Value:
    return Activation(x, Nonlinearity.GELU_TANH)


def squared_relu(x: Value) -> Value:
    return Activation(x, Nonlinearity.SQUARED_RELU)


def sigmoid(x: Value) -> Value:
    return Activation(x, Nonlinearity.SIGMOID)


def softplus(x: Value) -> Value:
    return Activation(x, Nonlinearity.SOFTPLUS)
