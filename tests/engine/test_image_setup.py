"""What a projector costs a model: never its context, and never its ability to serve text."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from luce.conf.compose import load_config
from luce.engine.images.encoder_build import EncoderMemory
from luce.engine.scheduling.requests import Finish, Request
from luce.engine.startup import images
from luce.engine.startup.images import ImageSetup
from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.sources.resolve import header_for
from luce.pipeline import load_engine, plan_manifest, plan_memory, prepare, resolve_memory
from support.engine import SETTINGS
from support.image_requests import image_request
from support.speculation import answers


def plans(*overrides):
    """Returns the model's own plan and the one with its encoder, as `luce build` makes them."""
    config = load_config(overrides, speculate=True)
    header = header_for(config.model)
    network, setup = network_of(header), ImageSetup(config, header, fetch=False)
    config = resolve_memory(network, setup.config)
    plan = plan_memory(plan_manifest(network, config), config)
    return plan, setup.add_to_plan(plan, config)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["qwen3.8-27b", "qwen3.6-27b"])
def test_the_27b_on_an_rtx_3090_keeps_its_context_and_has_room_for_an_image_beside_all_of_it(model):
    text_only, plan = plans(f"model={model}", "hardware=rtx3090")
    assert (plan.context, plan.parts) == (131072, text_only.parts)
    # The KV cache is allocated whole at the start, so this holds however full it is, and beside a desktop's share too.
    assert 0 < plan.streamed_encoder <= 2**29 <= plan.capacity - plan.total


@pytest.mark.slow
def test_the_encoder_is_resident_where_there_is_room_and_on_the_cpu_where_there_is_none(capsys):
    settings = ("model=qwen3.8-27b", "hardware=rtx3090", "draft=none", "kv.type=f16", "memory.pool_slots=false")
    text_only, plan = plans(*settings, "kv.context=32768")
    assert plan.total == text_only.total + plan.encoder and plan.encoder > 0.9e9 and not plan.streamed_encoder

    text_only, plan = plans(*settings, "memory.host_embedding=false", f"kv.context={plan.largest_context}")
    assert plan == text_only and not plan.problem
    assert "The vision encoder runs on the CPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "tokens"),
    [
        (["model=gemma-4-31b"], 1024),
        (["model=gemma-4-31b", "images.max_tokens=1120"], 1152),
        (["model=gemma-4-31b", "batch.tokens=256"], 320),
        (["model=gemma-4-31b", "batch.tokens=256", "model.projector=none"], 256),
        (["model=qwen3.8-27b", "images.max_tokens=4096"], 1024),
    ],
)
def test_a_pass_is_large_enough_for_a_bidirectional_image(overrides, tokens):
    config = load_config(["hardware=rtx3090", *overrides])
    assert ImageSetup(config, header_for(config.model), fetch=False).config.batch.tokens == tokens


def test_a_projector_that_fails_turns_images_off_unless_it_was_asked_for(weights, monkeypatch, capsys):
    settings = [f"model={weights.path}", *SETTINGS, "kv.context=1024"]
    prepared, _ = prepare(load_config(settings), images=True)
    assert (prepared.encoder, prepared.no_images) == (None, "the model has no vision encoder that luce runs")
    assert "Images are off" not in capsys.readouterr().err

    with pytest.raises(LuceError, match="is not a projector"):
        prepare(load_config([*settings, f"model.projector={weights.path}"]), images=True)

    monkeypatch.setattr(images, "fetch_projector", fail)
    prepared, _ = prepare(load_config(settings), images=True)
    assert (prepared.image_processor, prepared.no_images) == (None, "it is broken")
    assert "Images are off: it is broken" in capsys.readouterr().err


def test_an_encoder_that_fails_its_self_test_fails_only_the_requests_with_images(weights, monkeypatch):
    prepared, _ = prepare(load_config([f"model={weights.path}", *SETTINGS, "kv.context=1024"]))
    encoder = SimpleNamespace(identity="", memory=EncoderMemory(streamed=1, resident=2))
    monkeypatch.setattr(images, "require_encoder_self_test", fail)
    runner, scheduler, _ = load_engine(replace(prepared, encoder=encoder))
    with runner:
        replies = answers(scheduler, [image_request([1], ("cat", 2, 3), [2]), Request([1, 2], 3)])
    assert [updates[-1].finish for updates in replies] == [Finish.IMAGE_FAILED, Finish.LENGTH]


def fail(*_):
    raise LuceError("it is broken")
