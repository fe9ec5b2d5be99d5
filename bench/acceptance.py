"""`luce bench acceptance`: a drafter's mean acceptance length on held-out prompts, with trees and with a chain.

The configured tree is measured with prompt lookup, if that is on, and without.
Replies are greedy, and the adaptive budget is off, so every step verifies its whole draft.
"""

import tomllib
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Literal

from pydantic import BaseModel

from luce.bench.host import Host, host_for
from luce.bench.report import optional
from luce.bench.session import model_title
from luce.build.checks import require_working
from luce.conf.schema import Config
from luce.conf.schema.draft import DraftKind
from luce.engine.scheduling.requests import Request
from luce.errors import LuceError
from luce.models.gguf.file import ModelFile
from luce.models.sources.synthetic import is_synthetic
from luce.models.text.tokenizer import Tokenizer
from luce.optimizations.dflash.repetition import is_repetitive
from luce.pipeline import fetch_weights, load_runner, open_scheduler, prepare
from luce.progress import bar
from luce.serve.workers.templates import BoundedTemplate
from luce.tables import aligned

PROMPTS_FILE = Path(__file__).with_name("acceptance_prompts.toml")

# A reply, as the tokens that each step added to it.
Steps = list[list[int]]


class Category(BaseModel, frozen=True):
    # The tokens of all counted replies divided by their steps, the target's own token included. None without a step.
    tokens_per_step: float | None
    # Repetitive replies are not counted.
    counted_replies: int
    replies: int


class Drafting(BaseModel, frozen=True):
    # The value of `ddtree.budget`. Zero is a chain.
    budget: int
    categories: dict[str, Category]
    # The unweighted mean over the categories.
    tokens_per_step: float | None
    # Whether prompt lookup fed the drafter's tree.
    joint: bool = False


class AcceptanceResult(BaseModel, frozen=True):
    version: Literal[1] = 1
    model: str
    random_weights: bool
    host: Host
    draft: str
    # The joint tree comes first, then the drafter's own tree, and then the chain.
    runs: list[Drafting]


def measure_acceptance(config: Config) -> AcceptanceResult:
    if config.draft.kind is DraftKind.none:
        raise LuceError(f"{config.model.name} has no drafter to measure; set draft= to one")
    require_working(config)
    weights = fetch_weights(config)
    prompts = _prompts(weights, config)
    budget = config.ddtree.budget
    joint = config.draft.lookup.joint and config.draft.kind.has_weights and budget > 0
    variants = dict.fromkeys([(budget, joint), (budget, False), (0, False)])
    return AcceptanceResult(
        model=config.model.name,
        random_weights=is_synthetic(weights.header),
        host=host_for(config.hardware),
        draft=config.draft.name,
        runs=[_run(config, budget, prompts, joint=joint) for budget, joint in variants],
    )


def summarize(replies: list[Steps]) -> Category:
    counted = [steps for steps in replies if not is_repetitive([token for step in steps for token in step])]
    # A reply's first token comes from the prefill, which verifies no draft.
    lengths = [len(step) for steps in counted for step in steps[1:]]
    mean = fmean(lengths) if lengths else None
    return Category(tokens_per_step=mean, counted_replies=len(counted), replies=len(replies))


def acceptance_report(result: AcceptanceResult) -> str:
    table = [["Tokens per step (replies counted)", *result.runs[0].categories, "mean"]]
    for run in result.runs:
        cells = [
            f"{optional(each.tokens_per_step, '.2f')} ({each.counted_replies}/{each.replies})"
            for each in run.categories.values()
        ]
        label = f"{'Joint tree' if run.joint else 'Tree'}, budget {run.budget}" if run.budget else "Chain"
        table.append([label, *cells, optional(run.tokens_per_step, ".2f")])
    lines = [f"{model_title(result.model, result.random_weights, result.host)}, with {result.draft}", ""]
    lines += aligned(table)
    match [run.tokens_per_step for run in result.runs]:
        case [*_, float(tree), float(chain)]:
            lines += ["", f"The tree gives {tree / chain:.2f} times the chain's tokens per step."]
    if result.runs[0].joint:
        lines.append(f"Prompt lookup multiplies the tree's tokens per step by {_ratios(*result.runs[:2])}.")
    return "\n".join(lines)


def _ratios(joint: Drafting, alone: Drafting) -> str:
    ratios = []
    for name, category in joint.categories.items():
        ours, theirs = category.tokens_per_step, alone.categories[name].tokens_per_step
        ratios.append(f"{optional(ours / theirs if ours and theirs else None, '.2f')} ({name})")
    return ", ".join(ratios)


def _prompts(weights: ModelFile, config: Config) -> dict[str, list[list[int]]]:
    tokenizer, template = Tokenizer(weights.header), BoundedTemplate(weights.header, config)
    count = config.bench.acceptance.prompts
    categories = tomllib.loads(PROMPTS_FILE.read_text(encoding="utf-8"))
    return {
        name: [template.encode(tokenizer, [{"role": "user", "content": text}]) for text in texts[:count]]
        for name, texts in categories.items()
    }


def _run(config: Config, budget: int, prompts: dict[str, list[list[int]]], *, joint: bool) -> Drafting:
    ddtree = replace(config.ddtree, budget=budget, adaptive=False)
    draft = replace(config.draft, lookup=replace(config.draft.lookup, joint=joint))
    prepared, weights = prepare(replace(config, ddtree=ddtree, draft=draft, serve=replace(config.serve, max_running=1)))
    stop_tokens = Tokenizer(weights.header).stop_tokens
    runner, _ = load_runner(prepared.build, prepared.config, weights)
    with runner, bar(f"ddtree.budget={budget}", sum(map(len, prompts.values())), unit="reply") as advance:
        scheduler = open_scheduler(runner, prepared.config)

        def reply_to(prompt: list[int]) -> Steps:
            request = Request(prompt, config.bench.acceptance.reply_tokens, stop_tokens=stop_tokens)
            steps = [list(update.tokens) for update in scheduler.generate(request)]
            advance(1)
            return steps

        categories = {name: summarize([reply_to(prompt) for prompt in each]) for name, each in prompts.items()}
    means = [each.tokens_per_step for each in categories.values() if each.tokens_per_step]
    return Drafting(budget=budget, categories=categories, tokens_per_step=fmean(means) if means else None, joint=joint)
