"""The definition of sampling in common/sampling.h, written again in NumPy.

`seen` are the generated tokens, which all penalties count. Only the repetition penalty counts those of `prompt`.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from luce.engine.runtime.sampling import Sampling
from luce.models.reference.functions import Floats


def splitmix64(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ x >> 31, np.uint64)


def probabilities(
    logits: Floats, sampling: Sampling, seen: Sequence[int] = (), prompt: Sequence[int] = ()
) -> NDArray[np.float64]:
    counts = np.bincount(np.array(seen, int), minlength=len(logits))
    scores = logits.astype(np.float64)
    repeated = np.where(scores > 0, scores / sampling.repetition_penalty, scores * sampling.repetition_penalty)
    scores = np.where(np.bincount(np.array([*prompt, *seen], int), minlength=len(logits)), repeated, scores)
    scores -= np.where(counts, sampling.presence_penalty + counts * sampling.frequency_penalty, 0)
    scores[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
    if sampling.temperature == 0:
        return np.array(np.arange(len(logits)) == scores.argmax(), np.float64)
    mass: NDArray[np.float64] = np.exp((scores - scores.max()) / sampling.temperature)
    if 0 < sampling.top_k < len(logits):
        mass[mass < np.sort(mass)[-sampling.top_k]] = 0
    if sampling.top_p < 1:
        ordered = np.sort(mass)[::-1]
        mass[mass < ordered[np.searchsorted(ordered.cumsum(), sampling.top_p * mass.sum())]] = 0
    mass[mass < sampling.min_p] = 0
    mass /= mass.sum()
    return mass


def sample(
    logits: Floats, sampling: Sampling, position: int, seen: Sequence[int] = (), prompt: Sequence[int] = ()
) -> int:
    mass = probabilities(logits, sampling, seen, prompt)
    kept = np.flatnonzero(mass)
    key = splitmix64(np.array([(sampling.seed + 0x9E3779B97F4A7C15) % 2**64], np.uint64))
    bits = splitmix64(key ^ (kept.astype(np.uint64) | np.uint64(position << 32)))
    noise = -np.log(-np.log1p(-((bits >> 32) + 0.5) / 2**32))
    return int(kept[(np.log(mass[kept]) + noise).argmax()])


def is_tie(
    logits: Floats,
    sampling: Sampling,
    position: int,
    seen: Sequence[int],
    other: int,
    margin: float,
    prompt: Sequence[int] = (),
) -> bool:
    """Returns whether `other` is sampled once its logit and the sampled token's have moved `margin` closer."""
    moved = logits.copy()
    moved[sample(logits, sampling, position, seen, prompt)] -= margin / 2
    moved[other] += margin / 2
    return sample(moved, sampling, position, seen, prompt) == other
