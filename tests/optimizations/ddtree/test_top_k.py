"""A tree's first level is the top-k of the drafter's logits, in a vocabulary with more segments than candidates."""

import numpy as np
import pytest

from luce.engine.runtime.runner import Outputs, ScheduledSequence
from luce.engine.speculation.trees import TreeInput, TreeLimits
from luce.models.families import network_of
from support.drafters import open_drafter, random_drafter
from support.targets import EACH_KIND
from support.tiny import tiny_model

VOCAB = 18 * 1024 + 40


@pytest.fixture(scope="module", params=EACH_KIND)
def drafting(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("top_k")
    model = tiny_model(folder, "llama", vocab=VOCAB, layers=1)
    path = random_drafter(folder / "drafter.gguf", model, layers=1, block=2, feature_layers=[0])
    weights = open_drafter(path, model)
    with request.param.runner(network_of(model.header), model, f"draft={path}") as runner:
        runner.load_drafter(weights)
        yield runner, network_of(model.header).lm_head_weight, weights.drafter.mask_token


def first_level(runner, mask_token):
    """Returns the root's 16 children, and the logits that they come from."""
    sequence = runner.new_sequence()
    scheduled = ScheduledSequence(sequence, [5] * 17, range(-1, 16), Outputs.ALL)
    [tree] = runner.speculate([TreeInput(scheduled, [5, mask_token], TreeLimits(1, 16, 0, 16))], verify=False)
    runner.release(sequence)
    return tree.tokens[1:], runner.read("drafted", 2)[1]


def test_the_children_are_the_top_tokens(drafting):
    runner, _, mask_token = drafting
    children, logits = first_level(runner, mask_token)
    assert children == np.argsort(-logits, kind="stable")[:16].tolist()


def test_of_equal_logits_the_lowest_ids_are_taken(drafting):
    runner, lm_head, mask_token = drafting
    runner.load_tensor(lm_head.name, np.zeros(lm_head.nbytes, np.uint8))
    children, logits = first_level(runner, mask_token)
    runner.load(runner.weights)
    assert not logits.any() and children == list(range(16))
