import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from huggingface_hub import constants, hf_hub_download

from luce.conf.compose import load_config
from luce.conf.schema.model import HubConfig, ModelConfig
from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.sources import hub, resolve
from luce.models.sources.hub import HubModel, Role
from luce.models.sources.resolve import fetch, header_for
from luce.models.text.tokenizer import Tokenizer
from support.oracles_models import oracle_model
from support.tiny import SHAPES, tiny_model


@pytest.fixture
def store(tmp_path, monkeypatch):
    """An empty folder of stored models."""
    monkeypatch.setenv("LUCE_HOME", str(tmp_path / "home [é]"))
    return tmp_path / "home [é]" / "models"


def test_smollm2_comes_from_the_hub_as_its_config_describes_it(monkeypatch):
    model = load_config(["model=smollm2-135m", "hardware=cpu"]).model
    file = fetch(model)
    assert file.header.tensors == header_for(model).tensors
    assert network_of(file.header) == network_of(header_for(model))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.delattr(HubModel, "download")
    assert fetch(model).path == file.path


def test_a_config_gives_the_header_until_the_file_is_downloaded(tmp_path, fake_hub):
    published = tiny_model(tmp_path, "qwen3", types="Q5_K")
    model = ModelConfig("m", quant="q4_k_m", shapes=SHAPES["qwen3"], hub=HubConfig("a/b", "m-{quant}.gguf"))
    fake_hub.online = False
    assert header_for(model).tensors["token_embd.weight"].type.name == "Q4_K"
    with pytest.raises(LuceError, match=r"cannot download 'a/b' \(the network is down\)"):
        fetch(model)

    fake_hub.online, fake_hub.files = True, {"m-Q4_K_M.gguf": published.path}
    assert fetch(model).header == published.header
    fake_hub.online = False
    assert header_for(model) == fetch(model).header == published.header


BESIDE = ["README.md", "mmproj-F16.gguf", "m.mmproj-F16.gguf", "dflash-m-F16.gguf", "imatrix.gguf"]
OFFERED = [*BESIDE, "m-BF16.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K_M.gguf", "m.q8_0.gguf"]


@pytest.mark.parametrize(
    ("source", "settings", "chosen"),
    [
        ("a/b", {}, "m-Q4_K_M.gguf"),
        ("a/b", {"quant": "Q8_0"}, "m.q8_0.gguf"),
        ("a/b:UD-Q4_K_M", {}, "m-UD-Q4_K_M.gguf"),
        ("a/b/m-BF16.gguf", {}, "m-BF16.gguf"),
        ("a/b", {"hub": HubConfig(file="m-BF16.gguf")}, "m-BF16.gguf"),
    ],
)
def test_a_hub_id_chooses_one_file_and_then_works_offline(tmp_path, fake_hub, source, settings, chosen):
    fake_hub.files = dict.fromkeys(OFFERED, tiny_model(tmp_path, "llama").path)
    assert fetch(ModelConfig(source=source, **settings)).path.name == chosen
    fake_hub.online = False
    assert fetch(ModelConfig(source=source, **settings)).path.name == chosen
    assert fake_hub.downloads == [chosen]


def test_a_quant_that_is_not_offered_lists_those_that_are(fake_hub):
    fake_hub.files = dict.fromkeys(OFFERED)
    with pytest.raises(LuceError, match=r"no F16 file; set model.quant to one of BF16, Q4_K_M, Q8_0, UD-Q4_K_M$"):
        fetch(ModelConfig(source="a/b:F16"))


def test_a_model_may_be_named_for_its_imatrix():
    assert HubModel("a/b").needed(["m-imatrix-Q4_K_M.gguf"]) == ["m-imatrix-Q4_K_M.gguf"]


def test_a_drafter_is_found_beside_its_model():
    offered = ["m-Q8_0.gguf", "dflash-m-Q8_0.gguf"]
    assert HubModel("a/b", quant="Q8_0", role=Role("draft")).needed(offered) == offered[1:]


def test_all_files_come_from_one_commit_though_the_branch_moves(tmp_path, fake_hub, monkeypatch):
    def download(*given, **options):
        path = hf_hub_download(*given, **options)
        fake_hub.main = "b" * 40
        return path

    monkeypatch.setattr(hub, "hf_hub_download", download)
    (tmp_path / "shard").touch()
    fake_hub.files = {f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf": tmp_path / "shard" for number in (1, 2)}
    model = HubModel("a/b", quant="Q8_0")
    assert model.download() == model.cached()


@pytest.mark.parametrize("source", ["a/b", "a/b/m.gguf"])
def test_offline_mode_is_named_as_the_cause(tmp_path, monkeypatch, source):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(LuceError, match=r"\(HF_HUB_OFFLINE is set\); unset it"):
        fetch(ModelConfig(source=source))


def test_every_shard_is_needed():
    shards = [f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    assert HubModel("a/b", quant="Q8_0").needed(shards[1:]) == shards
    assert HubModel("a/b").needed(["config.json", "model-00001-of-00002.safetensors"]) == []


@pytest.mark.slow
def test_a_checkpoint_on_the_hub_is_imported_and_an_unfinished_download_resumed(fake_hub, store):
    fake_hub.files = {path.name: path for path in oracle_model("qwen3").checkpoint.iterdir()}
    with pytest.raises(LuceError, match="cannot be imported as 'Q4_K_M'"):
        fetch(ModelConfig(source="a/b:Q4_K_M"))
    assert not fake_hub.downloads
    hf_hub_download("a/b", "config.json")
    header = fetch(ModelConfig(source="a/b:bf16")).header
    assert header.tensors["output.weight"].type.name == "BF16"
    assert "tokenizer.chat_template" in header.metadata


@pytest.mark.slow
def test_racing_imports_write_once_and_a_changed_checkpoint_is_imported_anew(tmp_path, store, monkeypatch):
    folder = shutil.copytree(oracle_model("llama").checkpoint, tmp_path / "my model=[é]~")
    model, imports, real = ModelConfig(source=str(folder)), [], resolve.import_checkpoint
    monkeypatch.setattr(resolve, "import_checkpoint", lambda *given: imports.append(real(*given)))
    with ThreadPoolExecutor(4) as pool:
        [path] = {file.path for file in pool.map(fetch, [model] * 4)}
    assert len(imports) == 1
    assert list(path.parent.iterdir()) == [path]
    (folder / "chat_template.jinja").write_text("changed")
    assert fetch(model).header.metadata["tokenizer.chat_template"] == "changed"


def test_a_failed_import_stores_nothing(tmp_path, store):
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(LuceError, match="not JSON"):
        fetch(ModelConfig(source=str(tmp_path)))
    assert not [path for path in store.iterdir() if path.suffix != ".lock"]


def test_synthetic_weights_are_announced_kept_and_servable(store, capsys):
    model = ModelConfig("m", synthetic=True, quant="Q4_K_M", shapes=SHAPES["qwen35"])
    file = fetch(model)
    assert "random" in capsys.readouterr().err
    assert file.path.is_relative_to(store)
    assert network_of(file.header) == network_of(header_for(model))
    assert Tokenizer(file.header).vocab == 608
    assert fetch(model).path.stat().st_ino == file.path.stat().st_ino
    assert fetch(replace(model, quant="Q8_0")).path != file.path


@pytest.mark.slow
def test_a_file_lends_its_shapes_and_tokenizer_to_synthetic_weights(store):
    real = ModelConfig(source=str(oracle_model("qwen35-merged-mtp").path))
    original, random = fetch(real), fetch(replace(real, synthetic=True))
    assert network_of(random.header) == network_of(original.header)
    assert Tokenizer(random.header).encode("the fox") == Tokenizer(original.header).encode("the fox")
    assert (random.data("output.weight") != original.data("output.weight")).any()


def test_what_a_killed_writer_left_is_cleared_and_a_damaged_file_made_again(store):
    model = ModelConfig("m", synthetic=True, shapes=SHAPES["llama"])
    path = fetch(model).path
    path.rename(path.with_name(".partial-left"))
    assert list(fetch(model).path.parent.iterdir()) == [path]
    whole = path.read_bytes()
    for damaged in (b"GGUF", whole[:-1000]):
        path.write_bytes(damaged)
        assert fetch(model).path.read_bytes() == whole


@pytest.mark.parametrize("name", ["a b=c.gguf", "~", "[é]*.gguf", "a/b"])
def test_a_path_is_taken_literally(tmp_path, monkeypatch, fake_hub, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").mkdir()
    tiny_model(tmp_path, "llama").path.rename(name)
    assert header_for(ModelConfig(source=name)).architecture == "llama"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("folder/absent.gguf", "there is no file"),
        ("x" * 300, "too long"),
        (".", "no config.json"),
        (None, "no weights"),
    ],
)
def test_a_source_that_is_no_model_is_named(tmp_path, monkeypatch, fake_hub, source, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(LuceError, match=cause):
        fetch(ModelConfig(source=source))
