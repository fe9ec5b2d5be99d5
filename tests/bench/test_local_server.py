"""`luce bench streaming` and `luce bench long-prompts`, which each start a real server on a tiny model."""

import json
from types import SimpleNamespace

import psutil
import pytest

from luce.bench import long_prompts
from luce.bench.local_server import local_server
from luce.bench.long_prompts import LongPromptsResult, PeakMemory, long_prompts_report
from luce.bench.streaming import StreamingResult, streaming_report
from luce.bench.swapping import SwappingResult, swapping_report
from luce.errors import LuceError
from support.engine import SETTINGS, tiny_weights
from support.server import eventually


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return [f"model={tiny_weights(tmp_path_factory.mktemp('models')).path}", *SETTINGS, "kv.context=1024"]


@pytest.fixture(autouse=True)
def no_server_is_left_running():
    before = set(psutil.Process().children())
    yield
    assert not set(psutil.Process().children()) - before  # an earlier test's child may end meanwhile


def test_streaming_is_timed_in_the_engine_and_through_http(luce_bench, settings):
    # The user's own address and key are not those of the benchmark's server.
    own = ["bench.users=2", "bench.streaming.reply_tokens=16", "serve.api_key=secret", "serve.port=1"]
    result = StreamingResult.model_validate(json.loads(luce_bench("streaming", *settings, *own, "--json")))
    assert (result.users, result.random_weights) == (2, True)
    assert min(result.engine_tokens_per_second, result.http_tokens_per_second) > 0
    known = result.model_copy(update={"engine_tokens_per_second": 200, "http_tokens_per_second": 150})
    assert streaming_report(known).splitlines()[-1].split() == ["2", "200.0", "150.0", "25.0%"]


@pytest.mark.slow
def test_a_reload_and_an_idle_model_are_timed(luce_bench, settings):
    entry = " ".join([*settings, "name=idle"])
    own = [f"serve.models={entry}", "bench.rounds=1", "bench.reply_tokens=8"]
    result = SwappingResult.model_validate(json.loads(luce_bench("swapping", *settings, *own, "--json")))
    assert (result.idle_model, len(result.reload_seconds)) == ("idle", 1)
    assert min(*result.reload_seconds, result.alone_tokens_per_second, result.beside_tokens_per_second) > 0
    known = result.model_copy(update={"alone_tokens_per_second": 200, "beside_tokens_per_second": 197})
    assert swapping_report(known).endswith(" 1.5%")


def test_each_long_prompt_is_prefilled_whole(luce_bench, settings):
    own = ["bench.long_prompts.tokens=200,700", "bench.long_prompts.reply_tokens=4"]
    result = LongPromptsResult.model_validate(json.loads(luce_bench("long-prompts", *settings, *own, "--json")))
    assert [(each.prompt_tokens, each.prefilled_tokens) for each in result.prompts] == [(200, 200), (700, 700)]
    assert all(each.first_token_seconds > 0 and each.inter_token_ms > 0 for each in result.prompts)
    assert result.planned_bytes > 0
    *_, last = long_prompts_report(result).splitlines()
    assert last.split()[:2] == ["700", "700"]
    assert last.endswith("-")  # the CPU has no memory of its own


def test_a_module_in_the_working_folder_is_not_imported(settings, tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text("raise SystemExit('the wrong module')")
    monkeypatch.chdir(tmp_path)
    with local_server(settings) as server:
        assert server.props["context_length"] == 1024


def test_a_request_that_does_not_fit_the_context_gives_no_figure(settings):
    with local_server(settings) as server:
        with pytest.raises(LuceError, match="refused a timed request"):
            server.complete([100] * 2000, 4)
        with pytest.raises(LuceError, match="no room for a reply"):
            server.complete([100] * 1000, 100)


def test_a_server_that_cannot_start_says_why(capsys, tmp_path):
    with pytest.raises(LuceError, match="did not start"), local_server([f"model={tmp_path}/absent.gguf"]):
        pass
    assert "absent.gguf" in capsys.readouterr().err


def test_the_peak_is_the_largest_drop_in_free_memory(monkeypatch):
    free = [900, 700, 400, 800]

    def device_for(_):
        return SimpleNamespace(unified_memory=False, free_bytes=free.pop(0) if free else 900)

    monkeypatch.setattr(long_prompts, "device_for", device_for)
    with PeakMemory(None) as peak:
        eventually(lambda: not free)
    assert peak.bytes == 500
