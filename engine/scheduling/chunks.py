"""Chunked prefill: which tokens of which prompts the next pass computes."""

from collections.abc import Mapping
from typing import NamedTuple

from luce.codegen.manifest import Limits
from luce.engine.runtime.runner import Outputs, ScheduledSequence, Sequence
from luce.engine.scheduling.encodings import Encodings
from luce.engine.scheduling.jobs import Job
from luce.engine.scheduling.kv_manager import KvCacheManager

Batch = dict[Job, ScheduledSequence]


class PrefillPlan(NamedTuple):
    batch: Batch
    # Bidirectional images that exceed the budget. Each takes a pass of its own, which is divided by layers instead.
    layered: Batch


class Chunker:
    def __init__(self, limits: Limits, kv_manager: KvCacheManager, encodings: Encodings | None) -> None:
        self._limits, self._kv_manager, self._encodings = limits, kv_manager, encodings

    def is_ready(self, job: Job, token_budget: int) -> bool:
        return job.can_prefill() and (not self._encodings or self._encodings.is_ready(job, token_budget))

    def plan(self, sequences: Mapping[Job, Sequence], token_budget: int) -> PrefillPlan:
        """The shortest remainder goes first, so that a small request is not stuck behind a long prompt."""
        plan = PrefillPlan({}, {})
        output_budget = min(self._limits.tokens, self._limits.outputs)
        for job in sorted(sequences, key=lambda job: len(job.tokens) - sequences[job].cached):
            if not output_budget or not token_budget:
                break
            sequence = sequences[job]
            start, room = sequence.cached, min(token_budget, output_budget) if job.scores_prompt else token_budget
            min_end = start + job.images.indivisible_tokens(start)
            if min_end > start + room:
                if self._kv_manager.allocate(sequence, min_end) == min_end:
                    plan.layered[job] = self._chunk(job, sequence, min_end, scored=Outputs.LAST)
                continue
            end = job.snapshots[0] if job.snapshots else len(job.tokens)
            if end > start + room:
                end = start + room
                # A chunk ends on a page boundary, so that the chunks do not depend on who shares the pass.
                boundary = end - end % self._limits.page_tokens
                if boundary > start:
                    end = max(boundary, min_end)
                elif plan.batch:
                    break
            end = job.images.chunk_end(start, self._kv_manager.allocate(sequence, job.images.chunk_end(start, end)))
            if end > start:
                plan.batch[job] = self._chunk(job, sequence, end, scored=Outputs.ALL)
                token_budget -= end - start
                output_budget -= end - start if job.scores_prompt else 1
        return plan

    def _chunk(self, job: Job, sequence: Sequence, end: int, *, scored: Outputs) -> ScheduledSequence:
        """`scored` is the outputs of a job that scores its prompt."""
        start = sequence.cached
        outputs, masks = (Outputs.LAST, job.next_mask()) if end == len(job.tokens) else (Outputs.NONE, None)
        outputs = scored if job.scores_prompt else outputs
        images = job.images.chain(start, end, self._encodings.embeddings_of) if self._encodings else None
        return ScheduledSequence(sequence, job.tokens[start:end], None, outputs, job.sampling, masks, images)
