"""The adaptive token budget: how many draft tokens a step should verify, for the highest expected throughput."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from operator import itemgetter

# Steps are bucketed by their tokens, with these upper bounds. A GPU's kernels cost the same within a bucket.
BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128)
# The weight of the newest step in an exponential moving average.
EMA_WEIGHT = 0.2
# The same for the calibration, which is a ratio of counts and so needs many more steps.
CALIBRATION_WEIGHT = 0.05
# How fast the estimate of a request returns to its prior, while others get drafts and it gets none.
RECOVERY_RATE = 0.03
# The min weight of the newest step in the relative cost of its kind.
MIN_COST_WEIGHT = 0.04
# A step's time is clipped to within this factor of its prediction, since another program may have delayed it.
MAX_COST_ERROR = 1.5
# A cost is forgotten when this many steps have passed without its kind, so that a wrong one is measured again.
MAX_COST_AGE = 1024

# A kind of step: its bucket of tokens, and how many blocks were drafted for it.
_Kind = tuple[int, int]


class StepCosts:
    """The measured seconds of each kind of step, as a relative cost times one scale that all kinds share.

    The scale follows the context's length and the machine's load, so a kind that has not run lately is not left stale.
    With `per_token`, as on a CPU, a large step is too slow to be tried blindly, so larger buckets are tried in order.
    """

    def __init__(self, *, per_token: bool = False) -> None:
        self._per_token = per_token
        self._scale = 1.0
        self._relative: dict[_Kind, float] = {}
        self._first_sample: dict[_Kind, float] = {}
        self._samples: Counter[_Kind] = Counter()
        self._last_step: dict[_Kind, int] = {}
        self._steps = 0

    def is_measured(self, tokens: int, blocks: int) -> bool:
        return (_bucket_of(tokens), blocks) in self._relative

    def seconds(self, tokens: int, blocks: int) -> float:
        kind = (_bucket_of(tokens), blocks)
        return self._scale * (self._relative.get(kind) or self._optimistic(*kind))

    def seconds_per_token(self, tokens: int, blocks: int) -> float:
        """Returns the marginal cost of a token, within the bucket of `tokens`."""
        bucket = _bucket_of(tokens)
        below = BUCKETS[max(BUCKETS.index(bucket) - 1, 0)]
        return max(0.0, self.seconds(bucket, blocks) - self.seconds(below, blocks)) / max(bucket - below, 1)

    def padding_seconds(self, tokens: int, blocks: int) -> float:
        """Returns what filling the bucket of `tokens` would add."""
        return max(0, _bucket_of(tokens) - tokens) * self.seconds_per_token(tokens, blocks)

    def observe(self, tokens: int, blocks: int, seconds: float) -> None:
        """A kind's cost starts as the faster of its first two steps, since the first also captures a CUDA graph."""
        kind, relative = (_bucket_of(tokens), blocks), seconds / self._scale
        self._samples[kind] += 1
        if kind in self._relative:
            error = min(max(relative / self._relative[kind], 1 / MAX_COST_ERROR), MAX_COST_ERROR)
            self._relative[kind] *= error ** max(MIN_COST_WEIGHT, 1 / self._samples[kind])
            self._scale *= error**EMA_WEIGHT
        elif kind in self._first_sample:
            self._relative[kind] = max(min(relative, self._first_sample.pop(kind)), 1e-9)
        else:
            self._first_sample[kind] = relative
        self._steps += 1
        self._last_step[kind] = self._steps
        if self._steps % MAX_COST_AGE == 0:
            for old in [old for old in self._relative if self._steps - self._last_step[old] >= MAX_COST_AGE]:
                del self._relative[old], self._samples[old]

    def _optimistic(self, bucket: int, blocks: int) -> float:
        """Estimates an unmeasured kind from the smaller ones, low enough that it is tried if it might pay."""
        smaller = {kind: cost for kind, cost in self._relative.items() if kind[0] <= bucket and kind[1] <= blocks}
        cost = max(smaller.values(), default=1e-9)
        if not self._per_token:
            return cost
        largest, count = max(smaller, default=(1, 0))
        if bucket > largest and (below := [size for size, other in smaller if other == count and size < largest]):
            # A CPU's cost is convex in the tokens, so the next bucket adds at least as much as the last one did.
            cost += max(0.0, smaller[largest, count] - smaller[max(below), count])
        return cost * max(1.0, bucket / (2 * largest))


@dataclass
class AcceptanceEstimate:
    """Moving averages of one request's drafts. `probabilities` predicts those of the nodes of its next tree."""

    prior: Sequence[float]
    probabilities: list[float] = field(init=False)
    _predicted: float = 0.0
    _accepted: float = 0.0
    _drafts: int = 0

    def __post_init__(self) -> None:
        self.probabilities = list(self.prior)

    @property
    def calibration(self) -> float:
        """The ratio of the accepted tokens to those that the draft probabilities predicted."""
        return (self._accepted + 1) / (self._predicted + 1)

    def observe(self, probabilities: Sequence[float], nodes: int, accepted: int) -> None:
        """`probabilities` covers all nodes that the drafter found. The first `nodes` of them were verified."""
        self._drafts += 1
        # The first drafts are averaged evenly, and the prior counts as half of one.
        self._approach([*probabilities, *[0.0] * len(self.probabilities)], max(EMA_WEIGHT, 1 / (self._drafts + 0.5)))
        self._predicted += sum(probabilities[:nodes]) - CALIBRATION_WEIGHT * self._predicted
        self._accepted += accepted - CALIBRATION_WEIGHT * self._accepted

    def idle(self) -> None:
        """Records a step in which the request got no draft."""
        self._approach(self.prior, RECOVERY_RATE)
        self._predicted *= 1 - RECOVERY_RATE
        self._accepted *= 1 - RECOVERY_RATE

    def _approach(self, values: Sequence[float], rate: float) -> None:
        self.probabilities = [old + rate * (new - old) for old, new in zip(self.probabilities, values, strict=False)]


def joint_probabilities(drafted: Sequence[float], looked_up: Sequence[float]) -> list[float]:
    """Estimates the node probabilities of a joint tree from those of its two sources, each in descending order.

    The sources often agree, so the weaker one is assumed to add half of what an independent source would.
    """
    joint = [a + b * (1 - a) / 2 if a > b else b + a * (1 - b) / 2 for a, b in zip(drafted, looked_up, strict=False)]
    return [*joint, *drafted[len(joint) :], *looked_up[len(joint) :]]


def split_evenly(proposals: Sequence[Sequence[float]], max_nodes: int) -> list[int]:
    """Returns how many nodes each request verifies, when the requests take turns until `max_nodes` are spent."""
    by_turn = [[-index for index in range(len(proposal))] for proposal in proposals]
    _, owners = _ranked(by_turn)
    return _counts(owners[:max_nodes], len(proposals))


def split_by_throughput(
    proposals: Sequence[Sequence[float]], max_nodes: int, costs: StepCosts, *, blocks: bool, allow_plain: bool = True
) -> tuple[list[int], float]:
    """Returns how many nodes each request verifies, and the expected tokens per second.

    A proposal is its nodes' acceptance probabilities. With `blocks`, each request that gets a node pays for a draft.
    Without `allow_plain`, some node is verified even if plain decoding would be faster.
    """
    requests, (probabilities, owners) = len(proposals), _ranked(proposals)
    max_nodes = min(max_nodes, len(owners))
    expected_tokens = list(accumulate(probabilities, initial=float(requests)))
    first_nodes = sorted(map(owners.index, set(owners))) if blocks else []
    # Only sizes that fill a bucket are worth comparing, and the largest size.
    sizes = [bucket - requests for bucket in BUCKETS if requests < bucket < requests + max_nodes]
    sizes = [0, *sizes, max_nodes] if allow_plain else [*sizes, max_nodes]
    throughputs = [
        expected_tokens[nodes] / costs.seconds(requests + nodes, bisect_left(first_nodes, nodes)) for nodes in sizes
    ]
    best = max(throughputs)
    return _counts(owners[: sizes[throughputs.index(best)]], requests), best


@cache
def _bucket_of(tokens: int) -> int:
    return BUCKETS[min(bisect_left(BUCKETS, tokens), len(BUCKETS) - 1)]


def _ranked(proposals: Sequence[Sequence[float]]) -> tuple[list[float], list[int]]:
    """Returns every node's value, the highest first, and the request of each."""
    if len(proposals) == 1:
        return sorted(proposals[0], reverse=True), [0] * len(proposals[0])
    nodes = [(value, request) for request, proposal in enumerate(proposals) for value in proposal]
    nodes.sort(key=itemgetter(0), reverse=True)
    return [value for value, _ in nodes], [request for _, request in nodes]


def _counts(owners: list[int], requests: int) -> list[int]:
    return [owners.count(request) for request in range(requests)]
