"""Continuous batching: which requests run, and which of their tokens each forward pass computes.

Decode passes alternate with passes of chunked prefill, and never share a batch with them.
That keeps decoding on the small-M kernels whatever else arrives, and keeps prefill out of a request's decode time.
Auxiliary jobs, such as encoding an image, count as prefill, and take turns with its chunks.
A short request takes priority over a long prefill, as `priority.py` describes.
"""

from collections import deque
from collections.abc import Generator
from concurrent.futures import wait
from itertools import count
from time import perf_counter, sleep

from luce.engine.images.layout import PromptImages
from luce.engine.images.tokens import outside_image
from luce.engine.prefixes.cache import PrefixCache
from luce.engine.runtime.logprobs import logprobs_of
from luce.engine.runtime.runner import PoolExhausted, Runner, ScheduledSequence, Sequence
from luce.engine.scheduling.auxiliary import AuxiliaryJob, AuxiliaryQueue
from luce.engine.scheduling.chunks import Batch, Chunker
from luce.engine.scheduling.constraints import Grammars
from luce.engine.scheduling.decoding import Decoder
from luce.engine.scheduling.encodings import Encodings, ImageEncoder
from luce.engine.scheduling.jobs import Job
from luce.engine.scheduling.kv_manager import KvCacheManager
from luce.engine.scheduling.priority import ShortRequestPriority, admission_order
from luce.engine.scheduling.prompt_logprobs import score_chunk
from luce.engine.scheduling.relevance import Rankings
from luce.engine.scheduling.requests import Finish, Request, Update
from luce.errors import LuceError
from luce.progress import notice

# An ordinary grammar compiles within this time, so `submit` waits for it. A slower one compiles beside the steps.
_COMPILE_WAIT_SECONDS = 0.05
# A step that has nothing to run sleeps for this long, so that its caller does not spin.
_IDLE_STEP_SECONDS = 0.001


class Scheduler:
    """`prefill_chunk_tokens` caps a prefill pass while others decode, which bounds their inter-token latency."""

    def __init__(
        self,
        runner: Runner,
        *,
        prefill_chunk_tokens: int | None = None,
        decoder: Decoder | None = None,
        prefixes: PrefixCache | None = None,
        kv_manager: KvCacheManager | None = None,
        rankings: Rankings | None = None,
        encoder: ImageEncoder | None = None,
    ) -> None:
        self.prefixes, self.rankings = prefixes, rankings
        self._runner = runner
        self._decoder = decoder or Decoder(runner)
        self._kv_manager = kv_manager or KvCacheManager(runner, prefixes)
        self._grammars = Grammars(runner.header, runner.manifest.vocab) if runner.header else None
        self._limits = limits = runner.manifest.limits
        self._chunk_tokens = min(prefill_chunk_tokens or limits.tokens, limits.tokens)
        self._max_batch_size = min(limits.tokens, limits.outputs)
        self._running: dict[Job, Sequence] = {}
        self._auxiliary = rankings.queue if rankings else AuxiliaryQueue()
        self._encodings = Encodings(encoder, self._auxiliary, self._running, limits.tokens) if encoder else None
        self._chunker = Chunker(limits, self._kv_manager, self._encodings)
        # A layered pass that has just ended, with its sampled tokens.
        self._finished_pass: tuple[Batch, list[list[int]]] | None = None
        self._jobs: dict[int, Job] = {}
        self._waiting: deque[Job] = deque()
        self._arrivals = count()
        self._prefill_seconds = 0.0
        self._prefill_is_next, self._auxiliary_ran_last = True, False
        self._priority = ShortRequestPriority(limits.tokens)
        self.preemptions = 0

    @property
    def busy(self) -> bool:
        return bool(self._jobs or self._auxiliary.busy)

    def submit(self, key: int, request: Request) -> None:
        """`key` names the request in its updates, and to `cancel`."""
        if key in self._jobs or not request.prompt or request.max_tokens < 1:
            raise ValueError("a request needs a key of its own, a prompt, and room for one token")
        if not self._kv_manager.fits(len(request.prompt) + request.max_tokens):
            raise ValueError("the prompt and max_tokens together are larger than the cache")
        if request.images and not self._encodings:
            raise ValueError("a request has images, and the scheduler has no encoder")
        manifest = self._runner.manifest
        images = PromptImages(request.images, mrope=manifest.mrope, bidirectional=manifest.bidirectional_images)
        tokens = images.with_image_tokens(request.prompt)
        if not self._jobs:
            self._decoder.on_busy()
        max_length = len(request.prompt) + min(request.max_tokens, request.pause.after or request.max_tokens)
        replaced = None if request.replaces is None else self._jobs.get(request.replaces)
        arrival = replaced.arrival if replaced else next(self._arrivals)
        job = Job(tokens, request.sampling, max_length, key=key, request=request, arrival=arrival, images=images)
        job.set_sampling()
        self._jobs[key] = job
        job.stops = (*request.pause.tokens, *request.stop_tokens)
        if request.grammar and self._grammars:
            job.compiling = self._grammars.compile_in_background(request.grammar)
            wait([job.compiling], _COMPILE_WAIT_SECONDS)
        if replaced:
            job.inherits_slot = replaced in self._running
            self.cancel(replaced.key)
        if request.replaces is None:
            self._waiting.append(job)
        else:
            self._waiting.appendleft(job)

    def cancel(self, key: int) -> None:
        """Frees the request's pages and slot at once. A request that has already ended is ignored."""
        job = self._jobs.pop(key, None)
        if job and job in self._running:
            self._release(job)
        elif job:
            self._waiting.remove(job)
        if job and job.compiling:
            job.compiling.cancel()
        if job and not self._jobs:
            self._decoder.on_idle()

    def step(self) -> list[Update]:
        """Runs one decode step for all decoding requests, or else one prefill chunk or one auxiliary step."""
        self._admit()
        if self._encodings:
            self._encodings.refresh()
        unfinished = [job for job in self._running if job.can_prefill() or job.in_layered_pass]
        if failed := self._end_failed_jobs(unfinished):
            return failed
        any_decoding, token_budget = any(job.decoding for job in self._running), self._token_budget()
        prefilling = [job for job in unfinished if self._is_ready(job, token_budget)]
        has_auxiliary = self._auxiliary.busy
        deferred = self._priority.defer(self._running, prefilling, self._auxiliary.prefill_tokens)
        if deferred is not None:
            prefilling = [job for job in prefilling if job not in deferred.prefills]
            has_auxiliary &= not deferred.auxiliary
        if (prefilling or has_auxiliary) and (self._prefill_is_next or not any_decoding):
            self._prefill_is_next = False
            if deferred is None:
                self._priority.reset()
            self._auxiliary_ran_last = has_auxiliary and not (prefilling and self._auxiliary_ran_last)
            if self._auxiliary_ran_last:
                return self._step_auxiliary(unfinished)
            return self._prefill(prefilling, token_budget)
        self._prefill_is_next = True
        if self._running and not any_decoding:  # each job waits for its grammar or for its continuation
            sleep(_IDLE_STEP_SECONDS)
        return self._decode()

    def generate(self, request: Request) -> Generator[Update, None, None]:
        """Runs one request to its end, for a caller that has the scheduler to itself."""
        self.submit(0, request)
        try:
            while self.busy:
                yield from self.step()
        finally:
            self.cancel(0)

    def _token_budget(self) -> int:
        return self._chunk_tokens if any(job.decoding for job in self._running) else self._limits.tokens

    def _is_ready(self, job: Job, token_budget: int) -> bool:
        takes_snapshot = job.snapshots and job.snapshots[0] <= self._running[job].cached + token_budget
        return self._chunker.is_ready(job, token_budget) and (not takes_snapshot or self._is_slot_ready())

    def _is_slot_ready(self) -> bool:
        """While any request decodes, whatever needs a slot waits until the slot's snapshot has been written back."""
        is_decoding = any(job.decoding for job in self._running)
        return not (is_decoding and self.prefixes) or self.prefixes.write_back.is_slot_ready()

    def _release(self, job: Job) -> None:
        sequence = self._running.pop(job)
        if job.in_layered_pass:
            job.in_layered_pass = False
            self._auxiliary.cancel(self._runner, job)
            self._kv_manager.discard(sequence)
        else:
            self._kv_manager.release(sequence)
        if self._encodings:
            self._encodings.refresh()

    def _admit(self) -> None:
        while self._waiting and self._runner.slots.has(1):
            job = next(filter(self._has_room_for, admission_order(self._waiting, self._running)), None)
            if job is None or not (job.inherits_slot or self._is_slot_ready()):
                return
            start = perf_counter()
            self._waiting.remove(job)
            sequence, job.snapshots = self._kv_manager.resume(job.cache_key, job.request)
            self._running[job], sequence.rope_offset = sequence, job.images.rope_offset
            if job.images.is_bidirectional:
                lengths = {outside_image(job.tokens, length) for length in job.snapshots}
                job.snapshots = sorted(length for length in lengths if length > sequence.cached)
            job.prefill_tokens = len(job.tokens) - sequence.cached
            if job.first_token_at is None:
                job.cached = sequence.cached
            self._count_prefill([job], start)

    def _has_room_for(self, job: Job) -> bool:
        """Each running request must keep a spare page. Otherwise the new one would soon be preempted."""
        # A pooled slot counts among the available pages until the request takes it.
        spare_pages = self._runner.manifest.sizes.slot_pages + (0 if job.inherits_slot else len(self._running))
        return self._kv_manager.has_room_for(job.cache_key, spare_pages)

    def _end_failed_jobs(self, jobs: list[Job]) -> list[Update]:
        updates = []
        for job in jobs:
            if cause := self._image_failure(job):
                notice(f"A request with an image failed: {cause}.")
                self.cancel(job.key)
                updates.append(Update(job.key, [], Finish.IMAGE_FAILED, job.prompt_seconds * 1e3, 0.0))
        return updates

    def _image_failure(self, job: Job) -> LuceError | str | None:
        if not (self._encodings and job.request.images):
            return None
        tokens = job.images.indivisible_tokens(self._running[job].cached)
        if tokens > self._kv_manager.max_chunk_tokens:
            remedy = "raise batch.tokens" if tokens > self._limits.tokens else f"set kvflash.pool to over {4 * tokens}"
            return f"its {tokens} tokens must be in one pass; {remedy}, or lower images.max_tokens"
        return self._encodings.error_for(job)

    def _step_auxiliary(self, waiting: list[Job]) -> list[Update]:
        start = perf_counter()
        self._auxiliary.step()
        self._count_prefill(waiting, start)
        finished, self._finished_pass = self._finished_pass, None
        return self._updates(list(finished[0]), self._after_prefill(*finished)) if finished else []

    def _prefill(self, jobs: list[Job], token_budget: int) -> list[Update]:
        start = perf_counter()
        batch, layered = self._chunker.plan({job: self._running[job] for job in jobs}, token_budget)
        for job, chunk in layered.items():
            self._start_layered_pass(job, chunk)
        sampled = self._after_prefill(batch, self._runner.forward(list(batch.values())) if batch else [])
        self._count_prefill(list(batch) or jobs, start)
        return self._updates(list(batch), sampled)

    def _start_layered_pass(self, job: Job, chunk: ScheduledSequence) -> None:
        """Each step runs the share of the layers that costs as much as an ordinary chunk would."""

        def layers_per_step() -> int:
            return max(1, self._runner.manifest.layers * self._token_budget() // len(chunk.tokens))

        def on_done(sampled: list[list[int]] | LuceError) -> None:
            if isinstance(sampled, LuceError):
                raise sampled
            job.in_layered_pass, self._finished_pass = False, ({job: chunk}, sampled)

        job.in_layered_pass = True
        steps = self._runner.forward_layers([chunk], layers_per_step)
        self._auxiliary.submit(self._runner, job, AuxiliaryJob(steps, on_done, job.prefill_tokens))

    def _after_prefill(self, batch: Batch, sampled: list[list[int]]) -> list[list[int]]:
        """Scores and snapshots the chunks of the runner's last pass. Returns the tokens that begin replies."""
        for index, (job, scheduled) in enumerate(batch.items()):
            if job.scores_prompt:
                score_chunk(self._runner, job, index, scheduled)
                sampled[index] = sampled[index][-1:] if scheduled.sequence.cached == len(job.tokens) else []
            if job.snapshots[:1] == [scheduled.sequence.cached]:
                self._kv_manager.snapshot(scheduled.sequence)
                del job.snapshots[0]
        return sampled

    def _count_prefill(self, jobs: list[Job], start: float) -> None:
        seconds = perf_counter() - start
        self._prefill_seconds += seconds
        for job in jobs:
            if job.first_token_at is None:
                job.prompt_seconds += seconds

    def _decode(self) -> list[Update]:
        jobs = [job for job in list(self._running) if job.decoding and self._allocate_next_token(job)]
        for job in jobs:
            job.max_pass_length = self._kv_manager.max_pass_length(self._running[job])
            if len(job.tokens) < job.min_length:  # the ban on stop tokens covers a whole tree
                job.max_pass_length = min(job.max_pass_length or job.min_length, job.min_length - 1)
        updates: list[Update] = []
        for first in range(0, len(jobs), self._max_batch_size):
            group = jobs[first : first + self._max_batch_size]
            updates += self._updates(group, self._decoder.step([(job, self._running[job]) for job in group]))
        return updates

    def _allocate_next_token(self, job: Job) -> bool:
        """Preempts the newest requests until the job has room for a token. Returns False if it must wait itself."""
        while job in self._running:
            try:
                return self._kv_manager.allocate(self._running[job], len(job.tokens)) == len(job.tokens)
            except PoolExhausted:
                self._preempt_newest()
        return False

    def _preempt_newest(self) -> None:
        job = max(self._running, key=lambda job: job.arrival)
        if job.is_finished:
            self.cancel(job.key)
            return
        cached = self._running[job].cached
        notice(f"The KV cache is full, so a request of {cached} tokens is preempted. Raise kv.context.")
        self._release(job)
        job.decoding = job.inherits_slot = False
        self._waiting.appendleft(job)
        self.preemptions += 1

    def _updates(self, jobs: list[Job], sampled: list[list[int]]) -> list[Update]:
        """Appends each job's sampled tokens and reports them. The jobs are those of the runner's last call."""
        now = perf_counter() - self._prefill_seconds
        updates = []
        for index, (job, tokens) in enumerate(zip(jobs, sampled, strict=True)):
            if not tokens:
                continue
            job.decoding, first_output = True, -1 if job.scores_prompt else 0
            if job.first_token_at is None:
                job.first_token_at = now
            tokens, finish = job.extend(tokens)
            logprobs = []
            if (alternatives := job.request.logprobs) is not None:
                pairs = zip(self._runner.sampled_logits(index)[first_output:], tokens, strict=False)
                logprobs = [logprobs_of(logits, token, alternatives) for logits, token in pairs]
            if finish and job.request.keeps_slot:
                job.is_finished, job.decoding = True, False
            elif finish:
                self.cancel(job.key)
            times = (job.prompt_seconds * 1e3, (now - job.first_token_at) * 1e3)
            counts = (job.drafted, job.accepted, job.cached)
            updates.append(Update(job.key, tokens, finish, *times, *counts, job.prompt_logprobs + logprobs))
            job.prompt_logprobs = []
        return updates
