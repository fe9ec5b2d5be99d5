"""`luce bench speed` on a tiny model. Figures are checked against each other and the file, never against a speed."""

import json
from statistics import median

import pytest

from luce.bench.results import CasesResult, SpeedResult
from luce.cli.main import main
from luce.engine.runtime.runner import Outputs, Runner
from support import oracles
from support.drafters import random_drafter
from support.tiny import tiny_model

QUICK = ["hardware=cpu", "bench.context=70", "bench.tokens=1,5", "bench.repeats=4", "bench.warmup=1"]
RATED = "hardware.bandwidth_gbs=50"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("models"), "qwen35", types="Q8_0")


@pytest.fixture
def bench(model, capsys):
    def run(*words, status=0):
        found = main(["bench", "speed", f"model={model.path}", *QUICK, *words])
        out, err = capsys.readouterr()
        assert found == status, err
        return out, err

    return run


def result_of(bench, *words):
    return SpeedResult.model_validate(json.loads(bench("--json", *words)[0]))


def test_the_bytes_of_a_step_follow_from_the_models_shapes(bench, model):
    result = result_of(bench, RATED, "bench.users=3")
    step = result.steps[1]
    assert (result.version, result.random_weights, result.prefill.tokens) == (1, True, 3 * 70)
    assert (step.rows, step.context, len(step.samples_ms)) == (5, 70 + 5 * 3, 4)

    unread = model.header.tensors["token_embd.weight"].nbytes
    assert step.read_bytes.weights == pytest.approx(model.header.nbytes - unread, rel=0.07)
    # One layer attends: keys and values of 2 heads of 64 fp16 values.
    # The other layer's recurrent state is 4 matrices of 64 x 64 floats.
    assert step.read_bytes.kv == 3 * step.context * 2 * 2 * 64 * 2
    assert step.read_bytes.state == pytest.approx(3 * 4 * 64 * 64 * 4, rel=0.15)

    assert step.ms == median(step.samples_ms)
    assert step.tokens_per_second == pytest.approx(3 * 5 / step.ms * 1e3)
    assert step.gbs * 1e9 == pytest.approx(step.read_bytes.total / (step.ms / 1e3))
    assert step.share_of_limit == pytest.approx(step.gbs / 50)


def test_a_token_is_sampled_at_every_position_of_a_step(bench, monkeypatch):
    passes = []
    forward = Runner.forward

    def record(runner, feeds):
        passes.append([(feed.sequence.cached, len(feed.tokens), feed.outputs) for feed in feeds])
        return forward(runner, feeds)

    monkeypatch.setattr(Runner, "forward", record)
    bench(RATED, "bench.users=2", "bench.tokens=5", "bench.kernel_tokens=")
    prompts = [[(0, 70, Outputs.LAST)]] * 2
    steps = [[(70 + 5 * index, 5, Outputs.ALL)] * 2 for index in range(5)]
    assert passes == prompts + prompts + steps


def test_the_breakdown_sets_each_kernel_against_its_floor(bench):
    result = result_of(bench, RATED, "bench.kernel_tokens=1,200")
    assert [breakdown.rows for breakdown in result.breakdowns] == [1, 200]
    for breakdown in result.breakdowns:
        assert sum(kernel.weight_bytes for kernel in breakdown.kernels) == result.steps[0].read_bytes.weights
        assert all(kernel.floor_ms == pytest.approx(kernel.weight_bytes / 50e6) for kernel in breakdown.kernels)
        assert all(kernel.ms > 0 for kernel in breakdown.kernels if kernel.weight_bytes)


def test_the_report_says_what_is_random_measured_or_left_out(bench):
    out, err = bench("bench.tokens=1,65")
    assert "weights are RANDOM" in out
    assert "GB/s (measured now" in out
    assert "Kernels, tokens=1" in out
    assert "set batch.outputs=65" in err


@pytest.mark.parametrize(("words", "nodes", "tokens"), [((), 22, 4), (("bench.users=2", "ddtree.budget=5"), 10, 8)])
@pytest.mark.slow
def test_a_whole_step_of_speculation_is_timed_with_a_forced_path(bench, model, tmp_path, words, nodes, tokens):
    words = (RATED, f"draft={random_drafter(tmp_path / 'drafter.gguf', model)}", "bench.accepted=3", *words)
    step = result_of(bench, *words).speculation
    assert (step.nodes, step.tokens, len(step.samples_ms), step.ms) == (nodes, tokens, 4, median(step.samples_ms))
    assert f"{tokens} tokens forced" in bench(*words)[0]


def test_each_listed_case_runs_at_its_own_context_with_no_long_prefill(bench, monkeypatch):
    passes = []
    forward = Runner.forward

    def record(runner, batch):
        passes.append([(scheduled.sequence.cached, len(scheduled.tokens)) for scheduled in batch])
        return forward(runner, batch)

    monkeypatch.setattr(Runner, "forward", record)
    only = "bench.only=step:2x5@3000,prefill:40@1000,prefill:30,kernels:3@2000"
    step, late, early, kernels = CasesResult.model_validate_json(bench("--json", RATED, only)[0]).cases
    fill = [(0, 256)]
    steps = [[(3000, 5)] * 2] * 5
    assert passes == [fill, fill, *steps, fill, *[[(1000, 40)]] * 5, *[[(0, 30)]] * 5, fill]
    assert (step.name, step.users, step.step.context, len(step.step.samples_ms)) == ("step:2x5@3000", 2, 3000, 4)
    assert (late.prefill.tokens, late.context, early.prefill.tokens, early.step) == (40, 1000, 30, None)
    assert (kernels.breakdown.rows, kernels.context) == (3, 2000)
    report = bench(RATED, only)[0]
    assert all(f"\n{name}  " in report for name in only.partition("=")[2].split(","))


def test_a_listed_speculative_step_runs_at_its_context(bench, model, tmp_path, monkeypatch):
    contexts = []
    speculate = Runner.speculate

    def record(runner, trees, **options):
        contexts.append([tree.scheduled.sequence.cached for tree in trees])
        return speculate(runner, trees, **options)

    monkeypatch.setattr(Runner, "speculate", record)
    words = (f"draft={random_drafter(tmp_path / 'drafter.gguf', model)}", "bench.accepted=3", "ddtree.budget=5")
    out, _ = bench("--json", RATED, *words, "bench.only=speculate:2x@3000")
    [case] = CasesResult.model_validate_json(out).cases
    assert (case.speculation.nodes, case.speculation.tokens) == (10, 8)
    assert contexts == [[3000 + 4 * step] * 2 for step in range(6)]


@pytest.mark.slow
def test_llama_cpp_is_timed_on_the_same_workload_and_its_timer_can_be_reused(bench, luce_home):
    folder = next(oracles.llama_program().parent.glob("build-*"))
    first = result_of(bench, RATED, f"bench.llama_cpp={folder}", "bench.users=2")
    assert first.prefill.llama_cpp_tokens_per_second > 0
    assert [step.llama_cpp_ms > 0 for step in first.steps] == [True, True]
    [timer] = luce_home.glob("timers/*/llama-timer")
    assert "llama.cpp ms" in bench(RATED, f"bench.llama_cpp={timer}")[0]


@pytest.mark.slow
def test_a_split_model_is_timed_as_a_whole(bench, model):
    settings = (RATED, "split.devices=cpu,cpu", "bench.kernel_tokens=1")
    result, whole = result_of(bench, *settings), result_of(bench, RATED)
    assert [(part.device, part.layers) for part in result.split] == [("cpu", 1), ("cpu", 1)]
    assert result.steps[0].read_bytes == whole.steps[0].read_bytes
    assert {kernel.name[-8:] for kernel in result.breakdowns[0].kernels} == {"(part 1)", "(part 2)"}
    assert "1 on cpu, 1 on cpu" in bench(*settings)[0]


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("bench.tokens=0", "bench.tokens"),
        ("bench.tokens=[]", "bench.tokens"),
        ("bench.tokens=100", "set batch.outputs=100"),
        ("bench.kernel_tokens=5000", "batch.tokens"),
        ("bench.context=99999999999", "lower bench.context"),
        ("bench.only=decode:1@64", "write prefill:TOKENS"),
        ("bench.only=step@64", "cannot hold 'step@64'"),
        ("bench.only=speculate:4@64", "cannot hold"),
        ("bench.only=speculate@64", "needs a drafter"),
        ("bench.only=step:8x16@64", "set batch.outputs=128"),
        ("bench.only=kernels:5000", "set batch.tokens=5000"),
        ("bench.only=step:1@999999999", "shorten bench.only"),
        ("bench.repeat=3", "did you mean 'bench.repeats'"),
        ("bench.llama_cpp={folder}/absent", "does not exist"),
        ("bench.llama_cpp={folder}", "no finished build"),
        ("bench.llama_cpp={folder}/other", "not luce's timer"),
    ],
)
def test_a_fault_is_one_line(bench, tmp_path, word, cause):
    (tmp_path / "other").write_text("#!/bin/sh\necho another program\n")
    (tmp_path / "other").chmod(0o755)
    out, err = bench(RATED, word.format(folder=tmp_path), status=1)
    assert not out
    assert cause in err.splitlines()[-1]
