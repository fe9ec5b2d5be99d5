"""Joins the metrics of the served models into one exposition."""

from collections.abc import Iterator, Sequence

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from luce.serve.pool.served import ModelState, ServedModel


def exposition(models: Sequence[ServedModel]) -> bytes:
    """Returns Prometheus's text format. With several models, each of luce's samples has the label `model`."""
    return generate_latest(_PoolCollector(models))


class _PoolCollector(Collector):
    def __init__(self, models: Sequence[ServedModel]) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for served in self._models:
            label = {"model": served.name} if len(self._models) > 1 else {}
            for metric in _metrics_of(served):
                if metric.name.startswith("luce_"):
                    family = families.setdefault(metric.name, Metric(metric.name, metric.documentation, metric.type))
                    family.samples += [sample._replace(labels=label | sample.labels) for sample in metric.samples]
                else:  # the process's own metrics are the same for every model
                    families.setdefault(metric.name, metric)
        yield from families.values()


def _metrics_of(served: ServedModel) -> Iterator[Metric]:
    yield from served.service.metrics.registry.collect()
    yield GaugeMetricFamily("luce_model_loaded", "1 while the model is loaded", int(served.state is ModelState.LOADED))
    yield CounterMetricFamily("luce_model_loads", "Loads of the model, not counting restarts", served.loads)
