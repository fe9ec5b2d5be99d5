import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from luce.conf import files
from luce.conf.compose import load_config, parse_overrides
from luce.conf.last_model import remember_model
from luce.conf.schema.hardware import Backend, Matrix
from luce.errors import LuceError
from support.machines import fit

CARDS = {
    "p40": "sm_61", "v100": "sm_70", "rtx2080ti": "sm_75", "a100": "sm_80", "rtx3060": "sm_86", "rtx3090": "sm_86",
    "rtx4090": "sm_89", "h100": "sm_90", "thor": "sm_110", "rtx5090": "sm_120", "gb10": "sm_121",
    "rx7900xtx": "gfx1100", "strix-halo": "gfx1151", "r9700": "gfx1201",
}  # fmt: skip


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    fit(monkeypatch)


def test_the_defaults_are_the_first_model_on_the_cpu(capsys):
    config = load_config()
    assert (config.model.name, config.hardware.backend) == ("smollm2-360m", Backend.cpu)
    assert config.hardware.memory_gib > 0
    assert "smollm2-360m" in capsys.readouterr().err
    assert pickle.loads(pickle.dumps(config)) == config


@pytest.mark.parametrize(("card_name", "arch"), CARDS.items())
def test_a_card_inherits_from_its_architecture(card_name, arch):
    card, base = (load_config([f"hardware={name}"]).hardware for name in (card_name, arch))
    assert (card.name, card.arch, base.name, base.arch) == (card_name, arch, arch, arch)
    assert (card.backend, card.matrix, card.shared_kib) == (base.backend, base.matrix, base.shared_kib)
    assert card.bandwidth_gbs > 0
    assert card.dependent_launch == (arch in ("sm_90", "sm_110", "sm_120", "sm_121"))
    assert (card.matrix is Matrix.dot) == (arch in ("sm_61", "sm_70"))


def test_every_model_config_loads_even_from_several_threads():
    names = files.names("model")
    with ThreadPoolExecutor(4) as pool:
        assert [config.model.name for config in pool.map(lambda name: load_config([f"model={name}"]), names)] == names


def test_overrides_beat_the_layer_which_beats_the_groups():
    layer = {"hardware": "h100", "hardware.compute_units": 7, "batch": {"tokens": 8, "outputs": 4}}
    config = load_config(["batch.tokens=16"], layer=layer)
    assert (config.hardware.name, config.hardware.compute_units, config.batch.tokens, config.batch.outputs) == (
        "h100",
        7,
        16,
        4,
    )
    assert parse_overrides(["a.b=1", "+c=x=y", "a.b=2"]) == {"a.b": "2", "c": "x=y"}


def test_one_load_leaves_nothing_behind_for_the_next():
    load_config(["hardware=h100", "hardware.compute_units=1"]).hardware.device_names.clear()
    assert (hardware := load_config(["hardware=h100"]).hardware).compute_units == 132
    assert hardware.device_names == ["H100"]


def test_values_take_the_type_of_their_setting():
    config = load_config(
        ["serve.api_key=007", "kv.context=null", "model.synthetic=true", "hardware.device_names=[a b, c]"]
    )
    assert (config.serve.api_key, config.kv.context, config.model.synthetic) == ("007", None, True)
    assert config.hardware.device_names == ["a b", "c"]


@pytest.mark.parametrize(
    ("text", "items"),
    [
        ('["a"]', ["a"]),
        ("""[ "a,b" , 'c "d"',e, ]""", ["a,b", 'c "d"', "e"]),
        ("[Ann's, Bob's]", ["Ann's", "Bob's"]),
        ('["a"b, "c]', ['"a"b', '"c']),
        ("[]", []),
    ],
)
def test_a_list_item_may_be_quoted(text, items):
    assert load_config([f"serve.allowed_hosts={text}"]).serve.allowed_hosts == items


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("16", 16),
        ("1e4", 1e4),
        ("true", True),
        ("yarn", "yarn"),
        ("true,false", [True, False]),
        ("[8]", [8]),
        ("", None),
    ],
)
def test_a_gguf_key_takes_the_type_that_its_text_spells_also_from_a_profile(text, value):
    key = "model.shapes.metadata.a"
    for config in (load_config([f"{key}={text}"]), load_config(layer={key: text})):
        assert repr(config.model.shapes.metadata) == repr({"a": value})


@given(st.lists(st.sampled_from([*"a é=~[]{},'\"\\#:@?", "${oc.env:HOME}", "???"]), min_size=1).map("".join))
def test_text_is_taken_literally(text):
    assert load_config(["hardware=h100", f"serve.api_key={text}"]).serve.api_key == text


@pytest.mark.parametrize("name", ["my model.gguf", "a=b [1].gguf", "~café ${x}.gguf", "checkpoint"])
def test_a_path_becomes_the_source(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).touch()
    model = load_config([f"model={name}"]).model
    assert (model.source, model.name) == (str(tmp_path / name), name.removesuffix(".gguf"))


def test_a_hub_id_and_a_path_from_home_become_the_source(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.gguf").touch()
    assert load_config(["model=~/a.gguf"]).model.source == str(tmp_path / "a.gguf")
    assert load_config(["model=owner/name-GGUF"]).model.source == "owner/name-GGUF"


def test_another_source_keeps_the_sampler_but_not_the_name_of_the_configs_file():
    overrides = ["model=qwen3.6-27b", "model.source=owner/name"]
    model = load_config(overrides).model
    assert (model.hub.file, model.sampler.top_k) == (None, 20)
    assert load_config([*overrides, "model.hub.file=a.gguf"]).model.hub.file == "a.gguf"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("modle=x", "did you mean 'model'"),
        ("kv.contxt=1", "did you mean 'kv.context'"),
        ("srve.port=1", "did you mean 'serve.port'"),
        ("port=1", "did you mean 'serve.port'"),
        ("serve=1", "is a section"),
        ("model=qwen3.6-27", "did you mean 'qwen3.6-27b'"),
        ("model=" + "x" * 300, "choose from"),
        ("model=", "needs a value"),
        ("hardware=rtx3900", "did you mean 'rtx3090'"),
        ("hardware=RTX3090", "did you mean 'rtx3090'"),
        ("hardware=atuo", "did you mean 'auto'"),
        ("hardware=missing.yaml", "there is no file"),
        ("rtx3090", "write key=value"),
        ("serve.port=65536", "serve.port cannot be '65536'.* 65535"),
        ("batch.tokens=many", "batch.tokens cannot be 'many'.* integer"),
        ("batch.tree_tokens=129", "128"),
        ("kv.context=0", "greater than 0"),
        ("hardware.memory_gib=nan", "finite"),
        ("model.sampler.temperature=-1", "temperature cannot be '-1'"),
        ("model.sampler.temperature=nan", "temperature cannot be 'nan'"),
        ("model.sampler.top_k=-2", "top_k cannot be '-2'"),
        ("model.sampler.top_p=95", "top_p cannot be '95'.* 1"),
        ("model.sampler.min_p=5", "min_p cannot be '5'"),
        ("model.sampler.presence_penalty=3", "presence_penalty cannot be '3'"),
        ("model.sampler.frequency_penalty=-3", "frequency_penalty cannot be '-3'"),
        ("model.sampler.repetition_penalty=0", "repetition_penalty cannot be '0'"),
        ("hardware.matrix=mm", "'mma'"),
        ("hardware.arch=sm_86", "on the cpu back end"),
    ],
)
def test_a_bad_override_gets_one_line_with_the_remedy(override, message):
    with pytest.raises(LuceError, match=message) as raised:
        load_config([override])
    assert "\n" not in str(raised.value)


def test_the_model_last_built_is_the_default_until_it_is_gone(tmp_path, capsys):
    (path := tmp_path / "a.gguf").touch()
    remember_model(str(path))
    assert load_config().model.source == str(path)
    assert "last built" in capsys.readouterr().err
    assert load_config(["model=smollm2-135m"]).model.source is None
    path.unlink()
    assert load_config().model.name == "smollm2-360m"
