"""transformers' results for whole vision-language models: SmolVLM's greedy text, and the small models' logits."""

import hashlib
import inspect
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw

from support.oracles import cached
from support.vision import PILLOW, SIZES, oracle_inputs, picture, small_vlm

REPLY_TOKENS = 20


@dataclass(frozen=True)
class Question:
    """Each picture is (width, height, shape, colour, caption). With `is_low_detail` it takes a single tile."""

    pictures: tuple
    text: str
    is_low_detail: bool = False

    def images(self):
        return [_drawing(*each) for each in self.pictures]


def _drawing(width, height, shape, colour, caption):
    image, unit = Image.new("RGB", (width, height), "white"), min(width, height) // 8
    draw, middle = ImageDraw.Draw(image), width // 2
    getattr(draw, shape)((middle - 2 * unit, unit, middle + 2 * unit, 5 * unit), fill=colour)
    draw.text((middle, 6.5 * unit), caption, "black", anchor="mm", font_size=1.5 * unit)
    return image


def smolvlm_checkpoint():
    files = ["*.json", "model.safetensors", "merges.txt"]
    return Path(
        snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=files, ignore_patterns="onnx/*")
    )


def smolvlm_greedy(question):
    """Returns the prompt's length, and the text of up to REPLY_TOKENS greedy tokens in float32."""

    def make(path):
        import torch
        from transformers import AutoModelForImageTextToText, AutoProcessor

        processor = AutoProcessor.from_pretrained(smolvlm_checkpoint(), backend="pil")
        content = [*[{"type": "image"}] * len(question.pictures), {"type": "text", "text": question.text}]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        size = {"longest_edge": 512 if question.is_low_detail else 2048}
        inputs = processor(text=text, images=[question.images()], size=size, return_tensors="pt")
        model = AutoModelForImageTextToText.from_pretrained(smolvlm_checkpoint(), dtype=torch.float32)
        tokens, length = (
            model.generate(**inputs, do_sample=False, max_new_tokens=REPLY_TOKENS)[0],
            inputs.input_ids.shape[1],
        )
        path.write_text(json.dumps([length, processor.decode(tokens[length:], skip_special_tokens=True)]))

    key = _key(question, REPLY_TOKENS, PILLOW, *map(inspect.getsource, (smolvlm_greedy, _drawing)))
    return tuple(json.loads(cached(f"smolvlm-greedy-{key}.json", make).read_text()))


def small_vlm_logits(name, tokens):
    """Returns [token, vocab] for a prompt that holds the pictures of SIZES, in order."""
    checkpoint = small_vlm(name).checkpoint

    def make(path):
        import torch
        from transformers import AutoModelForImageTextToText

        model = AutoModelForImageTextToText.from_pretrained(checkpoint, dtype=torch.float32)
        ids, inputs = torch.tensor([tokens]), oracle_inputs(name, [picture(*size) for size in SIZES])
        if name != "idefics3":
            inputs["mm_token_type_ids"] = (ids == model.config.image_token_id).int()
        with torch.no_grad(), path.open("wb") as file:
            np.save(file, model(input_ids=ids, **inputs).logits[0].numpy())

    key = _key(checkpoint.parent.name, tokens, inspect.getsource(small_vlm_logits))
    return np.load(cached(f"small-vlm-logits-{name}-{key}.npy", make))


def _key(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
