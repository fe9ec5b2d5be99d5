"""A small random DeepSeek V4 that reads images, and what llama.cpp makes of a prompt with three of them.

transformers has no class for this encoder, so its checkpoint is written here, with DeepSeek's names.
"""

import json
import zlib
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from luce.models.sources.synthetic import write_synthetic
from luce.models.text.special_tokens import DEEPSEEK_IMAGE
from support.oracles import DRIVER, Conversion, ask_mtmd, cached, digest, llama_convert
from support.tiny_deepseek import DEEPSEEK_SHAPES, deepseek_header
from support.vision import PILLOW, picture

SHAPES = DEEPSEEK_SHAPES["deepseek4"]
MAX_TOKENS = 142
SETTINGS = (f"images.max_tokens={MAX_TOKENS}",)
CONFIG = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "hidden_size": SHAPES.hidden_size,
    "vision_n_layers": 3,  # the converter numbers the aligner's matrices as blocks, so it needs three
    "vision_dim": 128,
    "vision_n_heads": 2,
    "vision_inter_dim": 192,
    "vision_patch_size": 14,
    "vision_rope_theta": 10000.0,
    "vision_downsample_ratio": 3,
    "vision_min_pixels": 100**2,
    "vision_max_n_token": 384,
    "vision_max_wh_ratio": 8,
}
# Texts, and the widths and heights of pictures. The first is shrunk, and is still too long for the window's ring.
# The second is enlarged, and the third squeezed. Their patches are no whole tokens, and their leading pads differ.
# The sizes avoid ties in the letterbox, which llama.cpp rounds up, and Pillow and DeepSeek's own code to even.
PROMPT = ["0123456789" * 3 + "||", (600, 490), "||", (44, 80), (330, 30), "9876543210" * 7]
PICTURES = [picture(*part) for part in PROMPT if not isinstance(part, str)]
MARKER = "<__media__>"


@dataclass(frozen=True)
class Answer:
    # A text's tokens, or an image's number of tokens.
    chunks: list
    embeddings: list[np.ndarray]
    logits: np.ndarray

    @property
    def tokens(self):
        """An image's tokens are -1."""
        return [token for chunk in self.chunks for token in ([-1] * chunk if isinstance(chunk, int) else chunk)]


def image_starts(chunks):
    starts = accumulate((chunk if isinstance(chunk, int) else len(chunk) for chunk in chunks), initial=0)
    return [start for start, chunk in zip(starts, chunks, strict=False) if isinstance(chunk, int)]


@dataclass(frozen=True)
class SmallDeepseekVlm:
    folder: Path

    @property
    def model(self):
        return self.folder / "model.gguf"

    @property
    def checkpoint(self):
        """It has only the vision tower."""
        return self.folder / "checkpoint"

    def projector(self, quant="F32"):
        """The file that llama.cpp's converter writes, as F32, BF16 or Q8_0."""
        return self.folder / f"mmproj-{quant}.gguf"

    @property
    def llama(self):
        """llama.cpp's answer to PROMPT."""
        *embeddings, logits = np.load(self.folder / "llama.npz").values()
        return Answer(json.loads((self.folder / "chunks.json").read_text()), embeddings, logits)

    def llama_chunks(self, prompt, min_tokens, max_tokens):
        """Lays out a prompt like PROMPT, and runs nothing."""
        images = [{"width": part[0], "height": part[1], "pixels": []} for part in prompt if not isinstance(part, str)]
        return json.loads(self._ask(prompt, images=images, min_tokens=min_tokens, max_tokens=max_tokens))

    def _ask(self, prompt, **request):
        text = "".join(part if isinstance(part, str) else MARKER for part in prompt)
        return ask_mtmd(model=self.model, projector=self.projector(), text=text, **request)

    def _run_llama(self):
        chunks = self.llama_chunks(PROMPT, -1, MAX_TOKENS)
        pads = [3 - start % 4 for start in image_starts(chunks)]
        images = [{"width": each.width, "height": each.height, "pixels": list(each.tobytes())} for each in PICTURES]
        answer = self._ask(PROMPT, images=images, min_tokens=-1, max_tokens=MAX_TOKENS, causal_tokens=pads)
        floats, embeddings, logits = np.frombuffer(answer.partition(b"\n")[2], np.float32), [], []
        for chunk in chunks:
            count = chunk if isinstance(chunk, int) else len(chunk)
            if isinstance(chunk, int):
                rows, floats = np.split(floats, [count * SHAPES.hidden_size])
                embeddings.append(rows.reshape(count, -1))
            rows, floats = np.split(floats, [count * SHAPES.vocab])
            logits.append(rows.reshape(count, -1))
        np.savez(self.folder / "llama.npz", *embeddings, np.vstack(logits))
        (self.folder / "chunks.json").write_text(json.dumps(chunks))


def small_deepseek_vlm():
    def make(folder):
        vlm = SmallDeepseekVlm(folder)
        write_vision_checkpoint(vlm.checkpoint)
        write_decoder(vlm.model)
        quants = ("F32", "BF16", "Q8_0")
        llama_convert(*(Conversion(vlm.checkpoint, vlm.projector(q), q.lower(), options=("--mmproj",)) for q in quants))
        vlm._run_llama()

    recipe = f"{digest(__file__, DRIVER / 'mtmd.cpp')}-{zlib.crc32(repr(SHAPES).encode()):x}"
    return SmallDeepseekVlm(cached(f"deepseek-vision-{PILLOW}-{recipe}", make))


def write_decoder(path):
    write_synthetic(deepseek_header("deepseek4", metadata={"vision": True}), path, extra_controls=[DEEPSEEK_IMAGE])


def write_vision_checkpoint(folder):
    """Its weights are exact in float16."""
    width, ffn, output = CONFIG["vision_dim"], CONFIG["vision_inter_dim"], CONFIG["hidden_size"]
    with_bias = {"vision.patch_embed.proj": (width, 3 * 14**2), "aligner.w1": (output, 9 * width)}
    with_bias["aligner.w2"] = output, output
    without_bias = {"vision.norm": (width,)}
    for block in (f"vision.blocks.{index}" for index in range(CONFIG["vision_n_layers"])):
        with_bias |= {f"{block}.attn.wqkv": (3 * width, width), f"{block}.attn.wo": (width, width)}
        without_bias |= {f"{block}.mlp.w1": (2 * ffn, width), f"{block}.mlp.w2": (width, ffn)}
        without_bias |= {f"{block}.norm1": (width,), f"{block}.norm2": (width,)}
    random = np.random.default_rng(0)
    tensors = {f"image_{name}": random.normal(0, 0.7, output) for name in ("start", "end", "newline", "pad")}
    tensors |= {f"{name}.bias": random.normal(0, 0.2, shape[0]) for name, shape in with_bias.items()}
    for name, shape in (with_bias | without_bias).items():
        tensors[f"{name}.weight"] = random.normal(*((1, 0.2) if len(shape) == 1 else (0, shape[1] ** -0.5)), shape)
    folder.mkdir(parents=True)
    save_file({name: values.astype(np.float16) for name, values in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
