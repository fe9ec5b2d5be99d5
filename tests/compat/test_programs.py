"""Programs that were written for release 0.1.0 run as they were written, each in a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from luce.models.gguf_file import ModelFile
from safetensors.numpy import save_file
from tokenizers import Tokenizer
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel

from compat.example import TINY, luce

PROGRAMS = Path(__file__).parent / "programs"
PROMPT = ["profile=none", "generate.max_tokens=24", "Hello"]


def run(program, *words):
    done = subprocess.run([sys.executable, PROGRAMS / program, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_a_program_builds_loads_and_runs_a_model(example):
    found, expected = json.loads(run("run_model.py", *TINY).stdout), example["program"]
    # Another order of accumulation may round an int8 activation the other way.
    assert found.pop("logits") == pytest.approx(expected.pop("logits"), abs=0.05)
    assert found == expected


@pytest.mark.slow
def test_the_example_family_computes_what_phi3_does(example):
    shapes = "layers: 2, width: 256, ffn: 512, heads: 4, kv_heads: 2, head_dim: 64, vocab: 608, context: 4096"
    Path("tiny-phi.yaml").write_text(f"shapes: {{family: phi3, {shapes}}}")
    words = ["run", "model=tiny-phi.yaml", "model.synthetic=true", "hardware=one-core", "generate.seed=1", *PROMPT]
    reply = luce(*words)
    assert reply.strip()
    assert run("add_family.py", *words, "model.shapes.family=example").stdout == reply


def write_checkpoint(folder, model_type, **settings):
    """A Phi-4 of one layer, with random weights and a token for each byte."""
    folder.mkdir()
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    usual = {"vocab_size": 260, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "rope_theta": 1e4}
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, **sizes, **usual, **settings}))
    layer = {"input_layernorm": 64, "post_attention_layernorm": 64, "self_attn.qkv_proj": (192, 64)}
    layer |= {"self_attn.o_proj": (64, 64), "mlp.gate_up_proj": (128, 64), "mlp.down_proj": (64, 64)}
    shapes = {"model.embed_tokens": (260, 64), "model.norm": 64, "lm_head": (260, 64)}
    shapes |= {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    random = np.random.default_rng(0)
    weights = {f"{name}.weight": random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    tokens = [*sorted(ByteLevel.alphabet()), "ab"]
    tokenizer = Tokenizer(BPE({token: index for index, token in enumerate(tokens)}, [("a", "b")]))
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    return [f"model={folder}", "hardware=one-core", "profile=none", "--json"]


def test_the_example_family_imports_a_checkpoint_as_phi3_does(example, tmp_path):
    def imported(output):
        [path] = output["paths"].values()
        return ModelFile(path)

    phi3 = imported(luce("models", "download", *write_checkpoint(tmp_path / "phi3", "phi3", sliding_window=8192)))
    words = write_checkpoint(tmp_path / "example", "example", sliding_window=8192)
    found = imported(json.loads(run("add_family.py", "models", "download", *words).stdout))
    assert found.header.metadata["example.attention.sliding_window"] == 8192
    assert found.header.tensors == phi3.header.tensors
    assert all(np.array_equal(found.data(name), phi3.data(name)) for name in phi3.header.tensors)


def test_the_released_building_blocks_compute_what_the_built_in_families_do(example):
    differences = json.loads(run("replace_families.py").stdout)
    assert differences == pytest.approx(dict.fromkeys(["llama", "qwen3", "qwen35moe"], 0), abs=1e-4)


def test_the_example_optimization_drafts_and_changes_no_token(example):
    words = ["run", *TINY, "ddtree.adaptive=false", *PROMPT]
    done = run("add_optimization.py", *words, "draft=repeat", "draft.repeat.period=2")
    assert done.stdout == luce(*words)
    assert int(done.stderr.split()[-2]) > 1, "the example made no offers"
