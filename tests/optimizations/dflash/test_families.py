"""Gemma's drafters against llama.cpp, and those of Laguna, gpt-oss and Muse Glimmer against transformers' layers."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from safetensors.numpy import load_file

from luce.conf.compose import load_config
from luce.models.families import network_of
from luce.models.gguf.file import ModelFile
from luce.models.sources.resolve import header_for
from luce.optimizations.dflash.corrections import CAUSAL, corrected
from luce.optimizations.dflash.reading import tensors_in
from luce.optimizations.dflash.shapes import float_header
from luce.optimizations.dflash.sources import drafter_for
from luce.optimizations.dflash.target import Target
from luce.pipeline import generate, plan_memory, resolve_memory
from support.drafter_files import BACKBONE, HIDDEN_SIZE, OWN, as_lucebox, checkpoint_target, rewrite, write_checkpoint
from support.drafters import draft_reference, open_drafter, random_drafter
from support.oracles import llama_draft
from support.targets import row_errors
from support.tiny import tiny_model

CONTEXT, ANCHOR, WINDOW = list(range(100, 123)), 77, 12


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("gemma"), "gemma4", types="F32", hidden_size=288)


@pytest.mark.slow
def test_a_scaled_embedding_and_capped_logits_are_llama_cpp_s(tmp_path, gemma):
    plain = random_drafter(tmp_path / "plain.gguf", gemma, "dflash2", quant="F32")
    settings = {"dflash.embedding_scale": 5.0, "dflash.logit_scale": 0.5, "dflash.final_logit_softcapping": 2.0}
    path = rewrite(plain, tmp_path / "scaled.gguf", settings)
    ours = draft_reference(gemma, open_drafter(path, gemma)).draft(CONTEXT, ANCHOR)
    theirs = llama_draft(gemma.path, path, CONTEXT, ANCHOR)
    assert row_errors(ours.logits, theirs.logits).max() < 0.005
    assert ours.chain == theirs.chain


def test_a_shared_embedding_and_lm_head_keep_gemma_s_scale_and_softcap(tmp_path, gemma):
    plain = random_drafter(tmp_path / "plain.gguf", gemma)
    drafter = open_drafter(
        as_lucebox(plain, tmp_path / "theirs.gguf", architecture="gemma4-dflash-draft"), gemma
    ).drafter
    assert (drafter.embedding_scale, drafter.logit_softcap) == (288**0.5, 30)
    own = open_drafter(
        random_drafter(tmp_path / "own.gguf", gemma, own_embedding=True, output_vocab=160), gemma
    ).drafter
    assert (own.embedding_scale, own.logit_softcap) == (1, 0)


@pytest.mark.parametrize(
    "model",
    ["gemma-4-31b", "gemma-4-26b-a4b", "laguna-xs-2.1", "muse-glimmer-30b", "qwen3.6-35b-a3b", "qwen3-coder-30b-a3b"],
)
def test_the_usual_drafter_suits_its_model(model, capsys):
    config = load_config([f"model={model}", "hardware=rtx3090"])
    assert drafter_for(config, network_of(header_for(config.model))).depth == 15
    assert "drafter" not in capsys.readouterr().err


@pytest.mark.parametrize("model", ["qwen3.6-35b-a3b", "qwen3-coder-30b-a3b"])
def test_a_moe_model_and_its_drafter_fit_an_rtx3090_without_offload(model):
    config = load_config([f"model={model}", "hardware=rtx3090", "experts.offload=false"])
    network = network_of(header_for(config.model))
    config = resolve_memory(network, config)
    plan = plan_memory(generate(network, config).manifest, config)
    assert plan.drafter and not plan.problem and plan.context >= 32768


@pytest.mark.parametrize(("model", "depth"), [("qwen3-coder-next", 15), ("nemotron-3.5-lightning-30b-a3b", 7)])
def test_the_drafters_of_the_other_hybrid_models_suit_them(model, depth, capsys):
    config = load_config([f"model={model}", "hardware=h100"])
    assert drafter_for(config, network_of(header_for(config.model))).depth == depth
    assert "drafter" not in capsys.readouterr().err


def laguna_checkpoint(folder):
    """Returns the folder, and its arrays as they are before Q, K and V are fused."""
    rng = np.random.default_rng(1)
    arrays = load_file(write_checkpoint(folder, "dflash") / "model.safetensors")
    arrays = {name: array.astype(np.float32) for name, array in arrays.items()}
    arrays |= {f"aux_hidden_norms.{index}.weight": rng.standard_normal(HIDDEN_SIZE, np.float32) for index in (0, 1)}
    arrays |= {f"layers.{n}.self_attn.g_proj.weight": rng.standard_normal((4, HIDDEN_SIZE), np.float32) for n in (0, 1)}
    arrays = {name: x * x.shape[1] ** -0.5 if x.ndim == 2 else 1 + x / 4 for name, x in arrays.items()}
    saved = dict(arrays)
    for prefix in ("layers.0.self_attn", "layers.1.self_attn"):
        saved[f"{prefix}.qkv_proj.weight"] = np.vstack([arrays[f"{prefix}.{role}_proj.weight"] for role in "qkv"])
        saved |= dict.fromkeys(f"{prefix}.{role}_proj.weight" for role in "qkv")
    settings = {"layer_types": ["sliding_attention"] * 2, "dflash_config": OWN | {"causal": True}, "rope_theta": 500.0}
    return write_checkpoint(folder, "dflash", saved, **settings), arrays


def laguna_hidden(arrays, features, block):
    """Each layer runs on the context followed by the block, and only the block's tokens go on to the next layer."""
    import torch
    from torch.nn.functional import rms_norm
    from transformers.models.laguna import modeling_laguna as laguna

    rope = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 1.0}
    config = laguna.LagunaConfig(
        **{key: value for key, value in BACKBONE.items() if key not in ("model_type", "rope_scaling")},
        layer_types=["sliding_attention"] * 2,
        mlp_layer_types=["dense"] * 2,
        rope_parameters={"sliding_attention": rope},
        attn_implementation="eager",
    )
    weights = {name: torch.tensor(array) for name, array in arrays.items()}

    def norm(x, name):
        return rms_norm(x, (HIDDEN_SIZE,), weights[f"{name}.weight"], 1e-6)

    normed_features = [
        norm(x, f"aux_hidden_norms.{index}") for index, x in enumerate(torch.tensor(features).split(HIDDEN_SIZE, dim=1))
    ]
    context, x = norm(torch.hstack(normed_features) @ weights["fc.weight"].T, "hidden_norm"), torch.tensor(block)
    positions = torch.arange(len(context) + len(x))
    behind = positions[:, None] - positions
    mask = torch.where((behind >= 0) & (behind < WINDOW), 0, -torch.inf)[None, None]
    cos_sin = laguna.LagunaRotaryEmbedding(config)(x, positions[None], "sliding_attention")
    for index in range(2):
        layer = laguna.LagunaDecoderLayer(config, index).requires_grad_(False)
        layer.load_state_dict({name: weights[f"layers.{index}.{name}"] for name in layer.state_dict()})
        x = layer(torch.vstack([context, x])[None], mask, position_embeddings=cos_sin)[0, len(context) :]
    return norm(x, "norm").numpy()


@pytest.mark.slow
def test_an_imported_laguna_drafter_computes_what_transformers_layers_do(tmp_path):
    (folder, arrays), target = laguna_checkpoint(tmp_path), ModelFile(checkpoint_target().path)
    ours = draft_reference(target, open_drafter(folder, target, "draft.quant=F32")).draft(CONTEXT, ANCHOR)
    block = (
        target.data("token_embd.weight")
        .view(np.float32)
        .reshape(-1, HIDDEN_SIZE)[[ANCHOR] + [OWN["mask_token_id"]] * 15]
    )
    assert row_errors(ours.hidden, laguna_hidden(arrays, ours.features, block)).max() < 1e-4


def test_the_drafter_of_gpt_oss_suits_it_and_has_the_published_size(capsys):
    config = load_config(["model=gpt-oss-20b", "hardware=rtx3090"])
    drafter = drafter_for(config, network_of(header_for(config.model)))
    assert (drafter.depth, drafter.yarn.factor) == (7, 32) and "drafter" not in capsys.readouterr().err
    assert round(2 * sum(tensor.size for tensor in tensors_in(drafter)) / 2**30, 2) == 1.46


@pytest.mark.slow
def test_a_drafter_with_biases_and_yarn_computes_what_transformers_layers_do(tmp_path):
    import torch
    from transformers.models.qwen3 import modeling_qwen3 as qwen3

    rng, sizes = np.random.default_rng(1), {"q": 128, "k": 64, "v": 64, "o": HIDDEN_SIZE}
    arrays = load_file(write_checkpoint(tmp_path, "dflash") / "model.safetensors")
    arrays = {name: array.astype(np.float32) for name, array in arrays.items()}
    arrays = {name: x * x.shape[1] ** -0.5 if x.ndim == 2 else 1 + x / 4 for name, x in arrays.items()}
    for layer, (role, size) in product((0, 1), sizes.items()):
        arrays[f"layers.{layer}.self_attn.{role}_proj.bias"] = rng.standard_normal(size, np.float32)
    yarn = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 128, "truncate": False}
    settings = {"attention_bias": True, "rope_parameters": yarn | {"rope_theta": 500.0}}
    folder = write_checkpoint(tmp_path, "dflash", arrays, layer_types=["full_attention"] * 2, **settings)
    target = ModelFile(checkpoint_target().path)
    ours = draft_reference(target, open_drafter(folder, target, "draft.quant=F32")).draft(CONTEXT, ANCHOR)

    backbone = {key: value for key, value in BACKBONE.items() if key not in ("model_type", "rope_scaling")}
    config = qwen3.Qwen3Config(**backbone, **settings, attn_implementation="eager")
    weights = {name: torch.tensor(array) for name, array in arrays.items()}

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, (HIDDEN_SIZE,), weights[f"{name}.weight"], 1e-6)

    table = target.data("token_embd.weight").view(np.float32).reshape(-1, HIDDEN_SIZE)
    x = torch.tensor(table[[ANCHOR] + [OWN["mask_token_id"]] * 15])
    context = norm(torch.tensor(ours.features) @ weights["fc.weight"].T, "hidden_norm")
    cos_sin = qwen3.Qwen3RotaryEmbedding(config)(x, torch.arange(len(context) + len(x))[None])
    for index in range(2):
        layer = qwen3.Qwen3DecoderLayer(config, index).requires_grad_(False)
        layer.load_state_dict({name: weights[f"layers.{index}.{name}"] for name in layer.state_dict()})
        rows = torch.vstack([context, layer.input_layernorm(x)])[None]
        x = x + layer.self_attn(rows, cos_sin, None)[0][0, len(context) :]
        x = x + layer.mlp(layer.post_attention_layernorm(x))
    assert row_errors(ours.hidden, norm(x, "norm").numpy()).max() < 1e-4


@pytest.mark.slow
def test_an_imported_muse_glimmer_drafter_computes_what_transformers_does(tmp_path):
    import torch
    from transformers import AutoConfig, AutoModel
    from transformers.cache_utils import DFlashCache

    target = tiny_model(tmp_path, "muse-glimmer", types="F32")
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    own = {"head_dim": 32, "num_hidden_layers": 2, "sliding_window": 20, "target_layer_ids": [0, 1], "mask_token_id": 5}
    torch.manual_seed(0)
    config = AutoConfig.for_model("muse_glimmer_assistant", **sizes, **own, initializer_range=0.06)
    model = AutoModel.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    model.save_pretrained(tmp_path / "assistant")

    # transformers' bidirectional window has one more key than llama.cpp's, which luce follows.
    opened = open_drafter(tmp_path / "assistant", target, "draft.quant=F32", "draft.window=21")
    ours = draft_reference(target, opened).draft(CONTEXT, ANCHOR)
    # The drafter reads the target's embedding without its norm.
    block = target.data("token_embd.weight").view(np.float32).reshape(-1, 256)[[ANCHOR] + [5] * 15]
    cache = DFlashCache(config=config)
    cache.set_previous_accepted_tokens(len(CONTEXT))
    theirs = model(torch.tensor(block)[None], torch.tensor(ours.features)[None], cache=cache).last_hidden_state[0]
    assert row_errors(ours.hidden, theirs.numpy()).max() < 1e-4
    assert (opened.drafter.logit_scale, opened.drafter.logit_softcap) == (0.75, 20)


def test_the_muse_glimmer_drafter_is_bidirectional_although_its_gguf_file_is_silent():
    config = load_config(["model=muse-glimmer-30b", "hardware=rtx3090"])
    silent = float_header(replace(config.draft.shapes, causal=None))
    header, (notice,) = corrected(silent, config, Target.of(network_of(header_for(config.model))), "dflash-kquant.gguf")
    assert header.metadata[CAUSAL] is False and "draft.causal=false" in notice
