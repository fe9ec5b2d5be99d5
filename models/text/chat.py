"""Renders the model's chat template. The template is untrusted input, so it runs in Jinja's immutable sandbox."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError
from jinja2.ext import Extension
from jinja2.nodes import Name, Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from luce.conf.files import literal_path
from luce.errors import LuceError
from luce.models.gguf.header import Header
from luce.models.text.deepseek import PART_SEPARATOR, deepseek_history, deepseek_template
from luce.models.text.tokenizer import Tokenizer, token_id, tokenizer_metadata

Messages = Sequence[Mapping[str, Any]]
# A tokenizer_config.json that lists thousands of special tokens has over 1 MiB.
_MAX_FILE_BYTES = 16 * 2**20


class ChatTemplate:
    """A missing or broken template fails only when it is rendered, so the model can still serve plain completions.

    `file` is `model.chat_template`, which replaces the header's template.
    """

    def __init__(self, header: Header, file: str | None = None) -> None:
        metadata = tokenizer_metadata(header)
        built_in = deepseek_template(header.architecture, metadata)
        source = read_template(file) if file else built_in or metadata.get("tokenizer.chat_template")
        # What joins the text parts of a message that is not the assistant's.
        self.part_separator = PART_SEPARATOR if built_in else "\n"
        self.source = source if isinstance(source, str) else None
        self._special_tokens: dict[str, str] = {}
        for role in ("bos", "eos"):
            token = token_id(metadata, role)
            self._special_tokens[f"{role}_token"] = "" if token is None else metadata["tokenizer.ggml.tokens"][token]

    def render(self, messages: Messages, /, *, add_generation_prompt: bool = True, **variables: Any) -> str:
        """`variables` are passed to the template: `tools`, `enable_thinking` and so on."""
        context = variables | self._special_tokens
        context |= {"messages": messages, "add_generation_prompt": add_generation_prompt}
        if "functools[" in (self.source or ""):
            context = _firefunction_variables(variables.get("tools")) | context
        template = self._template
        try:
            return template.render(context)
        except Exception as error:  # a template is a program, and may fail in any way
            raise LuceError(f"the model's chat template refused the conversation: {_one_line(error)}") from error

    def encode(self, tokenizer: Tokenizer, messages: Messages, /, **variables: Any) -> list[int]:
        """Returns the prompt's tokens.

        Only the template can produce a control token. Inside a message, a control token's text is ordinary text.
        """
        return tokenizer.encode_prompt(self.render_escaped(tokenizer, messages, **variables))

    def render_escaped(self, tokenizer: Tokenizer, messages: Messages, /, **variables: Any) -> str:
        """Renders the template with every control token in the messages and variables escaped."""
        messages, variables = map_strings([messages, variables], tokenizer.escape)
        return self.render(messages, **variables)

    @cached_property
    def _template(self) -> Template:
        if not self.source:
            raise LuceError("the model has no chat template; set model.chat_template, or use /v1/completions")
        try:
            return _sandbox().from_string(self.source)
        except (TemplateError, RecursionError, SyntaxError) as error:
            cause = f"the model's chat template is broken ({_one_line(error)})"
            raise LuceError(f"{cause}; give another with model.chat_template") from error


def read_template(file: str) -> str:
    """Reads a Jinja file, or the template in a checkpoint's JSON file, and checks its syntax."""
    path = literal_path(file)
    try:
        with path.open("rb") as stream:
            data = stream.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise ValueError(f"the file is larger than {_MAX_FILE_BYTES >> 20} MiB")
        source = _template_in(data.decode("utf-8-sig"))
        if not any(name.name == "messages" for name in _sandbox().parse(source).find_all(Name)):
            raise ValueError("this is not a chat template, since it never reads `messages`")
    except OSError as error:
        raise LuceError(f"model.chat_template: cannot read {path}: {error.strerror}; check the path") from error
    except UnicodeDecodeError as error:
        raise LuceError(f"model.chat_template: {path} is not UTF-8 text; save it as UTF-8") from error
    except TemplateSyntaxError as error:
        raise LuceError(f"model.chat_template: {path}:{error.lineno}: {error.message}; correct the file") from error
    except (ValueError, RecursionError) as error:
        raise LuceError(f"model.chat_template: {path}: {error}; give a Jinja file") from error
    return source


def _template_in(text: str) -> str:
    with suppress(json.JSONDecodeError):
        match json.loads(text):
            case {"chat_template": str(source)}:
                return source
        raise ValueError("this JSON file has no `chat_template` that is a string")
    return text


def _firefunction_variables(tools: Sequence[Any] | None) -> dict[str, str]:
    """FireFunction's template takes the tools as JSON text. A time of day would defeat the prefix cache."""
    return {"functions": _to_json(tools, indent=2) if tools else "", "datetime": datetime.now().strftime("%b %d %Y")}


def _sandbox() -> ImmutableSandboxedEnvironment:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _raise_template_error
    sandbox.globals["deepseek_history"] = deepseek_history
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return sandbox


class _GenerationTag(Extension):
    """transformers' `{% generation %}` tag marks the assistant's text for a training mask. Its body renders as is."""

    tags = {"generation"}  # noqa: RUF012 (as Jinja declares it)

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson`, which sorts keys and escapes HTML, unlike the text that models are trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_template_error(message: str) -> NoReturn:
    raise TemplateError(message)


def _one_line(error: Exception) -> str:
    return repr(" ".join(str(error).split())[:200])[1:-1]


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, Sequence):
        return [map_strings(item, change) for item in value]
    return value
