"""What a drafter must know of the model that it drafts for."""

from dataclasses import dataclass

from luce.models.ops import Attention, DeltaNet, Network


@dataclass(frozen=True)
class Target:
    layers: int
    width: int
    vocab: int
    # None where no layer attends.
    rope_base: float | None

    @classmethod
    def of(cls, network: Network) -> "Target":
        mixers = [op for op in network.body if isinstance(op, Attention | DeltaNet)]
        rope_base = next((op.rope.base for op in mixers if isinstance(op, Attention)), None)
        return cls(len(mixers), network.head[0].x.width, network.vocab, rope_base)

    def usual_taps(self, count: int) -> list[int]:
        """z-lab's choice: evenly from layer 1 to the third last, or else the middle one."""
        if count == 1:
            return [self.layers // 2]
        return [round(1 + tap * (self.layers - 4) / (count - 1)) for tap in range(count)]
