"""`luce bench loss`, on a tiny model."""

import json
import math

import numpy as np
import pytest

from luce.bench.divergence import mean_kl
from luce.bench.host import host_for
from luce.bench.loss import LossResult, Recall, loss_tables
from luce.cli.main import main
from luce.conf.compose import load_config
from support.tiny import tiny_model


@pytest.mark.slow
def test_each_lossy_setting_is_in_force_in_its_line(tmp_path, capsys):
    model = tiny_model(tmp_path, "llama", types="Q8_0", layers=1, context=8192).path
    words = [
        f"model={model}",
        "hardware=cpu",
        "hardware.compute_units=1",
        f"pflash.scorer={model}",
        "pflash.window=1024",
    ]
    loss = ["tokens=2048", "cases=1", "facts=2", "kv_types=q8_0,tq3_0", "keeps=0.25"]
    assert main(["bench", "loss", *words, *(f"bench.loss.{word}" for word in loss), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert 0 < result["kl"]["q8_0"] < result["kl"]["tq3_0"]
    exact, pflash, random_baseline, *pooled = (line["prompt_tokens"] for line in result["recall"])
    assert max(pflash, random_baseline) < exact / 2 and pooled == [exact] * 3


def test_the_default_kv_types_suit_any_model():
    kinds = load_config(["hardware=cpu"]).bench.loss.kv_types
    assert kinds == ["bf16", "q8_0", "q4_0", "tq3_0"]


def test_only_facts_that_the_exact_model_finds_count_as_kept():
    found = {"exact": [True, True, False], "lossy": [False, True, True]}
    lines = [Recall(setting=name, found={"prose": found[name]}, prompt_tokens=9, first_token_ms=1) for name in found]
    host = host_for(load_config(["hardware=cpu"]).hardware)
    [rows] = loss_tables(LossResult(model="m", random_weights=False, host=host, kl={}, recall=lines))
    assert [row[:3] for row in rows[1:]] == [["exact", "2/3", "2/2"], ["lossy", "2/3", "1/2"]]


def test_kl_is_that_of_the_exact_model_from_the_lossy_one():
    exact, lossy = np.log([[0.5, 0.5], [0.2, 0.8]]), np.log([[0.9, 0.1], [0.2, 0.8]]) + 700
    assert mean_kl(exact, lossy) == pytest.approx((math.log(5 / 9) + math.log(5)) / 4)
