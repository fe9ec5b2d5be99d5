"""A whole generated model agrees with the reference on the emulator, and stops agreeing when one line is wrong."""

from dataclasses import replace

import numpy as np
import pytest

from luce.conf.compose import load_config
from luce.engine.runtime.runner import Outputs, Runner, ScheduledSequence
from luce.models.families import network_of
from luce.models.reference import Reference
from luce.pipeline import generate
from support.emulator import emulate
from support.tiny import tiny_model

pytestmark = pytest.mark.slow

TOKENS = np.random.default_rng(0).integers(0, 600, 48).tolist()
# The relative L2 error of the logits. Quantizing the GEMMs' activations to int8 accounts for about 0.013.
TOLERANCE = 0.05

MAINLOOP = "gpu/tiles/mainloop.h"
EVEN_AND_ODD = "lane_index() % 16 / 2, lane_index() % 2"
TWO_HALVES = "lane_index() % 8, lane_index() % 16 / 8"
WAIT_ON_RETURN = "block.prefetch(weights, k_tiles, 0, 0); struct Late { Wait wait; ~Late() { wait(); } } late{wait};"
# The hardware, a file, some text in it, and what replaces that text's first occurrence.
FAULTS = {
    "no barrier after asynchronous copies": ("sm_90", MAINLOOP, "__syncthreads();", ""),
    "no barrier after plain copies": ("gfx1100", MAINLOOP, "__syncthreads();", ""),
    "a wait that comes too late": ("sm_90", "gpu/ops/gemm.h", "prefetch_and_wait();", WAIT_ON_RETURN),
    "no swizzle": ("sm_90", "gpu/tiles/tiled_int8.h", "(byte ^ row % 8 * 16)", "byte"),
    "wrong layout of mma's operands": (
        "sm_90",
        "gpu/matrix/layouts.h",
        "16 + lane_index() % 4 * 4",
        "4 + lane_index() % 4 * 8",
    ),
    "RDNA4's layout on RDNA3": ("gfx1100", "gpu/matrix/wmma_rdna3.h", EVEN_AND_ODD, TWO_HALVES),
    "RDNA3's layout on RDNA4": ("gfx1201", "gpu/matrix/wmma_rdna4.h", TWO_HALVES, EVEN_AND_ODD),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), "llama", types="Q4_K", ffn=1280)


def project_for(model, hardware):
    # With more SMs, each block would take a single K tile, and would never reuse a pipeline stage.
    return generate(network_of(model.header), load_config([f"hardware={hardware}", "hardware.compute_units=1"]))


def error_of(project, model):
    """Runs a prefill and then a few tokens, so that the GEMMs run with both a large and a small M."""
    with Runner(emulate(project), model, pages=4, slots=1) as runner:
        sequence = runner.new_sequence()
        runner.forward([ScheduledSequence(sequence, TOKENS[:-4], outputs=Outputs.NONE)])
        runner.forward([ScheduledSequence(sequence, TOKENS[-4:], outputs=Outputs.ALL)])
        logits = runner.logits()
    expected = Reference(network_of(model.header), model).logits(TOKENS)[-4:]
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("hardware", sorted({fault[0] for fault in FAULTS.values()}))
def test_the_model_as_generated_matches_the_reference(model, hardware):
    assert error_of(project_for(model, hardware), model) < TOLERANCE


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_shows(model, fault):
    hardware, path, right, wrong = FAULTS[fault]
    project = project_for(model, hardware)
    assert right in project.files[path]
    planted = replace(project, files={**project.files, path: project.files[path].replace(right, wrong, 1)})
    error = error_of(planted, model)
    assert np.isnan(error) or error > 5 * TOLERANCE
