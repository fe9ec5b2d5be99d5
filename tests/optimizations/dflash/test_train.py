"""Whole runs of `luce draft train` on a tiny model. They share one build."""

import json
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from luce.cli.main import main
from luce.models.families import network_of
from luce.models.gguf.file import ModelFile
from luce.optimizations.dflash.reference import DraftReference
from luce.optimizations.dflash.train import trainer
from luce.optimizations.dflash.train.clock import Clock
from luce.optimizations.dflash.train.evaluation import AcceptanceLength
from luce.optimizations.dflash.train.optimizer import Optimizer
from luce.optimizations.dflash.train.recording import Recorder
from support.drafters import open_drafter, random_drafter
from support.tiny import tiny_model

SETTINGS = [
    *("hardware=cpu", "hardware.compute_units=1", "train.sequences=4", "train.context=128", "train.temperature=1"),
    *("train.shapes.layers=1", "train.shapes.ffn=64", "train.shapes.heads=1", "train.shapes.block=4"),
    *("train.windows=2", "train.anchors=16", "train.tokens=1200", "train.steps=6", "train.minutes=1e6"),
]


class Killed(BaseException):
    """The trainer does not catch this, so the run leaves only what it had saved earlier."""


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("target"), "qwen3")


@pytest.fixture
def train(target, tmp_path, monkeypatch, capsys):
    """Runs the command, and returns its status with either its result or its error messages."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("0123456789" * 110)
    threads = torch.get_num_threads()

    def run(*overrides, data="text.txt"):
        words = [f"model={target.path}", *SETTINGS, "train.output=out.gguf", f"train.data={data}", *overrides]
        status = main(["draft", "train", *words, "--json"])
        out, err = capsys.readouterr()
        return status, err if status else json.loads(out)

    yield run
    torch.set_num_threads(threads)


def on_call(monkeypatch, owner, number, action):
    """Runs `action` just before call `number` of the owner's `step`. Returns the list of that method's calls."""
    step, calls = owner.step, []

    def counted(*arguments):
        calls.append(arguments)
        if len(calls) == number:
            action()
        return step(*arguments)

    monkeypatch.setattr(owner, "step", counted)
    return calls


def interrupt():
    signal.raise_signal(signal.SIGINT)


def kill():
    raise Killed


@pytest.mark.slow
def test_it_learns_a_text_and_trains_further_from_its_file(train, luce_home):
    _, untrained = train("train.output=untrained.gguf", "train.steps=1")
    _, trained = train("train.steps=80", "train.temperature=0.05")
    _, further = train("train.output=further.gguf", "train.start=out.gguf", "train.steps=1")
    assert untrained["score"]["chain"] < 1.1
    assert trained["score"]["tree"] >= trained["score"]["chain"] > 2
    assert further["score"]["chain"] > 2
    assert not list(luce_home.glob("training/*/*"))


@pytest.mark.parametrize(("tree", "advice"), [(1.0, "train.start=out.gguf"), (2.5, "draft=out.gguf")])
def test_only_a_drafter_that_saves_steps_is_recommended(tree, advice, monkeypatch, capsys):
    trained = trainer.Trained(
        Path("out.gguf"), bytes=1000, tokens=100, steps=9, score=AcceptanceLength(chain=1.0, tree=tree)
    )
    monkeypatch.setattr(trainer, "train_drafter", lambda config: trained)
    assert main(["draft", "train", "hardware=cpu", "profile=none"]) == 0
    assert capsys.readouterr().out.split()[-1] == advice


def test_the_target_generates_its_own_conversations_until_the_clock_ends_the_run(train, target, monkeypatch):
    collect, seen = trainer.collect, []
    monkeypatch.setattr(trainer, "collect", lambda *arguments: seen.append(collect(*arguments)) or seen[0])
    status, result = train("train.steps=null", "train.minutes=0.04", "train.recording_share=0.9", data="")
    assert status == 0 and result["steps"] >= 1

    [collected], weights = seen, open_drafter(result["path"], target)
    reference = DraftReference(network_of(target.header), target, weights.drafter, weights)
    for one in collected.training:
        assert one.tokens[one.reply_start - 10 : one.reply_start].tolist() == list(b"assistant\n")
        found, expected = (
            collected.features.hidden_states(torch.tensor(one.rows)).float(),
            reference.features(one.tokens),
        )
        assert np.linalg.norm(found.numpy() - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("owner", "action"), [(Optimizer, interrupt), (Optimizer, kill), (Recorder, interrupt), (Recorder, kill)]
)
def test_a_stopped_run_resumes_to_the_same_drafter(train, monkeypatch, tmp_path, owner, action):
    settings = ("train.save_seconds=1e-9", "train.quant=F16")
    # A save that happened to be slow would otherwise postpone the next one.
    monkeypatch.setattr(Clock, "did", lambda clock, task: None)
    train("train.output=whole.gguf", *settings)
    calls = on_call(monkeypatch, owner, 4, action)
    if action is kill:
        with pytest.raises(Killed):
            train(*settings)
    else:
        assert train(*settings)[0] == 130
    assert (tmp_path / "out.gguf").exists() == (owner is Optimizer)
    assert "train.context differs from the unfinished run" in train("train.context=256")[1]

    assert train(*settings)[0] == 0
    if owner is Optimizer:
        assert [step for _, _, step, _ in calls] == [0, 1, 2, 3, *([3] if action is kill else []), 4, 5]
    whole, resumed = ModelFile(tmp_path / "whole.gguf"), ModelFile(tmp_path / "out.gguf")
    name = "blk.0.attn_q.weight"
    assert resumed.data(name).view("f2") == pytest.approx(whole.data(name).view("f2"), abs=2e-4)


def test_bad_input_is_refused_and_loses_nothing(train, target, tmp_path):
    (tmp_path / "taken.gguf").write_text("mine")
    (tmp_path / "short.txt").write_text("Too little.")
    random_drafter(tmp_path / "dspark.gguf", target, "dspark")
    for overrides, message in [
        (["train.output=taken.gguf"], "exists already"),
        (["train.output=."], "cannot write the file"),
        (["train.data=missing.txt"], "there is no file"),
        (["train.data=short.txt"], "fewer than two conversations"),
        (["train.start=dspark.gguf"], "only a plain DFlash drafter"),
        (["train.start=text.txt"], "not a GGUF file"),
        (["train.shapes.kv_heads=2"], "cannot share 2 key heads"),
        (["train.tokens=null", "train.features_gib=1e5"], "no room for"),
    ]:
        status, messages = train(*overrides)
        assert status == 1 and message in messages.splitlines()[-1]
    assert (tmp_path / "taken.gguf").read_text() == "mine"


def test_without_pytorch_it_names_the_extra(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "[train]" in train()[1]
