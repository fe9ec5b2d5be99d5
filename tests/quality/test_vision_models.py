"""Small random vision-language models, from pixels to logits, against transformers.

The prompt has two images that are not square, with text before, between and after them.
"""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from luce.engine.images.encoder import VisionEncoder
from luce.engine.images.layout import PromptImages
from luce.engine.runtime.runner import Outputs, ScheduledSequence
from luce.engine.scheduling.requests import Request
from luce.engine.scheduling.scheduler import Scheduler
from luce.models.families import network_of
from luce.models.sources.projectors import fetch_projector
from luce.models.sources.resolve import fetch
from luce.models.text.tokenizer import Tokenizer
from luce.models.vision import image_processor
from luce.serve.chat.images import PlaceholderExpander
from luce.serve.images.processed import ProcessedImage
from support.encoders import CHUNKS, prepared_on
from support.oracles_vision import small_vlm_logits
from support.targets import CPU, EMULATED, GPUS, case, row_errors
from support.vision import SETTINGS, SIZES, picture, small_vlm

pytestmark = pytest.mark.slow

# A causal model's chunk of this size ends inside an image.
CHUNK_TOKENS = 24
TOLERANCE = 5e-3


class Case:
    def __init__(self, target, name, runner, config, decoder):
        self.target, self.name, self.runner, self.config, self.decoder = target, name, runner, config, decoder
        processor = image_processor(fetch_projector(config.model, decoder).header, decoder, config.images)
        tokenizer = Tokenizer(decoder)
        placeholder = tokenizer.encode(processor.placeholder)
        prompt = [*range(40, 49), *placeholder, *range(60, 65), *placeholder, *range(70, 82)]
        pictures = [ProcessedImage.of(picture(*size), processor) for size in SIZES]
        self.prompt, self.images = PlaceholderExpander(processor, tokenizer).expand(prompt, pictures)
        self.expected = small_vlm_logits(name, self.prompt)

    def encoder(self, *, is_converted=False):
        model = self.config.model
        if is_converted:
            model = replace(model, projector=str(small_vlm(self.name).converted_projector("F16")))
        return closing(VisionEncoder(prepared_on(self.target, fetch_projector(model, self.decoder), CHUNKS)))


@pytest.fixture(
    scope="module",
    params=[case(target, name) for target in (CPU, EMULATED[0], GPUS[0]) for name in ("qwen3vl", "gemma4v")],
)
def model(request):
    target, name = request.param
    config = target.config(f"model={small_vlm(name).checkpoint}", *SETTINGS, "model.quant=F16")
    weights = fetch(config.model)
    with target.runner(network_of(weights.header), weights) as runner:
        yield Case(target, name, runner, config, weights.header)


@pytest.mark.parametrize("is_converted", [False, True], ids=["imported", "converted"])
def test_every_tokens_logits_are_those_of_transformers(model, is_converted):
    runner, manifest = model.runner, model.runner.manifest
    with model.encoder(is_converted=is_converted) as encoder:
        embeddings = {image: encoder.encode_at_once(image.pixels) for image in model.images}
    layout = PromptImages(model.images, mrope=manifest.mrope, bidirectional=manifest.bidirectional_images)
    tokens, sequence, logits = layout.with_image_tokens(model.prompt), runner.new_sequence(), []
    sequence.rope_offset = layout.rope_offset
    while (start := sequence.cached) < len(tokens):
        end = layout.chunk_end(start, min(start + CHUNK_TOKENS, len(tokens)))
        images = layout.chain(start, end, embeddings.__getitem__)
        runner.forward([ScheduledSequence(sequence, tokens[start:end], outputs=Outputs.ALL, images=images)])
        logits.append(runner.logits())
    runner.release(sequence)
    assert row_errors(np.vstack(logits), model.expected).max() < TOLERANCE


def test_so_are_the_last_tokens_when_another_user_decodes_between_the_steps(model):
    with model.encoder() as encoder:
        scheduler = Scheduler(model.runner, prefill_chunk_tokens=8, encoder=encoder)
        scheduler.submit(0, Request([5], 1000))
        scheduler.step()
        scheduler.submit(1, Request(model.prompt, 1, logprobs=20, images=model.images))
        updates = []
        while not updates or updates[-1].key == 0:
            updates += scheduler.step()
        scheduler.cancel(0)
    tokens, found = zip(*updates[-1].logprobs[0].likeliest, strict=True)
    expected = model.expected[-1] - np.log(np.exp(model.expected[-1]).sum())
    assert found == pytest.approx(expected[list(tokens)], abs=0.03)
    assert len(updates) > len(model.prompt) // 8
