"""The best of many noisy trials looks better than it is, so it has to beat the defaults again, in fresh runs."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from luce.conf.tune_schema import TuneConfig
from luce.progress import bar
from luce.tune.record import Speed


@dataclass(frozen=True)
class RaceResult:
    """The median of each side's rounds."""

    defaults: Speed
    challenger: Speed
    won: bool


def race(time_defaults: Callable[[], Speed], time_challenger: Callable[[], Speed], tune: TuneConfig) -> RaceResult:
    """The challenger wins if its slowest round beats the defaults' fastest, and its median by `tune.min_gain`.

    Over four rounds, a challenger that is no faster passes the first test once in 70 races.
    """
    defaults: list[Speed] = []
    challenger: list[Speed] = []
    sides = [(time_defaults, defaults), (time_challenger, challenger)]
    with bar("Racing", 2 * tune.race_rounds, unit="run") as advance:
        for _ in range(tune.race_rounds):
            for measure, speeds in sides:
                speeds.append(measure())
                advance(1)
            sides.reverse()  # so that a machine that warms up or slows down favours neither
    slow, fast = ([speed.score(tune.weights) for speed in speeds] for speeds in (defaults, challenger))
    won = max(fast) < min(slow) and median(slow) / median(fast) >= 1 + tune.min_gain
    return RaceResult(_median(defaults), _median(challenger), won)


def _median(speeds: list[Speed]) -> Speed:
    return Speed(**{name: round(median(getattr(speed, name) for speed in speeds), 4) for name in Speed.model_fields})
