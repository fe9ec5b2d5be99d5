import codecs

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from luce.conf.compose import load_config
from luce.errors import LuceError
from support.machines import fit, nvidia, write_tree

CARD = "# Zoë's card\ndefaults:\n  - sm_86\n  - _self_\n\ncompute_units: 84\ndevice_names: [A6000, '${x}']\n"


@pytest.mark.parametrize(
    "data",
    [
        CARD.encode(),
        CARD.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + CARD.encode(),
        CARD.encode("utf-16"),
        b"# @package _global_\ndefaults: [sm_86]\nhardware:\n  compute_units: 84\n  device_names: [A6000, '${x}']",
        b"defaults: [sm_86]\ncompute_units: &count 84\nmemory_gib: *count\ndevice_names: [A6000, '${x}']",
        b"defaults: sm_86\nhardware.compute_units: 84\nhardware.device_names: [A6000, '${x}']",
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(data, tmp_path):
    (path := tmp_path / "my card [é].yaml").write_bytes(data)
    card = load_config([f"hardware={path}"]).hardware
    assert (card.name, card.arch, card.compute_units, card.device_names) == (
        "my card [é]",
        "sm_86",
        84,
        ["A6000", "${x}"],
    )


def test_files_in_the_home_have_names_and_may_extend_one_another(luce_home, monkeypatch):
    files = {
        "hardware/a6000.yaml": CARD,
        "hardware/rtx3090.yml": "defaults: [rtx3090]\nhardware: {memory_gib: 20}\nbatch: {tokens: 256}",
        "hardware/half.yaml": "defaults: [rtx3090]\ncompute_units: 41",
        "model/cold.yaml": "defaults: [smollm2-135m]\nsampler: {temperature: 0}",
    }
    write_tree(luce_home / "conf", files)
    config = load_config(["hardware=half", "model=cold"])
    assert (config.hardware.compute_units, config.hardware.memory_gib, config.batch.tokens) == (41, 20, 256)
    assert (config.model.sampler.temperature, config.model.shapes.layers) == (0, 30)
    fit(monkeypatch, nvidia("NVIDIA RTX A6000", compute_units=84))
    assert load_config().hardware.name == "a6000"


@given(st.lists(st.sampled_from([*"a é=~[]{},'\"\\#:@?", "${", "${oc.env:HOME}", "???"]), min_size=1).map("".join))
@settings(max_examples=10)
@example("???")
@example("\\${")
def test_text_in_a_file_is_taken_literally(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("literal") / "model.yaml"
    path.write_text(yaml.safe_dump({"defaults": ["smollm2-135m"], "hub": {"repo": text}}))
    assert load_config([f"model={path}", "hardware=h100"]).model.hub.repo == text


def test_a_base_may_be_a_path_and_an_error_in_it_names_the_base(tmp_path):
    files = {
        "bases/a, b=${c}.YML": "defaults: [sm_86]\ncompute_units: 3\nmemory_gib: 5",
        "cards/mine.yaml": "defaults: [_self_, '../bases/a, b=${c}.YML']\nmemory_gib: 7",
    }
    write_tree(tmp_path, files)
    card = load_config([f"hardware={tmp_path}/cards/mine.yaml"]).hardware
    assert (card.name, card.arch, card.compute_units, card.memory_gib) == ("mine", "sm_86", 3, 7)
    write_tree(tmp_path, {"bases/a, b=${c}.YML": "defaults: [sm_86]\n\ncompute_units: 0"})
    with pytest.raises(LuceError, match=r"\.YML:3: hardware\.compute_units cannot be 0"):
        load_config([f"hardware={tmp_path}/cards/mine.yaml"])


def test_a_file_shadows_a_packaged_config_for_users_files_alone(luce_home):
    files = {
        "hardware/sm_86.yaml": "defaults: [tweaks]",
        "hardware/tweaks.yaml": "defaults: [sm_86]\nshared_kib: 48",
        "hardware/mine.yaml": "defaults: [sm_86]",
    }
    write_tree(luce_home / "conf", files)
    assert load_config(["hardware=mine"]).hardware.shared_kib == 48
    assert load_config(["hardware=rtx3090"]).hardware.shared_kib == 99


def test_a_users_value_wins_over_packaged_and_detected_ones(luce_home):
    files = {
        "model/mine.yaml": "defaults: [smollm2-135m]\nmodel: {}\nbatch: {tokens: 128}",
        "hardware/quiet.yaml": "defaults: [cpu]\ncompute_units: 77",
    }
    write_tree(luce_home / "conf", files)
    assert load_config(["model=mine", "hardware=h100"]).batch.tokens == 128
    quiet = load_config(["hardware=quiet"]).hardware
    assert (quiet.compute_units, quiet.arch) == (77, load_config(["hardware=cpu"]).hardware.arch)
    assert quiet.memory_gib > 0


def test_a_value_means_what_it_does_on_the_command_line(tmp_path):
    values = {
        "model.sampler.top_k": "010",
        "model.sampler.temperature": "01",
        "model.sampler.min_p": "5e-2",
        "model.thinking.reserve": "08",
        "model.name": "3.10",
        "model.hub.revision": "0123456",
        "model.thinking.wrap_up": "no",
        "serve.api_key": "12345",
        "pflash.mode": "off",
    }
    lines = ["defaults: [smollm2-135m]", *(f"{key}: {value}" for key, value in values.items())]
    (path := tmp_path / "model.yaml").write_text("\n".join(lines))
    read = load_config([f"model={path}"])
    typed = load_config(["model=smollm2-135m", *(f"{key}={value}" for key, value in values.items())])
    assert (read.model, read.serve, read.pflash) == (typed.model, typed.serve, typed.pflash)
    assert read.model.sampler.top_k == 10


def nested_aliases(form):
    return "\n".join(["a0: &a0 {x: 1}", *(f"a{n + 1}: &a{n + 1} {form.format(f'a{n}')}" for n in range(40))]).encode()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"defaults: [sm_86]\n\ncompute_unit: 3", ":3: .*did you mean 'hardware.compute_units'"),
        (b"defaults: [sm_86]\nmemory_gib: 23,5", ":2: hardware.memory_gib cannot be '23,5'"),
        (b"defaults: [sm_86]\ncompute_units:", ":2: hardware.compute_units cannot be None"),
        (b"\ndefaults: [sm86]", ":2: .*did you mean 'sm_86'"),
        (b"defaults: [card.yaml]", ":1: .*inherits from itself"),
        (b"defaults: [sm_86, sm_89]", ":1: .*one hardware config"),
        (b"compute_units: 3\ncompute_units: 4", ":2: compute_units is given twice"),
        (b"hardware:\n\tcompute_units: 3", ":2: .*line 2 has a tab"),
        ("name:\N{NO-BREAK SPACE}a\nmemory_gib: 3".encode(), ":2: .*line 1 has a no-break space"),
        (b"```yaml\nmemory_gib: 3\n```", ":1: .*Markdown fence"),
        (b"compute_units: 3\n# caf\xe9 noir\n", ":2: .*UTF-8"),
        (b"compute_units: 3\nname: 2026-13-45", ": .*month"),
        (b"compute_units: " + b"[" * 999, ":1: .*nested too deeply"),
        (b"", ":1: expected"),
        (b"hardware: {}\nhydra: {verbose: true}", ":2: unknown setting 'hydra'"),
        (b"\ndefaults: [missing.yaml]", ":2: there is no file"),
        (b"defaults: [rtx3090]\ndevice_names: {a: b}", ":2: hardware.device_names cannot be"),
        (b"loop: &loop {again: *loop}", ":1: .*contains itself"),
        (nested_aliases("[*{0}, *{0}, *{0}, *{0}]"), r":\d+: .*aliases expand"),
        (nested_aliases("{{<<: [*{0}, *{0}, *{0}, *{0}]}}"), r":\d+: .*aliases expand"),
        (b"device_names: &loop [*loop]", ":1: .*contains itself"),
        (b"? " + b"a." * 5000 + b"a\n: 1", ":1: .*nested too deeply"),
        (b"defaults: [sm_86]\ncompute_units: 1:30", ":2: hardware.compute_units cannot be '1:30'"),
        (b"2026-01-01: 3", ":1: unknown setting 'hardware.2026-01-01'"),
        (b"#" * 2**21, ":1: .*larger than 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_name_and_line(data, message, tmp_path):
    (path := tmp_path / "card.yaml").write_bytes(data)
    with pytest.raises(LuceError, match=f"card.yaml{message}"):
        load_config([f"hardware={path}"])


def test_a_broken_file_does_not_stop_detection(luce_home, monkeypatch, capsys):
    write_tree(luce_home / "conf", {"hardware/broken.yaml": "compute_units: [3"})
    fit(monkeypatch, nvidia())
    assert load_config().hardware.name == "rtx3090"
    assert "broken.yaml:1" in capsys.readouterr().err


def test_a_mapping_cannot_replace_the_list_of_a_gguf_key(tmp_path):
    text = "defaults: [gemma-4-31b]\nshapes: {metadata: {attention: {head_count_kv: {a: 1}}}}"
    (path := tmp_path / "model.yaml").write_text(text)
    with pytest.raises(LuceError, match=r"model\.yaml: .*where its base has a list"):
        load_config([f"model={path}"])
