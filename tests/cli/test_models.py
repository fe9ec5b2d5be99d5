import os

import pytest

from support.machines import fit, nvidia, write_tree
from support.tiny import tiny_model

REPO = "owner/tiny"


@pytest.fixture
def published(fake_hub, tmp_path, luce_home):
    """Provides a config `tiny`, whose repository has two quants."""

    fake_hub.files = {f"tiny-{kind}.gguf": tiny_model(tmp_path, "llama", types=kind).path for kind in ("Q8_0", "F16")}
    config = f"quant: Q8_0\nhub: {{repo: {REPO}, file: 'tiny-{{quant}}.gguf'}}"
    write_tree(luce_home / "conf/model", {"tiny.yaml": config})
    return fake_hub


def cached(hub):
    return sorted(path.name for path in hub.cache.glob("*/snapshots/*/*"))


def test_the_list_says_what_fits_this_machine(luce, short_catalog, fake_hub, luce_home, monkeypatch):
    fit(monkeypatch, nvidia("NVIDIA GeForce RTX 3060", compute_units=28, total_bytes=12 * 2**30))
    write_tree(luce_home / "conf/model", {"broken.yaml": "\nquant: [1"})
    result = luce("models", "--json")
    models = {entry["name"]: entry for entry in result["models"]}
    assert (result["hardware"], result["memory_gib"]) == ("rtx3060", 12)
    assert (models["smollm2-135m"]["fits"], models["smollm2-135m"]["largest_context"]) == (True, 8192)
    assert (models["qwen3.6-27b"]["fits"], models["qwen3.6-27b"]["largest_context"]) == (False, 0)
    assert "broken.yaml" in models["broken"]["problem"]
    assert not fake_hub.downloads


@pytest.mark.slow
def test_worker_processes_give_the_same_list(luce, short_catalog, fake_hub, monkeypatch):
    card, initialized_in = nvidia("NVIDIA GeForce RTX 3090", compute_units=82, total_bytes=24 * 2**30), []

    def nvidia_gpus():
        """As with the driver, a process that is forked after the first call finds no GPU."""
        initialized_in.append(os.getpid())
        return [card] if initialized_in[0] == os.getpid() else []

    fit(monkeypatch, card)
    alone = luce("models", "--json")
    monkeypatch.setattr("luce.conf.detect.nvidia_gpus", nvidia_gpus)
    monkeypatch.setattr("luce.cli.catalog._MODELS_PER_WORKER", 1)
    monkeypatch.setattr("luce.cli.catalog.usable_cores", lambda: 2)
    before = os.times().children_user
    assert luce("models", "--json") == alone and initialized_in and os.times().children_user > before


@pytest.mark.slow
def test_the_largest_context_is_the_last_that_fits(luce, fake_hub):
    card = ("hardware=rtx3090", "hardware.memory_gib=20.5")

    def entry(context):
        words = ("models", "list", "qwen3.6-27b", *card, f"kv.context={context}", "--json")
        return luce(*words)["models"][0]

    largest = entry(262_144)["largest_context"]
    assert (entry(largest)["fits"], entry(largest + 1)["fits"]) == (True, False)
    assert entry(100_000)["fits"]  # with the smaller KV type that a server would take
    printed = luce("models", "model=qwen3.6-27b", *card, "kv.context=262144")
    assert f"only up to {largest:,} tokens" in printed


def test_download_list_and_remove(luce, published):
    def listed():
        return luce("models", "list", "tiny", "--json")["models"][0]

    assert (listed()["path"], listed()["fits"]) == (None, True)
    assert not published.downloads
    path = luce("models", "download", "tiny", "--json")["paths"]["tiny"]
    luce("models", "download", "model=tiny", "model.quant=F16")
    assert (listed()["path"], listed()["fits"]) == (path, True)

    assert "Would remove" in luce("models", "remove", "tiny", "--dry-run")
    assert cached(published) == ["tiny-F16.gguf", "tiny-Q8_0.gguf"]
    size = published.files["tiny-Q8_0.gguf"].stat().st_size
    assert luce("models", "remove", "tiny", "--json")["removed"] == [{"repo": REPO, "bytes": size}]
    assert cached(published) == ["tiny-F16.gguf"]
    assert listed()["path"] is None
    assert "No download of tiny" in luce("models", "remove", "tiny")


def test_removal_takes_the_drafter_and_the_blobs_but_not_what_another_revision_has(luce, fake_hub):
    def cache(repo, revision, name, blob):
        root = fake_hub.cache / f"models--{repo.replace('/', '--')}"
        write_tree(root, {f"blobs/{blob}": blob, "refs/main": "a" * 40})
        (folder := root / "snapshots" / (revision * 40)).mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(f"../../blobs/{blob}")

    for name in ("config.json", "model.safetensors", "README.md"):
        cache("z-lab/Qwen3.5-27B-DFlash", "a", name, name)
    cache("z-lab/Qwen3.5-27B-DFlash", "b", "config.json", "config.json")
    cache("unsloth/Qwen3.5-27B-GGUF", "a", "Qwen3.5-27B-Q4_K_M.gguf", "weights")

    def blobs():
        return sorted(path.name for path in fake_hub.cache.glob("*/blobs/*"))

    luce("models", "remove", "qwen3.5-27b", "draft=none")
    assert blobs() == ["README.md", "config.json", "model.safetensors"]
    luce("models", "remove", "qwen3.5-27b")
    assert blobs() == cached(fake_hub) == ["README.md", "config.json"]


def test_a_refused_removal_loses_nothing(luce, refusal, published, serving):
    luce("models", "download", "tiny")
    own = published.files["tiny-F16.gguf"]
    assert "your own copy" in refusal("models", "remove", "tiny", own)
    assert "did you mean 'tiny'" in refusal("models", "remove", "tiny", "tinny")
    assert "name a model" in refusal("models", "remove")
    assert "did you mean 'remove'" in refusal("models", "remov", "tiny")
    serving("tiny")
    assert "port 8123" in refusal("models", "remove", "tiny")
    assert own.exists()
    assert cached(published) == ["tiny-Q8_0.gguf"]
