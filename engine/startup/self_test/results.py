"""The outcome of one check of the self-test, and the record of a build that has passed."""

import hashlib
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from luce.build.builder import Build
from luce.conf.detect.device import Device
from luce.errors import LuceError
from luce.models.reference.functions import Floats
from luce.progress import notice

# Quantizing activations alone gives an error of a few hundredths, and a wrong kernel at least some tenths.
TOLERANCE = 0.1


class Result(NamedTuple):
    # What was checked, as it reads in a message.
    part: str
    error: float
    tolerance: float = TOLERANCE

    @property
    def passed(self) -> bool:
        return self.error < self.tolerance

    def __str__(self) -> str:
        if math.isfinite(self.error):
            return f"an error of {self.error:.2f} against the reference in {self.part}"
        return f"a result that differs from the reference in {self.part}"


def exact(part: str, is_right: bool) -> Result:
    """The result of a discrete choice, which is either right or wrong."""
    return Result(part, 0.0 if is_right else math.inf)


def relative_error(found: Floats, expected: Floats) -> float:
    """Returns the largest L2 error of a row, relative to the expected row's norm. A NaN counts as infinity."""
    error = float(np.max(np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)))
    return math.inf if math.isnan(error) else error


def require_passed_once(
    build: Build, device: Device, identity: str, test: Callable[[], Result], subject: str = "the kernels"
) -> None:
    """Runs the test unless the build has passed it under this `identity`, which is recorded beside the build."""
    passed = build.directory / f"passed-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
    if passed.exists():
        return
    notice(f"Testing {subject} on {device.name}, once.")
    result = test()
    if not result.passed:
        raise LuceError(
            f"this build computes wrong numbers on {device.name} ({result}); "
            f"update the driver and the compiler, or use hardware=cpu, and please report it with `luce check`"
        )
    try:
        passed.touch()
    except OSError as error:
        notice(f"The kernels will be tested again at the next start: {error}")
