"""/infill, /tokenize and /detokenize against llama.cpp's server, on Qwen's vocabulary."""

import subprocess
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import httpx
import numpy as np
import pytest
from gguf import TokenType

from luce.models.gguf.file import ModelFile
from luce.models.sources.synthetic import write_synthetic
from luce.serve.model import Model
from support.oracles import llama_source
from support.scripted import FIM_TOKENS, scripted_config, scripted_server
from support.server import eventually
from support.tiny import tiny_header

pytestmark = pytest.mark.toolchain

LLAMA_SERVER = Path("/opt/luce-llama-cpp/bin/llama-server")
CONTEXT = 4096
# llama.cpp's vocabulary file has padding where Qwen2.5 has its FIM tokens.
FIRST_FIM_TOKEN = 151659
CODE = "".join(f"def f{index}(x):\r\n\treturn x * {index}  # größer, 二倍 🙂\n\n" for index in range(400))
SPELT = "<|fim_middle|> <|im_start|> <|file_sep|>"
FILES = [{"filename": "src/a.py", "text": "import os\n"}, {"text": SPELT}, {"filename": "", "text": ""}]
CASES = {
    "empty": {"input_prefix": "", "input_suffix": ""},
    "local": {"input_prefix": "def f():\n", "prompt": "    ret", "input_suffix": "\n\nf()\n"},
    "files": {"input_prefix": CODE[:300], "prompt": "x", "input_suffix": CODE[300:600], "input_extra": FILES},
    "control tokens": {"input_prefix": SPELT, "prompt": SPELT, "input_suffix": SPELT},
    "long prefix and suffix": {"input_prefix": CODE * 5, "prompt": "    y = 1", "input_suffix": CODE * 5},
    "long line": {"input_prefix": "a\n", "prompt": CODE[:2000], "input_suffix": "b\n"},
    "long files": {"input_prefix": "a\n", "input_suffix": "b\n", "input_extra": [{"text": CODE[:2500]}] * 4},
    "one long file": {"input_prefix": "a\n", "input_suffix": "b\n", "input_extra": [{"text": CODE * 5}]},
}
# The second vocabulary has a BOS, types its FIM tokens as text, and lacks the tokens for a repository.
VOCABULARIES = {
    "qwen2.5": (FIM_TOKENS, TokenType.CONTROL, False),
    "bare": (FIM_TOKENS[:3], TokenType.USER_DEFINED, True),
}


def write_model(path, fim_tokens, fim_type, adds_bos):
    vocabulary = ModelFile(llama_source() / "models" / "ggml-vocab-qwen2.gguf").header.metadata
    metadata = {key: value for key, value in vocabulary.items() if key.startswith("tokenizer.")}
    places = slice(FIRST_FIM_TOKEN, FIRST_FIM_TOKEN + len(fim_tokens))
    metadata["tokenizer.ggml.tokens"][places] = fim_tokens
    metadata["tokenizer.ggml.token_type"][places] = [int(fim_type)] * len(fim_tokens)
    metadata["tokenizer.ggml.add_bos_token"] = adds_bos
    header = tiny_header("llama", vocab=len(metadata["tokenizer.ggml.tokens"]), layers=1, context=CONTEXT)
    write_synthetic(replace(header, metadata=header.metadata | metadata), path)
    return ModelFile(path).header


@pytest.fixture(scope="module", params=VOCABULARIES)
def servers(request, tmp_path_factory):
    """Yields luce's server, a client of llama.cpp's, and the folder in which that saves its slot."""
    folder, config = tmp_path_factory.mktemp("infill"), scripted_config()
    header = write_model(folder / "model.gguf", *VOCABULARIES[request.param])
    config.kv.context, address = CONTEXT, str(folder / "llama.sock")
    options = ["-m", folder / "model.gguf", "-c", str(CONTEXT), "-np", "1", "-t", "1", "--slot-save-path", folder]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen([LLAMA_SERVER, "--host", address, *options], stdout=log, stderr=log)
    theirs = httpx.Client(transport=httpx.HTTPTransport(uds=address), base_url="http://localhost", timeout=120)

    def is_ready():
        assert process.poll() is None, (folder / "log").read_text()
        with suppress(httpx.TransportError):
            return theirs.get("/health").is_success

    try:
        with theirs, scripted_server("plain", config) as ours:
            ours.service.model = Model(header, config)
            ours.engine.tokenizer = ours.tokenizer
            eventually(is_ready, 120)
            yield ours, theirs, folder
    finally:
        process.kill()
        process.wait()


@pytest.mark.parametrize("case", CASES)
def test_the_fim_prompt_has_llama_cpps_tokens(servers, case):
    """A saved slot holds a magic number, a version, the number of tokens, and the tokens."""
    ours, theirs, folder = servers
    body = CASES[case] | {"n_predict": 1}
    theirs.post("/infill", json=body).raise_for_status()
    theirs.post("/slots/0?action=save", json={"filename": "slot"}).raise_for_status()
    words = np.fromfile(folder / "slot", np.int32, 3 + CONTEXT)
    ours.post("/infill", body).raise_for_status()
    assert ours.engine.requests[-1].prompt == words[3 : 3 + words[2]].tolist()


@pytest.mark.parametrize("options", [{}, {"add_special": True}, {"parse_special": False}, {"with_pieces": True}])
def test_tokenize_and_detokenize_answer_as_llama_cpp_does(servers, options):
    ours, theirs, _ = servers
    body = {"content": [CODE[:200] + SPELT + "\U00020bb7", 7]} | options
    tokens = theirs.post("/tokenize", json=body).json()["tokens"]
    assert ours.post("/tokenize", body).json()["tokens"] == tokens
    body = {"tokens": [token["id"] if "with_pieces" in options else token for token in tokens]}
    assert ours.post("/detokenize", body).json()["content"] == theirs.post("/detokenize", json=body).json()["content"]
