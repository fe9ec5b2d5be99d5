"""Checks the links of a split model. With empty layers, a token's embedding must reach the LM head unchanged."""

import numpy as np

from luce.engine.runtime.runner import Runner, ScheduledSequence
from luce.engine.startup.self_test.results import Result, relative_error
from luce.models.reference import Reference

# A pass of one token is a graph of fused kernels, and the last token of a long one lies far into the link's memory.
_PASS_TOKENS = (1, 70, 2)


def check_links(runner: Runner, reference: Reference, devices: list[str]) -> Result:
    """`reference` has the network without its sublayers."""
    rng, sequence, found, last_tokens = np.random.default_rng(0), runner.new_sequence(), [], []
    for count in _PASS_TOKENS:
        tokens = rng.integers(runner.manifest.vocab, size=min(count, runner.manifest.limits.tokens)).tolist()
        runner.forward([ScheduledSequence(sequence, tokens)])
        found.append(runner.logits()[0])
        last_tokens.append(tokens[-1])
    runner.release(sequence)
    error = relative_error(np.array(found), reference.logits(last_tokens))
    return Result(f"the link from {' to '.join(devices)}", error)
