"""Routing replay, for routers and indexers alike: the reference runs with the top-k choices that the kernels made.

Where two scores differ by less than their rounding, right kernels may choose the other expert or entry. That changes
the token's logits by tens of percent, and later tokens' too. Under replay, every token can be held to the rounding
error, and every choice to the reference's scores.
"""

from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np

from luce.codegen.generate import generate_project
from luce.codegen.program import BODY
from luce.conf.schema.context import KvType
from luce.models.graph import schedule
from luce.models.ops.compressed_attention import SelectEntries
from luce.models.ops.moe import Route
from luce.models.reference import Reference
from luce.models.reference.compressed_attention import NO_ENTRY, index_scores
from luce.models.reference.moe import routes_to, routing_scores
from luce.pipeline import _passes
from support.targets import row_errors

PREFIX = "top-k of "
# The bounds on a token's relative error, and on the margin of a choice that rounding may reverse.
# With a GPU's fp16 MMA operands, the largest are about 0.004 and 0.005. On the CPU they are 0.0002 and 0.00001.
CPU_TOLERANCE, GPU_TOLERANCE = 0.001, 0.01
CPU_NEAR_TIE, GPU_NEAR_TIE = 0.001, 0.02


def _name(op):
    if isinstance(op, Route):
        return f"{PREFIX}{op.logits.weight.name}"
    return f"{PREFIX}{op.head_weights.weight.name}, in blocks of {op.block_size}"


def project_with_choices(network, config):
    """Generates the usual project, in which each router's and indexer's result is also an export."""

    def export_choices(program, _):
        ops = [op for op in schedule(program.layer_outputs) if isinstance(op, Route | SelectEntries)]
        program.stage(BODY).exports |= {_name(op): op for op in ops}

    passes = _passes()
    return generate_project(network, config, replace(passes, program=[*passes.program, export_choices]))


class Recording:
    """The logits and the top-k exports of one sequence, from its first token on."""

    def __init__(self, runner):
        self._runner, self.passes = runner, []

    def add_last_pass(self):
        runner, logits = self._runner, self._runner.logits()
        names = [name for name in runner.manifest.exports if name.startswith(PREFIX)]
        self.passes.append({"logits": logits} | {name: runner.read(name, len(logits)) for name in names})

    def __getitem__(self, name):
        return np.vstack([results[name] for results in self.passes])


@dataclass(frozen=True)
class Choice:
    name: str
    token: int
    # The lowest chosen score minus the highest other, over the largest magnitude of the token's scores.
    # It is negative if the reference would have chosen otherwise.
    margin: float


class ReplayReference(Reference):
    """Lists every top-k in `choices`. Without a recording it makes its own, as any reference does."""

    def __init__(self, network, weights, recording=None, **options):
        super().__init__(network, weights, **options)
        self.recording, self.choices = recording, []

    @property
    def closest(self):
        return min(self.choices, key=attrgetter("margin"))

    def evaluate(self, op, forward):
        result = super().evaluate(op, forward)
        if isinstance(op, Route):
            weights, scores = routing_scores(op, forward)
            if self.recording:
                result = routes_to(self.recording[_name(op)].view(result.dtype)["expert"], weights, op, forward)
            self._list(op, scores, result["expert"])
        elif isinstance(op, SelectEntries):
            if self.recording:
                # Kernels leave the rest of a short list unwritten.
                result = np.where(result == NO_ENTRY, NO_ENTRY, self.recording[_name(op)].view(result.dtype))
                if op.name:
                    forward.shared_caches[op.name] = result, result
            self._list(op, index_scores(op, forward), result)
        return result

    def _list(self, op, all_scores, all_chosen):
        for token, (scores, listed) in enumerate(zip(all_scores, all_chosen, strict=True)):
            chosen = listed[: min(op.top_k, np.sum(scores > -np.inf))]
            assert len(set(chosen) & set(range(len(scores)))) == len(chosen), (_name(op), token, listed)
            if len(chosen) < len(scores):
                gap = scores[chosen].min() - np.delete(scores, chosen).max()
                self.choices.append(Choice(_name(op), token, float(gap / np.abs(scores[np.isfinite(scores)]).max())))


def assert_matches_reference(recording, target, network, weights, tokens, images=()):
    """Checks every choice and every token of a model with F16 weights and caches."""
    reference = ReplayReference(network, weights, recording, kv_types=(KvType.f16,) * 2, images=images)
    errors = row_errors(recording["logits"], reference.logits(tokens))
    tolerance, near_tie = (CPU_TOLERANCE, CPU_NEAR_TIE) if target.is_cpu else (GPU_TOLERANCE, GPU_NEAR_TIE)
    assert errors.max() < tolerance, f"{errors.max():.4f}; tokens {np.flatnonzero(~(errors < tolerance))} differ"
    assert reference.closest.margin > -near_tie, reference.closest
