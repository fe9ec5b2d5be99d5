"""PFlash, KVFlash, a quantized cache and speculation, through the real server and engine."""

import random

import pytest

from support.engine import SETTINGS
from support.server import serving
from support.tiny import tiny_model

SYSTEM = {"role": "system", "content": "Keep every word of this. " * 10}


def document(words, seed=0):
    return " ".join(random.Random(seed).choices(["oak", "ash", "elm", "fir.\n"], k=words))


def ask(server, *messages):
    body = {"messages": [SYSTEM, *messages], "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    return server.http.post("/v1/chat/completions", json=body)


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module")
def settings(weights):
    return [f"model={weights.path}", *SETTINGS, "kv.type=q8_0", "draft=lookup", "prefix_cache.disk_gb=0"]


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    model = tiny_model(tmp_path_factory.mktemp("scorer"), "llama", hidden_size=64, ffn=64, head_dim=32)
    return [f"pflash.scorer={model.path}", "pflash.window=1024"]


@pytest.fixture(scope="module")
def compressing(tmp_path_factory, settings, scorer):
    pflash = ["pflash.mode=auto", "pflash.threshold=1000", "kv.context=2560"]
    with serving(tmp_path_factory.mktemp("server"), *settings, *scorer, *pflash) as server:
        yield server


@pytest.mark.slow
def test_a_prompt_beyond_the_context_is_compressed_once_and_its_next_turn_hits_the_cache(compressing):
    first = ask(compressing, user(document(1000))).json()
    kept, timings = first["usage"]["prompt_tokens"], first["timings"]
    assert kept < 2560 < kept + timings["dropped_n"]
    assert timings["prompt_n"] + timings["cache_n"] == kept

    second = ask(compressing, user(document(1000)), first["choices"][0]["message"], user("And then?")).json()
    assert second["timings"]["dropped_n"] == timings["dropped_n"]
    assert second["timings"]["cache_n"] > kept - 32


def test_a_prompt_under_the_threshold_is_not_compressed(compressing):
    assert ask(compressing, user(document(150))).json()["timings"]["dropped_n"] == 0


@pytest.mark.parametrize(
    "messages",
    [[user(document(9000))], [user("Go on."), {"role": "assistant", "content": document(900)}, user("More.")]],
    ids=["too long even so", "not the user's"],
)
def test_what_compression_cannot_fit_overflows(compressing, messages):
    assert ask(compressing, *messages).json()["error"]["code"] == "context_length_exceeded"


def test_a_pool_serves_a_longer_text_and_its_next_turn_resumes(tmp_path, settings, scorer):
    with serving(tmp_path, *settings, *scorer, "kv.context=8192", "kvflash.pool=1024") as server:
        first = ask(server, user(document(1000))).json()
        second = ask(server, user(document(1000)), first["choices"][0]["message"], user("And then?")).json()
        refused = ask(server, user(document(3000))).json()
    assert first["timings"]["prompt_n"] > 2 * 1024 and first["timings"]["dropped_n"] == 0
    assert second["timings"]["prompt_n"] < 100
    assert refused["error"]["code"] == "context_length_exceeded"
