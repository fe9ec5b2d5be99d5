"""The decoder's side of images: given embeddings, M-RoPE, the bidirectional mask, and a pass that runs in parts."""

from itertools import pairwise

import numpy as np
import pytest

from luce.engine.images.inputs import Image
from luce.engine.images.layout import PromptImages
from luce.engine.runtime.runner import Outputs, ScheduledSequence
from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.reference import Reference
from luce.models.reference.images import GivenImage
from support.image_requests import DECODERS, tiny_decoder
from support.targets import CPU, EMULATED, GPUS, case, logits_of, row_errors

CASES = [
    *(case(CPU, name, slow=name != "gemma4") for name in DECODERS),
    *(case(target, name) for target in (EMULATED[0], GPUS[0]) for name in ("qwen35", "gemma4")),
    case(EMULATED[-1], "gemma4"),
]
# The first image is longer than the window of 24, and the second spans two KV tiles.
GRIDS = {5: (7, 11), 110: (5, 6)}
LENGTH = 150
# The second pass is a large one. The others are small, and so have tails.
EDGES = [0, 3, 90, 105, 143, LENGTH]


class Case:
    def __init__(self, runner, network, weights):
        self.runner, self.network, self.weights = runner, network, weights
        random = np.random.default_rng(0)
        images = [
            Image(start, rows * columns, bytes([start]) * 32, (rows, columns), np.empty(0, np.uint8))
            for start, (rows, columns) in GRIDS.items()
        ]
        scale = Reference(network, weights).run(network.embedding, range(50)).std()
        shapes = {image: (image.tokens, network.hidden_size) for image in images}
        self.embeddings = {image: scale * random.standard_normal(shape, np.float32) for image, shape in shapes.items()}
        manifest = runner.manifest
        self.layout = PromptImages(images, mrope=manifest.mrope, bidirectional=manifest.bidirectional_images)
        self.tokens = self.layout.with_image_tokens(random.integers(288, size=LENGTH).tolist())

    def chunk(self, sequence, end):
        start, sequence.rope_offset = sequence.cached, self.layout.rope_offset
        images = self.layout.chain(start, end, self.embeddings.__getitem__)
        return ScheduledSequence(sequence, self.tokens[start:end], outputs=Outputs.ALL, images=images)

    def prefill(self, sequence, edges):
        logits = []
        for end in edges[1:]:
            self.runner.forward([self.chunk(sequence, end)])
            logits.append(self.runner.logits())
        return np.vstack(logits)

    def expected(self, tokens, *, as_grids=True):
        images = [GivenImage(image.start, image.grid, rows) for image, rows in self.embeddings.items()]
        if not as_grids:  # Images of one token each are causal, and have the positions of text.
            images = [
                GivenImage(start + i, (1, 1), row[None]) for start, _, rows in images for i, row in enumerate(rows)
            ]
        return Reference(self.network, self.weights, images=images).logits(tokens)


@pytest.fixture(scope="module", params=CASES)
def model(request, tmp_path_factory):
    target, name = request.param
    weights = tiny_decoder(tmp_path_factory.mktemp("images"), name)
    network = network_of(weights.header)
    with target.runner(network, weights) as runner:
        yield Case(runner, network, weights)


def test_images_and_a_tree_after_them_match_the_reference(model):
    runner, manifest = model.runner, model.runner.manifest
    sequence = runner.new_sequence()
    # A causal model's chunk may end inside an image.
    found = model.prefill(sequence, EDGES if manifest.bidirectional_images else [0, 6, 7, 75, 120, LENGTH])
    runner.forward([ScheduledSequence(sequence, [7, 8, 9], [-1, 0, 0], Outputs.ALL)])
    found = np.vstack([found, runner.logits()[[0, 2]]])
    runner.release(sequence)

    tokens = [*model.tokens, 7, 9]
    assert row_errors(found, model.expected(tokens)).max() < 5e-3
    is_like_text = row_errors(found, model.expected(tokens, as_grids=False)).max() < 5e-2
    assert is_like_text == (not manifest.mrope and not manifest.bidirectional_images)


def test_a_pass_in_parts_gives_the_same_bits_whatever_runs_between_them(model):
    runner = model.runner
    whole, in_parts, other = (runner.new_sequence() for _ in range(3))
    expected, found = model.prefill(whole, EDGES), []
    for start, end in pairwise(EDGES):
        parts = 1
        for _ in runner.forward_layers([model.chunk(in_parts, end)], lambda: 1):
            assert in_parts.cached == start
            logits_of(runner, other, [1, 2, 3], [3])
            parts += 1
        assert parts == len(model.network.layers)
        found.append(runner.logits())
    assert np.array_equal(np.vstack(found), expected)

    first, second = (runner.forward_layers([ScheduledSequence(each, [1])], lambda: 1) for each in (whole, other))
    next(first)
    list(second)
    with pytest.raises(LuceError, match="did not leave off"):
        next(first)
    for sequence in (whole, in_parts, other):
        runner.release(sequence)
