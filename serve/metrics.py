"""The server's counters, for Prometheus and the status page. Reading them never waits for the engine."""

from time import perf_counter

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from luce.serve.events import Timings

# Each counter's name and help, and the field of Timings that it adds up.
_TOTALS = {
    "prompt_tokens": ("Prompt tokens that the engine read", "prompt_n"),
    "cached_tokens": ("Prompt tokens that it did not have to read", "cache_n"),
    "generated_tokens": ("Tokens drawn", "predicted_n"),
    "drafted_tokens": ("Tokens that a drafter proposed", "draft_n"),
    "accepted_tokens": ("Drafted tokens that were kept", "draft_n_accepted"),
    "prefill_seconds": ("Time spent reading prompts, summed over requests", "prompt_ms"),
    "decode_seconds": ("Time spent drawing tokens, summed over requests", "predicted_ms"),
}
_FIRST_TOKEN_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.totals = {
            field: Counter(f"luce_{name}", about, registry=registry) for name, (about, field) in _TOTALS.items()
        }
        self.replies = Counter("luce_replies", "Replies, by how they ended", ["ending"], registry=registry)
        self.refusals = Counter("luce_refusals", "Error responses, by status", ["status"], registry=registry)
        self.restarts = Counter("luce_engine_restarts", "Times the engine's process was replaced", registry=registry)
        self.memory = Gauge("luce_memory_bytes", "The device memory that was planned", ["part"], registry=registry)
        self.first_token = Histogram(
            "luce_first_token_seconds", "From a request's submission", buckets=_FIRST_TOKEN_BUCKETS, registry=registry
        )

    def gauge(self, name: str, about: str) -> Gauge:
        return Gauge(f"luce_{name}", about, registry=self.registry)


class Meter:
    """Adds one reply's work to the counters while it is being done, so that rates are live."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._started = perf_counter()
        self._counted = Timings()
        self._is_finished = False

    def advance(self, timings: Timings) -> None:
        if not self._counted.predicted_n:
            self._metrics.first_token.observe(perf_counter() - self._started)
        for field, counter in self._metrics.totals.items():
            if (more := getattr(timings, field) - getattr(self._counted, field)) > 0:
                counter.inc(more / 1e3 if field.endswith("_ms") else more)
        self._counted = timings

    def finish(self, outcome: str) -> None:
        if not self._is_finished:
            self._is_finished = True
            self._metrics.replies.labels(outcome).inc()
