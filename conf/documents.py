"""Reads the YAML files that users may edit as plain data, and names the file and line of any error."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import TypeAdapter, ValidationError

from luce.compat.settings import released_key
from luce.errors import LuceError

MAX_BYTES = 2**20
MAX_DEPTH = 8
# Aliases let a small file describe a huge tree. Each node of that tree counts as its text and this many bytes more.
_NODE_BYTES = 64
Parsed = TypeVar("Parsed")

# Text that is pasted from a web page or a chat brings these, and the parser's own message does not name them.
_PASTED = {
    b"\xc2\xa0": "has a no-break space, which YAML does not take for a space",
    b"\t": "has a tab, and YAML is indented with spaces",
    b"```": "is a Markdown fence",
}
# YAML 1.1 reads 010 as octal and 1:30 as base 60, which nobody who writes a config means.
_NOT_DECIMAL = re.compile(r"[-+]?0[0-9_]+|.*:.*")


class _Loader(yaml.SafeLoader):
    """Leaves such numbers as text, which the schema converts as it does a value on the command line."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        is_number = isinstance(node, yaml.ScalarNode) and node.tag.endswith((":int", ":float"))
        return node.value if is_number and _NOT_DECIMAL.fullmatch(node.value) else super().construct_object(node, deep)


class Document:
    """A parsed YAML file. `remedy` ends the message of an error that has no remedy of its own.

    Nothing in the file is ever evaluated. `values_only` also refuses aliases and anything that Hydra would evaluate.
    """

    def __init__(self, path: Path, remedy: str, *, values_only: bool = True) -> None:
        self.path, self._remedy, self._values_only = path, remedy, values_only
        self._lines: dict[tuple[str, ...], int] = {}
        # Each scalar as it is written, by its dotted key.
        self.texts: dict[str, str] = {}
        try:
            if path.stat().st_size > MAX_BYTES:
                raise self._error(1, f"the file is larger than {MAX_BYTES >> 20} MiB")
            source = path.read_bytes()
            self._check_structure(source)
            self._check_aliases(source)
            self._index(yaml.compose(source, yaml.SafeLoader), ())
            self.data: Any = yaml.load(source, _Loader)
        except FileNotFoundError as error:
            raise LuceError(f"there is no file {path}; check the path") from error
        except OSError as error:
            raise LuceError(f"cannot read {path}: {error.strerror}; {remedy}") from error
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise self._error(line, _explain_syntax(source, line, str(error.problem))) from error
        except yaml.reader.ReaderError as error:
            raise self._error(source.count(b"\n", 0, error.position) + 1, "this is not UTF-8 text") from error
        except ValueError as error:  # an impossible date, such as 2026-13-45
            raise LuceError(f"{path}: {error}; {remedy}") from error

    def place(self, *keys: object) -> str:
        """Returns file:line of the entry at `keys`, or of the nearest enclosing entry that exists."""
        names = tuple(map(str, keys))
        for depth in range(len(names), 0, -1):
            for spelling in (names[:depth], tuple(map(released_key, names[:depth]))):
                if spelling in self._lines:
                    return f"{self.path}:{self._lines[spelling]}"
        return f"{self.path}:1"

    @property
    def places(self) -> dict[str, str]:
        """This maps the dotted key of each entry to its file:line."""
        return {".".join(names): self.place(*names) for names in self._lines}

    def parse(self, shape: TypeAdapter[Parsed]) -> Parsed:
        try:
            return shape.validate_python(self.data)
        except ValidationError as error:
            first = error.errors()[0]
            subject = ".".join(map(str, first["loc"])) or "the file"
            raise LuceError(f"{self.place(*first['loc'])}: {subject}: {first['msg']}; {self._remedy}") from error
        except LuceError as error:  # from a validator
            raise LuceError(f"{self.place()}: {error}") from error

    @contextmanager
    def blaming(self, *keys: str) -> Iterator[None]:
        """Prefixes the message of a LuceError with the file and line of the entry at `keys`."""
        try:
            yield
        except LuceError as error:
            raise LuceError(f"{self.place(*keys)}: {error}") from error

    def _error(self, line: int, cause: str) -> LuceError:
        return LuceError(f"{self.path}:{line}: {cause}; {self._remedy}")

    def _check_structure(self, source: bytes) -> None:
        depth = 0
        for event in yaml.parse(source, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            line = event.start_mark.line + 1 if event.start_mark else 1
            if depth > MAX_DEPTH:
                raise self._error(line, "the entries are nested too deeply")
            if not self._values_only:
                continue
            if isinstance(event, yaml.AliasEvent):
                raise self._error(line, "the file holds values only, and this is an alias")
            if isinstance(event, yaml.ScalarEvent) and ("${" in event.value or "_target_" in event.value.split(".")):
                raise self._error(line, f"the file holds values only, and {event.value!r} would be evaluated")

    def _check_aliases(self, source: bytes) -> None:
        """Measures the tree that the aliases describe, without expanding them."""
        sizes: dict[str | None, int] = {}
        unfinished: list[tuple[str | None, int]] = []  # each open collection's anchor, and the total at its start
        total = from_aliases = 0
        for event in yaml.parse(source, yaml.SafeLoader):
            line = event.start_mark.line + 1 if event.start_mark else 1
            if isinstance(event, yaml.ScalarEvent):
                sizes[event.anchor] = _NODE_BYTES + len(event.value)
                total += sizes[event.anchor]
            elif isinstance(event, yaml.CollectionStartEvent):
                unfinished.append((event.anchor, total))
                total += _NODE_BYTES
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, start = unfinished.pop()
                sizes[anchor] = total - start
            elif isinstance(event, yaml.AliasEvent):
                if any(event.anchor == anchor for anchor, _ in unfinished):
                    raise self._error(line, f"the entry &{event.anchor} contains itself")
                total += sizes.get(event.anchor, 0)
                from_aliases += sizes.get(event.anchor, 0)
                if from_aliases > MAX_BYTES:
                    raise self._error(line, "the aliases expand to too many entries")

    def _index(self, node: yaml.Node | None, above: tuple[str, ...]) -> None:
        if isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                names, line = (*above, str(key.value)), key.start_mark.line + 1
                if names[-1].count(".") > MAX_DEPTH:
                    raise self._error(line, "the entries are nested too deeply")
                if names in self._lines:
                    raise self._error(line, f"{key.value} is given twice")
                self._lines[names] = line
                if isinstance(value, yaml.ScalarNode):
                    self.texts[".".join(names)] = value.value
                # An alias points back to its anchor, whose entries are already indexed.
                if value.start_mark.index > key.start_mark.index:
                    self._index(value, names)


def _explain_syntax(source: bytes, line: int, problem: str) -> str:
    """Adds a likely cause to the parser's message. The parser may notice an error one line late."""
    lines = dict(enumerate(source.splitlines(), 1))
    for number in (line, line - 1):
        for text, hint in _PASTED.items():
            if text in lines.get(number, b""):
                return f"{problem} (line {number} {hint})"
    return problem
