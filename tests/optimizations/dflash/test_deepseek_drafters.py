"""The DSpark drafters of DeepSeek V4 and V4.1: against llama.cpp, in Lucebox's dialect, and refused early."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from luce.conf.compose import load_config
from luce.errors import LuceError
from luce.models.gguf.file import ModelFile
from luce.models.gguf.header import Header
from luce.pipeline import fetch_weights
from support.drafters import assert_same_weights, draft_reference, open_drafter
from support.hub import standing_in
from support.oracles import llama_draft
from support.tiny import tiny_model
from support.tiny_deepseek import DEEPSEEK_SHAPES, deepseek_model, dspark_drafter, in_shards, rewritten

LUCEBOX_NAMES = {
    "fc.weight": "dflash.fc.weight",
    "enc.output_norm.weight": "dflash.hidden_norm.weight",
    **{f"markov_{part}.weight": f"dflash.dspark.markov.{part}" for part in ("w1", "w2")},
    **{f"conf_proj.{part}": f"dflash.dspark.confidence.{part}" for part in ("weight", "bias")},
}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek")
    targets = {family: deepseek_model(folder, family, types="F32") for family in DEEPSEEK_SHAPES}
    return {family: (target, dspark_drafter(folder, target, quant="F32")) for family, target in targets.items()}


@pytest.fixture
def hub(tmp_path):
    with standing_in(tmp_path / "hub") as hub:
        yield hub


@pytest.mark.slow
@pytest.mark.parametrize(("family", "length"), [("deepseek4", 19), ("deepseek41", 150)])
def test_the_reference_matches_llama_cpp(pairs, family, length):
    """For V4, llama.cpp slides the window with each token of the block, so there the text must fit in the window."""
    (target, drafter), context = pairs[family], np.random.default_rng(0).integers(600, size=length).tolist()
    ours = draft_reference(target, open_drafter(drafter, target)).draft(context, 7)
    theirs = llama_draft(target.path, drafter, context, 7)
    assert ours.chain == theirs.chain
    for found, expected in zip(
        (ours.features, ours.biased, ours.confidences),
        (theirs.features, theirs.logits, theirs.confidences),
        strict=True,
    ):
        np.testing.assert_allclose(found, expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("family", DEEPSEEK_SHAPES)
def test_luceboxs_dialect_gives_the_same_drafter(pairs, tmp_path, family):
    target, path = pairs[family]
    file, architecture = ModelFile(path), f"{family}-dflash-draft"
    settings = {key.removeprefix("dflash."): value for key, value in file.header.metadata.items() if "dflash." in key}
    inputs = settings.pop("target_layers")
    for key in ("sample_from_anchor", "hyper_connection.single_pass", "context_length"):
        del settings[key]
    settings |= {
        "dflash.block_size": settings.pop("block_size"),
        "dflash.mask_token_id": file.header.metadata["tokenizer.ggml.mask_token_id"],
        "dflash.target_layer_ids": inputs,
        "dflash.capture_layer_ids": [layer - 1 for layer in inputs],
        "hash_layer_count": 3,
        "expert_gating_func": "sqrtsoftplus",
    }
    names = {LUCEBOX_NAMES.get(name, name): name for name in file.header.tensors}
    tensors = {new: replace(file.header.tensors[old], name=new) for new, old in names.items()}
    header = Header(architecture, {f"{architecture}.{key}": value for key, value in settings.items()}, tensors)
    theirs = rewritten(tmp_path / "lucebox.gguf", header, lambda name: file.data(names[name]))
    assert_same_weights(open_drafter(theirs.path, target), open_drafter(path, target))


def test_another_family_cannot_use_the_drafter(pairs, tmp_path):
    with pytest.raises(LuceError, match="made for another model: DeepSeek V4, with a width of 256, and this has"):
        open_drafter(pairs["deepseek4"][1], tiny_model(tmp_path, "llama"))


def fetch(*overrides):
    return fetch_weights(load_config(["hardware=cpu", "model=maker/model:Q2", *overrides]))


def test_a_drafter_of_the_other_version_is_refused_before_any_download(pairs, hub):
    hub.files = {"model-Q2.gguf": pairs["deepseek4"][0].path, "dspark-model-Q8_0.gguf": pairs["deepseek41"][1]}
    for draft, width in (("maker/drafter", 256), ("deepseek-v4.1-flash-dspark", 5120)):
        with pytest.raises(LuceError, match=f"DeepSeek V4.1, with a width of {width}, and this is DeepSeek V4, with"):
            fetch(f"draft={draft}")
    assert hub.downloads == []


def test_a_missing_shard_is_refused_before_any_download(pairs, hub, tmp_path):
    hub.files = {path.name: path for path in in_shards(pairs["deepseek4"][0], tmp_path)[:2]}
    with pytest.raises(LuceError, match=r"has no file 'model-Q2-00003-of-00003\.gguf'"):
        fetch()
    assert hub.downloads == []


def test_the_disk_must_hold_all_shards_and_the_drafter_before_any_download(pairs, hub, tmp_path, monkeypatch):
    target, drafter = pairs["deepseek4"]
    shards = in_shards(target, tmp_path)
    hub.files = {path.name: path for path in shards} | {"dspark-model-Q8_0.gguf": drafter}
    usage, model_bytes = shutil.disk_usage(tmp_path), sum(path.stat().st_size for path in shards)
    for free, draft, more in ((model_bytes - 1, "none", 2), (model_bytes, "maker/drafter", 3)):
        monkeypatch.setattr(shutil, "disk_usage", lambda _, free=free: usage._replace(free=free))
        with pytest.raises(LuceError, match=rf"and {more} more need 0\.0\d GB, and the disk has 0\.0\d GB free"):
            fetch(f"draft={draft}")
    assert hub.downloads == []
    assert fetch("draft=none").header.tensors == target.header.tensors
