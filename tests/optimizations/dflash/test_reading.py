"""GGUF drafters in both conventions: what is read, corrected and refused."""

from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from luce.conf.compose import load_config
from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.gguf.file import ModelFile
from luce.models.tensor import Tensor
from luce.optimizations.dflash.reading import NEUTRAL, tensors_in
from luce.optimizations.dflash.shapes import VERSION_KEY, float_header
from luce.optimizations.dflash.weights import described
from support.drafter_files import as_lucebox, rewrite
from support.drafters import KINDS, assert_same_weights, open_drafter, random_drafter, tiny_shapes
from support.oracles import llama_quantize
from support.tiny import tiny_header, tiny_model

TARGET = tiny_header("qwen35", layers=16, rope_base=1e7)
USUAL_FEATURE_LAYERS = (1, 7, 13)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Returns a drafter of each kind, without luce's version key, as another converter would write it."""
    folder, options = (
        tmp_path_factory.mktemp("drafters"),
        {"feature_layers": USUAL_FEATURE_LAYERS, "window": 9, "sliding": [0]},
    )
    own = {kind: random_drafter(folder / kind, TARGET, kind, rope_base=1e7, **options) for kind in KINDS}
    own["short"] = random_drafter(folder / "short", TARGET, output_vocab=4)
    return {kind: rewrite(path, path.with_suffix(".gguf"), {VERSION_KEY: None}) for kind, path in own.items()}


@pytest.mark.parametrize("kind", KINDS)
def test_a_lucebox_file_gives_the_same_drafter(tmp_path, files, kind, capsys):
    lucebox = open_drafter(as_lucebox(files[kind], tmp_path / "d.gguf"), TARGET, f"draft.shifted={kind == 'dspark'}")
    assert_same_weights(lucebox, open_drafter(files[kind], TARGET))
    assert lucebox.drafter.feature_layers == USUAL_FEATURE_LAYERS
    assert all(name.startswith("draft.") for name in lucebox.header.tensors)
    assert capsys.readouterr().err == ""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dflash2", "dspark"])
def test_a_file_from_llama_quantize_is_read(tmp_path, files, kind):
    drafter = open_drafter(llama_quantize(files[kind], tmp_path / "d.gguf", "Q4_K_M"), TARGET).drafter
    assert drafter.feature_projection.type is Type.Q4_K
    original = open_drafter(files[kind], TARGET).drafter
    assert [tensor.shape for tensor in tensors_in(drafter)] == [tensor.shape for tensor in tensors_in(original)]


def test_luceboxs_other_names_are_read(tmp_path, files):
    names = {"^fc": "dflash_fc", "enc.output_norm": "dflash_hidden_norm", "ffn_norm": "post_attention_norm"}
    path = as_lucebox(files["dflash"], tmp_path / "d.gguf", architecture="dflash-draft", names=names)
    assert_same_weights(open_drafter(path, TARGET), open_drafter(files["dflash"], TARGET))


@pytest.mark.parametrize(
    ("kind", "changes", "field", "value", "said"),
    [
        (
            "dflash",
            {"dflash.target_layer_ids": None},
            "feature_layers",
            USUAL_FEATURE_LAYERS,
            "usual ones, draft.feature_layers=1,7,13",
        ),
        (
            "dflash",
            {"dflash.target_layer_ids": [2, 8, 14]},
            "feature_layers",
            (2, 8, 14),
            "try draft.feature_layers=1,7,13",
        ),
        (
            "dflash",
            {"dflash.target_layer_ids": [0, 6, 12]},
            "feature_layers",
            (0, 6, 12),
            "try draft.feature_layers=1,7,13",
        ),
        ("dflash", {"rope.freq_base": 1e6}, "rope_base", 1e7, "draft.rope_base=1e6 keeps it"),
        ("dflash", {"rope.freq_base": None}, "rope_base", 1e7, "names no RoPE base"),
        ("dflash", {"dflash.block_size": None}, "block", 16, "draft.block=16"),
        ("dspark", {}, "shifted", False, "draft.shifted=false"),
    ],
)
def test_suspect_metadata_is_reported(tmp_path, files, kind, changes, field, value, said, capsys):
    drafter = open_drafter(as_lucebox(files[kind], tmp_path / "d.gguf", changes), TARGET).drafter
    assert getattr(drafter, field) == value
    [line] = capsys.readouterr().err.splitlines()
    assert said in line


def test_settings_replace_what_the_file_says_with_no_notice(tmp_path, files, capsys):
    path = as_lucebox(files["dflash"], tmp_path / "d.gguf", {"rope.freq_base": 1e6, "dflash.target_layer_ids": None})
    values = [
        "feature_layers=15,0,3",
        "rope_base=1e6",
        "mask_token=5",
        "window=7",
        "sliding=1",
        "causal=true",
        "block=3",
    ]
    drafter = open_drafter(path, TARGET, *(f"draft.{value}" for value in values)).drafter
    assert (drafter.feature_layers, drafter.rope_base, drafter.mask_token, drafter.block) == ((15, 0, 3), 1e6, 5, 3)
    assert [(layer.window, layer.causal) for layer in drafter.layers] == [(None, True), (7, True)]
    assert not any(layer.window for layer in open_drafter(files["dflash"], TARGET, "draft.window=0").drafter.layers)
    assert capsys.readouterr().err == ""


def test_a_base_of_1e6_stands_beside_another_target(tmp_path, files, capsys):
    path = as_lucebox(files["dflash"], tmp_path / "d.gguf", {"rope.freq_base": 1e6})
    assert open_drafter(path, tiny_header("qwen3", layers=16, rope_base=1e6)).drafter.rope_base == 1e6
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("keep_bias", [True, False])
def test_the_confidence_weights_are_split_and_padded(tmp_path, files, keep_bias):
    row = np.arange(256 + 32 * keep_bias, dtype=np.float32)
    tensors = {"conf_proj.weight": row, "conf_proj.bias": np.array([0.5], np.float32) if keep_bias else None}
    weights = open_drafter(rewrite(files["dspark"], tmp_path / "d.gguf", tensors=tensors), TARGET)
    parts = [weights.data(tensor.name).view(np.float32) for tensor in vars(weights.drafter.markov.confidence).values()]
    assert [len(part) for part in parts] == [256, 32, 1]
    assert np.concatenate(parts).tolist() == [*row, *([0.5] if keep_bias else [0] * 33)]


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({"hidden_size": 512}, "one with a width of 256, and this has a width of 512"),
        ({"vocab": 640}, "one with 608 tokens, and this has 640 tokens"),
        ({"layers": 20}, "one with 16 layers, and this has 20 layers"),
    ],
)
def test_another_models_drafter_is_refused(files, shapes, cause):
    with pytest.raises(LuceError, match=f"drafter 'dflash': it was made for another model: {cause}.*draft=none"):
        open_drafter(files["dflash"], tiny_header("qwen35", **{"layers": 16} | shapes))


FLOATS = np.ones(256, np.float32)


@pytest.mark.parametrize(
    ("kind", "metadata", "tensors", "cause"),
    [
        ("dflash", {"dflash.target_layers": [2, 8, 17]}, {}, "it reads layer 16, and this has layers 0 to 15"),
        ("dflash", {"dflash.target_layers": [0, 8, 14]}, {}, "miscounted"),
        ("dflash", {"dflash.target_layers": [2, 2, 14]}, {}, "different layers"),
        ("dflash", {"dflash.target_layers": [2, 8]}, {}, "it fuses 3 layers, and 2 are listed"),
        ("dflash2", {"dflash.target_layers": None}, {}, "set draft.feature_layers"),
        ("dflash", {"tokenizer.ggml.mask_token_id": None}, {}, "set draft.mask_token"),
        ("dflash", {"tokenizer.ggml.mask_token_id": 608}, {}, "its mask token is 608"),
        ("dflash", {VERSION_KEY: 2}, {}, "upgrade luce"),
        ("dflash", {"general.architecture": "eagle3"}, {}, "its architecture is"),
        ("dflash", {"dflash.embedding_scale": -16.0}, {}, "embedding_scale is -16"),
        ("dflash", {"dflash.logit_scale": -0.5}, {}, "logit_scale is -0.5"),
        ("dflash", {"dflash.attn_logit_softcapping": 30.0}, {}, "softcapping"),
        ("dflash", {"dflash.rope.dimension_count": 32}, {}, "dimension_count = 32"),
        ("dflash", {"dflash.rope.dimension_sections": [11, 11, 10, 0]}, {}, "several sections"),
        ("dflash", {"dflash.block_size": 33}, {}, "from 2 to 32"),
        ("dflash", {"dflash.block_count": 2**31}, {}, "from 1 to 32"),
        ("dflash", {"dflash.block_count": 1, "dflash.attention.sliding_window": 0}, {}, "the tensor 'blk.1."),
        ("dflash", {"dflash.conv_kernel_size": 2}, {}, "lacks the convolution"),
        ("dflash2", {"dflash.selector_top_k": 17}, {}, "from 1 to 16"),
        ("dflash2", {"dflash.conv_group_size": 7}, {}, "groups of 7"),
        ("dflash2", {}, {"selector_hidden.weight": None}, "selector"),
        ("dspark", {}, {"markov_w1.weight": None}, "the tensor 'markov_w2.weight'"),
        ("dflash", {}, {"blk.0.post_attention_norm.weight": FLOATS}, "post_attention_norm"),
        ("dflash", {}, {"aux_hidden_norm.0.weight": FLOATS}, "lacks the tensor blk.0.attn_gate"),
        ("dflash", {}, {"dflash.domino.start": FLOATS}, "domino"),
        ("dflash", {}, {"blk.1.attn_v.weight": None}, "lacks the tensor blk.1.attn_v"),
        ("dflash", {}, {"output_norm.weight": Tensor("", (256,), Type.Q8_0)}, "Q8_0, where floats belong"),
        ("short", {}, {"output.weight": None}, "lacks the tensor output.weight"),
        ("short", {}, {"d2t": np.array([0, 1, 2, 608])}, "d2t"),
        ("short", {}, {"d2t": np.array([0, 1, 2, -1])}, "d2t"),
        ("short", {}, {"d2t": np.array([0, 1, 2, 2])}, "d2t"),
        ("short", {}, {"d2t": FLOATS[:4]}, "d2t"),
    ],
)
def test_a_file_that_would_draft_badly_is_refused(tmp_path, files, kind, metadata, tensors, cause):
    with pytest.raises(LuceError, match=cause):
        open_drafter(rewrite(files[kind], tmp_path / "d.gguf", metadata, tensors), TARGET)


def test_a_second_norm_in_a_lucebox_file_is_not_taken_for_the_first(tmp_path, files):
    extra = rewrite(files["dflash"], tmp_path / "extra.gguf", tensors={"blk.0.post_attention_norm.weight": FLOATS})
    with pytest.raises(LuceError, match="post_attention_norm"):
        open_drafter(as_lucebox(extra, tmp_path / "d.gguf"), TARGET)


def test_a_model_is_no_drafter_and_a_drafter_no_model(tmp_path, files):
    with pytest.raises(LuceError, match="its architecture is 'llama'"):
        open_drafter(tiny_model(tmp_path, "llama").path, TARGET)
    with pytest.raises(LuceError, match="'dflash'"):
        network_of(ModelFile(files["dflash"]).header)


@pytest.mark.parametrize(("setting", "cause"), [("sliding=2", "no layer 2"), ("sliding=0", "set draft.window too")])
def test_sliding_layers_must_exist_and_have_a_window(files, setting, cause):
    with pytest.raises(LuceError, match=cause):
        open_drafter(files["short"], TARGET, f"draft.{setting}")


def test_any_metadata_gives_a_drafter_or_one_line():
    config, network = load_config(["model=tiny.gguf", "hardware=cpu", "draft=d.gguf"]), network_of(TARGET)
    headers = [float_header(tiny_shapes(TARGET, kind, window=9)) for kind in KINDS]
    keys = sorted({*(key for header in headers for key in header.metadata), *(f"dflash.{key}" for key in NEUTRAL)})
    scalars = st.integers(-2, 70) | st.integers() | st.floats() | st.booleans() | st.text(max_size=3)

    @settings(max_examples=400)
    @given(st.sampled_from(headers), st.sampled_from(keys), scalars | st.lists(scalars, max_size=3))
    def check(header, key, value):
        try:
            drafter, _ = described(replace(header, metadata=header.metadata | {key: value}), config, network)
        except LuceError as error:
            assert "\n" not in str(error)
        else:
            counts = (
                *drafter.feature_layers,
                drafter.block,
                drafter.mask_token,
                drafter.heads,
                drafter.layers[0].window or 0,
            )
            assert all(type(count) is int and 0 <= count <= 2**30 for count in counts)

    check()
