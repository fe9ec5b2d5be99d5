"""DeepSeek V4's image processor, and the NumPy references of its encoder and decoder, against llama.cpp."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from luce.conf.compose import load_config
from luce.conf.schema.images import ImagesConfig
from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.gguf.file import ModelFile
from luce.models.reference import Reference
from luce.models.reference.images import GivenImage
from luce.models.reference.vision import encode
from luce.models.reference.weights import WeightReader
from luce.models.sources.projectors import fetch_projector, projector_header
from luce.models.text.special_tokens import DEEPSEEK_IMAGE
from luce.models.vision import families_for, image_processor, require_match, vision_network
from luce.models.vision.families.deepseek4v import shapes
from luce.models.vision.shapes import header_of_shapes
from luce.models.vision.transformer import ProjectorWeights, framed
from support.deepseek_vision import CONFIG, PICTURES, SETTINGS, image_starts, small_deepseek_vlm
from support.targets import row_errors
from support.tiny_deepseek import deepseek_header

PROJECTOR = header_of_shapes(shapes(CONFIG | {"vision_min_pixels": 384**2}, {}), CONFIG["hidden_size"])


def processor_with(**limits):
    return image_processor(PROJECTOR, None, ImagesConfig(**limits))


def random_sizes(count):
    return np.exp(np.random.default_rng(0).uniform(0, 8.5, (count, 2))).astype(int).tolist()


def test_an_image_is_aligned_with_the_compressors_groups():
    order = vision_network(PROJECTOR).framing.order
    start, end, newline, pad = 6, 7, 8, 9
    interleaved = [0, 2, 1, 3, newline, newline, 4, pad, 5, pad, newline, pad]
    assert order((3, 2), 16) == [pad, pad, start, *interleaved, end]
    assert order((2, 2), 10) == [4, 0, 2, 1, 3, 6, 6, 7, 7, 5]
    tiles = [processor_with().layout(1920, 1080, position).tiles[0] for position in range(5)]
    assert [tile.tokens for tile in tiles] == [369, 368, 367, 366, 369] and {tile.grid for tile in tiles} == {(14, 25)}


@pytest.mark.parametrize(("max_tokens", "limit"), [(1, 16), (50, 50), (4096, 384)])
def test_any_image_fits_the_limit(max_tokens, limit):
    processor = processor_with(max_tokens=max_tokens)
    assert processor.max_tile_tokens == limit
    for size in [(1, 1), (1, 2**26), (2**26, 1), (9000, 9000), *random_sizes(200)]:
        [tile] = processor.layout(*size).tiles
        assert min(tile.grid) > 0 and tile.tokens <= limit
    for size in [(1, 1), (1, 9000), (9000, 1), (300, 200)]:
        [pixels], [tile] = processor.pixels(Image.new("RGB", size, "white")), processor.layout(*size).tiles
        assert tuple(-(-side // 42) for side in pixels.shape[:2]) == tile.grid and pixels.max() == 255


def test_the_projector_is_refused_for_a_text_only_file():
    def decoder(**metadata):
        header = deepseek_header("deepseek4", metadata=metadata)
        return replace(header, metadata={**header.metadata, "tokenizer.ggml.tokens": [DEEPSEEK_IMAGE]})

    require_match(PROJECTOR, decoder(vision=True))
    assert families_for(decoder(vision=True)) and not families_for(decoder())
    with pytest.raises(LuceError, match=r"text-only one, without the tensor blk\.0\.exp_probs_b_vl"):
        require_match(PROJECTOR, decoder())
    with pytest.raises(LuceError, match=r"of type 'deepseek4_vision'; give one that llama\.cpp's converter"):
        require_match(replace(PROJECTOR, architecture="deepseek4_vision"), decoder(vision=True))


def test_the_config_has_the_published_projectors_size():
    header = projector_header(load_config(["model=deepseek-v4-flash-vision", "model.projector=synthetic"]).model)
    assert len(header.tensors) == 299 and header.nbytes == pytest.approx(933_251_200, rel=2e-3)


def test_a_file_may_have_separate_matrices_for_q_k_and_v():
    tensors = {name: tensor for name, tensor in PROJECTOR.tensors.items() if "attn_qkv" not in name}
    for name in PROJECTOR.tensors.keys() - tensors.keys():
        rows, *columns = PROJECTOR.tensors[name].shape
        for part in (name.replace("qkv", letter) for letter in "qkv"):
            tensors[part] = replace(PROJECTOR.tensors[name], name=part, shape=(rows // 3, *columns))
    attention, _ = vision_network(replace(PROJECTOR, tensors=tensors)).layers[0].sublayers
    assert {f"v.blk.0.attn_{letter}.bias" for letter in "qkv"} < {tensor.name for tensor in attention.weights}


@pytest.mark.slow
@pytest.mark.parametrize(("min_tokens", "max_tokens"), [(84, 384), (4, 16), (20, 99)])
def test_llama_cpp_gives_each_image_as_many_tokens(min_tokens, max_tokens):
    sizes = random_sizes(500)
    prompt = [part for number, size in enumerate(sizes) for part in ("|" * (number % 5), size)]
    chunks = small_deepseek_vlm().llama_chunks(prompt, min_tokens, max_tokens)
    processor = processor_with(min_tokens=min_tokens, max_tokens=max_tokens)
    tiles = [processor.layout(*size, start).tiles[0] for size, start in zip(sizes, image_starts(chunks), strict=True)]
    assert [tile.tokens for tile in tiles] == [chunk for chunk in chunks if isinstance(chunk, int)]


@pytest.mark.slow
@pytest.mark.parametrize(("source", "tolerance"), [("checkpoint", 1e-3), ("F32", 1e-3), ("BF16", 0.01), ("Q8_0", 0.03)])
def test_the_encoder_gives_llama_cpps_embeddings(source, tolerance):
    vlm = small_deepseek_vlm()
    path = vlm.checkpoint if source == "checkpoint" else vlm.projector(source)
    config = load_config([f"model={vlm.model}", f"model.projector={path}", "hardware=cpu", *SETTINGS])
    decoder, llama = ModelFile(vlm.model).header, vlm.llama
    file = fetch_projector(config.model, decoder)
    processor, network = image_processor(file.header, decoder, config.images), vision_network(file.header)
    weights = WeightReader(ProjectorWeights(file))
    for picture, start, expected in zip(PICTURES, image_starts(llama.chunks), llama.embeddings, strict=True):
        [pixels], [tile] = processor.pixels(picture), processor.layout(*picture.size, start).tiles
        found = framed(network, weights, encode(network, weights, pixels), tile.grid, tile.tokens)
        assert row_errors(found, expected).max() < tolerance


@pytest.mark.slow
def test_the_decoder_gives_llama_cpps_logits():
    vlm = small_deepseek_vlm()
    weights, llama = ModelFile(vlm.model), vlm.llama
    starts = image_starts(llama.chunks)
    images = [GivenImage(start, (0, 0), rows) for start, rows in zip(starts, llama.embeddings, strict=True)]
    found = Reference(network_of(weights.header), weights, images=images).logits(llama.tokens)
    assert row_errors(found, llama.logits).max() < 1e-4
