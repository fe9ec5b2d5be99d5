"""llama.cpp is timed on a prompt with an image, from the random files that luce writes."""

import pytest

from luce.bench.llama_cpp import find_mtmd_timer
from luce.bench.mtmd import time_first_token
from luce.conf.compose import load_config
from luce.errors import LuceError
from luce.models.sources.projectors import fetch_projector
from luce.models.sources.resolve import fetch
from support import oracles

SMALL_QWEN = (
    *("model=qwen3.8-27b", "model.synthetic=true", "model.projector=synthetic", "model.quant=F16", "draft=none"),
    *("model.shapes.layers=4", "model.shapes.hidden_size=256", "model.shapes.ffn=256", "model.shapes.vocab=512"),
    *("model.vision.layers=2", "model.vision.hidden_size=144", "model.vision.heads=2", "model.vision.ffn=208"),
)


@pytest.mark.slow
def test_llama_cpp_encodes_and_prefills_an_image_with_a_random_projector():
    folder = next(oracles.llama_program("mtmd-oracle", "mtmd.cpp").parent.glob("build-*"))
    config = load_config([*SMALL_QWEN, "hardware=cpu", "hardware.compute_units=1", f"bench.llama_cpp={folder}"])
    model = fetch(config.model)
    projector = fetch_projector(config.model, model.header)
    times = time_first_token(config, model.path, projector.path, size=(160, 96), text_tokens=4, repeats=2)
    assert times.image_tokens == 5 * 3
    assert [0 < part < whole for part, whole in zip(times.encode_ms, times.first_token_ms, strict=True)] == [True] * 2


def test_a_build_without_libmtmd_and_the_text_timer_are_refused(tmp_path):
    for name in ("CMakeCache.txt", "libllama.so"):
        (tmp_path / name).touch()
    (timer := tmp_path / "timer").write_text("#!/bin/sh\necho luce llama.cpp timer 3\n")
    timer.chmod(0o755)
    for given, cause in [(tmp_path, "has no libmtmd"), (timer, "not luce's timer")]:
        with pytest.raises(LuceError, match=cause):
            find_mtmd_timer(load_config(["hardware=cpu", f"bench.llama_cpp={given}"]))
