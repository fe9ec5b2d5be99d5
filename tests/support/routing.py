"""Explains a token's large error by a near tie between two experts, which rounding has broken the other way."""

import sys
from unittest.mock import patch

import numpy as np

from luce.engine.runtime.library import NativeModel
from luce.engine.runtime.runner import ScheduledSequence
from luce.models.families import network_of
from luce.models.reference import Reference, moe


def logits_with_routing_flips(file, tokens, errors_of, *, tolerance, margin):
    """Returns the reference's logits, with those near ties flipped that explain a token's error above `tolerance`.

    A flip swaps a token's last expert for the runner-up. It is kept only if their scores are within the share `margin`
    of each other, and if it at least halves that token's error. `errors_of(logits)` gives each token's error.
    """
    scores_of, flips, near_ties = moe.routing_scores, set(), {}

    def flipped_scores(op, forward):
        scores, biased = scores_of(op, forward)
        biased = biased.copy()
        for token, ranked in enumerate(np.argsort(-biased, axis=1)):
            pair = ranked[op.top_k - 1 : op.top_k + 1]
            if np.ptp(biased[token, pair]) < margin * scores[token, pair[0]]:
                near_ties[token, op] = token
            if (token, op) in flips:
                biased[token, pair] = biased[token, pair[::-1]]
        return scores, biased

    reference = Reference(network_of(file.header), file)
    with patch.object(moe, "routing_scores", flipped_scores):
        logits = reference.logits(tokens)
        for token, op in sorted(near_ties, key=near_ties.get):
            if (error := errors_of(logits)[token]) > tolerance:
                flips.add((token, op))
                flipped = reference.logits(tokens)
                if errors_of(flipped)[token] < error / 2:
                    logits = flipped
                else:
                    flips.remove((token, op))
    return logits


def python_calls_within(runner, tokens):
    """Runs a pass, and names the Python functions that were called from within the native call."""
    names = []

    def profile(frame, event, _):
        caller = frame.f_back
        if event == "call" and caller.f_code is NativeModel.forward.__code__:
            names.append(frame.f_code.co_name)

    sequence = runner.new_sequence()
    sys.setprofile(profile)
    try:
        runner.forward([ScheduledSequence(sequence, tokens)])
    finally:
        sys.setprofile(None)
    runner.release(sequence)
    assert (names[0], names[-1]) == ("_open", "_check")
    return names[1:-1]
