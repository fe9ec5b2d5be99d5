"""The released function that compiled one string schema to Lark."""

from luce.serve.chat.conversation import Json
from luce.serve.parsing.variants import Variants, text_terminal


def text_rule(schema: Json) -> str:
    strings = schema | {"type": "string"}
    return text_terminal(Variants(strings).of(strings))
