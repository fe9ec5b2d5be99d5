from dataclasses import replace

import pytest

from luce.conf.compose import load_config
from luce.engine.loading import load_runner, open_runner
from luce.errors import LuceError
from support.engine import SETTINGS, tiny_build


def test_the_build_follows_the_file_and_the_cache_follows_the_plan(weights):
    config = load_config(["model=smollm2-135m", *SETTINGS, "kv.context=130", "serve.max_running=2"])
    with open_runner(config, weights) as runner:
        assert runner.manifest.tensors == tiny_build(weights).manifest.tensors
        assert (runner.pages.size, runner.slots.size) == (3, 2)


def test_a_build_for_another_device_is_not_loaded(weights):
    build = tiny_build(weights)
    other = "avx2" if build.manifest.arch == "neon" else "neon"
    foreign = replace(build, manifest=build.manifest.model_copy(update={"arch": other}))
    with pytest.raises(LuceError, match="which this CPU lacks"):
        load_runner(foreign, load_config(SETTINGS), weights)
