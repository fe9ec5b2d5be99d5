"""Turns command-line overrides into a validated `Config`.

The layers, lowest first, are the schema's defaults, the config that a file is recognised as, the file's own sampler,
the config of each group, the caller's layer and the overrides.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

from luce.compat.settings import with_current_keys
from luce.conf import files, groups
from luce.conf.auto import auto_hardware, named_hardware
from luce.conf.devices import find_devices, main_position
from luce.conf.fallback_draft import fallback_drafts
from luce.conf.hub_names import parse_hub_name
from luce.conf.last_model import last_model
from luce.conf.layers import Layer, checked, kinds_of, parse_value, top_value
from luce.conf.ollama_names import is_ollama_name, missing_ollama_model
from luce.conf.recognition import FileFacts, inherited_layer, recognise
from luce.conf.schema import Config
from luce.conf.schema.draft import DraftKind
from luce.conf.schema.model import ModelConfig, SamplerChanges
from luce.errors import LuceError, unknown
from luce.progress import notice_once

FIRST_MODEL = "smollm2-360m"
NO_DRAFT = DraftKind.none.value
FILELESS_DRAFTS = tuple(kind.value for kind in DraftKind if kind is not DraftKind.dflash)


def parse_overrides(overrides: Sequence[str]) -> dict[str, str]:
    """Returns the text of each key that the user set. If a key is given twice, the last value wins."""
    given = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise LuceError(f"{override!r} is not a setting; write key=value, as in model={FIRST_MODEL}")
        given[key.lstrip("+")] = text  # Hydra's `+key` adds a key, but here every key exists already
    return with_current_keys(given)


def load_config(
    overrides: Sequence[str] = (),
    *,
    layer: Mapping[str, object] | None = None,
    inspect: Callable[[ModelConfig], FileFacts | None] | None = None,
    speculate: bool = False,
) -> Config:
    """Composes the config. `layer`, such as a profile's values, lies under the overrides.

    The keys of `layer` are dotted or nested. Text under a group's name, as in `{"hardware": "h100"}`, chooses a config.
    `inspect` reads the model's header, so that a file is recognised by its name and shapes and gives its own sampler.
    With `speculate`, a model without a drafter gets its MTP block or n-gram lookup, where that cannot slow it down.
    """
    given, below = parse_overrides(overrides), with_current_keys(layer or {})
    chosen = {group: str(below.pop(group)) for group in files.GROUPS if isinstance(below.get(group), str)}
    chosen |= {group: given.pop(group) for group in files.GROUPS if group in given}
    values = {key: parse_value(key, text) for key, text in given.items()}
    # A profile stores some settings as the text that the user typed.
    below |= {key: parse_value(key, text) for key, text in below.items() if isinstance(text, str) and kinds_of(key)}

    for group in ("model", "draft"):
        if source := values.get(f"{group}.source"):
            chosen.setdefault(group, str(source))
    model = _absolute("model", chosen["model"] if "model" in chosen else _default_model(quiet="profile" in given))
    hardware = _absolute("hardware", chosen.get("hardware", "auto"))
    model_choice = _choose_weights("model", model)
    above = [Layer(below), Layer(values)]
    layers = groups.compose(model=model_choice, hardware=_choose_hardware(hardware, above))
    above.insert(0, _without_hub_files(above))
    above.insert(0, _for_both_modes([*model_choice.layers, *above]))
    has_own_draft = "draft" in chosen or top_value([*layers, *above], "model", "draft") is not None
    facts, recognised = _identify(checked([*layers, *above]).model, inspect)
    # The file's sampler wins over a recognised config's, but not over a config that the user named.
    own_sampler = Layer({"model.sampler": dict(facts.sampler)} if facts else {})
    layers = [*([inherited_layer(recognised)] if recognised else []), own_sampler, *layers]

    def with_draft(choice: str) -> Config:
        optional = Layer({"draft.optional": not has_own_draft and choice != NO_DRAFT})
        return checked([*layers, *_draft_layers(choice), optional, *above])

    default_draft = str(top_value([*layers, *above], "model", "draft") or NO_DRAFT)
    draft = _absolute("draft", chosen.get("draft", default_draft))
    config = with_draft(draft)
    if "draft" not in chosen and _drafter_mismatches(config, facts):
        notice_once(f"Not using {config.draft.name}, the model's default drafter: it was made for other model.shapes.")
        draft, config = NO_DRAFT, with_draft(NO_DRAFT)
    if recognised:
        drafter = f" and its drafter, {config.draft.name}" if config.draft.optional else ""
        notice_once(f"Recognised {config.model.name} as {recognised.name}: using that config's sampler{drafter}.")
    if speculate and not has_own_draft and config.draft.kind is DraftKind.none:
        for kind in fallback_drafts(config, facts):
            with suppress(LuceError):  # the kind conflicts with another setting
                draft, config = kind.value, with_draft(kind.value)
                break
    config.choices = {"model": model, "hardware": hardware, "draft": draft}
    return config


def _choose_hardware(name: str, above: Sequence[Layer]) -> groups.Choice:
    """With `split.devices`, the hardware is that of the list's main device."""
    listed = top_value(above, "split", "devices")
    if not listed:
        return auto_hardware() if name == "auto" else named_hardware(name)
    devices = find_devices(checked([Layer({"split.devices": listed})]).split.devices, "split.devices")
    main = devices[main_position(devices)]
    if name != "auto" and not main.is_ordinal and name != main.name:
        raise LuceError(f"hardware={name} must describe {main.name}, the main device of split.devices; leave it out")
    return main.hardware_choice() if name == "auto" else named_hardware(name)


def _identify(
    model: ModelConfig, inspect: Callable[[ModelConfig], FileFacts | None] | None
) -> tuple[FileFacts | None, ModelConfig | None]:
    """Returns what the model's header says, and the config that a bare source is recognised as."""
    facts = inspect(model) if inspect else None
    return facts, recognise(model.source, facts) if model.source and not model.shapes.family else None


def _for_both_modes(users: Sequence[Layer]) -> Layer:
    """A parameter that the user sets in `model.sampler` also replaces a packaged config's non-thinking value."""

    def names(section: str) -> set[str]:
        sections = [top_value([layer], "model", section) for layer in users]
        return {name for values in sections if isinstance(values, Mapping) for name in values}

    unset = (names("sampler") - names("non_thinking_sampler")) & {each.name for each in fields(SamplerChanges)}
    return Layer({f"model.non_thinking_sampler.{name}": None for name in unset})


def _without_hub_files(layers: Sequence[Layer]) -> Layer:
    """A config's `hub.file` and `hub.revision` belong to its own repository, so another `source` unsets them."""
    replaced = [group for group in ("model", "draft") if top_value(layers, group, "source")]
    return Layer({f"{group}.hub.{key}": None for group in replaced for key in ("file", "revision")})


def _default_model(*, quiet: bool) -> str:
    last = last_model()
    if last is not None and not _is_available(last):
        last = None
    if not quiet:
        reason = "the model last built for this machine" if last else "the default model"
        notice_once(f"Using {last or FIRST_MODEL}, {reason}; choose another with model=NAME.")
    return last or FIRST_MODEL


def _is_available(model: str) -> bool:
    is_config = model.partition(":")[0] in files.names("model")
    return is_config or _exists(model) or _is_hub_id(model) or is_ollama_name(model)


def _absolute(group: str, choice: str) -> str:
    """Makes a path absolute, so that the choice can be stored. A config's name wins over a file of that name."""
    if not choice:
        raise LuceError(f"{group}= needs a value; choose from {', '.join(_names(group))}")
    if choice in (*_names(group), "auto"):
        return choice
    path = files.literal_path(choice)
    is_file = choice.lower().endswith(files.YAML_SUFFIXES) or (group != "hardware" and _exists(path))
    return str(path) if is_file else choice


def _names(group: str) -> list[str]:
    return [*(FILELESS_DRAFTS if group == "draft" else ()), *files.names(group)]


def _choose_weights(group: str, choice: str) -> groups.Choice:
    if choice in files.names(group) or choice.lower().endswith(files.YAML_SUFFIXES):
        return groups.choose(group, choice)
    name, _, quant = choice.rpartition(":")
    if name in files.names(group) and re.fullmatch(r"[\w-]+", quant):
        named = groups.choose(group, name)
        return groups.Choice(named.packaged, [*named.layers, Layer({f"{group}.quant": quant})])
    if "/" not in choice and not choice.lower().endswith(".gguf") and not is_ollama_name(choice):
        error = unknown(group, choice, _names(group))
        raise LuceError(f"{error} ({missing_ollama_model(choice)})") if ":" in choice else error
    name = re.sub(r"(?i)(-\d{5}-of-\d{5})?\.gguf$", "", _last_part(choice))
    return groups.Choice(layers=[Layer({group: {"name": name, "source": choice}})])


def _last_part(source: str) -> str:
    """Returns the file's name, or else the repository's with its quant, however the source is spelt."""
    if os.path.lexists(source) or not (named := parse_hub_name(source)):
        return Path(source).name
    return Path(named.file or named.repo).name + (f":{named.quant}" if named.quant else "")


def _draft_layers(choice: str) -> list[Layer]:
    if choice in FILELESS_DRAFTS:
        return [Layer({"draft": {"name": choice, "kind": choice}})]
    return [Layer({"draft.kind": DraftKind.dflash}), *groups.compose(draft=_choose_weights("draft", choice))]


def _drafter_mismatches(config: Config, facts: FileFacts | None) -> bool:
    """Tells whether the model's shapes differ from those that the drafter's config was written for."""
    model = facts.shapes if facts and config.draft.optional else config.model.shapes
    draft = config.draft.shapes
    fits = (model.layers, model.hidden_size, model.vocab) == (draft.target_layers, draft.hidden_size, draft.vocab)
    return bool(model.family and draft.layers) and not fits


def _exists(path: str | Path) -> bool:
    # Path.exists raises an error for a name that is too long, which here is only not a file's.
    return os.path.exists(path)  # noqa: PTH110


def _is_hub_id(choice: str) -> bool:
    return "/" in choice and not Path(choice).is_absolute()
