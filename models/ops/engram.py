"""Engram, the conditional memory of DeepSeek V4.1: embeddings of hashed n-grams, added to the residual by a gate."""

from dataclasses import dataclass, field

from luce.models.graph import Value, op
from luce.models.ops.hyper_connections import Streams
from luce.models.tensor import Tensor


@dataclass(frozen=True)
class NgramHash:
    """Maps a token and those before it to one table row for each head. Every n from 2 on has equally many heads.

    With c[i] the class of the token i positions back, the n-gram's hash is the XOR of c[i] * multipliers[i] for i < n.
    A head's row is that hash modulo the head's prime, plus the head's offset.
    """

    # The class of each token. Tokens that differ only in case, accents or spaces share one.
    token_classes: tuple[int, ...] = field(repr=False)
    # It stands in before the start of the text, and for all that lies before an image's end.
    pad_class: int
    multipliers: tuple[int, ...]
    primes: tuple[int, ...]
    offsets: tuple[int, ...]


@op
class NgramEmbed(Value):
    """Looks up a row of `size` values for each head. A token that stands for a given embedding gets zeros.

    The table is far too large to load, so no kernel computes this op. The host reads the rows from the model's file.
    A table of the type I8 holds FP8: each row has its E4M3 values, and then an E8M0 scale for every 32 of them.
    """

    table: Tensor
    size: int
    hashing: NgramHash
    # The index of the layer, which tells a model's lookups apart.
    layer: int

    def output_width(self) -> int:
        return len(self.hashing.primes) * self.size

    @property
    def weights(self) -> tuple[Tensor, ...]:
        """No device holds the table."""
        return ()


@op
class EngramGate(Value):
    """Adds a value to each stream of `x`, gated by how well the stream matches its key. `kv` is [keys | value].

    With a = sum(RMSNorm(stream) * RMSNorm(key) * weight * key_weight) / sqrt(size), the gate is
    sigmoid(sign(a) * sqrt(max(|a|, 1e-6))). Both weights are (streams, size), and a file may hold just their product.
    """

    x: Value
    kv: Value
    streams: Streams
    eps: float
    weight: Tensor
    key_weight: Tensor | None = None

    def output_width(self) -> int:
        assert self.kv.width == self.streams.columns + self.streams.size
        return self.x.width
