"""The interface of a tool-call format, and the helpers that the formats share."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from llguidance import LLMatcher

from luce.serve.chat.conversation import Call, Json
from luce.serve.chat.json_text import json_object
from luce.serve.parsing.cursor import Cursor, Parse

OPEN, CLOSE = "<tool_call>", "</tool_call>"
# A tool's or parameter's name cannot contain these characters, because the formats have no escapes for names.
FORBIDDEN_IN_NAMES = ("<", ">", '"', "\\", "\n")
# Where a format has call ids, each has this many letters and digits.
CALL_ID_CHARACTERS = 9

Schemas = Mapping[str, Json]  # each declared tool's parameter schema, by the tool's name


class CallSink(Protocol):
    def open_call(self, name: str) -> None: ...

    def arguments(self, text: str) -> None:
        """Receives the next chunk of the arguments, which form a JSON object."""

    def close_call(self) -> None:
        """The parser does not call this if the reply ends inside the call."""


@dataclass(frozen=True)
class CallFormat:
    name: str
    # The strings that can start a call: first the opener, then the starts of calls that omit the opener.
    starts: tuple[str, ...]
    # Parses the call at the cursor. If the text is not a call, it returns False without having called the sink.
    parse: Callable[[Cursor, Schemas, CallSink], Parse[bool]]
    # Returns the text that forces a call of the named tool, or of any tool if the name is None.
    opening: Callable[[str | None], str]
    # Takes a rule's name, a tool's name and a schema (None for any arguments). Returns the Lark rules for such a call.
    grammar_rules: Callable[[str, str, Json | None], str]
    # Whether the template can render arguments that are not a JSON object.
    renders_raw_arguments: bool
    # The tag that ends a call, or a list of calls. It is empty for a format that has none.
    closer: str = CLOSE
    # The text between two parallel calls.
    separator: str = "\n"
    # A control token that the model may sample before a call, and that a grammar must therefore allow.
    optional_token: str = ""
    # The tags that are control tokens. Only the token is markup: the same spelling in ordinary tokens is text.
    control_tags: tuple[str, ...] = ()
    # The characters that end a tool's name, besides FORBIDDEN_IN_NAMES.
    name_delimiters: str = ""
    # In a format that has one list of calls, this is the text before the first call and after the last.
    around_calls: tuple[str, str] = ("", "")
    # Writes a reply's calls as the model does, for a template that does not render them.
    write: Callable[[Sequence[Call]], str] | None = None
    # Such a template uses this format if it has all of these texts in a prompt with tools.
    cues: tuple[str, ...] = ()
    # Whether the model writes an id into each call, which the template repeats in the call's result.
    writes_ids: bool = False
    # The white space that the model writes before the opener, even at the start of its answer.
    padding: str = ""

    @property
    def opener(self) -> str:
        return self.starts[0]

    @property
    def trigger(self) -> str:
        """The tag at which the engine pauses for a lazy grammar. It is the opener, or a control tag that ends it."""
        return next((tag for tag in self.control_tags if self.opener.endswith(tag)), self.opener)

    @property
    def is_bare(self) -> bool:
        """A bare call is a JSON object with no tags around it, so no token marks its start or its end."""
        return self.opener == "{"


@dataclass
class BufferedCall:
    """Buffers a call that may still turn out to be an example inside the text."""

    name: str = ""
    pieces: list[str] = field(default_factory=list)
    is_complete: bool = False

    def open_call(self, name: str) -> None:
        self.name = name

    def arguments(self, text: str) -> None:
        self.pieces.append(text)

    def close_call(self) -> None:
        self.is_complete = json_object("".join(self.pieces)) is not None

    def emit(self, sink: CallSink) -> None:
        sink.open_call(self.name)
        sink.arguments("".join(self.pieces))
        sink.close_call()


class BufferedCalls:
    """Gives each call its own buffer, since one parse may find several."""

    def __init__(self) -> None:
        self.calls: list[BufferedCall] = []

    def open_call(self, name: str) -> None:
        self.calls.append(BufferedCall(name))

    def arguments(self, text: str) -> None:
        self.calls[-1].arguments(text)

    def close_call(self) -> None:
        self.calls[-1].close_call()


def parse_name(cursor: Cursor, closer: str) -> Parse[str | None]:
    """Parses the name of a tool or a parameter, and consumes the `closer` that follows it."""
    pieces: list[str] = []
    yield from cursor.until(FORBIDDEN_IN_NAMES, pieces.append)
    if not pieces or (closer and not (yield from cursor.take(closer))):
        return None
    return "".join(pieces)


def json_rule(rule: str, schema: Json) -> str:
    """Returns a Lark rule for JSON on one line. With flexible white space, a model could emit spaces without end."""
    options = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
    return f"{rule}: %json {json.dumps(schema | {'x-guidance': options})}"


def arguments_rule(rule: str, schema: Json | None) -> str:
    """Returns a Lark rule for a call's arguments, which are a JSON object whatever type the schema names."""
    return json_rule(rule, (schema or {}) | {"type": "object"})


def lark_literal(text: str, control_tags: Sequence[str]) -> str:
    """Returns a Lark expression for the text. Each control tag in it is a rule, which `tag_rules` defines."""
    pieces = re.split(f"({'|'.join(map(re.escape, control_tags)) or '(?!)'})", text)
    parts = (_tag_rule(piece) if index % 2 else json.dumps(piece) for index, piece in enumerate(pieces) if piece)
    return " ".join(parts) or '""'


def tag_rules(control_tags: Iterable[str], tokens: Mapping[str, int]) -> list[str]:
    """A control token has no text for llguidance, so it is matched by its id. A tag that `tokens` lacks is text."""
    bodies = {tag: f"<[{tokens[tag]}]>" if tag in tokens else json.dumps(tag) for tag in control_tags}
    return [f"{_tag_rule(tag)}: {body}" for tag, body in bodies.items()]


def _tag_rule(tag: str) -> str:
    return f"tag_{tag.encode().hex()}"


def grammar_error(lark: str) -> str:
    """Returns why llguidance cannot compile the grammar, or else an empty string."""
    return LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(lark)).partition("\n")[0][:200]


class LarkRules:
    """Collects the rules of one call's grammar. Each method returns the name of the rule that it added."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.lines: list[str] = []

    def rule(self, body: str) -> str:
        return self._add(name := self._name(), f"{name}: {body}")

    def terminal(self, body: str) -> str:
        return self._add(name := self._name().upper(), f"{name}: {body}")

    def text(self, terminal: str, suffix: str) -> str:
        """The rule matches the terminal and then the suffix, and ends at the first place where it can."""
        return self._add(name := self._name(), f"{name}[suffix={json.dumps(suffix)}]: {terminal}")

    def json(self, schema: Json) -> str:
        return self._add(name := self._name(), json_rule(name, schema))

    def members(self, members: Sequence[tuple[str, bool]], separator: str) -> str:
        """The rule matches the members in order. Each is an expression, and whether it is required."""
        # The rules are built from the last member backwards, and both match the members from the current one on.
        # `later` applies after an earlier member, so it starts with a separator. `first` applies when there was none.
        later, first = '""', '""'
        for member, is_required in reversed(members):
            first = self.rule(f"{member} {later}" + ("" if is_required else f" | {first}"))
            later = self.rule(f"({separator} {member}){'' if is_required else '?'} {later}")
        return first

    def _name(self) -> str:
        return f"{self._prefix}_{len(self.lines)}"

    def _add(self, name: str, line: str) -> str:
        self.lines.append(line)
        return name
