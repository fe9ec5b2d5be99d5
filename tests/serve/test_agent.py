"""An agent's conversation through the real server and engine: grammars, speculation and the prefix cache at once."""

import json
from itertools import pairwise

import jsonschema
import pytest

from support.agent import READ, Agent, agent_weights
from support.chat_formats import GPT_OSS, MINISTRAL
from support.engine import SETTINGS
from support.server import eventually, metrics_of, serving

COLD = [f"prefix_cache.{tier}_gb=0" for tier in ("device", "ram", "disk")]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    weights = agent_weights(tmp_path_factory.getbasetemp())
    return [f"model={weights.path}", *SETTINGS, "kv.context=8192", "serve.max_running=2", "draft=lookup"]


def content_of(reply):
    message = reply["choices"][0]["message"]
    arguments = [call["function"]["arguments"] for call in message.get("tool_calls", [])]
    return message["reasoning_content"], message["content"], arguments


@pytest.mark.slow
def test_ten_turns_prefill_only_what_is_new_across_a_restart_and_equal_a_cold_servers(tmp_path, settings):
    agent, replies = Agent(), []
    for turns in (7, 3):
        with serving(tmp_path, *settings, "ddtree.adaptive=false") as server:
            for _ in range(turns):
                replies.append(agent.turn(server.http))
                agent.ask_for_a_title(server.http)
            server.process.terminate()
            assert server.process.wait(30) == 0
    for before, reply in pairwise(replies):
        usage, timings = reply["usage"], reply["timings"]
        assert (
            usage["prompt_tokens_details"]["cached_tokens"] == timings["cache_n"] == before["usage"]["total_tokens"] - 1
        )
        # The continuation also prefills the forced tokens, and the token before them.
        forced = usage["completion_tokens"] - timings["predicted_n"]
        assert timings["prompt_n"] == usage["prompt_tokens"] - timings["cache_n"] + forced + 1
    for _, content, arguments in map(content_of, replies):
        jsonschema.validate(json.loads(content or arguments[0]), READ)
    assert sum(reply["timings"]["draft_n_accepted"] for reply in replies) > 0

    agent = Agent()
    with serving(tmp_path, *settings, "ddtree.budget=0", *COLD) as server:
        cold = [agent.turn(server.http) for _ in replies]
    assert list(map(content_of, cold)) == list(map(content_of, replies))
    assert not any(reply["timings"]["cache_n"] for reply in cold)


@pytest.mark.slow
@pytest.mark.parametrize("template", [GPT_OSS, MINISTRAL])
def test_control_tags_are_sampled_under_a_grammar_and_a_recurrent_state_resumes(tmp_path, settings, template):
    agent, model = Agent(), f"model={agent_weights(tmp_path, template).path}"
    with serving(tmp_path, model, *settings[1:], "ddtree.adaptive=false") as server:
        replies = [agent.turn(server.http) for _ in range(4)]
    for _, content, arguments in map(content_of, replies):
        jsonschema.validate(json.loads(content or arguments[0]), READ)
    cached = [reply["timings"]["cache_n"] for reply in replies]
    totals = [reply["usage"]["total_tokens"] for reply in replies]
    # These replies end with their call. The engine may have run its last token by then, to sample the stop token.
    assert totals[0] - cached[1] in (0, 1) and totals[1] - cached[2] in (0, 1)
    # Harmony drops the reasoning of a finished turn, so the next question resumes at the question before it.
    first_prompt = replies[0]["usage"]["prompt_tokens"]
    assert first_prompt - 32 < cached[3] < first_prompt if template == GPT_OSS else cached[3] == totals[2] - 1


@pytest.mark.slow
def test_what_was_saved_while_idle_outlives_a_killed_engine(tmp_path, settings):
    agent = Agent()
    with serving(tmp_path, *settings, "prefix_cache.idle_seconds=0.1") as server:
        first = agent.turn(server.http)
        eventually(lambda: metrics_of(server).get('luce_prefix_cache_bytes{tier="disk"}'))
        server.engine().kill()
        eventually(lambda: metrics_of(server)["luce_engine_restarts_total"] and metrics_of(server)["luce_ready"])
        assert agent.turn(server.http)["timings"]["cache_n"] == first["usage"]["total_tokens"] - 1
