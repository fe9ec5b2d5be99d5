"""FIM prompts through /infill and `suffix`, and /tokenize and /detokenize."""

import pytest

from luce.serve.output import line_limits
from luce.serve.output.line_limits import LineLimiter, LineLimits
from support.dialects import CHAT, HELLO, frames
from support.scripted import scripted_config, scripted_server

CODE = {"input_prefix": "def f():\n", "prompt": "    x = ", "input_suffix": "\nf()\n"}
LOCAL = "<|fim_prefix|>def f():\n    x = <|fim_suffix|>\nf()\n<|fim_middle|>"


@pytest.fixture(scope="module")
def coder_server():
    config = scripted_config()
    config.kv.context = 8192
    with scripted_server("coder", config) as server:
        yield server


@pytest.fixture
def coder(coder_server):
    coder_server.engine.reset()
    return coder_server


def infill(server, stream=False, **fields):
    response = server.post("/infill", CODE | fields | {"stream": stream})
    assert response.status_code == 200, response.text
    if not stream:
        return response.json()
    *chunks, last = frames(response)
    assert last["stop"] and not any(chunk["stop"] for chunk in chunks)
    return last | {"content": "".join(chunk["content"] for chunk in [*chunks, last])}


def test_infill_puts_other_files_first_and_stops_at_the_next_file(coder, stream):
    coder.engine.says("1<|file_sep|>next.py")
    reply = infill(coder, stream, input_extra=[{"filename": "a.py", "text": "A = 1\n"}])
    repository = "<|repo_name|>myproject\n<|file_sep|>a.py\nA = 1\n<|file_sep|>filename\n"
    assert coder.engine.prompts == [repository + LOCAL] == [reply["prompt"]]
    assert (reply["content"], reply["stop_type"], reply["truncated"]) == ("1", "eos", False)
    [request] = coder.engine.requests
    cached = [coder.tokenizer.decode(request.prompt[:length], control=True) for length in request.snapshots]
    assert cached == [repository, f"{repository}<|fim_prefix|>def f():\n"]


def test_suffix_gives_the_same_prompt_in_openais_and_ollamas_api(coder):
    coder.engine.says("1<|fim_pad|>2")
    body = {"prompt": "def f():\n    x = ", "suffix": "\nf()\n", "stream": False}
    assert coder.post("/v1/completions", body).json()["choices"][0]["text"] == "1"
    assert coder.post("/api/generate", body).json()["response"] == "1"
    assert coder.engine.prompts == [LOCAL, LOCAL]
    shown = coder.post("/api/show", {"name": "tiny"}).json()
    assert "insert" in shown["capabilities"] and ".Suffix" in shown["template"]


def test_code_that_spells_a_fim_token_stays_text(coder):
    spelt = "<|fim_middle|>"
    infill(coder, input_prefix=spelt, input_suffix=spelt, input_extra=[{"filename": spelt, "text": spelt}])
    coder.post("/v1/completions", {"prompt": spelt, "suffix": spelt})
    assert [request.prompt.count(coder.tokenizer.fim.middle) for request in coder.engine.requests] == [1, 1]


def test_input_far_larger_than_the_context_is_truncated_around_the_cursor(coder):
    files = [{"text": f"file {index} " * 50_000} for index in range(4)]
    reply = infill(coder, input_prefix="a;" * 10**6 + "END", input_suffix="START" + "b;" * 10**6, input_extra=files)
    assert reply["truncated"] and "END    x = <|fim_suffix|>START" in reply["prompt"]
    assert "file 3" in reply["prompt"] and "file 2" not in reply["prompt"]
    assert coder.engine.requests[0].max_tokens == 256


def test_llama_vims_requests_are_served(coder):
    coder.engine.says("1\n    y = 2\n  z = 3\n")
    paths = ["content", "timings/prompt_n", "timings/predicted_per_token_ms", "truncated", "tokens_cached"]
    fields = {"id_slot": 0, "samplers": ["top_k", "top_p", "infill"], "cache_prompt": True, "t_max_prompt_ms": 500}
    reply = infill(coder, n_predict=128, n_indent=4, t_max_predict_ms=60_000, response_fields=paths, **fields)
    assert list(reply) == paths and reply["content"] == "1\n    y = 2\n  "
    assert infill(coder, n_predict=0, response_fields=[""], **fields) == {}


@pytest.mark.parametrize("group", [1, 100])
@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"n_indent": 1}, ("a\n\tb\n", "limit", "")),
        ({"n_indent": 1, "stop": ["\ncd!"]}, ("a\n\tb\n", "limit", "")),
        ({"n_indent": 1, "stop": ["b"]}, ("a\n\t", "word", "b")),
        ({"n_predict": 1}, ("a", "limit", "")),
    ],
)
def test_the_first_limit_that_is_reached_ends_the_reply(coder, stream, group, fields, ending):
    coder.engine.says("a\n\tb\ncd")
    coder.engine.group = group
    reply = infill(coder, stream, **fields)
    assert (reply["content"], reply["stop_type"], reply["stopping_word"]) == ending


def test_the_time_limit_ends_the_reply_only_at_the_end_of_a_line(monkeypatch):
    monkeypatch.setattr(line_limits, "monotonic", lambda: now)
    limiter, now = LineLimiter(LineLimits(max_decode_ms=250)), 0.0
    assert limiter.feed("a\nb") == "a\nb"
    now = 0.3
    assert (limiter.feed("c"), limiter.is_reached) == ("c", False)
    assert (limiter.feed("d\ne"), limiter.is_reached) == ("d\n", True)


def test_a_model_without_fim_tokens_refuses_but_takes_an_empty_suffix(api):
    for route, body in (("/infill", CODE), ("/v1/completions", {"prompt": "a", "suffix": "b"})):
        error = api.post(route, body).json()["error"]
        assert error["code"] == "unsupported_parameter" and "no fill-in-the-middle tokens" in error["message"]
    assert api.post("/v1/completions", {"prompt": "a", "suffix": ""}).status_code == 200


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("/infill", {"input_prefix": "a"}, "input_suffix"),
        ("/infill", CODE | {"input_extra": [{"filename": "a"}]}, "input_extra[0].text"),
        ("/v1/completions", {"prompt": [1], "suffix": "b"}, "suffix"),
        ("/tokenize", {}, "content"),
        ("/tokenize", {"content": ["a", -1]}, "content"),
        ("/detokenize", {"tokens": [10**6]}, "tokens"),
    ],
)
def test_a_bad_request_is_refused_by_its_field(coder, route, body, param):
    response = coder.post(route, body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_tokenize_and_detokenize_round_trip_beyond_the_context(coder):
    text = "<|im_start|>é€\r\n" * 10_000
    tokens = coder.post("/tokenize", {"content": text}).json()["tokens"]
    assert tokens == coder.tokenizer.encode(text) and len(tokens) > coder.config.kv.context
    assert coder.post("/v1/detokenize", {"tokens": tokens}).json() == {"content": text, "prompt": text}


def test_tokenize_takes_the_options_of_llama_cpp_and_vllm(api):
    api.use("meta-llama-Llama-3.1-8B-Instruct")
    [bos], [letter] = api.tokenizer.encode_prompt(""), api.tokenizer.encode("a")

    def tokens(**body):
        return api.post("/tokenize", body).json()["tokens"]

    assert tokens(content="a") == tokens(prompt="a", add_special_tokens=False) == [letter]
    assert tokens(prompt="a") == tokens(content="a", add_special=True) == tokens(content=[bos, "a"]) == [bos, letter]
    assert bos not in tokens(content="<|begin_of_text|>", parse_special=False)
    assert [each["piece"] for each in tokens(content="aé", with_pieces=True)] == ["a", [0xC3], [0xA9]]
    CHAT.ask(api)
    assert tokens(messages=HELLO) == api.engine.requests[0].prompt
