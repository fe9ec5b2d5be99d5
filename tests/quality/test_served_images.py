"""Images through a real server and its real encoder: at once, in every dialect, and again after a restart."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.dialects import CHAT, MESSAGES, RESPONSES
from support.engine import SETTINGS
from support.image_requests import SEEING_QWEN
from support.images import content, image_file
from support.server import serving
from support.vision import SETTINGS as SMALL_VLM_SETTINGS
from support.vision import picture, small_vlm

pytestmark = pytest.mark.slow

FIRST, SECOND = (image_file(picture(320, 200, seed)) for seed in range(2))
QUESTION = "Tell me, at whatever length you like, what this picture shows."
# The small Gemma's own template writes no header for the reply, before which a snapshot would be taken.
TEMPLATE = "{% for each in messages %}{{ each.content }}{{ eos_token }}{% endfor %}{{ 'A:' if add_generation_prompt }}"
FOLLOW_UP = [{"role": "assistant", "content": "Lines."}, {"role": "user", "content": "Go on."}]


@pytest.fixture(params=["qwen", "gemma"])
def settings(request, tmp_path):
    if request.param == "qwen":
        return [*SEEING_QWEN, "model.projector=synthetic"]
    (template := tmp_path / "template.jinja").write_text(TEMPLATE)
    own = [f"model={small_vlm('gemma4v').checkpoint}", f"model.chat_template={template}"]
    return [*own, *SMALL_VLM_SETTINGS, *SETTINGS, "serve.prefill_chunk_tokens=8"]


def question(image, dialect=CHAT):
    return {"role": "user", "content": content(dialect, image, QUESTION)}


def post(server, path, **body):
    response = server.http.post(path, json={"model": "luce", "temperature": 0, **body})
    assert response.is_success, response.text
    return response.json()


def chat(server, *messages):
    """Returns the log-probabilities of the reply, which on a CPU are exact, and how many tokens were cached."""
    reply = post(server, "/v1/chat/completions", messages=messages, max_tokens=24, ignore_eos=True, logprobs=True)
    logprobs = [each["logprob"] for each in reply["choices"][0]["logprobs"]["content"]]
    return logprobs, reply["timings"]["cache_n"], reply["usage"]["prompt_tokens"]


def test_images_are_told_apart_and_are_cached_across_dialects_and_restarts(settings, tmp_path):
    history = [question(FIRST), {"role": "assistant", "content": "Shapes."}, question(SECOND)]
    with serving(tmp_path, *settings, "prefix_cache.device_gb=0", "prefix_cache.ram_gb=0") as server:
        expected = [chat(server, *messages)[0] for messages in ([question(FIRST)], [question(SECOND)], history)]
    assert expected[0] != expected[1]

    with serving(tmp_path, *settings) as server, ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda image: chat(server, question(image)), (FIRST, SECOND))
        assert [first[0], second[0]] == expected[:2]
        message = post(server, "/v1/messages", messages=[question(FIRST, MESSAGES), *FOLLOW_UP], max_tokens=1)
        response = post(server, "/v1/responses", input=[question(FIRST, RESPONSES), *FOLLOW_UP], max_output_tokens=1)
        cached = [
            message["usage"]["cache_read_input_tokens"],
            response["usage"]["input_tokens_details"]["cached_tokens"],
        ]
        server.process.terminate()
        server.process.wait()

    with serving(tmp_path, *settings) as server:
        logprobs, from_disk, _ = chat(server, *history)
    assert logprobs == expected[2]
    # Only the assistant's header follows the last snapshot of a prompt.
    assert min(*cached, from_disk) >= first[2] - 12
