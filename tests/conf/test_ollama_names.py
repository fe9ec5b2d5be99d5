"""Models that Ollama has downloaded, in a store that the tests lay out as Ollama does."""

import hashlib
import json
from pathlib import Path

import pytest

from luce.cli.main import main
from luce.conf import ollama_names as names_module
from luce.conf.compose import load_config
from luce.conf.last_model import remember_model
from luce.conf.ollama_names import ollama_names
from luce.errors import LuceError
from luce.models.sources.facts import facts_of
from luce.models.sources.hub import HubModel
from luce.models.sources.locations import location_of
from luce.models.sources.resolve import fetch
from support.tiny import tiny_model

LIBRARY = "manifests/registry.ollama.ai/library"


class Store:
    def __init__(self, folder):
        self.folder = folder

    def blob(self, data):
        path = self.folder / "blobs" / f"sha256-{hashlib.sha256(data).hexdigest()}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        return path

    def manifest(self, **layers):
        digests = {kind: self.blob(data).name.replace("-", ":") for kind, data in layers.items()}
        listed = [
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": each} for kind, each in digests.items()
        ]
        return {"schemaVersion": 2, "layers": listed or None}

    def write(self, place, manifest):
        (path := self.folder / place).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(manifest))
        return path

    def add(self, place, weights=b"GGUF"):
        self.write(place, self.manifest(template=b"{{ .Prompt }}", model=weights))
        return self.blob(weights)


@pytest.fixture
def store(luce_home):
    return Store(luce_home / "ollama")


def located(name, *overrides):
    return location_of(load_config([f"model={name}", "hardware=cpu", *overrides]).model)


@pytest.mark.parametrize(
    ("place", "spellings"),
    [
        (f"{LIBRARY}/coder/7b-q4_K_M", ["coder:7b-q4_K_M", "Coder:7B-Q4_k_m", "ollama.com/library/coder:7b-q4_K_M"]),
        (f"{LIBRARY}/coder/latest", ["coder:latest", "coder", "registry.ollama.ai/library/coder"]),
        ("manifests/registry.ollama.ai/someone/coder/v2", ["someone/coder:v2"]),
        ("manifests-v2/ollama.com/library/coder/7b", ["coder:7b"]),
        (
            "manifests/hf.co/owner/Coder-GGUF/Q8_0",
            ["hf.co/owner/Coder-GGUF:Q8_0", "huggingface.co/owner/Coder-GGUF:Q8_0"],
        ),
    ],
)
def test_each_spelling_of_a_name_finds_the_blob(store, place, spellings):
    store.add(f"{LIBRARY}/another/latest", b"other")
    blob = store.add(place)
    assert [located(name) for name in spellings] == [blob] * len(spellings)
    assert ollama_names() == ["another:latest", spellings[0]]


def test_the_blob_is_opened_in_place_and_listed_but_never_removed(store, short_catalog, tmp_path, capsys):
    blob = store.add(f"{LIBRARY}/tiny/1b", tiny_model(tmp_path, "llama").path.read_bytes())
    remember_model("tiny:1b")
    model = load_config(["hardware=cpu"]).model
    assert (model.name, fetch(model).path) == ("tiny:1b", blob)
    assert main(["models", "list", "hardware=cpu", "--json"]) == 0
    listed = {entry["name"]: entry for entry in json.loads(capsys.readouterr().out)["models"]}
    assert (listed["tiny:1b"]["path"], listed["tiny:1b"]["fits"]) == (str(blob), True)
    assert main(["models", "remove", "tiny:1b", "hardware=cpu"]) != 0
    assert "ollama rm" in capsys.readouterr().err and blob.exists()


def test_ollamas_name_is_among_those_by_which_the_file_is_recognised(store, tmp_path):
    store.add(f"{LIBRARY}/tiny/1b", tiny_model(tmp_path, "llama").path.read_bytes())
    assert facts_of(load_config(["model=tiny:1b", "hardware=cpu"]).model).names == ("tiny:1b",)


def test_a_config_wins_over_ollamas_model_of_the_same_name(store):
    blob = store.add(f"{LIBRARY}/smollm2-135m/latest")
    assert isinstance(located("smollm2-135m"), HubModel)
    assert located("ollama.com/library/smollm2-135m") == blob


def test_a_hub_name_is_downloaded_if_ollamas_copy_is_another_quant_or_incomplete(store):
    blob = store.add("manifests/hf.co/owner/Coder-GGUF/latest")
    assert located("hf.co/owner/Coder-GGUF") == blob
    assert isinstance(located("hf.co/owner/Coder-GGUF", "model.quant=Q8_0"), HubModel)
    blob.unlink()
    assert isinstance(located("hf.co/owner/Coder-GGUF"), HubModel)


@pytest.mark.parametrize("is_inline", [True, False])
def test_a_manifest_list_gives_the_variant_for_llama_cpp(store, is_inline):
    variants = {"mlx": store.manifest(tensor=b"x"), "ollama": store.manifest(model=b"own")}
    variants["llamacpp"] = store.manifest(model=b"standard")
    if not is_inline:
        variants = {runner: {"digest": store.blob(json.dumps(each).encode()).name} for runner, each in variants.items()}
    listed = {"manifests": [each | {"runner": runner} for runner, each in variants.items()]}
    (link := store.folder / "manifests-v2/ollama.com/library/coder/7b").parent.mkdir(parents=True)
    link.symlink_to(store.blob(json.dumps(listed).encode()))
    assert located("coder:7b").read_bytes() == b"standard"


def test_the_users_store_and_the_services_are_both_searched(tmp_path, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setattr(Path, "home", lambda: tmp_path)
    monkeypatch.setattr(names_module, "SYSTEM_STORES", [str(tmp_path / "service")])
    own = Store(tmp_path / ".ollama/models").add(f"{LIBRARY}/a/1b")
    shared = Store(tmp_path / "service").add(f"{LIBRARY}/b/1b")
    assert (located("a:1b"), located("b:1b")) == (own, shared)


def test_a_model_that_cannot_be_used_is_refused_with_the_cause(store):
    store.add(f"{LIBRARY}/coder/gone").unlink()
    store.write(f"{LIBRARY}/coder/cloud", store.manifest())
    store.write(f"{LIBRARY}/coder/lora", store.manifest(model=b"base", adapter=b"lora"))
    store.write(f"{LIBRARY}/coder/cut", {}).write_text('{"layers": [')
    escaping = {"mediaType": "application/vnd.ollama.image.model", "digest": "../manifests"}
    store.write(f"{LIBRARY}/coder/escaping", {"layers": [escaping]})
    causes = {"gone": "incomplete", "cloud": "no GGUF", "lora": "LoRA", "cut": "incomplete", "escaping": "incomplete"}
    for tag, cause in (causes | {"9b": "Ollama has only coder:cloud, "}).items():
        with pytest.raises(LuceError, match=cause):
            located(f"coder:{tag}")
    with pytest.raises(LuceError, match=r"unknown model 'other:9b'.*ollama pull"):
        located("other:9b")
