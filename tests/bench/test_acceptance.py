"""`luce bench acceptance` on a tiny model."""

import json

import pytest

from luce.bench.acceptance import AcceptanceResult, Category, Drafting, acceptance_report, summarize
from luce.bench.host import host_for
from luce.conf.compose import load_config
from support.drafters import random_drafter
from support.engine import SETTINGS, tiny_weights


def test_the_prefills_token_and_repetitive_replies_are_not_counted():
    replies = [[[1], [2, 3, 4], [5]], [[1], [2, 3, 4, 5, 6]], [[7], *[[7] * 16] * 4]]
    assert summarize(replies) == Category(tokens_per_step=3, counted_replies=2, replies=3)
    assert summarize(replies[2:]).tokens_per_step is None


@pytest.mark.slow
def test_the_configured_tree_and_a_chain_are_measured(luce_bench, tmp_path):
    model = tiny_weights(tmp_path)
    drafter = random_drafter(tmp_path / "drafter.gguf", model)
    own = ["ddtree.budget=7", "bench.acceptance.prompts=2", "bench.acceptance.reply_tokens=8"]
    result = json.loads(luce_bench("acceptance", f"model={model.path}", f"draft={drafter}", *SETTINGS, *own, "--json"))
    assert [(run["budget"], run["joint"]) for run in result["runs"]] == [(7, True), (7, False), (0, False)]
    for run in result["runs"]:
        replies = {name: category["replies"] for name, category in run["categories"].items()}
        assert replies == {"code": 2, "maths": 2, "prose": 2, "edits": 2}
        assert 1 <= run["tokens_per_step"] < (8 if run["joint"] else 2)  # a random drafter is seldom right


def test_the_report_compares_the_tree_with_the_chain():
    runs = [
        Drafting(
            budget=budget, categories={"code": summarize([[[0], [0] * tokens]])}, tokens_per_step=tokens, joint=joint
        )
        for budget, tokens, joint in ((22, 6, True), (22, 3, False), (0, 2, False))
    ]
    host = host_for(load_config(["hardware=cpu"]).hardware)
    report = acceptance_report(AcceptanceResult(model="m", random_weights=False, host=host, draft="d", runs=runs))
    assert report.splitlines()[4].split() == ["Tree,", "budget", "22", "3.00", "(1/1)", "3.00"]
    assert "1.50 times" in report and "by 2.00 (code)" in report


def test_a_model_without_a_drafter_is_refused(luce_bench, tmp_path):
    assert "no drafter" in luce_bench.fault("acceptance", f"model={tiny_weights(tmp_path).path}", *SETTINGS)
