"""`luce bench`"""

import argparse
import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from pydantic import BaseModel

from luce.bench.acceptance import acceptance_report, measure_acceptance
from luce.bench.accuracy import accuracy_report, measure_accuracy
from luce.bench.encoder import encoder_report, measure_encoder
from luce.bench.images import images_report, measure_images
from luce.bench.long_prompts import long_prompts_report, measure_long_prompts
from luce.bench.loss import loss_tables, measure_loss
from luce.bench.offload import OffloadResult, measure_offload, offload_report
from luce.bench.quality import store
from luce.bench.quality.comparison import compare
from luce.bench.quality.grading import grade_server, regrade
from luce.bench.quality.report import quality_report
from luce.bench.remote.speed import measure_remote_speed, remote_speed_report
from luce.bench.report import cases_report, speed_report
from luce.bench.session import model_title
from luce.bench.speed import measure_speed
from luce.bench.speed_cases import measure_cases
from luce.bench.streaming import measure_streaming, streaming_report
from luce.bench.swapping import measure_swapping, swapping_report
from luce.cli.arguments import add_actions, add_json, add_overrides, split_overrides
from luce.cli.output import print_json, table
from luce.conf.compose import parse_overrides
from luce.conf.layers import Layer, checked, parse_value
from luce.conf.schema.bench import BenchConfig
from luce.errors import LuceError, unknown
from luce.progress import notice
from luce.tune.profiles.resolve import resolve_config

ACTIONS = {
    "speed": "time prefill and decode against the memory bandwidth, or time the server at bench.url",
    "accuracy": "compare a quant's logits with the float model's: mean KL and top-1 agreement",
    "acceptance": "measure a drafter's tokens per step, with a tree and with a chain",
    "loss": "measure what quantized KV, PFlash and KVFlash lose",
    "encoder": "time the vision encoder alone, with its weights resident and streamed",
    "offload": "time decode with offloaded experts, and with all experts on the device",
    "streaming": "measure the HTTP server's overhead on a streamed reply",
    "swapping": "time the reload of an unloaded model, and measure what a second, idle model costs",
    "long-prompts": "measure TTFT, inter-token latency and peak GPU memory for long prompts",
    "images": "measure an image's TTFT, and another user's inter-token latency while images are prefilled",
    "quality": "grade a server's answers",
    "report": "[RUN...] compares stored quality runs, or all of them",
    "regrade": "[RUN...] grades stored quality runs again, or all of them",
    "baseline": "NAME [RUN] saves a quality run, or the newest, to compare with",
}
# A benchmark's result, and its report as text.
Report = tuple[BaseModel, str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark", help="one of the benchmarks below")
    add_actions(parser, ACTIONS, heading="benchmarks")
    add_overrides(parser, metavar="RUN | key=value")
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    if args.benchmark not in ACTIONS:
        raise unknown("benchmark", args.benchmark, ACTIONS)
    benchmarks: dict[str, Callable[[list[str]], Report]] = {
        "speed": _speed,
        "accuracy": _accuracy,
        "acceptance": _acceptance,
        "loss": _loss,
        "encoder": _encoder,
        "offload": _offload,
        "streaming": _streaming,
        "swapping": _swapping,
        "long-prompts": _long_prompts,
        "images": _images,
    }
    measure = benchmarks.get(args.benchmark, partial(_quality, args.benchmark))
    result, text = measure(args.overrides)
    if args.json:
        print_json(result.model_dump(mode="json"))
    else:
        print(text)
    if isinstance(result, OffloadResult) and not (result.same_tokens or result.peer):
        raise LuceError("offloading the experts changed the sampled tokens, which is a bug; set experts.offload=false")


def _speed(overrides: list[str]) -> Report:
    given = parse_overrides(overrides)
    if "bench.url" not in given:
        config = resolve_config(overrides)
        if config.bench.only:
            cases = measure_cases(config)
            return cases, cases_report(cases)
        local = measure_speed(config)
        return local, speed_report(local)
    settings = _remote_settings(overrides)
    if settings.only:
        raise LuceError("bench.only times a build, not a server; leave out bench.only or bench.url")
    if "bench.users" in given:
        settings = replace(settings, user_counts=[settings.users])
    remote = asyncio.run(measure_remote_speed(settings))
    return remote, remote_speed_report(remote)


def _accuracy(overrides: list[str]) -> Report:
    result = measure_accuracy(resolve_config(overrides))
    return result, accuracy_report(result)


def _acceptance(overrides: list[str]) -> Report:
    result = measure_acceptance(resolve_config(overrides))
    return result, acceptance_report(result)


def _encoder(overrides: list[str]) -> Report:
    result = measure_encoder(resolve_config(overrides))
    return result, encoder_report(result)


def _offload(overrides: list[str]) -> Report:
    result = measure_offload(resolve_config(overrides))
    return result, offload_report(result)


def _streaming(overrides: list[str]) -> Report:
    # One token per frame is the server's worst case, so a drafter is used only if the user names one.
    overrides = ["draft=none", *overrides]
    result = measure_streaming(resolve_config(overrides), overrides)
    return result, streaming_report(result)


def _swapping(overrides: list[str]) -> Report:
    result = measure_swapping(resolve_config(overrides), overrides)
    return result, swapping_report(result)


def _long_prompts(overrides: list[str]) -> Report:
    result = measure_long_prompts(resolve_config(overrides), overrides)
    return result, long_prompts_report(result)


def _images(overrides: list[str]) -> Report:
    result = measure_images(resolve_config(overrides), overrides)
    return result, images_report(result)


def _loss(overrides: list[str]) -> Report:
    result = measure_loss(resolve_config(overrides))
    title = model_title(result.model, result.random_weights, result.host)
    return result, "\n\n".join([title, *map(table, loss_tables(result))])


def _quality(action: str, words: list[str]) -> Report:
    overrides, names = (words, []) if action == "quality" else split_overrides(words)
    settings = _remote_settings(overrides)
    baseline = store.find_run(settings.baseline) if settings.baseline else None
    if action == "quality":
        runs = [asyncio.run(grade_server(settings))]
    elif action == "baseline":
        runs = _baselines(names)
    else:
        runs = [store.find_run(name) for name in names] or store.stored_runs()
    if action == "regrade":
        for stored in runs if names else [*runs, *map(store.read_run, store.stored_paths(store.BASELINES))]:
            notice(f"{stored.name}: {regrade(stored, settings)} grades changed.")
        baseline = baseline and store.read_run(baseline.path)
    comparison = compare(runs, baseline)
    return comparison, quality_report(comparison)


def _baselines(words: list[str]) -> list[store.Stored]:
    """Saves a run as the named baseline. With no words, returns all stored baselines."""
    if not words and (paths := store.stored_paths(store.BASELINES)):
        return [store.read_run(path) for path in paths]
    if len(words) not in (1, 2):
        raise LuceError("to save a baseline, give its name and at most one run, as in `luce bench baseline before`")
    source = store.find_run(words[1]) if words[1:] else store.stored_runs()[-1]
    saved = store.save_baseline(words[0], source.run)
    notice(f"Saved {source.name} as {saved.path}; compare with it by bench.baseline={saved.name}.")
    return [saved]


def _remote_settings(overrides: list[str]) -> BenchConfig:
    """Returns the settings of a remote benchmark. It resolves no model, hardware or profile: the server has those."""
    given = parse_overrides(overrides)
    if foreign := next((key for key in given if not key.startswith("bench.")), None):
        is_bench_key = hasattr(BenchConfig(), foreign.partition(".")[0])
        remedy = f"did you mean 'bench.{foreign}'?" if is_bench_key else "give the server's settings to `luce serve`"
        raise LuceError(f"only bench.* settings apply here, and {foreign!r} is not one; {remedy}")
    return checked([Layer({key: parse_value(key, text) for key, text in given.items()})]).bench
