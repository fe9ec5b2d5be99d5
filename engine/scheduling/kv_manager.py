"""Allocates a request's KV pages while it runs. An optimization may supply its own, through `open_kv_manager`."""

from luce.engine.prefixes.cache import PrefixCache
from luce.engine.runtime.runner import Runner, Sequence
from luce.engine.scheduling.requests import Request


class KvCacheManager:
    """Keeps every page on the device, and reuses whatever prefix of a prompt the prefix cache holds."""

    def __init__(self, runner: Runner, prefixes: PrefixCache | None = None) -> None:
        self.runner, self.prefixes = runner, prefixes
        # The longest chunk that `allocate` grants whole.
        self.max_chunk_tokens = runner.manifest.limits.tokens

    def fits(self, tokens: int) -> bool:
        """Returns whether a sequence of this length could run if it had the KV cache to itself."""
        return self.runner.pages_for(tokens) <= self.runner.pages.size

    def has_room_for(self, tokens: list[int], spare_pages: int) -> bool:
        """Returns whether the tokens can be admitted now, with `spare_pages` left over."""
        if self.prefixes:
            return self.prefixes.has_room_for(tokens, spare_pages)
        return self.runner.pages.has(self.runner.pages_for(len(tokens)) + spare_pages)

    def resume(self, tokens: list[int], request: Request) -> tuple[Sequence, list[int]]:
        """Returns a sequence with the cached prefix and with pages for the rest, and the lengths to `snapshot` at."""
        if self.prefixes:
            sequence, snapshots = self.prefixes.resume(tokens, request.snapshots)
        else:
            sequence, snapshots = self.runner.new_sequence(), []
        self.runner.reserve(sequence, len(tokens))
        return sequence, snapshots

    def allocate(self, sequence: Sequence, length: int) -> int:
        """Prepares the sequence to grow to `length`, and returns how far it may grow now. May raise PoolExhausted."""
        self.runner.reserve(sequence, length)
        return length

    def max_pass_length(self, sequence: Sequence) -> int | None:
        """Returns the length beyond which the sequence's tokens would attend to other pages than now, if any."""
        return None

    def snapshot(self, sequence: Sequence) -> None:
        """Caches the sequence at its present length, for later prompts."""
        if self.prefixes:
            self.prefixes.snapshot(sequence)

    def release(self, sequence: Sequence) -> None:
        (self.prefixes or self.runner).release(sequence)

    def discard(self, sequence: Sequence) -> None:
        """Releases a sequence whose state an unfinished pass has spoiled. Emptied, it leaves nothing to cache."""
        sequence.tokens.clear()
        sequence.skipped = 0
        self.release(sequence)
