"""Sliding-window layers keep their KV in a ring buffer: long texts, and trees and copies at the window's edge."""

import numpy as np
import pytest

from luce.engine.runtime.runner import Sampling
from luce.engine.scheduling.requests import Request
from luce.engine.scheduling.scheduler import Scheduler
from luce.models.families import network_of
from luce.models.reference import Reference
from luce.pipeline import generate, open_scheduler
from support.drafters import random_drafter
from support.speculation import SHAPES, Scripted, plain_tokens, tokens_of
from support.targets import EACH_KIND, logits_of, row_errors
from support.tiny import SHAPES as MODELS
from support.tiny import tiny_header, tiny_model

# No model has a choice of experts that rounding could tip.
METADATA = {
    "gemma4": MODELS["gemma4"].metadata | {"expert_count": 0},
    "gpt-oss": MODELS["gpt-oss"].metadata | {"expert_count": 2},
    "gemma4-e": MODELS["gemma4-e"].metadata | {"attention.shared_kv_layers": 2},
    # Mistral has no window, but the scale of its queries changes at the same positions.
    **{family: MODELS[family].metadata for family in ("gemma3", "muse-glimmer", "mistral3")},
}
FAMILIES = [pytest.param(name, marks=() if name == "gemma4" else pytest.mark.slow) for name in METADATA]
# With a window of 24, the ring buffer has three pages.
SETTINGS = ("batch.tokens=48", "batch.outputs=48", "ddtree.adaptive=false")


def text(count, seed=0):
    return np.random.default_rng(seed).integers(288, size=count).tolist()


@pytest.fixture(scope="module", params=FAMILIES)
def files(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("windows")
    layers = 4 if request.param == "gemma4-e" else 2  # Each kind of layer shares a cache.
    model = tiny_model(folder, request.param, layers=layers, vocab=288, ffn=256, metadata=METADATA[request.param])
    return model, random_drafter(folder / "drafter.gguf", model, layers=1, feature_layers=[0, 1])


@pytest.fixture(scope="module", params=EACH_KIND)
def target(request):
    return request.param


@pytest.fixture(scope="module")
def runner(target, files):
    model, drafter = files
    with target.runner(network_of(model.header), model, f"draft={drafter}", *SETTINGS) as runner:
        open_scheduler(runner, target.config(f"draft={drafter}", *SETTINGS))
        yield runner


def test_a_sliding_layer_adds_nothing_to_the_pages():
    config = EACH_KIND[0].values[0].config(*SETTINGS)
    sizes = [generate(network_of(tiny_header("gemma4", layers=n)), config).manifest.sizes for n in (2, 3)]
    assert sizes[1].kv_page == sizes[0].kv_page > 0
    assert sizes[1].state_slot == 2 * sizes[0].state_slot == 2 * 3 * 64 * (2 * 2 * 64 * 2)


def test_a_text_that_wraps_the_ring_buffer_matches_the_reference_and_can_be_copied(runner, files):
    chunks, model = [48, 1, 48, 30, 48, 16, 2, 48, 40], files[0]
    tokens, original, copy = text(sum(chunks) + 2), runner.new_sequence(), runner.new_sequence()
    found = logits_of(runner, original, tokens[:-2], chunks)
    runner.reserve(copy, original.cached)
    for to, source in zip(copy.pages, original.pages, strict=True):
        runner.copy(to, source, is_state=False)
    runner.copy(copy.slot, runner.copy_out(original.slot, is_state=True), is_state=True)
    copy.tokens[:] = original.tokens
    found = np.vstack([found, logits_of(runner, copy, tokens[-2:], [2])])
    assert row_errors(found, Reference(network_of(model.header), model).logits(tokens)).max() < 5e-3
    runner.release(original), runner.release(copy)


def test_a_drafters_features_are_each_layers_whole_output(runner, files):
    model, tokens = files[0], text(9)
    outputs = Reference(network_of(model.header), model).layer_outputs(tokens)
    logits_of(runner, sequence := runner.new_sequence(), tokens, [9])
    assert row_errors(runner.read("features", 9), np.hstack(outputs[:2])).max() < 5e-3
    runner.release(sequence)


@pytest.mark.parametrize("length", [20, 186], ids=["the window's edge", "the ring's end"])
def test_speculation_across_an_edge_changes_nothing(target, runner, files, length):
    request = Request(text(length), 13, Sampling(seed=3, temperature=4.0))
    expected = plain_tokens(runner, request)
    config = target.config("draft=lookup", *SETTINGS)
    forced = Scripted(runner, config, request.prompt + expected, SHAPES["a side branch"][0])
    assert tokens_of(Scheduler(runner, decoder=forced).generate(request)) == expected and len(set(expected)) > 6
    drafting = open_scheduler(runner, target.config(f"draft={files[1]}", *SETTINGS))
    assert tokens_of(drafting.generate(request)) == expected
