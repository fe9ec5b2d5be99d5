"""Settings of `luce tune`."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field, PositiveInt

from luce.conf.hardware_schema import Amount


@dataclass
class ObjectiveWeights:
    """The score of a candidate is the geometric mean of three times, with these weights."""

    one_row: Amount = 0.5
    few_rows: Amount = 0.3
    prefill: Amount = 0.2

    def __post_init__(self) -> None:
        if not self.one_row + self.few_rows + self.prefill:
            raise ValueError("tune.weights are all 0, which leaves nothing to tune for; make one of them positive")


@dataclass
class TuneConfig:
    # The search ends when the study holds this many trials, or after this long.
    trials: PositiveInt = 40
    minutes: Amount = 5.0
    # An Optuna storage URL. Unset, a file under LUCE_HOME.
    storage: str | None = None
    # A YAML file that maps config keys to their choices, in place of the one in conf/tune/space/.
    space: str | None = None
    # What a trial times: a prompt of `context` tokens, then `repeats` steps of one row and of `few_rows`.
    context: PositiveInt = 512
    few_rows: PositiveInt = 16
    repeats: PositiveInt = 10
    weights: ObjectiveWeights = field(default_factory=ObjectiveWeights)
    # The longest that a trial may take to load and run.
    trial_seconds: Annotated[int, Field(ge=1, le=86400)] = 180
    # How far a row of a candidate's logits may be from the defaults', as a share of that row's spread.
    tolerance: Amount = 0.05
    # The best candidate is saved if it beats the defaults in all rounds of a race, and by this share in the median.
    race_rounds: Annotated[int, Field(ge=2)] = 4
    min_gain: Amount = 0.01
