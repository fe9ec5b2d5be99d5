"""The entry of Hydra's search path that serves users' config files.

Hydra resolves their `defaults` and merges them, as it does for the packaged configs. Its own `file://` source would
evaluate `${...}`, read only UTF-8 files named `*.yaml` in a group's folder, and lose the line of each value.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf

from luce.compat.settings import with_current_keys
from luce.conf.documents import MAX_DEPTH, Document
from luce.conf.files import find_user_file
from luce.conf.layers import nested, takes_list, takes_text, unknown_setting
from luce.errors import LuceError

# The config group under which Hydra finds every user's file. See config.yaml.
USER_GROUP = "user"
# OmegaConf copies every entry, which is slow.
MAX_ENTRIES = 10_000


class Verbatim:
    """Wraps a value of a user's file, so that OmegaConf neither interpolates `${...}` nor takes `???` as missing."""

    def __init__(self, value: object) -> None:
        self.value = value


@dataclass(frozen=True)
class UserConfig:
    """A user's file, read as a `# @package _global_` config: its keys start at the root of the schema."""

    group: str
    document: Document
    values: dict[str, Any]
    # The file and line of each dotted key.
    origins: dict[str, str]
    # The config that its `defaults` names.
    base: str | None
    # The files whose `defaults` led to this one.
    included_by: tuple[Path, ...]


def read_user_config(group: str, path: Path, included_by: tuple[Path, ...] = ()) -> UserConfig:
    document = Document(path, "correct the file", values_only=False)
    if not isinstance(document.data, dict):
        raise LuceError(f"{document.place()}: expected lines of `key: value`")
    values, origins = dict(document.data), document.places
    with document.blaming("defaults"):
        base = _base_of(group, values.pop("defaults", None))
    with document.blaming():
        values, texts = nested(_bounded_copy(values, 0, count())), document.texts
        if not isinstance(values.get(group), dict):  # the file holds the group's own keys at its top level
            values, origins, texts = {group: values}, _under(group, origins), _under(group, texts)
        values = with_current_keys(_with_text_as_written(values, texts))
    if "hydra" in values:  # Hydra would take this section for its own, so the schema would never refuse it
        raise LuceError(f"{document.place('hydra')}: {unknown_setting('hydra')}")
    values[group].setdefault("name", path.stem)
    return UserConfig(group, document, values, origins, base, included_by)


class UserConfigSource(ConfigSource):
    """Serves the files of one composition as `user/file0`, `user/file1` and so on.

    A user's path cannot be a config's name, because Hydra's grammar gives a meaning to many of its characters.
    """

    # Hydra constructs its sources itself, so the state is the class's. The caller holds the lock on Hydra.
    _configs: ClassVar[dict[str, UserConfig]] = {}

    @classmethod
    @contextmanager
    def serving(cls, config: UserConfig) -> Iterator[tuple[str, Mapping[str, UserConfig]]]:
        """Yields the name of `config` in the user group, and the files served so far, each before its base."""
        try:
            yield cls._add(config), cls._configs
        finally:
            cls._configs = {}

    @classmethod
    def _add(cls, config: UserConfig) -> str:
        name = f"file{len(config.included_by)}"
        cls._configs[f"{USER_GROUP}/{name}"] = config
        return name

    @staticmethod
    def scheme() -> str:
        return "luce-user"

    def load_config(self, config_path: str) -> ConfigResult:
        config = self._configs[config_path]
        content = {"defaults": self._defaults_of(config), **_wrapped(config.values)}
        node = OmegaConf.create(content, flags={"allow_objects": True})
        return ConfigResult(self.provider, self.full_path(), node, header={"package": "_global_"})

    def _defaults_of(self, config: UserConfig) -> list[object]:
        """The file's `defaults` in Hydra's terms. A file's own values always win over those of its base."""
        if config.base is None:
            return ["_self_"]
        chain = (*config.included_by, config.document.path)
        with config.document.blaming("defaults"):
            path = find_user_file(config.group, config.base, chain)
            if path is None:
                return ["_self_", {f"override /{config.group}": config.base}]
            return [self._add(read_user_config(config.group, path, chain)), "_self_"]

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return config_path == USER_GROUP

    def is_config(self, config_path: str) -> bool:
        return config_path in self._configs

    # Hydra's name for this method hides the builtin in the class body, so the method comes last.
    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        lists_configs = self.is_group(config_path) and results_filter is not ObjectType.GROUP
        return sorted(path.rpartition("/")[2] for path in self._configs) if lists_configs else []


def users_values(composed: Mapping[str, Any]) -> dict[str, Any]:
    """Picks out of a composed config the values that came from users' files."""
    values = {}
    for key, value in composed.items():
        if isinstance(value, Verbatim):
            values[key] = value.value
        elif isinstance(value, Mapping) and (section := users_values(value)):
            values[key] = section
    return values


def _wrapped(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A mapping given for a list is wrapped too, so that the schema refuses it with its line before a merge fails."""
    wrapped: dict[str, Any] = {}
    for key, value in values.items():
        is_section = isinstance(value, dict) and not takes_list(prefix + key)
        wrapped[key] = _wrapped(value, f"{prefix}{key}.") if is_section else Verbatim(value)
    return wrapped


def _bounded_copy(values: Mapping[Any, Any], depth: int, entries: Iterator[int]) -> dict[str, Any]:
    """Expands aliases, and turns keys into text, since OmegaConf refuses a key such as a date or null."""
    copy = {}
    for key, value in values.items():
        if depth > 2 * MAX_DEPTH or next(entries) > MAX_ENTRIES:
            raise LuceError("the file has too many entries, or nests them too deeply; correct the file")
        copy[str(key)] = _bounded_copy(value, depth + 1, entries) if isinstance(value, dict) else value
    return copy


def _under(group: str, by_key: Mapping[str, str]) -> dict[str, str]:
    return {f"{group}.{key}": value for key, value in by_key.items()}


def _with_text_as_written(values: Mapping[str, Any], texts: Mapping[str, str], prefix: str = "") -> dict[str, Any]:
    """YAML reads `mode: off` as false and `name: 3.10` as 3.1. A setting that takes text gets what the file says."""
    result = dict(values)
    for name, value in values.items():
        key = prefix + name
        if isinstance(value, dict):
            result[name] = _with_text_as_written(value, texts, f"{key}.")
        elif value is not None and key in texts and takes_text(key):
            result[name] = texts[key]
    return result


def _base_of(group: str, defaults: object) -> str | None:
    listed = defaults if isinstance(defaults, list) else [defaults] if defaults else []
    match [entry for entry in listed if entry != "_self_"]:
        case []:
            return None
        case [str(base)]:
            return base
    raise LuceError(f"`defaults` takes the name of one {group} config to build on")
