"""Prompt lookup beside a drafter: the one continuation that a request's own text suggests, and its probabilities."""

from bisect import bisect_right
from itertools import accumulate, cycle, islice, takewhile
from operator import mul, neg

from luce.conf.schema.draft import LookupConfig
from luce.engine.speculation.ngram_index import MAX_MATCH, Index, Match
from luce.engine.speculation.trees import NO_CONTINUATION, Continuation

# The prior probability that a match predicts the next token, by the min match length of each bucket.
PRIOR_HIT_RATES = {1: 0.1, 2: 0.25, 3: 0.4, 4: 0.55, 6: 0.7, 8: 0.8, 12: 0.87, 16: 0.92, 32: 0.96, 64: 0.98}
# The prior weighs as much as the observations that contain this many misses.
PRIOR_MISSES = 3
# A bucket's counts are halved at this many misses, so that they follow a reply that changes its nature.
MAX_MISSES = 16
# A continuation ends where the probability of its whole path falls below this.
MIN_PROBABILITY = 0.02
# A match of this length counts as a copy. After an edit, a copy tends to resume close to where it broke off.
COPY_TOKENS = 8
RESUME_DISTANCE = 32

_BUCKET_STARTS = tuple(PRIOR_HIT_RATES)


class HitRates:
    """How often a match has predicted the next token, by the match's length."""

    def __init__(self) -> None:
        self._misses = [float(PRIOR_MISSES)] * len(PRIOR_HIT_RATES)
        self._hits = [PRIOR_MISSES * rate / (1 - rate) for rate in PRIOR_HIT_RATES.values()]

    def probability(self, length: int) -> float:
        bucket = bisect_right(_BUCKET_STARTS, length) - 1
        return self._hits[bucket] / (self._hits[bucket] + self._misses[bucket])

    def probabilities(self, length: int, count: int) -> list[float]:
        """Returns the probabilities for `count` lengths, from `length` up."""
        rates: list[float] = []
        for end, hits, misses in zip((*_BUCKET_STARTS[1:], length + count), self._hits, self._misses, strict=True):
            rates += [hits / (hits + misses)] * (end - length - len(rates))
        return rates[:count]

    def observe(self, length: int, *, hit: bool) -> None:
        bucket = bisect_right(_BUCKET_STARTS, length) - 1
        (self._hits if hit else self._misses)[bucket] += 1
        if self._misses[bucket] >= MAX_MISSES:
            self._hits[bucket] /= 2
            self._misses[bucket] /= 2


class PromptLookup:
    """Follows the best match of one text's suffix. The caller goes on appending to `tokens`.

    The hit rates are learned from the committed tokens, so they improve even in steps that verify no draft.
    """

    def __init__(self, tokens: list[int], config: LookupConfig) -> None:
        self._tokens, self._max_matches = tokens, config.matches
        self._index = Index(tokens, config.min_match)
        self.hit_rates = HitRates()
        # The match of the text's first `_seen` tokens.
        self._match: Match | None = None
        self._seen = len(tokens)
        # The index of the token that the last copy wrongly predicted.
        self._copy_end: int | None = None

    def continuation(self, max_tokens: int) -> Continuation:
        self._follow_new_tokens()
        if not self._match or self._match.length < MAX_MATCH:
            self._match = self._best_match()
        if not self._match:
            return NO_CONTINUATION
        after, length = self._match
        probabilities = self.hit_rates.probabilities(length, max_tokens)
        path_probabilities = list(accumulate(probabilities, mul))
        count = bisect_right(path_probabilities, -MIN_PROBABILITY, key=neg)
        tokens = self._tokens[after : after + count]
        if len(tokens) < count:
            # A match that reaches the end of the text is a repetition, so it wraps around.
            tokens = list(islice(cycle(tokens), count))
        if min(tokens, default=0) < 0:
            # A negative id stands for a given embedding, which cannot be sampled.
            tokens = list(takewhile(lambda token: token >= 0, tokens))
        return Continuation(tokens, probabilities[: len(tokens)])

    def _follow_new_tokens(self) -> None:
        """Extends the match over the tokens that it predicted, and drops it at the first that it did not."""
        new_tokens, self._seen = self._tokens[self._seen :], len(self._tokens)
        if not self._match:
            return
        after, length = self._match
        for token in new_tokens:
            hit = self._tokens[after] == token
            self.hit_rates.observe(length, hit=hit)
            if not hit:
                self._match = None
                if length >= COPY_TOKENS:
                    self._copy_end = after
                return
            after, length = after + 1, length + 1
        self._match = Match(after, length)

    def _best_match(self) -> Match | None:
        """The current match wins a tie."""
        found = [self._with_resume_credit(match) for match in self._index.matches(self._max_matches)]
        return max([self._match, *found] if self._match else found, key=lambda match: match.length, default=None)

    def _with_resume_credit(self, match: Match) -> Match:
        """A match that resumes the last copy is trusted as if it were COPY_TOKENS longer."""
        resumes = self._copy_end is not None and 0 <= match.after - self._copy_end <= RESUME_DISTANCE
        return Match(match.after, match.length + COPY_TOKENS) if resumes else match
