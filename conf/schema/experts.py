"""Settings of expert offload, for an MoE model whose experts do not all fit in device memory."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from luce.conf.schema.hardware import Amount, DeviceName, Fraction


@dataclass
class ExpertsConfig:
    """With offload, an expert is on the main device, in host memory, on a second device or on disk."""

    # If unset, offload is on when `resident`, `host_gb` or `device` is set, or when the KV cache would be too small.
    offload: bool | None = None
    # The fraction of the experts that are on the device. If unset, it is as many as fit.
    resident: Fraction | None = None
    # Memory for the other experts, on the host or on `device`. If unset, it is most of the free memory.
    host_gb: Amount | None = None
    # The fraction of the device's expert slots that are assigned by recent use. The rest go by long-run frequency.
    cache: Fraction = 0.125
    # After every `interval` passes, up to `moves` experts are promoted to the device in place of others.
    interval: PositiveInt = 32
    moves: NonNegativeInt = 16
    # Whether the experts' usage counts are saved for the next start.
    save_counts: bool = True
    # The device that computes the experts which the main one lacks: cpu, cuda:1, hip:0 or a hardware config's name.
    # If unset, the main device computes them all.
    device: DeviceName | None = None
    # A pass of over 64 tokens streams the CPU's busiest experts to the GPU, so that both finish together.
    # Streaming an expert is taken to last as long as the CPU needs for this many of its tokens. 0 streams none.
    stream_tokens: Annotated[int, Field(ge=0, le=16384)] = 8
    # Two devices round differently. So with `device`, no expert moves and no counts are saved, unless this is false.
    repeatable: bool = True

    @property
    def is_placement_fixed(self) -> bool:
        return bool(self.device) and self.repeatable

    def __post_init__(self) -> None:
        if self.offload is None and (self.resident, self.host_gb, self.device) != (None, None, None):
            self.offload = True
