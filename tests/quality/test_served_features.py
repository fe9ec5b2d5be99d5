"""Runs every feature at once through HTTP, for eight users of one model and two of a second.

Both models have DDTree, quantized KV, PFlash and the prefix cache, and are split by layers. The first has a tuned
profile, and at least one reads images. On the CPU the weights are real, and on a GPU the first has the 27B's shapes.
"""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise
from random import Random
from types import SimpleNamespace

import pytest

from luce.bench.prose import THINGS, sentences
from luce.conf.export import dotted
from luce.conf.schema.context import KvConfig
from luce.models.families import network_of
from luce.models.sources.resolve import header_for
from luce.pipeline import plan_manifest
from luce.tune.profiles.record import profile_path, read_profile
from luce.tune.profiles.resolve import resolve_config
from support.dialects import CHAT
from support.images import content, image_file
from support.oracles_vision import Question
from support.server import LUCE, metrics_of, serving

pytestmark = pytest.mark.slow

FIRST, SECOND = "first", "second"
MODEL_OF_USER = [FIRST] * 8 + [SECOND] * 2
USERS, TURNS = range(len(MODEL_OF_USER)), 3
# The approximate lengths of the users' stories. Only the long ones reach `pflash.threshold`.
SHORT_TOKENS, LONG_TOKENS = 60, 700
# A prompt ends with the assistant's prefix, and a recurrent model's last snapshot may be a little before that.
MAX_UNCACHED_TOKENS = 48
COLOURS = ("red", "blue")
FEATURES = {
    "ddtree.adaptive": "false",
    "kv.type": "q8_0",
    "pflash.mode": "auto",
    "pflash.threshold": "600",
    "pflash.min_tokens": "400",
    "pflash.question_tokens": "64",
    "prefix_cache.ram_gb": "16.0",
    "prefix_cache.disk_gb": "0.0",
}
SHORT_TUNE = {"profile": "together", "tune.trials": "1", "tune.serving_share": "0", "tune.repeats": "2"}
PLAIN = {"draft": "none", "split.devices": "[]", "prefix_cache.device_gb": "0", "prefix_cache.ram_gb": "0"}


@dataclass(frozen=True)
class Scenario:
    # The settings of both models, and then those of each.
    shared: dict
    first: dict
    second: dict
    users_with_images: tuple
    # The length of the replies in each turn. The last is long enough for all of the first model's users to overlap.
    reply_tokens: tuple
    has_real_weights: bool


ON_CPU = Scenario(
    shared={"hardware": "cpu", "split.devices": "cpu,cpu", "kv.context": "8192"},
    first={"model": "smollm2-135m", "draft": "smollm2-135m-dflash"},
    second={"model": "smolvlm-256m", "draft": "lookup", "images.max_tokens": "64"},
    users_with_images=(8, 9),
    reply_tokens=(16, 16, 80),
    has_real_weights=True,
)
ON_GPU = Scenario(
    shared={"model.synthetic": "true", "split.devices": "cuda:0,cuda:0", "kv.context": "32768"},
    first={"model": "qwen3.6-27b", "draft": "qwen3.6-27b-dflash", "model.projector": "synthetic"},
    second={"model": "qwen3.5-0.8b", "model.quant": "Q4_K_M", "model.shapes.mtp": "true", "draft": "mtp"},
    users_with_images=(0, 1, 6, 7),
    reply_tokens=(64, 64, 256),
    has_real_weights=False,
)


@pytest.fixture(scope="module", params=[ON_CPU, pytest.param(ON_GPU, marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
def scenario(request):
    return request.param


on_cpu = pytest.mark.parametrize("scenario", [ON_CPU], ids=["cpu"], indirect=True, scope="module")


@dataclass
class Reply:
    text: str = ""
    finish: str | None = None
    timings: dict | None = None
    is_done: bool = False
    # The number of its model's requests that were decoding when this reply's text began.
    running: float = 0

    def is_complete(self, tokens):
        return self.is_done and self.finish == "length" and self.timings["predicted_n"] == tokens and bool(self.text)

    @property
    def prompt_tokens(self):
        return self.timings["cache_n"] + self.timings["prompt_n"]


def as_overrides(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def as_text(value):
    return ",".join(value) if isinstance(value, list) else str(value).lower()


def server_overrides(first, second):
    entry = [second["model"], f"name={SECOND}", *as_overrides({key: second[key] for key in second if key != "model"})]
    return [*as_overrides(first), f"model.name={FIRST}", f"serve.models={json.dumps([' '.join(entry)])}"]


def is_long(user):
    return user % 2 == 1


def ask(server, messages, user, tokens):
    """Half of the first model's users sample with a seed, and all others are greedy."""
    model = MODEL_OF_USER[user]
    sampling = {"temperature": 0.8, "seed": user} if 4 <= user < 8 else {"temperature": 0}
    body = {"model": model, "messages": messages, "max_tokens": tokens, **sampling}
    body |= {"ignore_eos": True, "stream": True}
    reply = Reply()
    with server.http.stream("POST", "/v1/chat/completions", json=body, timeout=600) as response:
        assert response.is_success, response.read()
        for data in (line.removeprefix("data: ") for line in response.iter_lines() if line.startswith("data: ")):
            reply.is_done = data == "[DONE]"
            if not reply.is_done:
                frame = json.loads(data)
                assert "error" not in frame, data
                [choice] = frame["choices"]
                reply.text += choice["delta"].get("content") or ""
                reply.finish, reply.timings = choice["finish_reason"], frame.get("timings")
                if reply.text and not reply.running:
                    reply.running = metrics_of(server, model)["luce_requests_running"]
    return reply


def opening(scenario, user, story, question):
    """An image follows the story, so PFlash moves it when it shortens the text."""
    if user not in scenario.users_with_images:
        return f"{story}\n\n{question}"
    [image] = Question(((640, 480, "ellipse", COLOURS[user % 2], ""),), question).images()
    return content(CHAT, story, image_file(image), "What color is the circle in the image?")


def converse(server, scenario, user, await_turn=lambda: None):
    rng, replies = Random(user), []
    story = " ".join(sentences(rng, LONG_TOKENS if is_long(user) else SHORT_TOKENS))
    messages = [{"role": "system", "content": "You answer questions about a story, in whole sentences."}]
    for turn, thing in enumerate(rng.sample(THINGS, TURNS)):
        question = f"What happened to the {thing}? Explain it at length."
        messages.append({"role": "user", "content": question if turn else opening(scenario, user, story, question)})
        await_turn()
        replies.append(ask(server, messages, user, scenario.reply_tokens[turn]))
        messages.append({"role": "assistant", "content": replies[-1].text})
    return replies


def converse_together(server, scenario):
    turn = threading.Barrier(len(USERS))

    def one(user):
        try:
            return converse(server, scenario, user, turn.wait)
        except threading.BrokenBarrierError:
            return []  # another user has the error to raise
        except BaseException:
            turn.abort()
            raise

    with ThreadPoolExecutor(len(USERS)) as pool:
        return list(pool.map(one, USERS))


@pytest.fixture(scope="module")
def tuned(scenario):
    """Tunes the first model briefly. Returns each model's settings, and the values that must come from the profile."""
    settings = scenario.shared | scenario.first | FEATURES
    subprocess.run([*LUCE, "tune", *as_overrides(SHORT_TUNE | settings)], check=True)
    values = read_profile(profile_path(SHORT_TUNE["profile"]))[0].values
    first = {key: text for key, text in settings.items() if as_text(values.get(key)) != text}
    first["profile"] = SHORT_TUNE["profile"]
    return SimpleNamespace(
        first=first,
        second=scenario.shared | scenario.second | FEATURES,
        profile_values={key: as_text(value) for key, value in values.items() if key not in first},
    )


@pytest.fixture(scope="module")
def served(scenario, tuned, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server"), *server_overrides(tuned.first, tuned.second)) as server:
        try:
            talks = converse_together(server, scenario)
            return SimpleNamespace(
                talks=talks,
                replies=[reply for talk in talks for reply in talk],
                states=server.http.get("/health").json()["models"],
                props={model: server.http.get("/props", params={"model": model}).json() for model in (FIRST, SECOND)},
                metrics={model: metrics_of(server, model) for model in (FIRST, SECOND)},
            )
        finally:
            print(server.log.read_text())  # pytest shows it after a failure


def test_the_profile_is_in_force(tuned, served):
    settings = dotted(served.props[FIRST]["settings"])
    assert served.props[FIRST]["profile"] == SHORT_TUNE["profile"]
    assert tuned.profile_values
    assert {key: as_text(settings[key]) for key in tuned.profile_values} == tuned.profile_values


@pytest.mark.parametrize("model", [FIRST, SECOND])
def test_each_model_is_split_and_has_quantized_kv(tuned, served, model, session_home, monkeypatch):
    monkeypatch.setenv("LUCE_HOME", str(session_home))  # it holds the profile
    props, config = served.props[model], resolve_config(as_overrides(getattr(tuned, model)))
    assert [layers > 0 for layers in props["settings"]["split"]["layers"]] == [True, True]
    f16 = plan_manifest(network_of(header_for(config.model)), replace(config, kv=KvConfig(context=config.kv.context)))
    assert props["build"]["sizes"]["kv_page"] < f16.sizes.kv_page


def test_eight_users_decode_at_once_and_every_reply_is_complete(scenario, served):
    for talk in served.talks:
        assert list(map(Reply.is_complete, talk, scenario.reply_tokens)) == [True] * TURNS
    assert max(reply.running for reply in served.replies) == MODEL_OF_USER.count(FIRST)
    assert served.states == {FIRST: "loaded", SECOND: "loaded"}
    assert [each["luce_engine_restarts_total"] for each in served.metrics.values()] == [0, 0]


@pytest.mark.parametrize("model", [FIRST, SECOND])
def test_draft_trees_are_verified(scenario, served, model):
    timings = [reply.timings for user in USERS if MODEL_OF_USER[user] == model for reply in served.talks[user]]
    drafted, accepted = (sum(each[key] for each in timings) for key in ("draft_n", "draft_n_accepted"))
    assert accepted < drafted
    assert accepted or not scenario.has_real_weights


def test_pflash_compresses_exactly_the_long_prompts(served):
    for user, talk in enumerate(served.talks):
        assert [bool(reply.timings["dropped_n"]) for reply in talk] == [is_long(user)] * TURNS


def test_every_later_turn_hits_the_prefix_cache(served):
    for talk in served.talks:
        for earlier, later in pairwise(talk):
            assert earlier.prompt_tokens - later.timings["cache_n"] <= MAX_UNCACHED_TOKENS


@on_cpu
def test_the_images_are_read(scenario, served):
    for user in scenario.users_with_images:
        assert [colour for colour in COLOURS if colour in served.talks[user][0].text.lower()] == [COLOURS[user % 2]]


@on_cpu
def test_the_texts_are_those_of_plain_decoding_alone(scenario, tuned, served, session_home, monkeypatch, tmp_path):
    """The other server has no drafter, prefix cache or split. On a GPU, a prompt's rounding depends on its batch."""
    monkeypatch.setenv("LUCE_HOME", str(session_home))  # it holds the profile
    with serving(tmp_path, *server_overrides(tuned.first | PLAIN, tuned.second | PLAIN)) as server:
        alone = [reply.text for user in USERS for reply in converse(server, scenario, user)]
    assert [reply.text for reply in served.replies] == alone
