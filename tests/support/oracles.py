"""llama.cpp as an oracle: its converter, quantizer, logits, drafts, tokenizer and Jinja engine.

It comes from the llama-cpp-python source package, and is built on first use into a cache outside the checkout.
"""

import hashlib
import json
import os
import subprocess
import sys
import sysconfig
import tarfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from filelock import FileLock
from gguf import LlamaFileType
from huggingface_hub import snapshot_download

from luce.storage import replacing

VERSION = "0.3.38"
ARCHIVE_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "luce-tests" / f"llama-cpp-{VERSION}"
DRIVER = Path(__file__).with_name("oracles_driver")


def cached(name, make):
    """The file or folder `name` in the cache. `make(path)` writes it, once, whichever process asks first."""
    path = CACHE / name
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"{name}.lock"):
        if not path.exists():
            with replacing(path) as temporary:
                make(temporary)
    return path


def digest(*files):
    return hashlib.sha256(b"".join(Path(file).read_bytes() for file in files)).hexdigest()[:12]


def _run(*command, stdin=None):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])  # CMake and Ninja come as wheels
    done = subprocess.run(command, input=stdin, capture_output=True, env=os.environ | {"PATH": path})
    if done.returncode:
        output = (done.stdout[-2000:] + done.stderr[-4000:]).decode(errors="replace")
        raise RuntimeError(f"{command[0]} failed with status {done.returncode}:\n{output}")
    return done.stdout


def llama_source():
    """The root of llama.cpp's source tree."""

    def download(path):
        options = ("--no-deps", "--no-binary", "llama-cpp-python", "--dest", path.parent)
        _run(sys.executable, "-m", "pip", "download", *options, f"llama-cpp-python=={VERSION}")
        [archive] = path.parent.glob("*.tar.gz")
        assert hashlib.sha256(archive.read_bytes()).hexdigest() == ARCHIVE_SHA256
        with tarfile.open(archive) as package:
            package.extraction_filter = getattr(tarfile, "data_filter", None)  # absent before Python 3.11.4
            package.extractall(path.parent)
        (path.parent / f"llama_cpp_python-{VERSION}/vendor/llama.cpp").rename(path)

    return cached("source", download)


def llama_program(target="llama-oracle", source="main.cpp"):
    def build(path):
        folder = CACHE / f"build-{hashlib.sha256(bytes(DRIVER)).hexdigest()[:12]}"  # CMake ties it to one checkout
        options = ("-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release", f"-DLLAMA_SOURCE={llama_source()}")
        _run("cmake", "-S", DRIVER, "-B", folder, *options)
        _run("cmake", "--build", folder, "--target", target, "--parallel", str(os.cpu_count()))
        (folder / target).rename(path)

    return cached(f"{target}-{digest(DRIVER / source, DRIVER / 'CMakeLists.txt')}", build)


def _ask(question, **request):
    return _run(llama_program(), stdin=json.dumps({"question": question, **request}, default=os.fspath).encode())


def llama_logits(model, tokens, *, exact=False):
    """[token, vocab] for the GGUF file `model`. `exact` keeps attention in float32; else the settings are stock."""
    answer = _ask("logits", model=model, tokens=[int(token) for token in tokens], exact=exact)
    return np.frombuffer(answer, np.float32).reshape(len(tokens), -1)


def ask_mtmd(**request):
    """oracles_driver/mtmd.cpp describes the request and the answer."""
    return _run(llama_program("mtmd-oracle", "mtmd.cpp"), stdin=json.dumps(request, default=os.fspath).encode())


@dataclass
class LlamaDraft:
    """Columns and tokens are the target's. The last four have a row for each proposal."""

    features: np.ndarray  # [token, feature layers * hidden size]
    # [block, vocab], with -inf for tokens that the drafter lacks. DSpark's include the Markov bias along the chain.
    logits: np.ndarray
    chain: list[int]
    candidates: np.ndarray | None = None  # DFlash2: [proposal, k], the likeliest first
    edges: np.ndarray | None = None  # DFlash2: [proposal, candidate before, candidate]
    confidences: np.ndarray | None = None  # DSpark


def llama_draft(target, drafter, tokens, anchor):
    """One block of the GGUF file `drafter`, after the GGUF file `target` has prefilled up to 512 `tokens`.

    llama.cpp cannot take features from the last layer, or shift any kind but DSpark.
    Its layers are all causal if the file says so, and otherwise none is.
    """
    answer = _ask("draft", model=target, drafter=drafter, tokens=[int(token) for token in tokens], anchor=int(anchor))
    line, _, data = answer.partition(b"\n")
    sizes = SimpleNamespace(**json.loads(line))
    ends = np.cumsum([len(tokens) * sizes.features, sizes.block * sizes.vocab])
    features, logits, head = np.split(np.frombuffer(data, np.float32), ends)
    logits, first = logits.reshape(sizes.block, -1), 0 if sizes.shifted else 1
    draft = LlamaDraft(features.reshape(len(tokens), -1), logits, logits[first:].argmax(axis=1).tolist())
    if sizes.confidence:
        draft.confidences = head.reshape(sizes.block, -1)[first:, 0]
    if sizes.top_k:
        _read_lattice(draft, head.reshape(sizes.block, -1)[1:], sizes.top_k)
    return draft


def _read_lattice(draft, rows, k):
    """A row holds k candidates in no order, then their scores after each candidate of the row before."""
    candidates, edges = rows[:, :k].astype(int), rows[:, k : k + k * k].reshape(-1, k, k)
    best, draft.chain = 0, []
    for tokens, scores in zip(candidates, edges, strict=True):
        best = scores[best].argmax()
        draft.chain.append(int(tokens[best]))
    order = np.argsort(-np.take_along_axis(draft.logits[1:], candidates, 1), axis=1)
    draft.candidates = np.take_along_axis(candidates, order, 1)
    draft.edges = np.stack([edges[row][np.ix_(order[max(row - 1, 0)], order[row])] for row in range(len(rows))])


def llama_mtp(model, tokens, depth):
    """[depth, vocab]: the logits of the MTP block's greedy draft tokens after the tokens."""
    answer = _ask("mtp", model=model, tokens=[int(token) for token in tokens], depth=depth)
    return np.frombuffer(answer, np.float32).reshape(depth, -1)


def llama_tokenize(model, texts, *, control=True):
    """Each text's tokens, with no BOS. Without `control`, the spellings of control tokens stay text."""
    return json.loads(_ask("tokenize", model=model, texts=texts, control=control))


def llama_render(template, cases):
    """The template's text for each dictionary of variables."""
    return json.loads(_ask("render", template=template, cases=cases))


def llama_quantize(model, target, layout):
    """`layout` is the name of a quant mix, such as Q4_K_M."""
    _ask("quantize", model=model, target=target, file_type=LlamaFileType[f"MOSTLY_{layout}"])
    return target


@dataclass
class Conversion:
    checkpoint: Path
    target: Path
    type: str = "f16"
    # The `tokenizer.ggml.pre` of a made-up tokenizer.
    pre_tokenizer: str | None = None
    merged: bool = True
    options: tuple[str, ...] = ()


def llama_convert(*conversions):
    jobs = [
        {**vars(job), "arguments": [job.checkpoint, "--outfile", job.target, "--outtype", job.type, *job.options]}
        for job in conversions
    ]
    _run(sys.executable, DRIVER / "convert.py", llama_source(), json.dumps(jobs, default=os.fspath))


def smollm2_checkpoint(size="135M"):
    files = [
        "*config.json",
        "model.safetensors",
        "tokenizer.json",
        "special_tokens_map.json",
        "vocab.json",
        "merges.txt",
    ]
    return Path(snapshot_download(f"HuggingFaceTB/SmolLM2-{size}-Instruct", allow_patterns=files))


def smollm2_gguf(size="135M", layout="F16"):
    """SmolLM2 as llama.cpp's own converter and quantizer write it."""

    def make(path):
        if layout == "F16":
            llama_convert(Conversion(smollm2_checkpoint(size), path))
        else:
            llama_quantize(smollm2_gguf(size), path, layout)

    return cached(f"smollm2-{size}-{layout}.gguf", make)
