"""Describes a served model for /api/tags, /api/show and /api/ps."""

import hashlib
import math
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from gguf import LlamaFileType

from luce.models.gguf.header import Header
from luce.serve.chat.conversation import Json
from luce.serve.model import Model
from luce.serve.ollama.reply import timestamp
from luce.serve.pool.served import ServedModel

# Ollama reports a model that never expires with a date that is centuries away.
_NEVER_SECONDS = 292 * 365 * 86400
# Ollama's own names for the sampling parameters, where they differ from luce's.
_PARAMETER_NAMES = {"repetition_penalty": "repeat_penalty"}
_MAX_VALUE_CHARACTERS = 1024


def tag_of(served: ServedModel) -> Json:
    """Ollama's clients expect every name to have a tag."""
    model = served.service.model
    name = model.name if ":" in model.name else f"{model.name}:latest"
    return {
        "name": name,
        "model": name,
        "modified_at": _modified_at(served),
        "size": model.header.nbytes,
        # Hashing the weights would take a minute, and clients only compare this value.
        "digest": hashlib.sha256(f"{name}\n{served.identity}".encode(errors="replace")).hexdigest(),
        "details": _details(model.header),
    }


def process_of(served: ServedModel) -> Json:
    size = served.plan.total
    return tag_of(served) | {
        "size": size,
        "size_vram": 0 if served.device == "cpu" else size,
        "context_length": served.context,
        "expires_at": timestamp(time.time() + min(served.seconds_until_unload, _NEVER_SECONDS)),
    }


def show(served: ServedModel) -> Json:
    """The caller has awaited `template_probed`. Clients size their prompts by the context, so it is the served one."""
    model, header = served.service.model, served.service.model.header
    sampler = {_PARAMETER_NAMES.get(name, name): value for name, value in vars(model.config.model.sampler).items()}
    parameters = {"num_ctx": served.context} | sampler
    sizes = {
        "general.parameter_count": _parameter_count(header),
        f"{header.architecture}.context_length": served.context,
    }
    return {
        "modified_at": _modified_at(served),
        "details": _details(header),
        "capabilities": _capabilities(model),
        "parameters": "\n".join(f"{name:<30} {value}" for name, value in parameters.items()),
        "template": _go_template(model),
        "model_info": _scalar_metadata(header) | {"general.architecture": header.architecture} | sizes,
    }


def _capabilities(model: Model) -> list[str]:
    template = model.capabilities
    has: dict[str, object] = {
        "tools": template.call_format,
        "insert": model.tokenizer.fim,
        "thinking": template.supports_reasoning,
        "vision": model.image_processor,
    }
    return ["completion", *(name for name, is_supported in has.items() if is_supported)]


def _go_template(model: Model) -> str:
    """Editors send `suffix` only to a model whose Go template mentions it. The Jinja template is not shown."""
    if (fim := model.tokenizer.fim) is None:
        return "{{ .Prompt }}"
    prefix, suffix, middle = (model.tokenizer.decode([token], control=True) for token in fim[:3])
    infill = prefix + "{{ .Prompt }}" + suffix + "{{ .Suffix }}" + middle
    return "{{ if .Suffix }}" + infill + "{{ else }}{{ .Prompt }}{{ end }}"


def _details(header: Header) -> Json:
    count = _parameter_count(header)
    return {
        "parent_model": "",
        "format": "gguf",
        "family": header.architecture,
        "families": [header.architecture],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": _quantization(header),
    }


def _parameter_count(header: Header) -> int:
    return sum(tensor.size for tensor in header.tensors.values())


def _quantization(header: Header) -> str:
    """Returns the quant mix that the file names, or else the type that holds most of its bytes."""
    if type(file_type := header.metadata.get("general.file_type")) is int:
        with suppress(ValueError):
            return LlamaFileType(file_type).name.partition("_")[2]
    sizes = Counter[str]()
    for tensor in header.tensors.values():
        sizes[tensor.type.name] += tensor.nbytes
    return sizes.most_common(1)[0][0]


def _scalar_metadata(header: Header) -> Json:
    """Leaves out the vocabulary, the chat template and whatever JSON cannot hold."""

    def is_shown(value: object) -> bool:
        if isinstance(value, str):
            return len(value) <= _MAX_VALUE_CHARACTERS
        return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))

    return {key: value for key, value in header.metadata.items() if is_shown(value) and "chat_template" not in key}


def _modified_at(served: ServedModel) -> str:
    with suppress(OSError):
        return timestamp(Path(served.props["model_path"]).stat().st_mtime)
    return timestamp(0)
