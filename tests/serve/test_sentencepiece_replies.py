"""A chat with a SentencePiece vocabulary: the dummy prefix, the replay of a reply, and grammars."""

import json
from dataclasses import replace

import numpy as np
import pytest

from luce.engine.scheduling.constraints import Grammars
from luce.engine.scheduling.requests import Finish, Update
from luce.models.gguf.file import ModelFile
from luce.serve.chat.conversation import Conversation, Message, ResponseFormat
from luce.serve.model import Model, Options
from luce.serve.output.events import Kind
from support.oracles_tokenizers import vocabulary_file
from support.scripted import scripted_config, template

QUESTION, END = Message("user", "Hello"), 32007


@pytest.fixture(scope="module")
def phi3():
    header = ModelFile(vocabulary_file("phi-3")).header
    metadata = header.metadata | {"tokenizer.chat_template": template("microsoft-Phi-3.5-mini-instruct")}
    return Model(replace(header, metadata=metadata), scripted_config())


def answer_of(model, prompt, text):
    tokens = [*model.tokenizer.encode(text), END]
    end = model.generation(prompt, Options(), 4096).feed(Update(0, tokens, Finish.STOP, 0, 0))[-1]
    return end.joined(Kind.TEXT)


def test_only_a_new_chat_reply_loses_its_dummy_prefix(phi3):
    assert answer_of(phi3, phi3.chat_prompt(Conversation([QUESTION])), "  Hi 🦙") == " Hi 🦙"
    assert answer_of(phi3, phi3.chat_prompt(Conversation([QUESTION], prefix="Well,")), " hi") == " hi"
    assert answer_of(phi3, phi3.raw_prompt("Well,"), " hi") == " hi"


def test_a_replayed_history_has_the_tokens_of_a_rendered_one(phi3):
    history = Conversation([QUESTION, Message("assistant", "Hi there."), QUESTION])
    rendered = phi3.chat_prompt(history).tokens
    assert phi3.tokenizer.decode(rendered, control=True).startswith("<s><|user|> Hello<|end|><|assistant|> Hi there.")
    size = phi3.replays.size
    answer_of(phi3, phi3.chat_prompt(Conversation([QUESTION])), " Hi there.")
    assert phi3.replays.size > size and phi3.chat_prompt(history).tokens == rendered


@pytest.mark.slow
def test_a_grammar_forces_its_text_with_no_dummy_prefix_and_with_byte_tokens(phi3):
    value = {"a b": "the 🦙  runs\n"}
    prompt = phi3.chat_prompt(Conversation([QUESTION], response_format=ResponseFormat({"const": value}, "format")))
    grammar = phi3.generation(prompt, Options(), 4096).request.grammar
    constraint, tokens = Grammars(phi3.header, phi3.tokenizer.vocab).constraint(grammar), []
    while not phi3.tokenizer.stop_tokens & set(tokens):
        tokens.append(int(np.flatnonzero(np.unpackbits(constraint.masks().view(np.uint8), bitorder="little"))[0]))
        constraint.advance(tokens[-1:])
    assert phi3.tokenizer.decode(tokens) == json.dumps(value, ensure_ascii=False)
