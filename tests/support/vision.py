"""Small random vision-language models that transformers has made, with its embeddings and llama.cpp's projectors."""

import json
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from support import oracles_tokenizers
from support.oracles import Conversion, cached, digest, llama_convert
from support.oracles_models import _COMMON, _GEMMA4, _GEMMA4_E, _NO_TOKEN_IDS, RECIPES, VOCAB
from support.oracles_tokenizers import write_tokenizer

# Pillow's releases give slightly different pixels, so a cached answer about a picture holds for only one of them.
PILLOW = f"pillow-{Image.__version__}"
# The widths and heights of the pictures whose embeddings are cached. They are `picture(width, height)`.
SIZES = ((230, 130), (90, 170))
# At most 20 tokens of 4 or 9 patches, or tiles of 4 tokens. The larger inputs end inside a second tile of keys.
MAX_TOKENS = 20
SETTINGS = (f"images.max_tokens={MAX_TOKENS}", "images.min_tokens=4", "model.quant=F32")

# As in the published towers, a head has 72 dimensions, and 32 does not divide the FFN's width.
_TOWER = {"hidden_size": 288, "intermediate_size": 208, "patch_size": 16}
_GEMMA_TOWER = _TOWER | {
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 72,
    "position_embedding_size": 64,
}
_HEADS_OF_64 = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2}
_GEMMA_TOKENS = {"boi_token_id": "<|image>", "image_token_id": "<|image|>", "eoi_token_id": "<image|>"}
_TILE_TOKENS = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]


@dataclass(frozen=True)
class Recipe:
    config: dict
    pre_tokenizer: str
    # The keys of config.json that name control tokens.
    token_keys: dict
    placeholder: str
    processor: tuple[str, dict]
    other_tokens: tuple = ()


def _gemma(text, tower):
    config = {"model_type": "gemma4", "text_config": text, "vision_config": _GEMMA_TOWER | tower}
    return Recipe(config, "gemma4", _GEMMA_TOKENS, "<|image|>", ("Gemma4ImageProcessorPil", {}))


_SYMMETRIC = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
VLMS = {
    "qwen3vl": Recipe(
        {
            "model_type": "qwen3_5",
            "text_config": RECIPES["qwen35-merged-mtp"][0] | {"mtp_num_hidden_layers": 0},
            "vision_config": _TOWER
            | {"depth": 2, "num_heads": 4, "num_position_embeddings": 49, "out_hidden_size": _COMMON["hidden_size"]},
        },
        "qwen2",
        {
            "vision_start_token_id": "<|vision_start|>",
            "image_token_id": "<|image_pad|>",
            "vision_end_token_id": "<|vision_end|>",
        },
        "<|vision_start|><|image_pad|><|vision_end|>",
        (
            "Qwen2VLImageProcessorPil",
            _SYMMETRIC | {"patch_size": 16, "size": {"shortest_edge": 4 * 32**2, "longest_edge": MAX_TOKENS * 32**2}},
        ),
    ),
    "gemma4v": _gemma(_GEMMA4 | {"use_bidirectional_attention": "vision"}, {"standardize": True}),
    "gemma4v-clipped": _gemma(
        _GEMMA4_E, _HEADS_OF_64 | {"num_key_value_heads": 2, "head_dim": 64, "use_clipped_linears": True}
    ),
    "idefics3": Recipe(
        {
            "model_type": "idefics3",
            "scale_factor": 4,
            "pad_token_id": None,
            "text_config": {"model_type": "llama", **_NO_TOKEN_IDS},
            "vision_config": _HEADS_OF_64 | {"num_hidden_layers": 2, "image_size": 128, "patch_size": 16},
        },
        "gpt-2",
        {"image_token_id": "<image>"},
        "<image>",
        ("Idefics3ImageProcessorPil", {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 128}}),
        ("<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILE_TOKENS),
    ),
}
NAMES = tuple(VLMS)
_TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}PLACEHOLDER{% endif %}"
    "{% endfor %}{% endif %}{{ eos_token }}{% endfor %}"
)


@dataclass(frozen=True)
class SmallVlm:
    """Load `checkpoint` with SETTINGS. Its weights are exact in float16."""

    checkpoint: Path
    # transformers' embeddings of each of SIZES, with those of an image's tiles in order.
    embeddings: list[np.ndarray]

    def converted_projector(self, quant):
        """The file that llama.cpp's converter writes, as F16, BF16 or Q8_0."""
        return self.checkpoint.with_name(f"{self.checkpoint.name}-projectors") / f"mmproj-{quant}.gguf"


def small_vlm(name):
    """One of NAMES. They are made together, since most of the time goes to importing PyTorch."""
    folder = cached(f"small-vlms-{PILLOW}-{digest(__file__, oracles_tokenizers.__file__)}", _make_all)
    return SmallVlm(folder / name, list(np.load(folder / f"{name}.npz").values()))


def picture(width, height, seed=0):
    """Shapes on a gradient, with noise, so that no two patches are alike."""
    rng = np.random.default_rng([width, height, seed])
    ramps = np.linspace(0, 100, height)[:, None, None] * rng.random(3) + np.linspace(0, 100, width)[
        :, None
    ] * rng.random(3)
    image = Image.fromarray((ramps + rng.integers(50, size=(height, width, 3))).astype(np.uint8))
    for draw in [ImageDraw.Draw(image).ellipse, ImageDraw.Draw(image).rectangle] * 4:
        corners = np.sort(rng.integers((width, height), size=(2, 2)), axis=0)
        draw(corners.ravel().tolist(), fill=tuple(rng.integers(256, size=3).tolist()))
    return image


def oracle_processor(name):
    """transformers' image processor, with the limits of SETTINGS."""
    import transformers

    kind, settings = VLMS[name].processor
    processor = getattr(transformers, kind)(**deepcopy(settings))
    if name.startswith("gemma4v"):  # It takes only the published budgets, whose images are too large for the emulator.
        from transformers.models.gemma4 import image_processing_pil_gemma4 as module

        module._SUPPORTED_SOFT_TOKENS = {*module._SUPPORTED_SOFT_TOKENS, MAX_TOKENS}
        processor.max_soft_tokens = MAX_TOKENS
    return processor


def oracle_inputs(name, images):
    """The arguments that transformers' model takes for the images of one prompt, beside its tokens."""
    inputs = dict(oracle_processor(name)([images] if name == "idefics3" else images, return_tensors="pt"))
    inputs.pop("num_soft_tokens_per_image", None)
    return inputs


def _make_all(folder):
    folder.mkdir()
    jobs = []
    for name, recipe in VLMS.items():
        np.savez(folder / f"{name}.npz", *_write_checkpoint(folder / name, name, recipe))
        (projectors := folder / f"{name}-projectors").mkdir()
        jobs += [
            Conversion(folder / name, projectors / f"mmproj-{quant}.gguf", quant.lower(), options=("--mmproj",))
            for quant in ("F16", "BF16", "Q8_0")
        ]
    llama_convert(*jobs)


def _write_checkpoint(folder, name, recipe):
    """Returns transformers' embeddings of the pictures."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    settings = deepcopy(recipe.config) | _write_tokenizer(folder, recipe)
    text = settings["text_config"] = deepcopy(_COMMON) | settings["text_config"]
    torch.manual_seed(0)
    config = AutoConfig.for_model(**settings, tie_word_embeddings=text["tie_word_embeddings"])
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for key, weight in model.state_dict().items():
            if not (key.endswith("lm_head.weight") and text["tie_word_embeddings"]):
                _randomize(key, weight, has_unscaled_attention=name.startswith("gemma4v"))
        features = [model.get_image_features(**oracle_inputs(name, [picture(*size)])).pooler_output for size in SIZES]
    model.save_pretrained(folder)
    processor = oracle_processor(name).to_dict()
    processor.pop("max_soft_tokens", None)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor, default=dict))
    return [torch.cat(list(parts)).reshape(-1, text["hidden_size"]).numpy() for parts in features]


def _write_tokenizer(folder, recipe):
    """Returns the keys of config.json that name tokens."""
    from transformers import AutoTokenizer

    tokens = [*recipe.token_keys.values(), *recipe.other_tokens]
    write_tokenizer(folder, recipe.pre_tokenizer, VOCAB - len(tokens))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.chat_template = _TEMPLATE.replace("PLACEHOLDER", recipe.placeholder)
    tokenizer.save_pretrained(folder)
    return {key: tokenizer.convert_tokens_to_ids(token) for key, token in recipe.token_keys.items()}


def _randomize(name, weight, *, has_unscaled_attention):
    """The stock initialisation is too faint, and its norms too even, to show a misread convention."""
    import torch

    if name.endswith("A_log"):
        weight.copy_(torch.linspace(-5, 0, len(weight))[torch.randperm(len(weight))])
    elif name.endswith(("put_min", "put_max")):
        weight.uniform_(1, 2).mul_(-1 if name.endswith("min") else 1)
    elif name.endswith(("std_bias", "std_scale")):
        weight.uniform_(0.5, 1.5).mul_(10 if name.endswith("bias") else 1)
    elif weight.ndim == 1:
        weight.add_(0.2 * torch.randn_like(weight))
    elif "pos_embed" in name or "position_embedding" in name:
        weight.normal_(0, 0.5)
    else:
        weight.normal_(0, (weight[0].numel() if weight.ndim > 3 else weight.shape[-1]) ** -0.5)
    if has_unscaled_attention and ".k_norm." in name:
        weight.mul_(len(weight) ** -0.5)
    weight.copy_(weight.half())
