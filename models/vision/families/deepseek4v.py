"""The encoder of DeepSeek V4 Flash Vision: RMSNorm, SwiGLU and axial RoPE, and then an MLP over 3 x 3 patches.

An image's tokens are leading pads, a start token, the grid, trailing pads and an end token. All but the merged patches
are learned embeddings. Each row of the grid ends in a newline, and each two rows are interleaved by column.
So every group of the decoder's compressor is a square of 2 x 2 tokens.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import count, product
from math import ceil, floor, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from luce.conf.schema.images import ImagesConfig
from luce.conf.schema.model import VisionConfig
from luce.models.gguf.header import Header
from luce.models.graph import Value
from luce.models.ops.compressed_attention import IMAGE_ALIGNMENT, leading_pads
from luce.models.ops.elementwise import gelu, silu
from luce.models.ops.norms import RmsNorm
from luce.models.ops.vision import CHANNELS, AxialLayout, AxialRope, EncoderAttention, MergePatches, Merging, PatchGrid
from luce.models.text.special_tokens import DEEPSEEK_IMAGE
from luce.models.vision.family import Json, VisionCheckpoint, VisionFamily
from luce.models.vision.network import Framing, VisionNetwork
from luce.models.vision.processor import ImageLayout, ImageProcessor, Pixels, Tile
from luce.models.vision.reader import VisionLayer, VisionReader
from luce.models.vision.transformer import PATCH_KERNELS, patch_embedding, require_symmetric_pixels, vision_transformer

PROJECTOR_TYPE = "deepseek4v"
# GGUF's name of each learned embedding, and the checkpoint's.
LEARNED_TOKENS = {
    "v.token_embd.img_start": "image_start",
    "v.token_embd.img_end": "image_end",
    "v.image_newline": "image_newline",
    "v.token_embd.img_pad": "image_pad",
}
# The model was trained with images of at most 384 tokens. Fewer than 16 would hardly hold the learned ones.
MIN_TOKEN_LIMIT, MAX_TOKEN_LIMIT = 16, 384
# A wider image is squeezed.
MAX_ASPECT_RATIO = 8
BACKGROUND = (127, 127, 127)


def network(model: VisionReader) -> VisionNetwork:
    require_symmetric_pixels(model)
    embedded, sublayers = patch_embedding(model, bias=True), [attention, feed_forward]
    encoder = vision_transformer(model, embedded, sublayers, aligner, final_norm=partial(final_norm, model))
    learned = tuple(model.tensor(name, model.output_size) for name in LEARNED_TOKENS)
    return replace(encoder, framing=Framing(learned, token_order))


def attention(layer: VisionLayer, x: Value) -> Value:
    model, widths = layer.model, dict.fromkeys(("attn_q", "attn_k", "attn_v"), x.width)
    q, k, v = layer.linears(layer.rms_norm("ln1", x), widths, merged="attn_qkv", usually_merged=True, bias=True)
    base = model.real("rope.freq_base", minimum=1.0, maximum=1e9, default=10000.0)
    q, k = (AxialRope(each, PatchGrid(), model.head_dim, base, AxialLayout.SPLIT_PAIRS) for each in (q, k))
    return x + layer.linear("attn_out", EncoderAttention(q, k, v, model.head_dim), x.width, bias=True)


def feed_forward(layer: VisionLayer, x: Value) -> Value:
    normed, size = layer.rms_norm("ln2", x), layer.count("feed_forward_length")
    gate, up = layer.linear("ffn_gate", normed, size), layer.linear("ffn_up", normed, size)
    return x + layer.linear("ffn_down", silu(gate) * up, x.width)


def final_norm(model: VisionReader, x: Value) -> Value:
    return RmsNorm(x, x.width, model.eps, model.tensor("v.post_ln.weight", x.width))


def aligner(model: VisionReader, x: Value) -> Value:
    merged = MergePatches(x, PatchGrid(), model.count("projector.scale_factor"), Merging.UNFOLD)
    hidden = gelu(model.linear("mm.1", merged, model.output_size, bias=True))
    return model.linear("mm.2", hidden, model.output_size, bias=True)


def token_order(grid: tuple[int, int], tokens: int = 0) -> list[int]:
    """See `Framing.order`. Leading pads make up the number of `tokens`."""
    rows, columns = grid
    start, end, newline, pad = range(rows * columns, rows * columns + len(LEARNED_TOKENS))
    interleaved = [
        pad if row == rows else newline if column == columns else row * columns + column
        for upper, column in product(range(0, rows, 2), range(columns + 1))
        for row in (upper, upper + 1)
    ]
    span = [start, *interleaved, *[pad] * (-len(interleaved) % IMAGE_ALIGNMENT), end]
    return [pad] * (tokens - len(span)) + span


@dataclass(frozen=True, kw_only=True)
class DeepseekProcessor(ImageProcessor):
    """Scales an image to whole patches, which need not be whole tokens, and letterboxes it."""

    placeholder = row_token = DEEPSEEK_IMAGE

    min_pixels: int

    @property
    def max_tile_tokens(self) -> int:
        return max(self.max_tokens, MIN_TOKEN_LIMIT)

    def layout(self, width: int, height: int, position: int = 0) -> ImageLayout:
        grid = self._merged(*self._patches(width, height))
        tokens = leading_pads(position) + len(token_order(grid))
        return ImageLayout(self.row_token * tokens, (Tile(tokens, grid),))

    def pixels(self, image: Image.Image) -> list[Pixels]:
        rows, columns = self._patches(*image.size)
        size = columns * self.patch_size, rows * self.patch_size
        # A letterbox would leave a panorama mostly grey, and a thin column without a single pixel.
        if image.width >= MAX_ASPECT_RATIO * image.height or 2 * image.width * size[1] <= image.height:
            return [np.asarray(image.resize(size, Image.Resampling.BICUBIC))]
        return [np.asarray(ImageOps.pad(image, size, Image.Resampling.BICUBIC, BACKGROUND))]

    def _merged(self, rows: int, columns: int) -> tuple[int, int]:
        return ceil(rows / self.merge_size), ceil(columns / self.merge_size)

    def _patches(self, width: int, height: int) -> tuple[int, int]:
        """Returns the rows and the columns of patches. They leave room for the leading pads at any position."""
        width = min(width, MAX_ASPECT_RATIO * height)
        min_pixels = min(self.min_pixels, self.max_tile_tokens * self.token_pixels**2)
        if width * height < min_pixels:
            enlarge = sqrt(min_pixels / (width * height))
            width, height = int(width * enlarge), int(height * enlarge)
        limit = self.max_tile_tokens - leading_pads(0)
        patches = ceil(height / self.patch_size), ceil(width / self.patch_size)
        # The start and end tokens take two. Trailing pads may take two more, which a second or third attempt finds.
        grid_tokens = count(limit - 2, -1)
        while not self._fits(self._merged(*patches), limit):
            patches = self._shrunk(width, height, next(grid_tokens))
        return patches

    @staticmethod
    def _fits(grid: tuple[int, int], tokens: int) -> bool:
        return grid[0] * grid[1] < tokens and len(token_order(grid)) <= tokens

    def _shrunk(self, width: int, height: int, grid_tokens: int) -> tuple[int, int]:
        """Returns the patches of the largest grid of pairs of rows, with their newlines, within `grid_tokens`."""
        # This solves rows * (columns + 1) = grid_tokens at the image's aspect ratio.
        tallness = height / width
        columns = sqrt(grid_tokens / tallness + 0.25) - 0.5
        rows = columns * tallness
        if columns < 1:
            return grid_tokens // 4 * 2 * self.merge_size, self.merge_size
        if rows < 2:
            return 2 * self.merge_size, (grid_tokens // 2 - 1) * self.merge_size
        scale = min(floor(columns) * self.token_pixels / width, floor(rows / 2) * 2 * self.token_pixels / height)
        return floor(height * scale / self.patch_size), floor(width * scale / self.patch_size)


def processor(model: VisionReader, settings: ImagesConfig, decoder: Header) -> DeepseekProcessor:
    merge_size = model.count("projector.scale_factor")
    min_pixels = (settings.min_tokens or 0) * (model.patch_size * merge_size) ** 2
    return DeepseekProcessor(
        patch_size=model.patch_size,
        merge_size=merge_size,
        max_tokens=min(settings.max_tokens or MAX_TOKEN_LIMIT, MAX_TOKEN_LIMIT),
        bidirectional=True,
        min_pixels=min_pixels or model.count("image_min_pixels", minimum=0),
    )


def shapes(config: Json, image_processor: Json) -> VisionConfig:
    return VisionConfig(
        family=PROJECTOR_TYPE,
        layers=config["vision_n_layers"],
        hidden_size=config["vision_dim"],
        ffn=config["vision_inter_dim"],
        heads=config["vision_n_heads"],
        patch_size=config["vision_patch_size"],
        metadata={
            "projector.scale_factor": config["vision_downsample_ratio"],
            "image_min_pixels": config["vision_min_pixels"],
            "rope.freq_base": config.get("vision_rope_theta"),
        },
    )


def convert_tensor(name: str, values: NDArray[Any]) -> NDArray[Any]:
    """A checkpoint stacks the gate and up matrices, and has the patch embedding as a matrix."""
    if name in PATCH_KERNELS:
        return values.reshape(len(values), CHANNELS, round(sqrt(values.shape[1] / CHANNELS)), -1)
    if ".ffn_gate." in name or ".ffn_up." in name:
        return np.split(values, 2)[".ffn_up." in name]
    return values


FAMILY = VisionFamily(
    PROJECTOR_TYPE,
    ("deepseek4",),
    network,
    processor,
    (DEEPSEEK_IMAGE,),
    VisionCheckpoint(
        ("deepseek_v4",),
        shapes,
        block="vision.blocks.{}",
        tensor_names={
            "v.patch_embd": "vision.patch_embed.proj",
            "ln1": "norm1",
            "attn_qkv": "attn.wqkv",
            "attn_out": "attn.wo",
            "ln2": "norm2",
            "ffn_gate": "mlp.w1",
            "ffn_up": "mlp.w1",
            "ffn_down": "mlp.w2",
            "v.post_ln": "vision.norm",
            "mm.1": "aligner.w1",
            "mm.2": "aligner.w2",
            **LEARNED_TOKENS,
        },
        convert_tensor=convert_tensor,
        tower_key="vision_n_layers",
    ),
    limits={"image_min_pixels": 2**26},
    decoder_tensors=("blk.0.exp_probs_b_vl.bias",),
    activation_key="clip.use_silu",
)
