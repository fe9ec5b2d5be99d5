"""DeepSeek V4's images against llama.cpp: the encoder, and the decoder's mask and routing in layered prefill."""

import hashlib
from dataclasses import dataclass

import numpy as np
import pytest

from luce.conf.schema.serve import PrefixCacheConfig
from luce.engine.images.encoder import VisionEncoder
from luce.engine.images.inputs import Image
from luce.engine.images.layout import PromptImages
from luce.engine.prefixes.cache import PrefixCache
from luce.engine.runtime.runner import Outputs, Runner, ScheduledSequence
from luce.engine.scheduling.requests import Request
from luce.engine.scheduling.scheduler import Scheduler
from luce.models.families import network_of
from luce.models.gguf.file import ModelFile
from luce.models.reference import Reference
from luce.models.reference.images import GivenImage
from luce.models.sources.projectors import fetch_projector
from luce.models.vision import image_processor
from support.deepseek_vision import PICTURES, SETTINGS, Answer, image_starts, small_deepseek_vlm
from support.encoders import prepared_on
from support.image_requests import replies
from support.targets import CPU, EACH_KIND, GPUS, Target, logits_of, row_errors
from support.top_k_replay import Recording, assert_matches_reference, project_with_choices

pytestmark = pytest.mark.slow


@dataclass
class Model:
    target: Target
    runner: Runner
    encoder: VisionEncoder
    images: list[Image]
    llama: Answer


@pytest.fixture(scope="module", params=EACH_KIND)
def model(request):
    target, vlm = request.param, small_deepseek_vlm()
    config = target.config(f"model={vlm.model}", f"model.projector={vlm.checkpoint}", *SETTINGS)
    weights, llama, images = ModelFile(vlm.model), vlm.llama, []
    projector = fetch_projector(config.model, weights.header)
    processor = image_processor(projector.header, weights.header, config.images)
    for picture, start in zip(PICTURES, image_starts(llama.chunks), strict=True):
        [pixels], [tile] = processor.pixels(picture), processor.layout(*picture.size, start).tiles
        images.append(Image(start, tile.tokens, hashlib.sha256(pixels).digest(), tile.grid, pixels))
    encoder = VisionEncoder(prepared_on(target, projector, max_patches=processor.max_tile_patches))
    config = target.config("batch.outputs=144", "kv.type=f16")
    build = target.compile(project_with_choices(network_of(weights.header), config), config)
    with Runner(build, weights, pages=24, slots=4, threads=2) as runner:
        yield Model(target, runner, encoder, images, llama)
    encoder.close()


def test_the_encoder_gives_llama_cpps_embeddings(model):
    for image, expected in zip(model.images, model.llama.embeddings, strict=True):
        steps = model.encoder.encode(image)
        with pytest.raises(StopIteration) as end:
            while True:
                next(steps)
        assert row_errors(end.value.value, expected).max() < (1e-3 if model.target.is_cpu else 5e-3)


def test_layered_prefill_gives_llama_cpps_logits(model):
    """The reference gives llama.cpp's logits, and with the kernels' top-k choices it gives the kernels'."""
    runner, layout = model.runner, PromptImages(model.images, bidirectional=True)
    embeddings = dict(zip(model.images, model.llama.embeddings, strict=True))
    tokens = layout.with_image_tokens(model.llama.tokens)
    sequence, other, recording = runner.new_sequence(), runner.new_sequence(), Recording(runner)
    while (start := sequence.cached) < len(tokens):
        end = layout.chunk_end(start, min(start + 144, len(tokens)))
        images = layout.chain(start, end, embeddings.__getitem__)
        chunk = ScheduledSequence(sequence, tokens[start:end], outputs=Outputs.ALL, images=images)
        for _ in runner.forward_layers([chunk], lambda: 1):
            logits_of(runner, other, [1], [1])
        recording.add_last_pass()
    assert other.cached == len(recording.passes) * (runner.manifest.layers - 1)
    runner.release(sequence), runner.release(other)
    network, tokens = network_of(runner.header), model.llama.tokens
    given = [GivenImage(image.start, image.grid, rows) for image, rows in embeddings.items()]
    logits = Reference(network, runner.weights, images=given).logits(tokens)
    np.testing.assert_allclose(logits, model.llama.logits, rtol=0, atol=2e-4)
    assert_matches_reference(recording, model.target, network, runner.weights, tokens, given)


@pytest.mark.parametrize("model", [CPU, GPUS[0]], indirect=True)
def test_the_scheduler_answers_alike_beside_a_decoding_request_and_from_the_prefix_cache(model):
    prompt = [max(token, 0) for token in model.llama.tokens]
    request = Request(prompt, 6, images=tuple(model.images), logprobs=1, snapshots=(model.images[1].start,))
    alone = replies(list(Scheduler(model.runner, encoder=model.encoder).generate(request)))

    prefixes = PrefixCache(model.runner, PrefixCacheConfig(min_tokens=8), "build", None)
    scheduler = Scheduler(model.runner, prefill_chunk_tokens=32, prefixes=prefixes, encoder=model.encoder)
    scheduler.submit(1, Request([1, 2], 400))
    scheduler.submit(2, request)
    updates, was_layered = [], False
    while 2 in scheduler._jobs:
        was_layered |= scheduler._jobs[2].in_layered_pass
        updates += [update for update in scheduler.step() if update.key == 2]
    scheduler.cancel(1)
    cached = list(scheduler.generate(request))
    assert was_layered and cached[0].cached >= model.images[0].end
    # llama.cpp's three best logits lie within 0.1, and only a CPU's are the same to the bit in passes of any size.
    best = np.argsort(model.llama.logits[-1])[-3:]
    for found in (alone, replies(updates), replies(cached)):
        assert found[0][0] in best and (found == alone or not model.target.is_cpu)
