"""Checks text against a grammar, and samples text from one, with the dummy tokenizer."""

import random
from dataclasses import replace

import numpy as np
import pytest

from luce.engine.scheduling.constraints import Grammars
from luce.models.text.tokenizer import Tokenizer
from luce.serve.parsing.gemma_calls import GEMMA_CALLS
from luce.serve.parsing.json_calls import JSON_CALLS, LLAMA_CALLS
from luce.serve.parsing.xml_calls import LAGUNA_CALLS, XML_CALLS
from support.scripted import (
    END_OF_TURN,
    gemma_call,
    json_call,
    laguna_call,
    llama_call,
    tokenizer_metadata_for,
    xml_call,
)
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
    ],
    ids=["xml", "json", "laguna", "gemma", "llama"],
)


def allows(grammar, text):
    constraint = GRAMMARS.constraint(grammar)
    constraint.advance([*TOKENIZER.encode(text), END_OF_TURN])
    return not constraint.error


def random_text(grammar, seed):
    constraint, rng, tokens = GRAMMARS.constraint(grammar), random.Random(seed), []
    while not TOKENIZER.stop_tokens & set(tokens[-1:]):
        assert len(tokens) < 5000, TOKENIZER.decode(tokens[:300])
        allowed = np.flatnonzero(np.unpackbits(constraint.masks().view(np.uint8), bitorder="little"))
        tokens.append(int(rng.choice(allowed)))
        constraint.advance(tokens[-1:])
    return TOKENIZER.decode(tokens)
