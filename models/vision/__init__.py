"""Vision encoders and their projectors, which turn an image into embeddings for the decoder.

As in llama.cpp, "the projector" is also the file that holds both.
"""

import pkgutil
import reprlib
from functools import cache
from importlib import import_module

from luce.conf.schema.images import ImagesConfig
from luce.errors import LuceError
from luce.models.gguf.header import Header
from luce.models.modeling.reader import unsupported
from luce.models.vision import families
from luce.models.vision.family import VisionFamily
from luce.models.vision.network import VisionNetwork
from luce.models.vision.processor import ImageProcessor
from luce.models.vision.reader import ARCHITECTURE, VisionReader

# A file that also has an audio encoder names each type by its modality.
TYPE_KEYS = ("clip.projector_type", "clip.vision.projector_type")
AUDIO_TENSORS = ("a.", "mm.a.")


@cache
def registry() -> dict[str, VisionFamily]:
    """Maps each projector type to its family."""
    modules = (import_module(f"{families.__name__}.{each.name}") for each in pkgutil.iter_modules(families.__path__))
    return {module.FAMILY.projector_type: module.FAMILY for module in modules}


def family_named(projector_type: object) -> VisionFamily:
    if not isinstance(projector_type, str) or projector_type not in registry():
        raise LuceError(f"unknown projector type {reprlib.repr(projector_type)}; luce runs {', '.join(registry())}")
    return registry()[projector_type]


def family_of(projector: Header) -> VisionFamily:
    if projector.architecture != ARCHITECTURE:
        cause = f"the file is not a projector of llama.cpp's, but of type {reprlib.repr(projector.architecture)}"
        raise LuceError(f"{cause}; give one that llama.cpp's converter has written with --mmproj")
    return family_named(next((projector.metadata[key] for key in TYPE_KEYS if key in projector.metadata), None))


def families_for(decoder: Header) -> list[VisionFamily]:
    """Lists the families that the model could have a projector of. For most text models there are none."""
    tokens = decoder.metadata.get("tokenizer.ggml.tokens")
    candidates = (family for family in registry().values() if decoder.architecture in family.architectures)
    candidates = (each for each in candidates if all(name in decoder.tensors for name in each.decoder_tensors))
    return [each for each in candidates if isinstance(tokens, list) and all(t in tokens for t in each.control_tokens)]


def vision_network(projector: Header) -> VisionNetwork:
    """Builds the projector's network. A file that the network would not compute faithfully is refused."""
    family = family_of(projector)
    model = VisionReader(projector, family.limits)
    network = family.network(model)
    for name in projector.tensors:
        if name not in model.used_tensors and not name.startswith(AUDIO_TENSORS):
            raise unsupported(f"the tensor {name!r} in its projector")
    return network


def image_processor(projector: Header, decoder: Header, settings: ImagesConfig) -> ImageProcessor:
    family = family_of(projector)
    return family.processor(VisionReader(projector, family.limits), settings, decoder)


def require_match(projector: Header, decoder: Header) -> None:
    """Refuses a projector that was made for another model."""
    family, width = family_of(projector), vision_network(projector).output_size
    hidden_size = decoder.metadata.get(f"{decoder.architecture}.embedding_length")
    if decoder.architecture not in family.architectures:
        cause = f"it is of type {family.projector_type}, and the model's architecture is {decoder.architecture}"
    elif width != hidden_size:
        cause = f"its embeddings have {width} values, and the model's have {hidden_size}"
    elif missing := [name for name in family.decoder_tensors if name not in decoder.tensors]:
        cause = f"the model's file is a text-only one, without the tensor {missing[0]}"
    elif family not in families_for(decoder):
        cause = f"the model's vocabulary lacks some of {', '.join(family.control_tokens)}"
    else:
        return
    raise LuceError(f"the projector belongs to another model: {cause}; set model.projector to this model's own")
