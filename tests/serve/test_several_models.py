"""The real `luce serve` with two models, each in an engine process of its own."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from luce.cli.main import main
from luce.cli.served_models import resolve_models
from luce.conf import detect
from luce.conf.detect.device import GIB, Device
from luce.conf.schema.hardware import Backend
from luce.errors import LuceError
from support.engine import SETTINGS
from support.server import eventually, has_ended, live_matches, metrics_of, serving
from support.tiny import tiny_model

BATCH = " ".join(setting for setting in SETTINGS if setting.startswith("batch."))
PROMPT = {"prompt": list(range(200)), "max_tokens": 20, "seed": 1}
SMOLLM2 = ["smollm2-135m", "smollm2-360m"]


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    """Its weights differ from the first model's, but it shares that one's build."""
    return tiny_model(tmp_path_factory.mktemp("my models"), "qwen35", types="Q8_0", context=2**17, seed=1).path


@pytest.fixture(scope="module")
def settings(weights, second):
    entry = f"{second} name=second {BATCH} kv.context=8192"
    return [f"model={weights.path}", "model.name=first", *SETTINGS, "kv.context=16384", f"serve.models={entry}"]


def complete(server, model, body=PROMPT):
    return server.http.post("/v1/completions", json=body | {"model": model}).raise_for_status().json()


def text_of(server, model, body=PROMPT):
    return complete(server, model, body)["choices"][0]["text"]


def engines(server):
    """Returns the processes that have loaded a build, in the order of their start."""
    children = sorted(psutil.Process(server.process.pid).children(), key=lambda child: child.pid)
    return live_matches(children, lambda child: any("/builds/" in mapped.path for mapped in child.memory_maps()))


@pytest.mark.slow
def test_two_models_run_together_and_one_survives_the_others_death(tmp_path, settings, capsys):
    long = PROMPT | {"max_tokens": 300, "ignore_eos": True}
    with serving(tmp_path, *settings) as server:
        alone = {model: text_of(server, model, long) for model in ("first", "second")}
        assert alone["first"] != alone["second"]
        first_engine, second_engine = engines(server)
        first_engine.suspend()  # so that its stream spans the other engine's death
        with server.http.stream("POST", "/v1/completions", json=long | {"model": "first", "stream": True}) as stream:
            assert text_of(server, "second", long) == alone["second"]
            second_engine.kill()
            eventually(lambda: server.http.get("/health?model=second").status_code == 503)
            first_engine.resume()
            frames = [json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data: {")]
        assert "".join(frame["choices"][0]["text"] for frame in frames) == alone["first"]

        assert main(["connect", "opencode", "model=second"]) == 0
        config = json.loads(capsys.readouterr().out.partition("\n")[2])
        contexts = {name: each["limit"]["context"] for name, each in config["provider"]["luce"]["models"].items()}
        assert (config["model"], contexts) == ("luce/second", {"second": 8192, "first": 16384})
        assert main(["models", "unload", "first"]) == 0
        assert capsys.readouterr().out.splitlines()[1].split()[::5] == ["first", "unloaded"]
        assert has_ended(first_engine)


@pytest.mark.slow
def test_a_swap_keeps_the_prefix_cache_and_a_missing_file_fails_only_its_model(tmp_path, settings, second):
    with serving(tmp_path, *settings, "serve.max_loaded=1") as server:
        before = complete(server, "first")
        [engine] = engines(server)
        away = shutil.move(second, tmp_path)
        try:
            refusal = server.http.post("/v1/completions", json=PROMPT | {"model": "second"})
        finally:
            shutil.move(away, second)
        assert refusal.status_code == 503 and "second failed to load: there is no file" in refusal.text
        assert has_ended(engine)
        after = complete(server, "first")
        assert after["choices"] == before["choices"] and after["timings"]["cache_n"] == 199
        server.http.post("/v1/models/load", json={"model": "second"}).raise_for_status()
        assert len(engines(server)) == 1

        children = psutil.Process(server.process.pid).children()
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(10) == 0 and all(map(has_ended, children))
        assert "Traceback" not in server.log.read_text()


def serving_smollm2(folder, *settings):
    own, (default, further) = ["kv.context=512", "draft=none", "batch.tokens=64", "batch.outputs=8"], SMOLLM2
    entry = " ".join([further, *own])
    cpu = ["hardware=cpu", "hardware.compute_units=1"]
    return serving(folder, f"model={default}", *own, *cpu, f"serve.models={entry}", *settings)


def streamed_text(server, model, body):
    with server.http.stream("POST", "/v1/completions", json=body | {"model": model, "stream": True}) as stream:
        frames = [json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data: {")]
    return "".join(frame["choices"][0]["text"] for frame in frames)


@pytest.mark.slow
def test_real_models_stream_concurrently_the_text_that_each_gives_alone(tmp_path):
    bodies = [{"prompt": "A lighthouse is", "max_tokens": 32, "temperature": heat, "seed": 1} for heat in (0, 1)]
    requests = [(model, body) for model in SMOLLM2 for body in bodies]
    with serving_smollm2(tmp_path) as server, ThreadPoolExecutor(len(requests)) as clients:
        alone = [text_of(server, *request) for request in requests]
        assert len(set(alone)) == len(requests) and len(engines(server)) == 2
        assert list(clients.map(lambda request: streamed_text(server, *request), requests)) == alone


@pytest.mark.slow
def test_fifty_swaps_of_real_models_all_succeed_and_leak_nothing(tmp_path):
    def footprint():
        """Returns the resident bytes of the server and its engine, and the server's open files."""
        eventually(lambda: len(parent.children()) == 4)  # two fork servers, the engine and the one on standby
        [engine] = engines(server)
        return parent.memory_info().rss + engine.memory_info().rss, parent.num_fds()

    body = {"prompt": "A lighthouse is", "max_tokens": 4, "temperature": 0}
    with serving_smollm2(tmp_path, "hardware.memory_gib=0.5") as server:
        parent, texts, footprints = psutil.Process(server.process.pid), [], []
        for _ in range(25):
            texts.append([text_of(server, model, body) for model in SMOLLM2])
            footprints.append(footprint())
        assert texts == texts[:1] * 25
        assert [metrics_of(server)[f'luce_model_loads_total{{model="{name}"}}'] for name in SMOLLM2] == [25, 25]
        (early_bytes, early_files), (last_bytes, last_files) = footprints[1], footprints[-1]
        print(f"Resident MiB after 4 and 50 requests: {early_bytes / 2**20:.1f}, {last_bytes / 2**20:.1f}")
        assert last_bytes < early_bytes + 8 * 2**20 and last_files <= early_files
        server.http.post("/v1/models/unload").raise_for_status()
        assert not engines(server)


def test_an_entry_inherits_the_servers_settings_but_not_the_default_models(settings):
    given = [*settings, "serve.idle_minutes=5", "generate.max_tokens=9", "model.sampler.top_k=3"]
    _, further = (model.config for model in resolve_models(given))
    assert (further.model.name, further.kv.context, further.hardware.compute_units) == ("second", 8192, 1)
    assert (further.serve.idle_minutes, further.generate.max_tokens) == (5, 9) and further.model.sampler.top_k != 3


def test_an_entry_takes_the_hardware_of_its_own_device(monkeypatch):
    gpus = [
        Device(Backend.cuda, name, arch, units, gib * GIB, gib * GIB, shared_kib=99)
        for name, arch, units, gib in [("NVIDIA GeForce RTX 3090", "sm_86", 82, 24), ("Some GPU", "sm_89", 24, 8)]
    ]
    real = detect.devices
    monkeypatch.setattr(detect, "devices", lambda backend: gpus if backend is Backend.cuda else real(backend))
    entries = "smollm2-135m device=cuda:1, smollm2-360m device=cpu, smollm2-1.7b"
    models = resolve_models(["model=qwen3-0.6b", "hardware.memory_gib=20", f"serve.models={entries}"], online=False)
    placed = [(each.config.hardware.name, each.device) for each in models]
    assert placed == [("rtx3090", 0), ("sm_89", 1), ("cpu", 0), ("rtx3090", 0)]
    assert [models[index].config.hardware.memory_gib for index in (0, 1, 3)] == [20, 8, 20]


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ("smollm2-135m", "the name 'smollm2-135m' is listed twice"),
        ("smollm2-360m name=a, smollm2-1.7b name=A:latest", "the name 'A:latest' is listed twice"),
        ("smollm2-360m serve.port=1", "serve.port applies to the whole server"),
        ("smollm2-360m kv.contxt=1", "did you mean 'kv.context'"),
        ("smollm2-360m device=cuda:99", "is not a device of this machine"),
        ("smollm2-360m device=gpu", "is not a device of this machine"),
        ("kv.context=1024", "it names no model"),
        ("profile=absent", "there is no profile 'absent'"),
    ],
)
def test_a_bad_entry_is_refused_by_name(entries, cause):
    with pytest.raises(LuceError, match=f"^serve.models entry '.*{cause}"):
        resolve_models(["model=smollm2-135m", "hardware=cpu", f"serve.models={entries}"], online=False)


def test_a_model_that_can_never_fit_is_refused_at_start_up(settings, capsys):
    assert main(["serve", *settings[:-1], f"{settings[-1]} kv.context=99999999999", "serve.port=0"]) == 1
    line = capsys.readouterr().err.splitlines()[-1]
    assert line.startswith("luce: serve.models entry") and "a context of 99999999999 tokens needs" in line
