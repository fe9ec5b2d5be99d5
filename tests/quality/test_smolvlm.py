"""SmolVLM-256M's real weights through `luce serve` and `luce run`, against transformers' greedy text."""

from dataclasses import replace

import pytest

from luce.cli.main import main
from support.images import data_url, image_file
from support.oracles_vision import REPLY_TOKENS, Question, smolvlm_checkpoint, smolvlm_greedy
from support.server import serving

pytestmark = pytest.mark.slow

RED_DISC, BLUE_SQUARE = ("ellipse", "red", "STOP"), ("rectangle", "blue", "42")
DESCRIBE, COMPARE = "Describe this image.", "How do the two images differ?"
QUESTIONS = {
    "one": Question(((300, 200, *RED_DISC),), DESCRIBE, is_low_detail=True),
    "same-size": Question(((300, 200, *BLUE_SQUARE),), DESCRIBE, is_low_detail=True),
    "two": Question(((640, 480, *BLUE_SQUARE), (333, 500, *RED_DISC)), COMPARE, is_low_detail=True),
    "5-tiles": Question(((1600, 390, *RED_DISC),), "What is written under the shape?"),
    "13-tiles": Question(((640, 480, *BLUE_SQUARE),), DESCRIBE),
    "two-tiled": Question(((250, 1100, *BLUE_SQUARE), (2500, 600, *RED_DISC)), COMPARE),
}


def settings():
    return [f"model={smolvlm_checkpoint()}", "model.quant=F16", "hardware=cpu", "kv.context=4096", "draft=lookup"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The drafter's trees are verified after every image, and must not change the text."""
    with serving(tmp_path_factory.mktemp("server"), *settings(), "prefix_cache.disk_gb=0") as server:
        yield server
        print(server.log.read_text())  # pytest shows it after a failure


def message_of(question):
    detail = "low" if question.is_low_detail else "auto"
    urls = [{"url": data_url(image_file(image)), "detail": detail} for image in question.images()]
    parts = [{"type": "image_url", "image_url": url} for url in urls]
    return {"role": "user", "content": [*parts, {"type": "text", "text": question.text}]}


def ask(server, *messages):
    body = {"messages": messages, "max_tokens": REPLY_TOKENS, "temperature": 0}
    response = server.http.post("/v1/chat/completions", json=body, timeout=600)
    assert response.is_success, response.text
    return response.json()


@pytest.mark.parametrize("name", QUESTIONS)
def test_the_text_is_that_of_transformers(server, name):
    prompt_tokens, text = smolvlm_greedy(QUESTIONS[name])
    reply = ask(server, message_of(QUESTIONS[name]))
    assert reply["choices"][0]["message"]["content"].strip() == text.strip()
    assert reply["usage"]["prompt_tokens"] == prompt_tokens


def test_a_second_turn_prefills_only_its_new_tokens(server):
    # Only a reply that ended by itself comes back with the tokens that were sampled.
    first = ask(server, question := message_of(replace(QUESTIONS["one"], text=QUESTIONS["5-tiles"].text)))
    second = ask(
        server, question, first["choices"][0]["message"], {"role": "user", "content": "What colour is the shape?"}
    )
    # The stop token was sampled, but has not been through the model.
    assert second["timings"]["cache_n"] == first["usage"]["total_tokens"] - 1
    assert "red" in second["choices"][0]["message"]["content"].lower()


def test_luce_run_puts_its_image_files_before_the_prompt(tmp_path, capsys):
    question, paths = QUESTIONS["two"], [tmp_path / "first é.png", tmp_path / "second.tiff"]
    for path, image in zip(paths, question.images(), strict=True):
        image.save(path)
    limits = ["images.max_tokens=256", f"generate.max_tokens={REPLY_TOKENS}", "model.sampler.temperature=0"]
    assert main(["run", *settings(), *(f"--image={path}" for path in paths), *limits, question.text]) == 0
    assert capsys.readouterr().out.strip() == smolvlm_greedy(question)[1].strip()
