"""The Engram sublayer of DeepSeek V4.1, and the keys that describe its hash."""

from collections.abc import Iterator, Mapping
from itertools import accumulate, count, islice
from math import isqrt
from typing import Any

from gguf import GGMLQuantizationType, quants

from luce.models.graph import Value
from luce.models.modeling.layer import LayerReader
from luce.models.modeling.reader import ModelReader, inconsistent, unsupported
from luce.models.ngrams import FP8_BLOCK, fp8_row_bytes
from luce.models.ops.engram import EngramGate, NgramEmbed, NgramHash
from luce.models.ops.hyper_connections import Streams
from luce.models.tensor import Tensor

MAX_NGRAM, MAX_HEADS, MAX_ROWS = 8, 64, 2**32
ENGRAM_LIMITS = {"embedding_length_per_layer_input": 1024, "engram.pad_token_id": 2**20, "engram.pad_id": 2**20}
# llama.cpp's files hold the rows of all layers in this table. ds4's have a table `engram_embd` in each layer.
SHARED_TABLE = "per_layer_token_embd.weight"


def engram(streams: Streams, layer: LayerReader, x: Value) -> Value:
    """A layer that the file does not list returns its input."""
    model = layer.model
    if layer.index not in (layers := model.counts("ple.layers", maximum=model.limits["block_count"], default=[])):
        return x
    size = model.count("embedding_length_per_layer_input", default=256)
    hashing = _read_hash(layer, layers.index(layer.index), len(layers))
    rows = NgramEmbed(_table(layer, hashing, size), size, hashing, layer.index)
    kv = layer.linear("engram_kv", rows, streams.columns + streams.size)
    roles = ["engram_gate"] if layer.has("engram_gate", usually=True) else ["engram_q_norm", "engram_k_norm"]
    return EngramGate(x, kv, streams, model.eps, *(layer.weight(role, streams.count, streams.size) for role in roles))


def _read_hash(layer: LayerReader, position: int, layers: int) -> NgramHash:
    """Each list of the file has equally many entries for each of its `layers`, and this is the one at `position`."""
    model = layer.model

    def own_part(key: str, *, minimum: int, maximum: int) -> tuple[int, ...]:
        values = model.counts(f"ple.{key}", minimum=minimum, maximum=maximum)
        length, rest = divmod(len(values), layers)
        if rest or not 1 <= length <= MAX_HEADS:
            raise model.fault(f"ple.{key} has {len(values)} entries for {layers} Engram layers")
        return values[position * length :][:length]

    multipliers = own_part("layer_multipliers", minimum=0, maximum=2**64 - 1)
    primes = own_part("head_vocab_sizes", minimum=1, maximum=MAX_ROWS)
    if layer.has("engram_embd"):
        offsets = tuple(accumulate(primes[:-1], initial=0))
    else:
        offsets = own_part("head_offsets", minimum=0, maximum=MAX_ROWS)
    if not 2 <= len(multipliers) <= MAX_NGRAM or len(primes) % (len(multipliers) - 1) or len(offsets) != len(primes):
        sizes = f"{len(multipliers)} multipliers, {len(primes)} primes and {len(offsets)} offsets"
        raise model.fault(f"an Engram layer cannot have {sizes}")
    classes = model.counts("engram.token_map", maximum=2**32)
    if len(classes) != model.vocab:
        raise model.fault(f"engram.token_map has {len(classes)} entries for {model.vocab} tokens")
    return NgramHash(classes, _pad_class(model, classes), multipliers, primes, offsets)


def _pad_class(model: ModelReader, classes: tuple[int, ...]) -> int:
    """llama.cpp names the padding's token, and ds4 names its class."""
    if model.setting("engram.pad_token_id", "") == "":
        return model.count("engram.pad_id", minimum=0)
    if (token := model.count("engram.pad_token_id", minimum=0)) >= len(classes):
        raise model.fault(f"engram.pad_token_id is {token}, and it has {len(classes)} tokens")
    return classes[token]


def _table(layer: LayerReader, hashing: NgramHash, size: int) -> Tensor:
    model = layer.model
    name = f"blk.{layer.index}.engram_embd.weight" if layer.has("engram_embd") else SHARED_TABLE
    if not (stored := model.header.tensors.get(name)):
        return model.tensor(name, sum(model.counts("ple.head_vocab_sizes", maximum=MAX_ROWS)), size)
    is_fp8 = stored.type is GGMLQuantizationType.I8 and size % FP8_BLOCK == 0
    if is_fp8:
        model.require("engram.encoding", f"e4m3_e8m0_{FP8_BLOCK}_row{fp8_row_bytes(size)}")
    elif stored.type.name not in ("F32", "F16") and not hasattr(quants, stored.type.name):
        raise unsupported(f"an Engram table of the type {stored.type.name}")
    needed = max(map(sum, zip(hashing.offsets, hashing.primes, strict=True)))
    return model.tensor(name, max(needed, stored.shape[0]), fp8_row_bytes(size) if is_fp8 else size)


def made_up_hash(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Expands a config's `ple.head_vocab_size` to the lists of a file: each head gets the next prime from there on.

    Only a model's own file knows its classes and multipliers. They change no tensor and no kernel.
    """
    layers = [layer for layer in settings.get("ple.layers", []) if layer < settings["block_count"]]
    if not layers:
        return {"ple.layers": []}
    size, heads, first = (settings[f"ple.{key}"] for key in ("ngram_size", "heads_per_ngram", "head_vocab_size"))
    for value, maximum in ((size, MAX_NGRAM), (heads, MAX_HEADS), (first, MAX_ROWS)):
        if type(value) is not int or not 1 <= value <= maximum:
            raise inconsistent(f"Engram cannot have a size of {value!r} where the limit is {maximum}")
    primes = list(islice(_primes_from(first), len(layers) * (size - 1) * heads))
    return {
        "ple.layers": layers,
        "ple.head_vocab_sizes": primes,
        "ple.head_offsets": list(accumulate(primes[:-1], initial=0)),
        "ple.layer_multipliers": [(n + 1) * 0x9E3779B97F4B % 2**44 | 1 for n in range(len(layers) * size)],
        "engram.token_map": [token * 3 // 4 for token in range(min(settings["vocab_size"], 2**20))],
    }


def _primes_from(first: int) -> Iterator[int]:
    return (n for n in count(max(first, 2)) if all(n % divisor for divisor in range(2, isqrt(n) + 1)))
