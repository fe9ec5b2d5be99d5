"""Images in every dialect, through the real server and its workers, over a scripted engine."""

import base64
import json
import pickle
from dataclasses import replace

import numpy as np
import ollama
import pytest

from luce.conf.schema import Config
from luce.conf.schema.context import PflashMode
from luce.engine.images.inputs import Image
from luce.engine.ipc.pixels import PixelReceiver, PixelSender
from luce.engine.scheduling.relevance import Ranking
from luce.engine.scheduling.requests import Request
from luce.serve.clients.connect import CLIENT_CONFIGS
from luce.serve.clients.discovery import Endpoint
from luce.serve.images.cache import ImageLease, StoreImage
from support.dialects import CHAT, HELLO, MESSAGES, RESPONSES, TOOLS
from support.images import (
    BLUE,
    GREEN,
    QWEN,
    RED,
    colours,
    content,
    data_url,
    image_file,
    image_part,
    install,
    seeing_model,
)
from support.scripted import END_OF_TURN, scripted_config
from support.server import eventually

# The red image has 1 x 2 tokens, the green one 3 x 1, and the blue one is as large as the red one.
A, B, C = image_file(RED), image_file(GREEN, size=(32, 96)), image_file(BLUE)


def shown(tokens):
    return f"<|vision_start|>{'<|image_pad|>' * tokens}<|vision_end|>"


def user(dialect, *items):
    return {"role": "user", "content": content(dialect, *items)}


def calls_with_results(dialect, *results):
    """Returns parallel calls, and their results in the reverse order."""
    ids = [f"c{index}" for index in range(len(results))]
    answers = [(call_id, content(dialect, *items)) for call_id, items in zip(ids, results, strict=True)][::-1]
    if dialect is MESSAGES:
        calls = [{"type": "tool_use", "id": call_id, "name": "date", "input": {}} for call_id in ids]
        blocks = [{"type": "tool_result", "tool_use_id": call_id, "content": parts} for call_id, parts in answers]
        return [{"role": "assistant", "content": calls}, {"role": "user", "content": blocks}]
    function = {"name": "date", "arguments": "{}"}
    if dialect is RESPONSES:
        calls = [{"type": "function_call", "call_id": call_id, **function} for call_id in ids]
        return calls + [{"type": "function_call_output", "call_id": key, "output": parts} for key, parts in answers]
    calling = {"role": "assistant", "tool_calls": [{"id": call_id, "function": function} for call_id in ids]}
    return [calling, *({"role": "tool", "tool_call_id": call_id, "content": parts} for call_id, parts in answers)]


def ask(api, dialect, *history, **fields):
    """Returns the engine's request and its text, after checking that the images cover exactly the placeholders."""
    dialect.ask(api, **{dialect.history: list(history)}, **fields)
    request, processor = api.engine.requests[-1], api.service.model.image_processor
    row_token = api.tokenizer.special_token(processor.row_token)
    covered = [index for image in request.images for index in range(image.start, image.end)]
    assert covered == [index for index, token in enumerate(request.prompt) if token == row_token]
    return request, api.engine.prompts[-1]


def refusal(api, dialect, *history):
    response = api.post(dialect.route, {dialect.history: list(history)})
    assert response.status_code == 400
    return response.json()["error"]["message"]


@pytest.fixture(scope="module")
def qwen_model():
    return seeing_model("Qwen3.5-4B", scripted_config())


@pytest.fixture
def qwen(api, qwen_model):
    return install(api, qwen_model)


def test_images_keep_their_places_in_a_question_and_in_the_history(qwen, dialect):
    history = [user(dialect, "Old", C), {"role": "assistant", "content": "Seen."}]
    request, text = ask(qwen, dialect, *history, user(dialect, A, "Between", B, C, "After"))
    assert f"user\nOld{shown(2)}<|im_end|>" in text
    assert f"user\n{shown(2)}Between{shown(3)}{shown(2)}After<|im_end|>" in text
    assert colours(request) == [BLUE, RED, GREEN, BLUE]
    assert [(image.grid, image.pixels.shape) for image in request.images[1:3]] == [
        ((1, 2), (32, 64, 3)),
        ((3, 1), (96, 32, 3)),
    ]
    old, red, _, blue = (image.digest for image in request.images)
    assert old == blue != red


def test_a_tool_result_holds_its_image(qwen, dialect):
    request, text = ask(qwen, dialect, *HELLO, *calls_with_results(dialect, ["One", A], [B]), tools=TOOLS)
    assert f"One{shown(2)}\n</tool_response>\n<tool_response>\n{shown(3)}\n</tool_response>" in text
    assert colours(request) == [RED, GREEN]


def test_an_image_in_a_system_message_or_a_reply_does_not_upset_the_template(qwen):
    system, reply = ({"role": role, "content": content(CHAT, role, A)} for role in ("system", "assistant"))
    request, text = ask(qwen, CHAT, system, *HELLO, reply, *HELLO)
    assert f"<|im_start|>user\nFrom the system message:\n{shown(2)}<|im_end|>" in text
    assert "assistant[image left out" in text and colours(request) == [RED]


def test_an_image_part_needs_no_type(qwen):
    parts = [{"image_url": data_url(A)}, {"image_url": {"url": data_url(C)}}]
    assert colours(ask(qwen, CHAT, {"role": "user", "content": parts})[0]) == [RED, BLUE]


def test_a_model_without_a_projector_refuses_an_image_and_names_the_cause(api, dialect):
    assert "reads only text: it has no projector" in refusal(api, dialect, user(dialect, A))


def test_a_placeholder_that_is_typed_stays_text(qwen):
    typed = f"{QWEN.placeholder} \udbfe{'0' * 64}"
    request, text = ask(qwen, CHAT, user(CHAT, typed, A, QWEN.row_token))
    assert f"{QWEN.placeholder} \ufffd{'0' * 64}{shown(2)}{QWEN.row_token}" in text and colours(request) == [RED]
    assert not ask(qwen, CHAT, user(CHAT, typed))[0].images


@pytest.mark.parametrize("dialect", [CHAT, RESPONSES])
def test_low_detail_takes_fewer_tokens(qwen, dialect):
    parts = [image_part(dialect, image_file(size=(640, 640)), detail=detail) for detail in ("low", "high", "auto")]
    request, _ = ask(qwen, dialect, {"role": "user", "content": parts})
    assert [image.tokens for image in request.images] == [256, 400, 400]


def test_usage_the_counting_routes_and_the_log_count_image_tokens(qwen, capsys):
    usage = qwen.post(CHAT.route, {"messages": [user(CHAT, A, B)]}).json()["usage"]
    prompt = qwen.engine.requests[-1].prompt
    counts = [
        usage["prompt_tokens"],
        qwen.post("/v1/messages/count_tokens", {"messages": [user(MESSAGES, A, B)]}).json()["input_tokens"],
        qwen.post("/v1/responses/input_tokens", {"input": [user(RESPONSES, A, B)]}).json()["input_tokens"],
    ]
    assert counts == [len(prompt)] * 3 and qwen.engine.prompts[-1].count(QWEN.row_token) == 5
    assert qwen.post("/tokenize", {"messages": [user(CHAT, A, B)]}).json()["tokens"] == prompt
    assert "images 5 tokens" in capsys.readouterr().err


def test_images_that_overflow_the_context_are_not_even_decoded(qwen, monkeypatch):
    monkeypatch.setattr(qwen.config.kv, "context", 128)
    truncated = image_file(size=(384, 384))[:-200]
    assert "maximum context length is 128" in refusal(qwen, CHAT, user(CHAT, truncated))
    assert "maximum context length is 128" in refusal(qwen, CHAT, user(CHAT, image_file(size=(352, 352))))


@pytest.mark.parametrize(
    ("image", "cause"),
    [(A[:-30], "truncated"), (b"<svg/>", "format is unknown"), ("", "image is missing")],
    ids=["truncated", "unknown", "missing"],
)
def test_a_bad_image_fails_the_question_but_is_a_note_elsewhere(qwen, dialect, image, cause):
    bad = {"role": "user", "content": [*content(dialect, C), image_part(dialect, image)]}
    message = refusal(qwen, dialect, bad)
    assert message.startswith(f"{dialect.history}[0].content[1]: ") and cause in message
    request, text = ask(qwen, dialect, bad, *calls_with_results(dialect, [A[:-30], B]))
    assert text.count("[image left out: ") == 2 and cause in text and colours(request) == [BLUE, GREEN]


def test_a_local_path_is_never_read(qwen, tmp_path):
    (path := tmp_path / "image.png").write_bytes(A)
    for name in (str(path), path.as_uri(), "~/image.png", "image.png", r"C:\image"):
        assert "never reads a local path" in refusal(qwen, CHAT, {"role": "user", "content": [image_part(CHAT, name)]})


def test_too_many_images_are_refused(qwen):
    assert len(ask(qwen, CHAT, user(CHAT, *[A] * 256))[0].images) == 256
    assert "257 are over serve.images.max_count=256" in refusal(qwen, CHAT, user(CHAT, *[A] * 257))


def test_an_image_that_is_sent_again_is_not_decoded_again(qwen, monkeypatch):
    stored, answer = [], ImageLease.answer

    def recording(lease, question):
        stored.append(isinstance(question, StoreImage))
        return answer(lease, question)

    monkeypatch.setattr(ImageLease, "answer", recording)
    files = [image_file((index, 1, 2)) for index in range(3)]
    for count in (2, 3):
        request, _ = ask(qwen, CHAT, user(CHAT, *files[:count], files[0]))
        assert sum(stored) == count and colours(request)[count - 1] == (count - 1, 1, 2)


def test_the_next_turn_starts_with_the_tokens_of_the_last_one(qwen):
    sampled = [*b"Two", *b" dots."]  # the text would tokenize differently
    qwen.engine.says([*sampled, ord(" "), ord("a")])
    first, _ = ask(qwen, CHAT, question := user(CHAT, A, "Replay", B))
    later = [{"role": "assistant", "content": "Two dots. a"}, user(CHAT, C)]
    second, _ = ask(qwen, CHAT, question, *later)
    replayed = [*first.prompt, *sampled, ord(" "), ord("a"), END_OF_TURN]
    assert second.prompt[: len(replayed)] == replayed
    assert second.images[:2] == first.images and colours(second) == [RED, GREEN, BLUE]
    other, _ = ask(qwen, CHAT, user(CHAT, C, "Replay", B), *later)
    assert other.prompt[: len(replayed)] != replayed


def test_a_sampled_placeholder_is_not_taken_for_an_image(qwen):
    qwen.engine.says(f"Odd{QWEN.placeholder}")
    reply = CHAT.ask(qwen, messages=[question := user(CHAT, "Sample one")])
    assert colours(ask(qwen, CHAT, question, {"role": "assistant", "content": reply.text}, user(CHAT, A))[0]) == [RED]


def test_a_continuation_after_the_thinking_budget_keeps_the_images(qwen):
    qwen.engine.says("Hmm " * 100, "Red.")
    thinking = {"type": "enabled", "budget_tokens": 8}
    assert MESSAGES.ask(qwen, messages=[user(MESSAGES, A)], thinking=thinking).text == "Red."
    first, second = qwen.engine.requests
    assert second.continues and first.images == second.images and colours(second) == [RED]


def test_ollamas_client_sends_images_and_finds_the_capability(qwen):
    client = ollama.Client(qwen.url, trust_env=False)
    reply = client.chat("tiny", [{"role": "user", "content": "Both", "images": [A, B]}])
    assert f"{shown(2)}{shown(3)}Both" in qwen.engine.prompts[0]
    assert reply.prompt_eval_count == len(qwen.engine.requests[0].prompt)
    reply = client.generate("tiny", "", images=[C])
    client.generate("tiny", "And?", context=reply.context)
    assert list(map(colours, qwen.engine.requests)) == [[RED, GREEN], [BLUE], []]
    assert "[image left out" in qwen.engine.prompts[2] and "vision" in client.show("tiny").capabilities
    with pytest.raises(ollama.ResponseError, match="images: only the chat template"):
        client.generate("tiny", "Raw", images=[base64.b64encode(A).decode()], raw=True)


def test_the_catalogues_say_whether_the_model_takes_images(api, qwen_model):
    for inputs in (["text"], ["text", "image"]):
        assert api.http.get("/props").json()["modalities"]["vision"] == ("image" in inputs)
        assert api.http.get("/v1/models").json()["data"][0]["architecture"]["input_modalities"] == inputs
        install(api, qwen_model)


def test_requests_in_flight_share_a_budget_of_pixels(qwen, monkeypatch):
    monkeypatch.setattr(qwen.config.serve.images, "in_flight_mib", 1)
    body = {"messages": [user(CHAT, image_file(size=(640, 640)))]}
    qwen.engine.delay = 60
    with qwen.http.stream("POST", CHAT.route, content=json.dumps(body | {"stream": True})) as first:
        qwen.engine.delay = 0
        statuses = [qwen.post(CHAT.route, each).status_code for each in (body, {"messages": HELLO})]
        assert [first.status_code, *statuses] == [200, 429, 200]
    eventually(lambda: qwen.post(CHAT.route, body).status_code == 200)


def test_gemma_gets_the_images_of_tool_results_in_a_following_turn(api):
    install(api, seeing_model("google-gemma-4-31B-it", api.config))
    request, text = ask(api, CHAT, *HELLO, *calls_with_results(CHAT, ["One", A], [C]), tools=TOOLS)
    results, _, turn = text.rpartition("<|turn>user\n")
    assert results.count("[The image is in the next message.]") == 2 and "One" in results
    assert turn.startswith("From the result of date:<|image><|image|><|image|><image|>" * 2)
    assert colours(request) == [RED, BLUE]


@pytest.mark.parametrize(
    "content_of",
    ["m.content", "m.content | selectattr('type', 'eq', 'text') | map(attribute='text') | join"],
    ids=["only strings", "only lists of parts"],
)
def test_a_template_without_image_parts_gets_the_placeholder_in_its_text(api, content_of):
    source = "{% for m in messages %}{{ m.role + ':' + (" + content_of + ") }}<|im_end|>{% endfor %}"
    install(api, seeing_model("plain", api.config, source))
    assert ask(api, CHAT, *HELLO)[1] == "user:Hello<|im_end|>"
    assert ask(api, CHAT, user(CHAT, "A", A, "B"))[1] == f"user:A{shown(2)}B<|im_end|>"


def test_pflash_keeps_the_images_and_the_question_whole(api, monkeypatch):
    async def rank(text, question):
        ranked.append((text, question))
        return Ranking(edges=[0, 10, len(text)], order=[0])

    config, ranked = scripted_config(), []
    config.pflash = replace(config.pflash, mode=PflashMode.always, question_tokens=16, min_tokens=64)
    monkeypatch.setattr(install(api, seeing_model("Qwen3.5-4B", config)).engine, "rank", rank, raising=False)
    filler = "Some filler.\n" * 100
    request, text = ask(api, CHAT, user(CHAT, filler, A, filler + "Why?", B))
    assert colours(request) == [RED, GREEN] and text.count("filler") < 20 and f"filler.\nWhy?{shown(3)}" in text
    assert "".join(ranked[0]).isascii() and ranked[0][1].endswith("Why?")


def test_the_engine_gets_an_images_pixels_once_while_it_has_room_for_them():
    (config := Config()).serve.images.cache_mib = 1
    sender, receiver, sent = PixelSender(config), PixelReceiver(config), []
    for numbers in ([1], [1, 2, 2], [2, 1], [3], [1, 2], [1, 2, 3, 1]):  # two images fit
        images = [Image(0, 1, bytes([number]), (1, 1), np.full((400, 400, 3), number, np.uint8)) for number in numbers]
        message = pickle.loads(pickle.dumps(sender.stripped(Request([0], 1, images=tuple(images)))))
        sent.append([image.digest[0] for image in message.images if image.pixels.size])
        assert colours(receiver.restored(message)) == [(number,) * 3 for number in numbers]
    assert sent == [[1], [2], [], [3], [2], [3, 1]]


@pytest.mark.parametrize(
    ("client", "setting"),
    {
        "opencode": '"modalities": { "input": [ "text", "image" ]',
        "pi": '"input": [ "text", "image" ]',
        "openclaw": '"input": [ "text", "image" ]',
        "hermes": "supports_vision: true",
        "continue": "- image_input",
        "aider": '"supports_vision": true',
    }.items(),
)
def test_a_clients_config_says_that_the_model_takes_images(client, setting):
    for images in (True, False):
        server = Endpoint(host="::", port=1, model="m", context=9, max_tokens=9, needs_key=False, images=images)
        assert (setting in " ".join(CLIENT_CONFIGS[client](server).split())) == images
