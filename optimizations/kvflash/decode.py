"""The KV cache manager of KVFlash, which keeps each request within `kvflash.pool` tokens of the device's cache."""

from bisect import bisect_right
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import accumulate

from luce.codegen.plan import PAGE_TOKENS
from luce.conf.schema import Config
from luce.conf.schema.context import KvFlashPolicy
from luce.engine.images.tokens import outside_image
from luce.engine.prefixes.cache import PrefixCache
from luce.engine.prefixes.tiers import GB
from luce.engine.runtime.library import MAX_TREE_TOKENS
from luce.engine.runtime.runner import Runner, Sequence
from luce.engine.scheduling.kv_manager import KvCacheManager
from luce.engine.scheduling.relevance import Ranking, Rankings
from luce.engine.scheduling.requests import Request
from luce.errors import LuceError
from luce.models.text.tokenizer import Tokenizer
from luce.optimizations.kvflash.host_cache import HostCache
from luce.optimizations.kvflash.residency import Residency
from luce.progress import notice


@dataclass(eq=False)
class _PagedRequest:
    residency: Residency
    question: str
    # The length at which prefill stops to recall the relevant pages. It is None once that is done.
    recall_at: int | None = None
    # Where each page starts in the text that the scorer is ranking.
    page_starts: list[int] | None = None
    # The pages with an image's tokens, which the scorer cannot rank.
    image_pages: list[int] = field(default_factory=list)


class KvFlashManager(KvCacheManager):
    """A text within the pool is managed as usual. A longer one shares only its pinned pages with the prefix cache."""

    def __init__(self, runner: Runner, prefixes: PrefixCache | None, rankings: Rankings | None, config: Config) -> None:
        super().__init__(runner, prefixes)
        settings = config.kvflash
        self._pool = settings.pool
        # Attention sees this many tokens. The rest of the pool is room for a draft tree.
        self._visible = settings.pool - MAX_TREE_TOKENS
        # A quarter of the pool always holds the newest text.
        self._recent_pages = settings.pool // 4 // PAGE_TOKENS
        self.max_chunk_tokens = min(self.max_chunk_tokens, self._recent_pages * PAGE_TOKENS)
        self._question_tokens = config.pflash.question_tokens
        self._rankings = rankings if settings.policy is KvFlashPolicy.relevance else None
        self._tokenizer = Tokenizer(runner.header) if self._rankings and runner.header else None
        self._copier = runner.exit_stack.enter_context(ThreadPoolExecutor(1, "kvflash"))
        self._paged: dict[Sequence, _PagedRequest] = {}
        self.host_cache = HostCache(settings.ram_gb * GB)

    def fits(self, tokens: int) -> bool:
        return super().fits(min(tokens, self._pool))

    def has_room_for(self, tokens: list[int], spare_pages: int) -> bool:
        if len(tokens) <= self._visible:
            return super().has_room_for(tokens, spare_pages)
        return self.runner.pages.has(self.runner.pages_for(self._pool) + spare_pages)

    def resume(self, tokens: list[int], request: Request) -> tuple[Sequence, list[int]]:
        pinned = min(max(1, self.runner.pages_for(request.pinned)), self._pool // 2 // PAGE_TOKENS)
        is_long = len(tokens) > self._visible
        offloaded = self.host_cache.longest_prefix_of(tokens) if is_long else None
        if offloaded:
            sequence, snapshots = self.runner.new_sequence(), list[int]()
        else:
            sequence, snapshots = super().resume(tokens[: pinned * PAGE_TOKENS] if is_long else tokens, request)
        paged = self._paged[sequence] = _PagedRequest(
            Residency(self.runner, sequence, self._copier, pinned), request.question
        )
        if not is_long:
            return sequence, snapshots
        self.runner.reserve(sequence, self._pool)
        if offloaded:
            paged.residency.restore(offloaded)
        question_start = max(0, len(request.prompt) - self._question_tokens) // PAGE_TOKENS * PAGE_TOKENS
        question_start = outside_image(tokens, question_start)
        if self._rankings and request.question and not request.continues:
            paged.recall_at, paged.residency.recalled = max(question_start, sequence.cached), []
        long_snapshots = [
            length for length in (*request.snapshots, question_start) if max(self._visible, sequence.cached) < length
        ]
        return sequence, sorted({*snapshots, *(length for length in long_snapshots if length < len(tokens))})

    def allocate(self, sequence: Sequence, length: int) -> int:
        paged, cached = self._paged[sequence], sequence.cached
        if paged.recall_at == cached:
            self._recall(sequence, paged)
        if paged.recall_at == cached or not paged.residency.is_ready():
            return cached
        length = min(length, paged.recall_at or length, cached + self._recent_pages * PAGE_TOKENS)
        excess = self.runner.pages_for(length - sequence.skipped - self._visible)
        if excess > -self._recent_pages:
            paged.residency.copy_out()
        if excess > 0 and not paged.residency.evict(excess, recent_pages=self._recent_pages):
            return cached
        # The sequence takes back the pages that it has evicted at once, before another request can.
        self.runner.reserve(sequence, sequence.skipped + self._pool if sequence.skipped else length)
        return length

    def max_pass_length(self, sequence: Sequence) -> int:
        """A tree ends where plain decoding would evict a page, so that both give the same text."""
        return sequence.skipped + self._visible

    def snapshot(self, sequence: Sequence) -> None:
        if sequence.skipped:
            self.host_cache.put(self._paged[sequence].residency.offloaded())
        else:
            super().snapshot(sequence)

    def release(self, sequence: Sequence) -> None:
        paged = self._paged.pop(sequence)
        if self._rankings:
            self._rankings.cancel(paged)
        paged.residency.await_copies()
        if sequence.skipped:
            self.host_cache.put(paged.residency.offloaded())
            self.runner.release(sequence)
        else:
            super().release(sequence)

    def _recall(self, sequence: Sequence, paged: _PagedRequest) -> None:
        """Submits the text for ranking. A later call finds the ranking done, and recalls the best pages."""
        assert self._rankings and self._tokenizer
        if not sequence.skipped:
            paged.recall_at = None
        elif paged.page_starts is None:
            starts = range(0, paged.residency.full_pages * PAGE_TOKENS, PAGE_TOKENS)
            pages = [sequence.tokens[start : start + PAGE_TOKENS] for start in starts]
            texts = [self._tokenizer.decode(token for token in page if token >= 0) for page in pages]
            paged.image_pages = [index for index, page in enumerate(pages) if min(page) < 0]
            paged.page_starts = list(accumulate(map(len, texts[:-1]), initial=0))
            self._rankings.submit(paged, "".join(texts), paged.question)
        elif (ranking := self._rankings.done.pop(paged, None)) is not None:
            paged.recall_at = None
            if isinstance(ranking, LuceError):
                notice(f"KVFlash keeps the newest pages for this request: {ranking}.")
            else:
                # The newest images come first, but take no more of the pool than the newest text does.
                images = paged.image_pages[::-1][: self._recent_pages]
                ranked = dict.fromkeys([*images, *_pages_by_rank(ranking, paged.page_starts)])
                paged.residency.recall(list(ranked), recent_pages=self._recent_pages)


def _pages_by_rank(ranking: Ranking, page_starts: list[int]) -> list[int]:
    """Returns the pages, the best first. A page has the rank of the best cell that overlaps it."""
    ends = ((ranking.edges[cell], ranking.edges[cell + 1] - 1) for cell in ranking.order)
    spans = ([bisect_right(page_starts, end) - 1 for end in pair] for pair in ends)
    return list(dict.fromkeys(page for first, last in spans for page in range(first, last + 1)))


def open_kv_manager(
    runner: Runner, prefixes: PrefixCache | None, rankings: Rankings | None, config: Config
) -> KvFlashManager | None:
    return KvFlashManager(runner, prefixes, rankings, config) if config.kvflash.pool else None
