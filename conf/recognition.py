"""Recognises a file or a hub id as one of the configured models, so that it gets that config's drafter and sampler."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from luce.conf import files, groups
from luce.conf.hub_names import parse_hub_name
from luce.conf.layers import Layer, checked
from luce.conf.schema.model import ModelConfig, ShapesConfig
from luce.errors import LuceError

# These settings belong to the model itself. The others describe one published copy of its weights.
_INHERITED = ("draft", "scorer", "expert_device", "sampler", "non_thinking_sampler", "thinking")
# These words of a name describe the packaging. A name with any other extra word at its end is a fine-tune's.
_PACKAGING = re.compile(r"gguf|mtp|instruct|it|hf|ud|imatrix|i1|b?f16|f32|mxfp4|moe|i?q\d|k|[01]|x{0,2}[sml]|nl|2512")


@dataclass(frozen=True)
class FileFacts:
    """Composing a config needs this much of a model's header."""

    names: tuple[str, ...]
    # Only the family, the layers, the hidden size and the vocabulary size are set.
    shapes: ShapesConfig
    # The file's own sampling parameters, under SamplerConfig's field names.
    sampler: Mapping[str, float] = field(default_factory=dict)
    has_mtp: bool = False
    # The bytes of the weights that decoding one token reads, or 0 if that is unknown.
    step_bytes: int = 0


def recognise(source: str, facts: FileFacts | None) -> ModelConfig | None:
    """Returns the config with the source's repository, or else the one with its header's name and shapes."""
    for name in _with_same_repo(source):
        if model := _configured(name):
            return model
    if facts is None:
        return None
    spellings = {spelling for name in facts.names for spelling in _spellings(name)}
    for name in files.names("model"):
        model = _configured(name) if "".join(_words(name)) in spellings else None
        if model and _signature(model.shapes) == _signature(facts.shapes):
            return model
    return None


def inherited_layer(model: ModelConfig) -> Layer:
    values = asdict(model)
    return Layer({"model": {key: values[key] for key in _INHERITED}})


def _with_same_repo(source: str) -> Iterator[str]:
    """Yields the packaged configs first, because a user's config for the same repository is a variant of one."""
    if os.path.lexists(source) or not (named := parse_hub_name(source)):
        return
    for name in sorted(files.names("model"), key=lambda name: name not in files.packaged_files("model")):
        with suppress(LuceError):  # a broken config is reported when it is named
            if named.repo.lower() in map(str.lower, groups.declared_repos("model", name)):
                yield name


def _configured(name: str) -> ModelConfig | None:
    try:
        return checked(groups.compose(model=groups.choose("model", name))).model
    except LuceError:
        return None


def _words(name: str) -> list[str]:
    words = re.findall(r"[a-z0-9]+", name.lower())
    while len(words) > 1 and _PACKAGING.fullmatch(words[-1]):
        words.pop()
    return words


def _spellings(name: str) -> tuple[str, str]:
    """A name may start with its maker's, as `Qwen_Qwen3.6-27B` and `Meta Llama 3.1 8B Instruct` do."""
    words = _words(name)
    return "".join(words), "".join(words[1:])


def _signature(shapes: ShapesConfig) -> tuple[str, int, int, int]:
    return shapes.family, shapes.layers, shapes.hidden_size, shapes.vocab
