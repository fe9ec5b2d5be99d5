"""`luce bench accuracy` on a tiny float model and its quants."""

import json

import numpy as np
import pytest
from gguf import GGMLQuantizationType, dequantize, quantize

from luce.bench.divergence import perplexity, top1_agreement
from luce.models.gguf.file import ModelFile
from luce.models.gguf.quant_mix import retype
from luce.models.gguf.writing import write_gguf
from support import oracles
from support.engine import SETTINGS
from support.tiny import tiny_model


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("models"), "llama", types="F16")


def quantized(model, type_name):
    def pieces(tensor):
        source = model.header.tensors[tensor.name]
        yield quantize(dequantize(model.data(tensor.name), source.type).reshape(tensor.shape), tensor.type)

    path = model.path.with_name(f"{type_name}.gguf")
    write_gguf(retype(model.header, lambda _: GGMLQuantizationType[type_name]), path, pieces, lambda _: None)
    return ModelFile(path)


@pytest.fixture(scope="module")
def q4_0(reference):
    return quantized(reference, "Q4_0")


def command(model, reference, *settings):
    own = [f"bench.accuracy.reference={reference.path}", "bench.accuracy.tokens=48"]
    return ["accuracy", f"model={model.path}", *SETTINGS, *own, *settings]


def test_the_weights_error_dominates_and_every_implementation_has_it(luce_bench, q4_0, reference):
    result = json.loads(luce_bench(*command(q4_0, reference), "--json"))
    assert (result["tokens"], result["kv_type"], result["reference_file"]) == (48, "f16", str(reference.path))
    kl = {name: found["mean_kl"] for name, found in result["implementations"].items()}
    assert list(kl) == ["build", "weights_only", "gpu_rounding", "gpu_prefill"]
    assert kl["weights_only"] > 1e-4
    assert len(set(kl.values())) == 3
    assert [kl["build"], kl["gpu_rounding"]] == pytest.approx([kl["weights_only"]] * 2, rel=0.1)


@pytest.mark.slow
def test_a_float_model_is_its_own_reference_and_only_the_kv_type_loses(luce_bench, reference, tmp_path):
    (tmp_path / "text").write_text("A short text of the user's own.")
    settings = [f"model={reference.path}", *SETTINGS, "kv.type=q4_0", f"bench.accuracy.text_file={tmp_path}/text"]
    result = json.loads(luce_bench("accuracy", *settings, "--json"))
    found = result["implementations"]
    assert 2 <= result["tokens"] <= 32
    assert found["weights_only"] == {"mean_kl": 0, "top1_agreement": 1, "perplexity": result["reference_perplexity"]}
    assert found["build"]["mean_kl"] == pytest.approx(found["gpu_rounding"]["mean_kl"], rel=0.25)
    assert found["build"]["mean_kl"] > 1e-5


def test_the_report_has_a_line_for_each_chosen_implementation(luce_bench, q4_0, reference):
    report = luce_bench(*command(q4_0, reference, "bench.accuracy.implementations=gpu_rounding"))
    titles, line = report.split("\n\n")[1].splitlines()
    assert "Top-1 agreement" in titles
    assert line.startswith("NumPy, the GPU's activation rounding")


def test_top1_agreement_and_perplexity_follow_their_definitions():
    logits = np.log([[0.5, 0.25, 0.25], [0.125, 0.125, 0.75], [0.9, 0.05, 0.05]]) + 3
    assert perplexity(logits, [2, 0, 1]) == pytest.approx((0.5 * 0.125) ** -0.5)
    assert top1_agreement(logits, logits[[0, 0, 0]]) == pytest.approx(2 / 3)


@pytest.mark.slow
def test_llama_cpp_runs_the_same_file_and_tokens(luce_bench, q4_0, reference):
    folder = next(oracles.llama_program().parent.glob("build-*"))
    # The text is longer than one of the timer's batches.
    words = command(q4_0, reference, f"bench.llama_cpp={folder}", "bench.accuracy.tokens=600")
    found = json.loads(luce_bench(*words, "--json"))["implementations"]
    assert found["llama_cpp"]["mean_kl"] == pytest.approx(found["weights_only"]["mean_kl"], rel=0.1)
    assert "KL / llama.cpp's" in luce_bench(*words)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("bench.accuracy.reference=null", "is quantized, so it cannot give the reference logits"),
        ("bench.accuracy.reference={other}", "is a different model"),
        ("bench.accuracy.text_file={folder}/empty", "fewer than two tokens"),
        ("bench.accuracy.text_file={folder}/absent", "absent"),
        ("bench.accuracy.text_file={other}", "not UTF-8"),
        ("bench.accuracy.implementations=cuda", "bench.accuracy.implementations"),
        ("bench.llama_cpp={folder}/timer", "too old"),
        ("model.synthetic=true", "no float model"),
    ],
)
def test_a_fault_is_one_line(luce_bench, q4_0, reference, tmp_path, setting, cause):
    (tmp_path / "empty").touch()
    (tmp_path / "timer").write_text("#!/bin/sh\necho luce llama.cpp timer 1\n")
    (tmp_path / "timer").chmod(0o755)
    setting = setting.format(folder=tmp_path, other=tiny_model(tmp_path, "llama", layers=1, vocab=640).path)
    assert cause in luce_bench.fault(*command(q4_0, reference, setting))
