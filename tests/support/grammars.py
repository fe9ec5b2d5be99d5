"""Checks text against a grammar, and samples text from one, with the dummy tokenizer."""

import random
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from luce.engine.scheduling.constraints import Grammars
from luce.models.text.tokenizer import Tokenizer
from luce.serve.parsing.gemma_calls import GEMMA_CALLS
from luce.serve.parsing.json_calls import JSON_CALLS, LLAMA_CALLS
from luce.serve.parsing.python_calls import PYTHON_CALLS
from luce.serve.parsing.xml_calls import LAGUNA_CALLS, XML_CALLS
from support.chat_formats import json_call, laguna_call, llama_call, python_call, xml_call
from support.scripted import END_OF_TURN, gemma_call, tokenizer_metadata_for
from support.tiny import tiny_header

HEADER = replace(tiny_header("llama"), metadata=tokenizer_metadata_for("plain"))
TOKENIZER, GRAMMARS = Tokenizer(HEADER), Grammars(HEADER, 608)
CALL_FORMATS = pytest.mark.parametrize(
    ("call_format", "write"),
    [
        (XML_CALLS, xml_call),
        (JSON_CALLS, json_call),
        (LAGUNA_CALLS, laguna_call),
        (GEMMA_CALLS, gemma_call),
        (LLAMA_CALLS, llama_call),
        (PYTHON_CALLS, python_call),
    ],
    ids=["xml", "json", "laguna", "gemma", "llama", "python"],
)


@cache
def vocabulary_of(template_name):
    """Returns the tokenizer of a scripted model, and its grammar compiler."""
    header = replace(HEADER, metadata=tokenizer_metadata_for(template_name))
    return Tokenizer(header), Grammars(header, 608)


def allows(grammar, text, template_name="plain"):
    tokenizer, grammars = vocabulary_of(template_name)
    constraint = grammars.constraint(grammar)
    constraint.advance([*tokenizer.encode(text), END_OF_TURN])
    return not constraint.error


def random_tokens(grammar, seed, template_name="plain"):
    """The stop token is left out."""
    tokenizer, grammars = vocabulary_of(template_name)
    constraint, rng, tokens = grammars.constraint(grammar), random.Random(seed), []
    while not tokenizer.stop_tokens & set(tokens[-1:]):
        assert len(tokens) < 5000 and not constraint.error, tokenizer.decode(tokens[:300], control=True)
        allowed = np.flatnonzero(np.unpackbits(constraint.masks().view(np.uint8), bitorder="little"))
        tokens.append(int(rng.choice(allowed)))
        constraint.advance(tokens[-1:])
    return tokens[:-1]


def random_text(grammar, seed):
    return TOKENIZER.decode(random_tokens(grammar, seed))
