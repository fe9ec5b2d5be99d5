"""`luce run`, which shows the same events as the server does."""

import io
import re
import signal
import sys
from dataclasses import replace
from itertools import count

import pytest

from luce.cli.main import main
from luce.conf import detect
from luce.engine.scheduling.scheduler import Scheduler
from luce.engine.startup import loading
from luce.models.text.tokenizer import Tokenizer
from luce.serve.model import Model
from support.engine import SETTINGS
from support.images import image_file


@pytest.fixture
def run(weights):
    settings = [f"model={weights.path}", *SETTINGS, "generate.max_tokens=12", "generate.seed=1"]
    return lambda *words: main(["run", *settings, *words])


@pytest.fixture
def conversations(monkeypatch):
    """Records the message texts of each conversation that the model is given."""
    seen, chat_prompt = [], Model.chat_prompt

    def recording(model, conversation):
        seen.append([message.text for message in conversation.messages])
        return chat_prompt(model, conversation)

    monkeypatch.setattr(Model, "chat_prompt", recording)
    return seen


def test_the_answer_goes_to_standard_output_and_its_speed_to_standard_error(run, capsys):
    outputs = [(run("Hello", f"generate.seed={seed}"), capsys.readouterr()) for seed in (1, 1, 2)]
    first, again, other = (output.out for _, output in outputs)
    assert [status for status, _ in outputs] == [0, 0, 0] and first == again != other
    assert re.search(r"Prefilled \d+ tokens at \d+/s, generated 12 at [\d.]+/s; cut short", outputs[0][1].err)


@pytest.mark.parametrize(
    ("body", "limit"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "serve.prepare_seconds=1"),
        ("{{ 'x' * (messages | length * 2**32) }}", "serve.prepare_mib=1024"),
    ],
)
def test_a_template_that_exceeds_a_limit_is_named(run, capsys, tmp_path, body, limit):
    (template := tmp_path / "endless.jinja").write_text(body + "{{ messages }}")
    assert run("Hello", f"model.chat_template={template}", "serve.prepare_seconds=1") == 1
    line = capsys.readouterr().err.splitlines()[-1]
    assert line.startswith("luce: rendering the model's chat template") and limit in line


def test_every_way_to_give_a_prompt(run, conversations, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("é=1\nand more\r\n".encode("utf-8-sig"))))
    for words in (["x=2; what is x+1?"], ["Is", "2+2=4?"], ["E=mc^2"], ["--prompt", "kv.context=1"], []):
        assert run(*words) == 0
    assert conversations == [["x=2; what is x+1?"], ["Is 2+2=4?"], ["E=mc^2"], ["kv.context=1"], ["é=1\nand more"]]


def test_a_chat_does_not_explain_the_prefix_cache(run, monkeypatch, capsys):
    typed = io.StringIO("A first question, which no cache can have seen before.\n")
    typed.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", typed)
    assert run("prefix_cache.min_tokens=4") == 0
    said = capsys.readouterr().err
    assert "generated" in said and "Prefix cache" not in said


def test_a_chat_keeps_its_history_and_survives_an_overflow(run, conversations, monkeypatch, capsys):
    typed = io.StringIO(f"one\n\n{'long ' * 5000}\ntwo\n/clear\nthree\n")
    typed.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", typed)
    assert run("kv.context=512") == 0
    first, _, second, third = conversations
    output = capsys.readouterr()
    assert (first, second[::2], third) == (["one"], ["one", "two"], ["three"])
    assert second[1] and second[1] in output.out and "maximum context length" in output.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([" "], "the prompt is empty"),
        (["Hello", "kv.contxt=9"], "kv.context"),
        (["Hello", "modle=x"], "model"),
        (["Hello", "model.sampler.temperature=1e300"], "model.sampler.temperature"),
        (["Hello", "kv.context=4"], "maximum context length is 4 tokens"),
        (["Hello", "hardware.memory_gib=0.0001"], "the model does not fit"),
    ],
)
def test_bad_input_is_one_line(run, capsys, words, message):
    assert run(*words) == 1
    output = capsys.readouterr()
    assert not output.out and re.fullmatch(f"luce: .*{message}.*", output.err.splitlines()[-1])


@pytest.mark.parametrize(
    ("data", "cause"),
    [(None, "No such file"), (b"<svg/>", "format is unknown"), (image_file(), "the model reads only text")],
    ids=["missing", "unknown", "no projector"],
)
def test_a_bad_image_is_named_in_one_line(run, capsys, tmp_path, data, cause):
    path = tmp_path / "my picture.png"
    if data:
        path.write_bytes(data)
    assert run("--image", str(path), "Hello") == 1
    output = capsys.readouterr()
    assert not output.out and re.fullmatch(f"luce: --image '{path}': .*{cause}.*", output.err.splitlines()[-1])


def test_what_cannot_run_here_is_refused_before_it_is_fetched(capsys, monkeypatch):
    small = replace(detect.this_cpu(), total_bytes=8 * 2**30)
    monkeypatch.setattr(detect, "this_cpu", lambda: small)
    monkeypatch.setattr(detect, "nvidia_gpus", list)
    monkeypatch.setattr(loading, "fetch", lambda _: pytest.fail("it was fetched"))
    for hardware, message in [("rtx3090", "needs a CUDA GPU"), ("cpu", "the model does not fit")]:
        assert main(["run", "Hello", "model=qwen3.6-27b", f"hardware={hardware}"]) == 1
        assert message in capsys.readouterr().err


def test_ctrl_c_drops_an_answer_and_the_chat_goes_on(run, conversations, monkeypatch):
    typed, steps, step = io.StringIO("one\ntwo\n"), count(), Scheduler.step
    typed.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", typed)
    monkeypatch.setattr(
        Scheduler, "step", lambda self: signal.raise_signal(signal.SIGINT) if next(steps) == 3 else step(self)
    )
    assert (run(), conversations) == (0, [["one"], ["two"]])


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_latin_1_terminal_sends_and_shows_what_it_can(run, conversations, monkeypatch, is_terminal):
    typed, shown = io.TextIOWrapper(io.BytesIO(b"caf\xe9\n"), "latin-1"), io.TextIOWrapper(io.BytesIO(), "latin-1")
    typed.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stdin", typed)
    monkeypatch.setattr(sys, "stdout", shown)
    monkeypatch.setattr(Tokenizer, "piece", lambda *_, **__: "é→😀".encode())
    assert run() == 0
    assert conversations == [["café"]]
    assert b"\xe9??" in shown.buffer.getvalue()
