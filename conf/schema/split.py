"""Settings of pipeline parallelism, which splits a model by layers across several devices."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field, NonNegativeInt

from luce.conf.schema.hardware import DeviceName

MAX_DEVICES = 16


@dataclass
class SplitConfig:
    # The devices that share the layers, such as cuda:0,cpu. The first GPU is the one that `hardware` describes.
    # It takes the last layers, the LM head and the drafter. The others take the layers before those, in order.
    devices: Annotated[list[DeviceName], Field(max_length=MAX_DEVICES)] = field(default_factory=list)
    # How many layers each of `devices` takes. If unset, they are planned from the devices' memory and bandwidth.
    layers: list[NonNegativeInt] = field(default_factory=list)
    # Moves this many more layers to the first GPU from the device before it, or away if negative. `luce tune` sets it.
    shift: int = 0
    # The threads of a CPU that works beside the model's first device. If unset, there is one for each core.
    threads: Annotated[int, Field(ge=1, le=4096)] | None = None

    def __post_init__(self) -> None:
        if self.layers and len(self.layers) != len(self.devices):
            counts = f"split.layers has {len(self.layers)} entries, and split.devices has {len(self.devices)}"
            raise ValueError(f"{counts}; give one number of layers for each device")
