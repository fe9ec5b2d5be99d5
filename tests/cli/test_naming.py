"""What a model's name brings with it, and what is checked before its weights are downloaded."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from luce.conf.compose import load_config
from luce.models.families import network_of
from luce.models.gguf.file import ModelFile
from luce.models.gguf.writing import write_gguf
from luce.models.sources.facts import facts_of
from luce.models.sources.resolve import fetch, header_for
from luce.models.text.dummy import dummy_tokenizer_metadata
from luce.models.text.tokenizer import Tokenizer
from luce.pipeline import fetch_with_usable_drafter, plan_manifest, plan_memory, resolve_memory
from luce.tune.profiles.resolve import resolve_config
from support.machines import write_tree
from support.oracles_models import oracle_model
from support.tiny import tiny_header

CONFIG = """
draft: my-drafter
hub: {repo: maker/Tiny-2.5-1M-GGUF, file: 'Tiny-{quant}.gguf'}
quant: Q8_0
shapes: {family: llama, layers: 2, hidden_size: 256, ffn: 512, heads: 4, kv_heads: 2, head_dim: 64, vocab: 608,
  context: 4096, tied: true}
sampler: {temperature: 0.9, top_k: 20}
non_thinking_sampler: {temperature: 0.7}
"""


@pytest.fixture(autouse=True)
def configs(luce_home):
    files = {"model/tiny-2.5-1m.yaml": CONFIG, "draft/my-drafter.yaml": "hub: {repo: maker/drafter, file: d.gguf}"}
    write_tree(luce_home / "conf", files)


@pytest.fixture
def gguf(tmp_path_factory):
    """Writes a tiny model of zeros with further metadata."""

    def write(metadata=(), family="llama", **shapes):
        header, path = tiny_header(family, **shapes), tmp_path_factory.mktemp("gguf") / "m.gguf"
        header = replace(header, metadata={**header.metadata, **dummy_tokenizer_metadata(608), **dict(metadata)})
        write_gguf(header, path, lambda tensor: [np.zeros(tensor.nbytes, np.uint8)])
        return path

    return write


def config_of(model, *overrides):
    return resolve_config([f"model={model}", "hardware=cpu", *overrides], speculate=True)


@pytest.mark.parametrize(
    ("words", "chosen"),
    [
        (["tiny-2.5-1m", "model.quant=UD-Q4_K_XL"], "Tiny-UD-Q4_K_XL.gguf"),
        (["tiny-2.5-1m", "model.quant=q3_k_m"], "Q3_K_M/tiny.q3_k_m.gguf"),
        (["tiny-2.5-1m:Q3_K_M"], "Q3_K_M/tiny.q3_k_m.gguf"),
        (["hf.co/maker/other:UD-Q4_K_XL"], "Tiny-UD-Q4_K_XL.gguf"),
        (["https://huggingface.co/maker/other/blob/main/Tiny-UD-Q3_K_M.gguf"], "Tiny-UD-Q3_K_M.gguf"),
    ],
)
def test_any_quant_is_planned_and_downloaded_by_name(luce, fake_hub, gguf, words, chosen):
    names = ("Tiny-UD-Q4_K_XL.gguf", "Tiny-UD-Q3_K_M.gguf", "Q3_K_M/tiny.q3_k_m.gguf")
    fake_hub.files = dict.fromkeys(names, gguf()) | {chosen: gguf(types="Q3_K")}
    [entry] = luce("models", "list", *words, "draft=none", "--json")["models"]
    assert (entry["weights"], entry["fits"]) == (ModelFile(fake_hub.files[chosen]).header.nbytes, True)
    assert not entry["estimated"] and not fake_hub.downloads
    paths = luce("models", "download", *words, "draft=none", "--json")["paths"]
    fake_hub.online = False
    assert luce("models", "download", *words, "draft=none", "--json")["paths"] == paths
    assert fake_hub.downloads == [chosen]


def test_a_quant_that_is_not_published_lists_those_that_are(refusal, fake_hub):
    fake_hub.files = dict.fromkeys(["Tiny-UD-Q4_K_XL.gguf", "BF16/Tiny-BF16-00001-of-00002.gguf", "mmproj-F16.gguf"])
    assert refusal("build", "model=tiny-2.5-1m:Q4_K_XL").endswith("set model.quant to one of BF16, UD-Q4_K_XL")


def test_a_plan_that_cannot_fit_is_refused_before_the_download(refusal, fake_hub, gguf):
    fake_hub.files = {"Tiny-Q8_0.gguf": gguf()}
    settings = ("model=tiny-2.5-1m", "draft=none", "hardware=cpu", "hardware.memory_gib=0.5", "kv.context=100000000")
    assert "set kv.context=" in refusal("run", "Hello", *settings)
    assert not fake_hub.downloads


def test_a_build_plans_with_the_published_files_size(refusal, fake_hub, gguf):
    def message():
        return refusal("build", "model=tiny-2.5-1m", "draft=none", "hardware=cpu", "hardware.memory_gib=0.001")

    fake_hub.files = {"Tiny-Q8_0.gguf": gguf(types="F32")}
    model = load_config(["model=tiny-2.5-1m", "hardware=cpu"]).model
    estimate = header_for(model).nbytes
    assert "does not fit" in message()
    assert header_for(model).nbytes == ModelFile(fake_hub.files["Tiny-Q8_0.gguf"]).header.nbytes > 3 * estimate
    assert not fake_hub.downloads


@pytest.mark.parametrize("source", ["unsloth/Qwen3.6-27B-GGUF:Q4_K_M", "hf.co/unsloth/qwen3.6-27b-gguf:UD-Q4_K_XL"])
def test_a_configs_repository_brings_its_drafter_and_sampler_without_the_network(fake_hub, capsys, source):
    config, named = (load_config([f"model={model}", "hardware=cpu"]) for model in (source, "qwen3.6-27b"))
    assert replace(config.draft, optional=False) == named.draft and config.model.sampler == named.model.sampler
    assert config.model.non_thinking_sampler.values == {"temperature": 0.7, "top_p": 0.8, "presence_penalty": 1.5}
    assert "as qwen3.6-27b: using that config's sampler and its drafter" in capsys.readouterr().err
    assert not fake_hub.requests
    assert load_config([f"model={source}", "hardware=cpu", "draft=none"]).draft.kind == "none"


@pytest.mark.parametrize(
    ("name", "shapes", "is_recognised"),
    [
        ("Tiny 2.5 1M", {}, True),
        ("Maker_Tiny-2.5-1M-Instruct", {"types": "Q4_K"}, True),
        ("Tiny 2.5 1M", {"layers": 3}, False),
        ("Tiny 2.5 1M", {"family": "qwen3"}, False),
        ("Tiny 2.6 1M", {}, False),
        ("Tiny 2.5 1M Base", {}, False),
        (7, {}, False),
    ],
)
def test_a_header_is_recognised_by_its_name_and_shapes(fake_hub, gguf, name, shapes, is_recognised):
    path = gguf({"general.name": name}, **shapes)
    fake_hub.files = {"m-Q4_K_M.gguf": path}
    for config in (config_of(path), config_of("someone/upload")):
        expected = ("my-drafter", 20) if is_recognised else ("lookup", 0)
        assert (config.draft.name, config.model.sampler.top_k) == expected
    assert not fake_hub.downloads


def test_a_files_sampler_is_above_a_recognised_config_and_below_what_the_user_names(gguf, capsys):
    sampling = {"general.sampling.temp": 0.6, "general.sampling.top_p": 0.95, "general.sampling.min_p": 7.0}
    path = gguf({"general.name": "Tiny-2.5-1M", **sampling})

    def samplers(*words):
        model = config_of(*words).model
        return model.sampler.temperature, model.sampler.top_p, model.sampler.top_k, model.non_thinking_sampler.values

    assert samplers(path) == (0.6, 0.95, 20, {"temperature": 0.7})
    assert "Ignoring the model file's general.sampling.min_p" in capsys.readouterr().err
    assert samplers(path, "model.sampler.temperature=0") == (0, 0.95, 20, {})
    assert samplers("tiny-2.5-1m", f"model.source={path}") == (0.9, 0.95, 20, {"temperature": 0.7})
    assert samplers(gguf(sampling)) == (0.6, 0.95, 0, {})


def test_a_users_config_sets_a_parameter_for_both_modes_unless_it_says_otherwise(luce_home):
    text = "defaults: [qwen3.6-27b]\nsampler: {temperature: 0.1, top_p: 0.5}\nnon_thinking_sampler: {top_p: 0.6}"
    write_tree(luce_home / "conf/model", {"mine.yaml": text})
    assert config_of("mine").model.non_thinking_sampler.values == {"top_p": 0.6, "presence_penalty": 1.5}


@pytest.mark.slow
def test_a_checkpoint_gives_its_sampler_and_every_end_token(fake_hub, tmp_path):
    folder = shutil.copytree(oracle_model("qwen3").checkpoint, tmp_path / "checkpoint")
    (folder / "generation_config.json").write_text('{"temperature": 0.3, "top_k": 5, "eos_token_id": [70, 71, 99999]}')
    fake_hub.files = {path.name: path for path in folder.iterdir()}
    for source in (folder, "a/b"):
        model = config_of(source).model
        assert (model.sampler.temperature, model.sampler.top_k) == (0.3, 5)
        assert "model.safetensors" not in fake_hub.downloads
        planned, imported = header_for(model), fetch(model).header
        assert planned.tensors == imported.tensors
        assert {70, 71} < Tokenizer(imported).stop_tokens and 99999 not in Tokenizer(imported).stop_tokens


@pytest.mark.parametrize(
    ("has_mtp", "overrides", "expected"),
    [
        (True, [], "mtp"),
        (False, [], "lookup"),
        (True, ["draft=none"], "none"),
        (True, ["model.draft=none"], "none"),
        (True, ["ddtree.adaptive=false"], "none"),
        (True, ["batch.tokens=16"], "none"),
        (False, ["ddtree.chain=2"], "none"),
        (True, ["hardware=rtx3090", "megakernel.enabled=true"], "none"),
    ],
)
def test_a_model_without_a_drafter_speculates_where_that_is_no_slower(luce, gguf, has_mtp, overrides, expected):
    path = gguf(family="qwen35", mtp=has_mtp)
    assert luce("config", f"model={path}", *overrides, "--json")["draft"]["kind"] == expected


@pytest.mark.parametrize(
    ("model", "hardware", "expected"),
    [("llama-3.1-8b", "rtx3090", "lookup"), ("llama-3.1-8b", "h100", "none"), ("smollm2-360m", "cpu", "lookup")],
)
def test_lookup_is_left_off_where_a_step_is_too_short_to_hide_it(luce, model, hardware, expected):
    assert luce("config", f"model={model}", f"hardware={hardware}", "--json")["draft"]["kind"] == expected


def test_a_token_of_an_moe_model_reads_only_its_own_experts():
    facts = facts_of(load_config(["model=qwen3-coder-30b-a3b", "hardware=cpu"]).model, online=False)
    assert 1.9e9 < facts.step_bytes < 2.3e9  # 3.3 billion active parameters, at about 5 bits each


def test_a_recognised_file_runs_without_a_drafter_that_cannot_be_fetched(fake_hub, gguf, capsys):
    fake_hub.online = False
    path = gguf({"general.name": "Tiny-2.5-1M"})
    config, weights = fetch_with_usable_drafter(config_of(path))
    assert (config.draft.kind, weights.path) == ("lookup", path)
    assert "Using draft=lookup: cannot use the drafter 'my-drafter'" in capsys.readouterr().err


def test_a_recognised_file_runs_without_a_drafter_that_does_not_fit(fake_hub):
    settings = ["hardware=rtx3090", "kv.context=4096", "kv.type=f16", "serve.max_running=1"]
    plain = load_config(["model=qwen3.6-27b", "draft=none", *settings])
    network = network_of(header_for(plain.model))
    needed = plan_memory(plan_manifest(network, plain), plain).total

    def drafts(model):
        config = load_config([f"model={model}", *settings])
        return [resolve_memory(network, config, needed + spare).draft.kind for spare in (2**26, 2**32)]

    assert drafts("unsloth/Qwen3.6-27B-GGUF") == ["lookup", "dflash"]
    assert drafts("qwen3.6-27b") == ["dflash", "dflash"]


@pytest.mark.parametrize(
    ("metadata", "shapes", "cause"),
    [
        ({"tokenizer.ggml.pre": "tekken-9"}, {}, "unknown pre-tokenizer 'tekken-9'"),
        ({"tokenizer.ggml.model": "bert"}, {}, "tokenizer is 'bert'"),
        ({"llama.attention.max_alibi_bias": 8.0}, {}, "max_alibi_bias"),
        ({}, {"types": "TQ1_0"}, "quant type TQ1_0"),
    ],
)
def test_an_unsupported_file_is_refused_from_its_header(luce, refusal, fake_hub, gguf, metadata, shapes, cause):
    path = gguf(metadata, **shapes)
    fake_hub.files = {"Tiny-Q8_0.gguf": path}
    for model in ("a/b:Q8_0", "tiny-2.5-1m"):
        assert cause in refusal("run", f"model={model}", "hardware=cpu", "Hello")
        assert cause in refusal("models", "download", model)
    for model in ("a/b:Q8_0", path):
        [entry] = luce("models", "list", model, "--json")["models"]
        assert entry["fits"] is False and cause in entry["problem"]
    assert not fake_hub.downloads


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "mamba"}, "unknown architecture 'mamba'"),
        ({"model_type": "llama", "quantization_config": {"bits": 4}}, "already quantized"),
    ],
)
def test_an_unsupported_checkpoint_is_refused_from_its_config(refusal, fake_hub, tmp_path, config, cause):
    (tmp_path / "config.json").write_text(json.dumps(config))
    fake_hub.files = {"config.json": tmp_path / "config.json", "model.safetensors": None}
    assert cause in refusal("run", "model=a/b", "hardware=cpu", "Hello")
    assert fake_hub.downloads == ["config.json"]


def test_the_list_has_everything_on_disk_under_a_name_that_works(luce, short_catalog, fake_hub, gguf):
    fake_hub.files = dict.fromkeys(["Tiny-Q8_0.gguf", "Tiny-UD-Q4_K_XL.gguf", "odd.gguf", "d.gguf"], gguf())
    others = ["maker/Tiny-2.5-1M-GGUF:UD-Q4_K_XL", "a/b/odd.gguf", f"hf.co/a/c/tree/{'c' * 40}/odd.gguf"]
    for name in ("tiny-2.5-1m", *others, "maker/drafter/d.gguf"):
        fetch(load_config([f"model={name}", "hardware=cpu"]).model)
    requests = fake_hub.requests
    on_disk = {each["name"]: each["fits"] for each in luce("models", "draft=none", "--json")["models"] if each["path"]}
    assert on_disk == dict.fromkeys(["tiny-2.5-1m", *others], True) | {"maker/drafter/d.gguf": None}
    assert "Removed" in luce("models", "remove", *others)
    assert fake_hub.requests == requests
    assert [path.name for path in fake_hub.cache.glob("*drafter/snapshots/*/*")] == ["d.gguf"]
