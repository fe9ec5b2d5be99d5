"""The vision families and their NumPy reference against transformers, from checkpoints and from llama.cpp's files."""

from dataclasses import replace

import numpy as np
import pytest

from luce.conf.compose import load_config
from luce.errors import LuceError
from luce.models.gguf.file import ModelFile
from luce.models.reference.vision import encode
from luce.models.reference.weights import WeightReader
from luce.models.sources.projectors import fetch_projector, projector_header
from luce.models.sources.resolve import fetch
from luce.models.vision import image_processor, vision_network
from luce.models.vision.transformer import ProjectorWeights
from support.targets import row_errors
from support.vision import NAMES, SETTINGS, SIZES, picture, small_vlm

pytestmark = pytest.mark.slow


def worst_error(name, *overrides):
    vlm = small_vlm(name)
    config = load_config([f"model={vlm.checkpoint}", "hardware=cpu", *SETTINGS, *overrides])
    decoder = fetch(config.model).header
    file = fetch_projector(config.model, decoder)
    assert projector_header(config.model).tensors == file.header.tensors
    processor, network = image_processor(file.header, decoder, config.images), vision_network(file.header)
    weights = WeightReader(ProjectorWeights(file))
    found = [encode(network, weights, tile) for size in SIZES for tile in processor.pixels(picture(*size))]
    return row_errors(np.vstack(found), np.vstack(vlm.embeddings)).max()


@pytest.mark.parametrize("name", NAMES)
def test_an_imported_checkpoint_gives_transformers_embeddings(name):
    assert worst_error(name) < 1e-5


@pytest.mark.parametrize(("quant", "tolerance"), [("F16", 3e-5), ("BF16", 0.01), ("Q8_0", 0.03)])
@pytest.mark.parametrize("name", NAMES)
def test_a_file_of_llama_cpps_converter_gives_them_too(name, quant, tolerance):
    assert worst_error(name, f"model.projector={small_vlm(name).converted_projector(quant)}") < tolerance


def test_an_older_file_with_the_mlps_names_swapped_reads_the_same_matrices():
    header = ModelFile(small_vlm("idefics3").converted_projector("F16")).header

    def swapped(name):
        return name.replace("ffn_up", "ffn_down") if "ffn_up" in name else name.replace("ffn_down", "ffn_up")

    older = replace(
        header, tensors={swapped(name): replace(t, name=swapped(name)) for name, t in header.tensors.items()}
    )
    expected = [block.signature(lambda tensor: swapped(tensor.name)) for block in vision_network(header).blocks]
    assert [block.signature(lambda tensor: tensor.name) for block in vision_network(older).blocks] == expected


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("qwen3vl", {"clip.vision.is_deepstack_layers": [False, True]}, "DeepStack"),
        ("qwen3vl", {"clip.vision.image_mean": [0.48, 0.46, 0.41]}, "image_mean"),
        ("qwen3vl", {"clip.vision.block_count": 1}, "2 entries for 1 blocks"),
        ("gemma4v", {"clip.vision.projector_type": "gemma4uv"}, "unknown projector type 'gemma4uv'"),
        ("gemma4v", {"clip.vision.block_count": 1}, r"the tensor 'v\.blk\.1\."),
        ("gemma4v", {"clip.vision.attention.head_count": 5}, "heads do not divide"),
        ("idefics3", {"clip.vision.patch_size": 2**40}, "patch_size is"),
        ("idefics3", {"clip.vision.image_size": 256}, "the projector is inconsistent: tensor v.position_embd"),
    ],
)
def test_a_projector_that_would_be_misread_is_refused(name, changes, cause):
    header = ModelFile(small_vlm(name).converted_projector("F16")).header
    with pytest.raises(LuceError, match=cause):
        vision_network(replace(header, metadata={**header.metadata, **changes}))
