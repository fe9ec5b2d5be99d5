"""The official client against the real server and a real model."""

import openai
import pytest

from support.server import serving

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    settings = ["model=smollm2-135m", "hardware=cpu", "kv.context=512", "serve.api_key=secret"]
    with serving(tmp_path_factory.mktemp("server"), *settings) as server:
        direct = openai.DefaultHttpxClient(trust_env=False)
        yield openai.OpenAI(base_url=f"{server.url}/v1", api_key="secret", max_retries=0, http_client=direct)


def test_a_chat_streamed_and_plain(client):
    [model] = client.models.list()
    assert (model.id, model.context_length, model.synthetic_weights) == ("smollm2-135m", 512, False)
    asked = {"model": model.id, "messages": QUESTION, "temperature": 0}
    plain = client.chat.completions.create(**asked)
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    openai.types.chat.ChatCompletion.model_validate(plain.to_dict())
    assert "Paris" in plain.choices[0].message.content and plain.choices[0].finish_reason == "stop"
    assert (streamed.choices[0].message.content, streamed.usage) == (plain.choices[0].message.content, plain.usage)
    assert plain.timings["predicted_n"] == plain.usage.completion_tokens and plain.timings["predicted_ms"] > 0


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_completion_with_a_stop_string(client):
    asked = {"model": "any", "prompt": "1, 2, 3, 4,", "temperature": 0, "max_tokens": 30, "stop": ", 7"}
    assert client.completions.create(**asked).choices[0].text == " 5, 6"
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(**asked, stream=True)) == " 5, 6"


def test_errors_are_the_sdks_own_types(client):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 512 tokens"):
        client.chat.completions.create(model="any", messages=QUESTION * 60)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
