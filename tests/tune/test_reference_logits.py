"""The check that a candidate computes what the defaults do."""

from dataclasses import replace

import numpy as np
import pytest

from luce.build.builder import build
from luce.conf.compose import load_config
from luce.engine.runtime.runner import Runner
from luce.models.families import network_of
from luce.pipeline import generate, open_decoder
from luce.tune.trials.reference_logits import TrialOutputs, record_outputs, worst_error
from support.tiny import tiny_model

ATTENTION, FACTOR = "cpu/kernels/paged_attention.h", "float factor, size_t token, int head) const {"
PLANTED = 'if (head == 0) factor *= atof(getenv("FIRST_HEAD"));'
TOLERANCE = 0.05


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Returns a function that runs a deep MoE model, with its first attention head scaled by a given factor."""
    model = tiny_model(tmp_path_factory.mktemp("deep"), "qwen35moe", types="Q8_0", layers=16, mtp=True)
    words = ["hardware=cpu", "tune.context=32", "tune.verify_tokens=8", "draft=mtp", "ddtree.adaptive=false"]
    config = load_config([f"model={model.path}", *words])
    project = generate(network_of(model.header), config)
    assert FACTOR in project.files[ATTENTION]
    attention = "#include <stdlib.h>\n" + project.files[ATTENTION].replace(FACTOR, FACTOR + PLANTED)
    built = build(replace(project, files={**project.files, ATTENTION: attention}), config)
    with Runner(built, model, pages=4, slots=1) as runner, pytest.MonkeyPatch.context() as patch:
        drafter = open_decoder(runner, config)

        def gather(factor):
            patch.setenv("FIRST_HEAD", str(factor))
            return record_outputs(runner, config, drafter, is_reference=factor == 1)

        yield gather


def test_rounding_passes_however_depth_amplifies_it(deep):
    reference = deep(1)
    for factor in (1 + 2**-20, 1 + 2**-11, 1 - 2**-9):
        rounded = deep(factor)
        assert worst_error(rounded.logits, reference.logits) > TOLERANCE
        assert rounded.fault(reference, TOLERANCE) is None


def test_a_wrong_head_is_found_in_the_model_and_in_its_drafter(deep):
    reference, wrong = deep(1), deep(0.5)
    assert "with one layer of each kind are off" in wrong.fault(reference, TOLERANCE)
    assert "drafter's logits are off" in replace(reference, drafted=wrong.drafted).fault(reference, TOLERANCE)


def test_the_weights_are_put_back(deep):
    first, second = deep(1), deep(1)
    assert np.array_equal(first.logits, second.logits) and first.noise == second.noise > 0
    assert worst_error(first.shallow, first.logits) > 0.5


def test_one_bad_logit_vector_or_sampled_token_is_a_fault():
    logits = np.random.default_rng(0).normal(size=(18, 500)).astype(np.float32)
    reference = TrialOutputs(logits, logits.argmax(axis=1).tolist(), logits, noise=0.01)
    assert replace(reference, logits=logits * 1.01).fault(reference, TOLERANCE) is None
    for bad_row, cause in ((logits[5] * 1.1, "off by 10"), (np.nan, "not finite")):
        spoilt = logits.copy()
        spoilt[5] = bad_row
        assert cause in replace(reference, logits=spoilt).fault(reference, TOLERANCE)
        assert cause in replace(reference, shallow=spoilt).fault(replace(reference, noise=1), TOLERANCE)
    assert "greedy" in replace(reference, sampled=[0] * 18).fault(reference, TOLERANCE)
