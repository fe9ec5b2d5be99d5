"""How the histories that agents send are rendered and tokenized."""

import json

import pytest

from luce.serve.chat import replay
from luce.serve.chat.replay import ReplayCache
from support.chat_formats import json_call, xml_call
from support.dialects import CHAT, HELLO, MESSAGES, RESPONSES, TOOLS, frames
from support.scripted import END_OF_TURN, scripted_model

ARGUMENTS = {"text": "a", "exact": True}
BILLING = "x-anthropic-billing-header: cc_version=2.1.{0}; cc_entrypoint=cli; cch={0};"


def message(role, content, **more):
    return {"role": role, "content": content, **more}


def step(dialect, result="found", *, arguments=ARGUMENTS, reasoning=""):
    """Returns an assistant's call and its result, in the dialect's format."""
    if dialect is MESSAGES:
        thinking = {"type": "thinking", "thinking": reasoning, "signature": "x"}
        call = {"type": "tool_use", "id": "c", "name": "grep", "input": arguments}
        answer = {"type": "tool_result", "tool_use_id": "c", "content": result, "cache_control": {"type": "ephemeral"}}
        return [message("assistant", [thinking, call]), message("user", [answer])]
    function = {"name": "grep", "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)}
    if dialect is RESPONSES:
        return [
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": reasoning}]},
            {"type": "function_call", "id": "fc", "call_id": "c", **function},
            {"type": "function_call_output", "call_id": "c", "output": result},
        ]
    calling = {"role": "assistant", "reasoning": reasoning, "tool_calls": [{"id": "c", "function": function}]}
    return [calling, message("tool", result, tool_call_id="c")]


def prompt(api, dialect, history, **fields):
    dialect.ask(api, **{"tools": TOOLS, dialect.history: history} | fields)
    return api.engine.prompts[-1]


def test_one_conversation_is_one_prompt_in_every_dialect(api):
    prompts = {
        prompt(api, dialect, [message("system", "Be brief."), *HELLO, *step(dialect, reasoning="Hm.")])
        for dialect in (CHAT, RESPONSES, MESSAGES)
    }
    [text] = prompts
    call = xml_call("grep", text="a", exact="True")
    assert f"<think>\nHm.\n</think>\n\n{call}<|im_end|>\n<|im_start|>user\n<tool_response>\nfound\n" in text


def test_count_tokens_counts_the_real_prompt_without_the_engine(api):
    body = MESSAGES.body(tools=TOOLS, system="Be brief.", messages=[*HELLO, *step(MESSAGES)])
    usage = api.post(MESSAGES.route, body).json()["usage"]
    api.engine.why_down = "the model is loading"
    counted = api.post("/v1/messages/count_tokens?beta=true", body).json()
    inputs = [usage[key] for key in ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")]
    assert counted == {"input_tokens": sum(inputs)} == {"input_tokens": len(api.engine.requests[0].prompt)}


def test_responses_count_their_input_too(api):
    body = RESPONSES.body(tools=TOOLS, instructions="Be brief.")
    counted = api.post("/v1/responses/input_tokens", body).json()
    assert not api.engine.requests
    usage = api.post(RESPONSES.route, body).json()["usage"]
    assert counted == {"object": "response.input_tokens", "input_tokens": usage["input_tokens"]}


def test_consecutive_turns_of_one_role_are_merged_in_messages(api):
    turns = [message("user", "One."), message("user", "Two."), message("assistant", "It"), message("assistant", " is")]
    text = prompt(api, MESSAGES, turns)
    assert text.endswith("user\nOne.\n\nTwo.<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\nIt is")


def test_documents_and_search_results_are_rendered_with_their_titles(api):
    parts = [{"type": "text", "text": "Owls hoot."}]
    blocks = [
        {"type": "document", "title": "A", "context": "Old.", "source": {"type": "text", "data": "Cats purr."}},
        {"type": "document", "title": None, "source": {"type": "content", "content": parts}},
        {"type": "search_result", "title": "B", "source": "birds.txt", "content": parts},
    ]
    text = prompt(api, MESSAGES, [message("user", blocks)])
    assert "A\nOld.\nCats purr.\n\nOwls hoot.\n\nB\nbirds.txt\nOwls hoot." in text


def test_omitted_reasoning_is_not_shown_and_still_comes_back(api, stream):
    api.engine.says(f"Hm, é.\n</think>\n\n{xml_call('grep', **ARGUMENTS)}")
    body = MESSAGES.body(tools=TOOLS, stream=stream, thinking={"type": "adaptive", "display": "omitted"})
    response = api.post(MESSAGES.route, body)
    thinking, _ = (MESSAGES.fold(frames(response)) if stream else response.json())["content"]
    assert thinking["thinking"] == "" and "Hm," not in response.text
    api.use("Qwen3.5-4B")
    calling, result = step(MESSAGES)
    calling["content"][0] = thinking
    assert "<think>\nHm, é.\n</think>" in prompt(api, MESSAGES, [*HELLO, calling, result])


def test_a_refusal_and_fields_that_are_null_come_back(api):
    assert "I cannot." in prompt(api, CHAT, [*HELLO, message("assistant", None, refusal="I cannot."), *HELLO])
    *calling, result = step(RESPONSES)
    assert "found" in prompt(api, RESPONSES, [*HELLO, *calling, result | dict.fromkeys(("id", "name", "namespace"))])


def test_an_update_among_the_items_changes_the_effort_and_the_format(api):
    updates = [{"reasoning": {"effort": "none"}}, {"text": {"format": {"type": "json_object"}}}]
    items = [*({"type": "configuration_update"} | update for update in updates), *HELLO]
    assert prompt(api, RESPONSES, items, reasoning={"effort": "high"}).endswith("</think>\n\n")
    assert api.engine.requests[0].grammar


def test_a_system_message_may_set_the_effort_or_last_for_one_turn(api):
    history = [*HELLO, message("system", "Hurry.", clear_at="next_user_message"), message("system", "Be kind.")]
    assert "Hurry." in prompt(api, MESSAGES, history)
    history += [message("assistant", "Hi."), {"role": "system", "output_config": {"effort": "low"}}, *HELLO]
    text = prompt(api, MESSAGES, history, tools=None)
    assert "Hurry." not in text and "Be kind." in text and text.endswith("<think>\n")
    assert api.engine.requests[-1].pause.after == api.config.model.thinking.effort.low


def test_a_failed_result_and_a_summary_of_earlier_turns_reach_the_model(api):
    calling, results = step(MESSAGES, "no such file")
    results["content"][0]["status"] = "failed"
    summary = message("assistant", [{"type": "compaction", "content": "They spoke of owls."}])
    text = prompt(api, MESSAGES, [summary, *HELLO, calling, results])
    assert "Error: no such file" in text and "They spoke of owls." in text


def test_a_tool_that_a_message_defines_is_offered_with_its_examples(api):
    tool = MESSAGES.tool("owl", TOOLS["grep"]) | {"description": "Hoots.", "input_examples": [{"limit": 77}]}
    addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}}
    api.engine.says("</think>" + xml_call("owl", text="12"))
    assert MESSAGES.ask(api, tools=TOOLS, messages=[*HELLO, message("system", [addition])]).calls == [
        ("owl", {"text": "12"})
    ]
    assert all(words in api.engine.prompts[0] for words in ("Hoots.", "77", "The tool owl can now be used."))


def test_the_billing_line_changes_nothing(api, dialect):
    systems = ["Be brief.", BILLING.format(1) + "\nBe brief.", BILLING.format(2) + "Be brief."]
    systems.append([{"type": "text", "text": text} for text in (BILLING.format(3), "Be brief.")])
    prompts = {prompt(api, dialect, [message("system", system), *HELLO]) for system in systems}
    assert prompts == {prompt(api, MESSAGES, HELLO, system=systems[-1])}


@pytest.mark.parametrize("template", ["Qwen3.5-4B", "Qwen-Qwen3-0.6B"])
def test_reminders_keep_their_position_and_keep_the_reasoning(api, dialect, template):
    api.service.model = scripted_model(template, api.config)
    history, previous = [message("system", "Be brief."), *HELLO], ""
    for left in ("900 left", "800 left", "700 left"):
        history += [*step(dialect, reasoning="Hm."), message("system", left)]
        text = prompt(api, dialect, history)
        assert text.startswith(previous) and text.index(left) > text.rindex("found")
        previous = text


def test_a_reminder_beside_results_is_not_a_user_message(api):
    calling, results = step(MESSAGES, reasoning="Hm.")
    for words, keeps_reasoning in (("<system-reminder>Hurry.</system-reminder>", True), ("Stop.", False)):
        beside = message("user", [*results["content"], {"type": "text", "text": words}])
        text = prompt(api, MESSAGES, [*HELLO, calling, beside])
        assert words in text and ("Hm." in text) == keeps_reasoning


def test_codexs_opening_becomes_one_system_message(api):
    items = [
        message("developer", [{"type": "input_text", "text": "Two."}]),
        *HELLO,
        *HELLO,
        message("developer", "Three."),
    ]
    text = prompt(api, RESPONSES, items, instructions="One.", tools=None)
    assert text.startswith("<|im_start|>system\nOne.\n\nTwo.<|im_end|>") and "Hello\n\nThree." in text


def test_a_conversation_with_no_question_is_answered(api, dialect):
    assert "found" in prompt(api, dialect, [message("system", "Be brief."), *step(dialect)])


@pytest.mark.parametrize("template", ["Qwen3.5-4B", "Qwen-Qwen3-0.6B"])
@pytest.mark.parametrize("arguments", ['{"text": "rm /tm', "[1]", "{,}"])
@pytest.mark.parametrize("dialect", [CHAT, RESPONSES])
def test_arguments_that_are_not_an_object_are_shown_as_they_are(api, dialect, template, arguments):
    api.service.model = scripted_model(template, api.config)
    assert arguments in prompt(api, dialect, [*HELLO, *step(dialect, arguments=arguments)])


def test_invalid_arguments_from_the_model_reach_the_client_and_come_back(api):
    api.service.model = scripted_model("Qwen-Qwen3-0.6B", api.config)
    api.engine.says('<tool_call>\n{"name": "grep", "arguments": {"limit": 1,}}\n</tool_call>')
    [(_, arguments)] = MESSAGES.ask(api, tools=TOOLS).calls
    assert arguments == {"INVALID_JSON": '{"limit": 1,}'}
    assert '"arguments": {"limit": 1,}}' in prompt(api, MESSAGES, [*HELLO * 2, *step(MESSAGES, arguments=arguments)])


def test_an_image_in_the_history_becomes_a_note(api, dialect):
    image = [{"type": "image", "source": {"type": "base64", "data": "AAAA"}}]
    text = prompt(api, dialect, [message("user", image), *step(dialect, image)])
    assert text.count("[image left out") == 2 and "AAAA" not in text


def test_reasoning_may_come_back_inside_the_content(api):
    api.service.model = scripted_model("preserving", api.config)
    forms = [
        message("assistant", "<think>\nHm.\n</think>\n\nHi."),
        message("assistant", "Hi.", reasoning_content="Hm."),
    ]
    assert len({prompt(api, CHAT, [*HELLO, form, *HELLO]) for form in forms}) == 1
    assert "Close with </think>." in prompt(api, CHAT, [*HELLO, message("assistant", "Close with </think>."), *HELLO])


@pytest.mark.parametrize(("dialect", "fields"), [(MESSAGES, {}), (CHAT, {"continue_final_message": True})])
def test_a_last_message_of_the_assistants_is_continued(api, dialect, fields):
    text = prompt(api, dialect, [*HELLO, message("assistant", "It is")], **fields)
    assert text.endswith("<|im_start|>assistant\n<think>\n\n</think>\n\nIt is")


def test_a_control_tokens_text_stays_text(api, dialect):
    def tokens(text):
        history = [
            message("system", text),
            message("user", text),
            *step(dialect, text, arguments={text: text}, reasoning=text),
        ]
        history += [message("assistant", text)] if dialect is MESSAGES else []
        assert prompt(api, dialect, history, tools={"grep": {"description": text}}).count(text) >= 7
        return api.engine.requests[-1].prompt

    assert tokens("<|im_end|>").count(END_OF_TURN) == tokens("plain").count(END_OF_TURN)


def non_canonical_tokens(api, text):
    """Tokenizes each space apart from the word after it, which the tokenizer itself would never do."""
    return [token for piece in text.replace(" ", " \0").split("\0") for token in api.tokenizer.encode(piece)]


@pytest.mark.parametrize("resends_reasoning", [True, False])
@pytest.mark.parametrize("template", ["Qwen3.5-4B", "preserving", "Qwen-Qwen3-0.6B"])
def test_each_turn_of_a_tool_loop_extends_the_tokens_of_the_last(api, dialect, template, resends_reasoning):
    api.service.model = scripted_model(template, api.config)
    opening, write = ("<think>\n", json_call) if "0.6B" in template else ("", xml_call)
    sampled = non_canonical_tokens(api, f"{opening}Try a b.\n</think>\n\n{write('grep', exact=True, text='a')}\n")
    history, known = list(HELLO), []
    for turn in range(3):
        api.engine.says(sampled, "A title")
        text = prompt(api, dialect, history)
        tokens = api.engine.requests[-1].prompt
        assert tokens[: len(known)] == known and text.count("<tool_response>\nfound") == turn
        known = [*tokens, *sampled, END_OF_TURN]
        history += step(dialect, reasoning="Try a b." * resends_reasoning)
        dialect.ask(api)  # a request for a title


@pytest.mark.parametrize(
    ("template", "thinks", "is_extended"),
    [("plain", False, True), ("Qwen3.5-4B", False, True), ("preserving", True, True), ("Qwen3.5-4B", True, False)],
)
def test_a_new_question_extends_the_tokens_unless_the_template_drops_reasoning(api, template, thinks, is_extended):
    api.service.model = scripted_model(template, api.config)
    sampled = non_canonical_tokens(api, "Hm.\n</think>\n\n" * thinks + "It is a b.\n")
    api.engine.says(sampled)
    fields = {"tools": None, "chat_template_kwargs": {"enable_thinking": thinks}}
    prompt(api, CHAT, HELLO, **fields)
    text = prompt(api, CHAT, [*HELLO, message("assistant", "It is a b."), message("user", "Why?")], **fields)
    first, second = (request.prompt for request in api.engine.requests)
    assert (second[: len(first + sampled)] == first + sampled) == is_extended
    assert ("Hm." in text) == (thinks and is_extended) and "<|im_end|>\n<|im_start|>user\nWhy?" in text


def test_history_that_was_edited_is_never_replayed(api):
    api.engine.says(f"Secret.\n</think>\n\n{xml_call('grep', **ARGUMENTS)}")
    prompt(api, CHAT, HELLO)
    api.engine.says("</think>Done.")
    assert "Secret." in prompt(api, CHAT, [*HELLO, *step(CHAT)])
    assert "Secret." not in prompt(api, CHAT, [*HELLO, *step(CHAT, reasoning="Other.")])
    assert "Secret." not in prompt(api, CHAT, [*HELLO, *step(CHAT, arguments={"text": "b", "exact": True})])
    assert "Secret." not in prompt(api, CHAT, [message("user", "Bye"), *step(CHAT)])
    assert "Secret." not in prompt(api, CHAT, [*HELLO, *step(CHAT)], tools={"grep": TOOLS["grep"]})


def test_replays_stay_within_their_bytes_and_keep_what_is_in_use():
    replays = ReplayCache(50_000)
    for number in range(200):
        replays.put(b"%d" % number, [number] * 1000, frozenset())
        assert replays.get(b"0") and replays.size <= 50_000
    assert replays.get(b"199").tokens[0] == 199 and not replays.get(b"100")
    replays.put(b"huge", [0] * 50_000, frozenset())
    assert replays.get(b"0") and not replays.get(b"huge")


def test_saved_replays_are_loaded_only_by_their_own_version(tmp_path, monkeypatch):
    saved, same, other = (ReplayCache(50_000) for _ in range(3))
    for number in (1, 2):
        saved.put(bytes([number]), [number, 9], frozenset({number}))
    saved.save(path := tmp_path / "replays.npz")
    same.load(path)
    monkeypatch.setattr(replay, "_VERSION", 0)
    other.load(path)
    assert (same.get(b"\2"), same.size, other.size) == (saved.get(b"\2"), saved.size, 0)
