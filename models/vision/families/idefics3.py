"""The encoder of SmolVLM and Idefics3: SigLIP on square tiles, then a pixel shuffle and one matrix."""

from dataclasses import dataclass
from functools import partial
from math import ceil, isqrt

import numpy as np
from PIL import Image

from luce.conf.schema.images import ImagesConfig
from luce.conf.schema.model import VisionConfig
from luce.models.gguf.header import Header
from luce.models.graph import Value
from luce.models.ops.vision import EncoderAttention, MergePatches, Merging, PatchGrid
from luce.models.vision.family import Json, VisionCheckpoint, VisionFamily
from luce.models.vision.network import VisionNetwork
from luce.models.vision.processor import ImageLayout, ImageProcessor, Pixels, Tile
from luce.models.vision.reader import VisionLayer, VisionReader
from luce.models.vision.transformer import (
    add_learned_positions,
    gelu_mlp_sublayer,
    patch_embedding,
    require_symmetric_pixels,
    vision_transformer,
)

PROJECTOR_TYPE = "idefics3"
BOUNDARY_TOKEN, OVERVIEW_TOKEN = "<fake_token_around_image>", "<global-img>"
# The vocabulary names the rows and the columns of tiles up to this number.
MAX_TILES_PER_SIDE = 6


def network(model: VisionReader) -> VisionNetwork:
    require_symmetric_pixels(model)
    embedded = add_learned_positions(model, patch_embedding(model, bias=True))
    final_norm = partial(model.layer_norm, "v.post_ln")
    return vision_transformer(model, embedded, [attention, feed_forward], connector, final_norm=final_norm)


def attention(layer: VisionLayer, x: Value) -> Value:
    normed = layer.layer_norm("ln1", x)
    q, k, v = (layer.linear(role, normed, x.width, bias=True) for role in ("attn_q", "attn_k", "attn_v"))
    return x + layer.linear("attn_out", EncoderAttention(q, k, v, layer.model.head_dim), x.width, bias=True)


def feed_forward(layer: VisionLayer, x: Value) -> Value:
    """Older files swap the names of the two matrices, which only their shapes show."""
    named_up = layer.model.header.tensors.get(layer.name("ffn_up.weight"))
    if named_up and named_up.inputs != x.width:
        return gelu_mlp_sublayer(layer, x, up="ffn_down", down="ffn_up")
    return gelu_mlp_sublayer(layer, x)


def connector(model: VisionReader, x: Value) -> Value:
    shuffled = MergePatches(x, PatchGrid(), model.count("projector.scale_factor"), Merging.CONCATENATE)
    return model.linear("mm.model.fc", shuffled, model.output_size)


@dataclass(frozen=True, kw_only=True)
class TilingProcessor(ImageProcessor):
    """Cuts an image into tiles, and appends an overview: the whole image, scaled to one tile."""

    placeholder = row_token = "<image>"

    tile_pixels: int
    # Every image is scaled, up or down, until its longer side has this many pixels, if `max_tokens` allows.
    longest_edge: int

    @property
    def max_tile_tokens(self) -> int:
        return (self.tile_pixels // self.token_pixels) ** 2

    def layout(self, width: int, height: int, position: int = 0) -> ImageLayout:
        columns, rows = self._tile_counts(*self._scaled_size(width, height))
        tokens, side = self.row_token * self.max_tile_tokens, self.tile_pixels // self.token_pixels
        text, tiles = BOUNDARY_TOKEN + OVERVIEW_TOKEN + tokens + BOUNDARY_TOKEN, 1
        if rows * columns > 1:
            lines = (
                "".join(f"{BOUNDARY_TOKEN}<row_{row + 1}_col_{column + 1}>{tokens}" for column in range(columns))
                for row in range(rows)
            )
            text, tiles = "\n".join([*lines, "", text]), rows * columns + 1
        return ImageLayout(text, (Tile(self.max_tile_tokens, (side, side)),) * tiles)

    def pixels(self, image: Image.Image) -> list[Pixels]:
        side, lanczos = self.tile_pixels, Image.Resampling.LANCZOS
        image = image.resize(self._scaled_size(*image.size), lanczos)
        columns, rows = self._tile_counts(*image.size)
        image = image.resize((columns * side, rows * side), lanczos)
        tiles = np.asarray(image).reshape(rows, side, columns, side, -1).swapaxes(1, 2).reshape(-1, side, side, 3)
        return [*tiles, np.asarray(image.resize((side, side), lanczos))] if len(tiles) > 1 else [*tiles]

    def _scaled_size(self, width: int, height: int) -> tuple[int, int]:
        tiles_per_side = max(isqrt(max(self.max_tokens // self.max_tile_tokens - 1, 0)), 1)
        edge, aspect = min(self.longest_edge, tiles_per_side * self.tile_pixels), width / height
        if width >= height:
            return edge, _even(int(edge / aspect))
        return _even(int(edge * aspect)), edge

    def _tile_counts(self, width: int, height: int) -> tuple[int, int]:
        """Stretches the longer side to whole tiles, and then the shorter one. Returns the columns and the rows."""
        side, aspect = self.tile_pixels, width / height
        longer = ceil(max(width, height) / side)
        if width >= height:
            return longer, ceil(max(int(longer * side / aspect), 1) / side)
        return ceil(max(int(longer * side * aspect), 1) / side), longer


def _even(pixels: int) -> int:
    return max(pixels + pixels % 2, 1)


def processor(model: VisionReader, settings: ImagesConfig, decoder: Header) -> TilingProcessor:
    side, merge_size = model.count("image_size"), model.count("projector.scale_factor")
    tokens_per_side, remainder = divmod(side, model.patch_size * merge_size)
    if remainder or not tokens_per_side:
        raise model.fault(f"its tiles of {side} pixels are not whole tokens")
    return TilingProcessor(
        patch_size=model.patch_size,
        merge_size=merge_size,
        max_tokens=settings.max_tokens or (MAX_TILES_PER_SIDE**2 + 1) * tokens_per_side**2,
        tile_pixels=side,
        longest_edge=min(model.count("preproc_image_size", default=4 * side), MAX_TILES_PER_SIDE * side),
    )


def shapes(config: Json, image_processor: Json) -> VisionConfig:
    # SmolVLM2's files leave out the settings that have transformers' defaults.
    defaults = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16}
    tower: Json = defaults | config["vision_config"]
    return VisionConfig(
        family=PROJECTOR_TYPE,
        layers=tower["num_hidden_layers"],
        hidden_size=tower["hidden_size"],
        ffn=tower["intermediate_size"],
        heads=tower["num_attention_heads"],
        patch_size=tower["patch_size"],
        image_size=tower["image_size"],
        eps=tower.get("layer_norm_eps", 1e-6),
        metadata={
            "projector.scale_factor": config.get("scale_factor", 2),
            "preproc_image_size": (image_processor.get("size") or tower.get("size") or {}).get("longest_edge"),
        },
    )


FAMILY = VisionFamily(
    PROJECTOR_TYPE,
    ("llama",),
    network,
    processor,
    (TilingProcessor.row_token, BOUNDARY_TOKEN),
    VisionCheckpoint(
        ("idefics3", "smolvlm"),
        shapes,
        block="vision_model.encoder.layers.{}",
        tensor_names={
            "v.patch_embd": "vision_model.embeddings.patch_embedding",
            "v.position_embd": "vision_model.embeddings.position_embedding",
            "ln1": "layer_norm1",
            **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")},
            "ln2": "layer_norm2",
            "ffn_up": "mlp.fc1",
            "ffn_down": "mlp.fc2",
            "v.post_ln": "vision_model.post_layernorm",
            "mm.model.fc": "connector.modality_projection.proj",
        },
    ),
    limits={"preproc_image_size": 2**13},
)
