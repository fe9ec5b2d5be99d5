"""The Prometheus metrics, under their present names and under the released ones."""

import pytest

from luce.engine.ipc.messages import Report
from luce.engine.prefixes.cache import CacheReport
from support.chat_formats import xml_call
from support.dialects import CHAT, TOOLS
from support.scripted import scripted_server
from support.server import metrics_of


@pytest.fixture(scope="module")
def metrics():
    with scripted_server() as server:
        server.engine.report = Report(pages_in_use=3, prefixes=CacheReport({"ram": 5}, 7, {"new": 2}))
        server.engine.says("Hello.", "Hello.", "Hello.", "</think>" + xml_call("date"))
        for fields in ({}, {"stop": "l"}, {"max_tokens": 2}, {"tools": TOOLS}):
            CHAT.ask(server, **fields)
        server.post(CHAT.route, {})
        return metrics_of(server)


@pytest.mark.parametrize(
    ("name", "released_name", "value"),
    [
        ('requests_finished_total{finish_reason="stop"}', 'replies_total{ending="turn"}', 1),
        ('requests_finished_total{finish_reason="stop_sequence"}', 'replies_total{ending="stop_string"}', 1),
        ('requests_finished_total{finish_reason="length"}', 'replies_total{ending="length"}', 1),
        ('requests_finished_total{finish_reason="tool_calls"}', 'replies_total{ending="calls"}', 1),
        ('request_errors_total{status="400"}', 'refusals_total{status="400"}', 1),
        ("time_to_first_token_seconds_count", "first_token_seconds_count", 4),
        ('time_to_first_token_seconds_bucket{le="+Inf"}', 'first_token_seconds_bucket{le="+Inf"}', 4),
        ("kv_pages_in_use", "pages_in_use", 3),
        ('prefix_cache_bytes{tier="ram"}', 'prefix_bytes{place="ram"}', 5),
        ("prefix_cache_evictions_total", "prefix_evictions_total", 7),
        ('prefix_cache_misses_total{reason="new"}', 'prefix_misses_total{reason="new"}', 2),
    ],
)
def test_a_renamed_metric_is_served_under_both_names(metrics, name, released_name, value):
    assert metrics[f"luce_{name}"] == metrics[f"luce_{released_name}"] == value
