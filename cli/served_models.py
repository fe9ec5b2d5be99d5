"""Resolves the default model and those of `serve.models`, for the commands that start or describe a server."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from luce.conf.model_entries import parse_entry
from luce.conf.schema import Config
from luce.errors import LuceError
from luce.serve.pool.names import name_key
from luce.tune.profiles.record import stored_profiles
from luce.tune.profiles.resolve import resolve_config


@dataclass(frozen=True)
class ResolvedModel:
    config: Config
    overrides: Sequence[str]
    device: int = 0
    # The model's text in `serve.models`. The default model has none.
    entry: str | None = None


def resolve_models(overrides: Sequence[str], *, online: bool = True) -> list[ResolvedModel]:
    """The default model comes first. No weights are downloaded, so a mistake in any entry is reported at once."""
    default = resolve_config(overrides, online=online, speculate=True)
    models = [ResolvedModel(default, overrides)]
    for text in default.serve.models:
        with blaming(text):
            entry = parse_entry(text, default, overrides, [path.stem for path in stored_profiles()])
            config = resolve_config(entry.overrides, online=online, speculate=True)
            if not name_key(config.model.name):
                raise LuceError("its name is empty; set name=NAME")
            if any(name_key(other.config.model.name) == name_key(config.model.name) for other in models):
                raise LuceError(f"the name {config.model.name!r} is listed twice; remove one, or add name=NAME to it")
        models.append(ResolvedModel(config, entry.overrides, entry.device, text))
    return models


@contextmanager
def blaming(entry: str | None) -> Iterator[None]:
    """Names the entry of `serve.models` in an error."""
    try:
        yield
    except LuceError as error:
        if entry is None:
            raise
        raise LuceError(f"serve.models entry {entry!r}: {error}") from error
