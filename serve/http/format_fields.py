"""The request fields that constrain the answer: a JSON schema, a regex, a list of choices or a grammar."""

from collections.abc import Iterator
from typing import Literal

from llguidance.gbnf_to_lark import any_to_lark
from pydantic import AliasChoices, AliasPath, BaseModel, Field

from luce.serve.chat.conversation import Json, ResponseFormat
from luce.serve.chat.json_text import as_json, json_object
from luce.serve.http.errors import ApiError, unsupported
from luce.serve.parsing.patterns import fullmatch_regex

_ANY_OBJECT = {"type": "object"}


class AnswerFormat(BaseModel):
    """Chat Completions nests the schema one level deeper than the other dialects, under `json_schema`."""

    type: Literal["text", "json_object", "json_schema", "grammar"] = "text"
    given: Json | None = Field(None, validation_alias=AliasChoices("schema", AliasPath("json_schema", "schema")))
    grammar: str = ""  # OpenRouter's

    def requested_format(self, param: str) -> ResponseFormat | None:
        if self.type == "json_schema" and self.given is None:
            raise ApiError(f"{param}: the schema is missing", param=param)
        if self.type == "text":
            return None
        if self.type == "grammar":
            return _grammar_format(self.grammar, param)
        return ResponseFormat(_ANY_OBJECT if self.given is None else self.given, param)


class OutputOptions(BaseModel):
    """OpenAI's `reasoning` and `text`, and Anthropic's `output_config`."""

    format: AnswerFormat | None = None
    effort: str | None = None


class StructuredOutputs(BaseModel):
    """vLLM's `structured_outputs`."""

    given: Json | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: list[str] | None = Field(None, fail_fast=True)
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: object = None


class FormatFields(BaseModel):
    output_config: OutputOptions | None = None
    text: OutputOptions | None = None
    response_format: AnswerFormat | None = None
    output_format: AnswerFormat | None = None
    # llama.cpp's and SGLang's fields
    json_schema: Json | str | None = None
    grammar: str | None = None
    regex: str | None = None
    ebnf: str | None = None
    # vLLM's fields
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = Field(None, fail_fast=True)
    guided_grammar: str | None = None

    def requested_format(self) -> ResponseFormat | None:
        """A schema may be given in several fields, as clients do that serve several servers. The first one counts."""
        formats = list(filter(None, self._formats()))
        if conflicting := [each for each in formats if each.lark != formats[0].lark]:
            raise unsupported(conflicting[0].param, f"an answer cannot also fit {formats[0].param}; leave one out")
        return formats[0] if formats else None

    def _formats(self) -> Iterator[ResponseFormat | None]:
        vllm = self.structured_outputs or StructuredOutputs.model_construct()
        if vllm.structural_tag:
            raise unsupported("structured_outputs.structural_tag", "use strict tools or response_format")
        formats = {
            "response_format": self.response_format,
            "text.format": self.text.format if self.text else None,
            "output_config.format": self.output_config.format if self.output_config else None,
            "output_format": self.output_format,
        }
        yield from (each.requested_format(param) for param, each in formats.items() if each)
        schemas = {"json_schema": self.json_schema, "guided_json": self.guided_json}
        schemas["structured_outputs.json"] = _ANY_OBJECT if vllm.json_object else vllm.given
        yield from (_schema_format(each, param) for param, each in schemas.items() if each is not None and each != "")
        regexes = {"regex": self.regex, "guided_regex": self.guided_regex, "structured_outputs.regex": vllm.regex}
        yield from (_lark_format(fullmatch_regex(each), param) for param, each in regexes.items() if each)
        choices = {"guided_choice": self.guided_choice, "structured_outputs.choice": vllm.choice}
        yield from (_lark_format(" | ".join(map(as_json, each)), param) for param, each in choices.items() if each)
        grammars = {"grammar": self.grammar, "ebnf": self.ebnf, "guided_grammar": self.guided_grammar}
        grammars["structured_outputs.grammar"] = vllm.grammar
        yield from (_grammar_format(each, param) for param, each in grammars.items() if each)


def _schema_format(schema: Json | str, param: str) -> ResponseFormat:
    if (parsed := json_object(schema) if isinstance(schema, str) else schema) is None:
        raise ApiError(f"{param}: the text is not a JSON schema", param=param)
    return ResponseFormat(parsed, param)


def _lark_format(terminal: str, param: str) -> ResponseFormat:
    return ResponseFormat({}, param, f"start: ANSWER\nANSWER: {terminal}")


def _grammar_format(grammar: str, param: str) -> ResponseFormat:
    """The grammar is in llama.cpp's GBNF, or in Lark."""
    try:
        return ResponseFormat({}, param, any_to_lark(grammar))
    except Exception as error:  # the library raises a bare Exception
        raise ApiError(f"{param}: this is not a GBNF or Lark grammar ({str(error)[:200]})", param=param) from error
