"""Trains a drafter in two phases: it collects the target's features, and then distils the drafter from them."""

import os
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from luce.build.checks import require_working
from luce.conf.files import literal_path
from luce.conf.schema import Config
from luce.conf.schema.hardware import Backend
from luce.errors import LuceError
from luce.models.gguf.file import ModelFile
from luce.models.sources.resolve import fetch
from luce.optimizations.dflash.train.checkpoint import Checkpoint
from luce.optimizations.dflash.train.clock import Clock
from luce.optimizations.dflash.train.collection import Collected, collect
from luce.optimizations.dflash.train.corpus import Corpus
from luce.optimizations.dflash.train.evaluation import AcceptanceLength, score
from luce.optimizations.dflash.train.head import Head
from luce.optimizations.dflash.train.model import Model
from luce.optimizations.dflash.train.optimizer import Optimizer
from luce.optimizations.dflash.train.prompts import PromptSource
from luce.optimizations.dflash.train.spec import DrafterSpec, read_arrays, spec_for
from luce.optimizations.dflash.train.texts import read_entries
from luce.progress import notice

# This many tokens are enough to estimate the RMS of each feature channel.
_CALIBRATION_TOKENS = 8192


@dataclass(frozen=True)
class Trained:
    path: Path
    bytes: int
    tokens: int
    steps: int
    # The acceptance length of the output file, after quantization.
    score: AcceptanceLength


def train_drafter(config: Config) -> Trained:
    """Resumes the unfinished run with the same `train.output`, if there is one."""
    output = _output(config)
    data = [literal_path(name) for name in config.train.data]
    entries = read_entries(data)
    start = literal_path(config.train.start) if config.train.start else None
    require_working(config)
    target = fetch(config.model)
    spec = spec_for(config, target.header, start)
    if start:
        # The seed that the initial drafter was trained with would generate the same conversations again.
        seed = zlib.crc32(start.read_bytes(), config.train.seed)
        config = replace(config, train=replace(config.train, seed=seed))
    prompt_source = PromptSource(target.header, config.train.context, config.train.seed, config.model.chat_template)
    prompts = prompt_source.from_data(entries) if data else prompt_source.self_generated()

    checkpoint = Checkpoint(output, config.train, [target.path, *data, *([start] if start else [])])
    with checkpoint.claimed():
        device, parameters = _device(config), sum(tensor.size for tensor in spec.header.tensors.values())
        notice(f"Training {parameters / 1e6:.1f}M weights on {device}, from the layers {spec.shapes.feature_layers}.")
        try:
            collected = collect(config, spec, prompts, prompt_source.stop_tokens, checkpoint, device)
            trained = _Distillation(config, spec, target, collected, device).run(checkpoint, start, output)
        except torch.OutOfMemoryError as error:
            remedy = "lower train.windows, train.features_gib or train.shapes.layers"
            raise LuceError(f"PyTorch ran out of memory; {remedy}") from error
        except KeyboardInterrupt:
            notice("The same command continues this run.")
            raise
        checkpoint.remove()
    return trained


def _output(config: Config) -> Path:
    output = literal_path(config.train.output or f"{config.model.name}-dflash.gguf")
    output.parent.mkdir(parents=True, exist_ok=True)
    if output.is_dir() or not os.access(output.parent, os.W_OK):
        raise LuceError(f"cannot write the file {str(output)!r}; set another train.output")
    return output


def _device(config: Config) -> torch.device:
    if config.hardware.backend is Backend.cpu:
        torch.set_num_threads(config.hardware.compute_units)
    elif torch.cuda.is_available():  # this is also true in PyTorch's ROCm builds
        return torch.device("cuda")
    else:
        notice("This build of PyTorch cannot use the GPU, so training runs on the CPU, and slowly.")
    return torch.device("cpu")


class _Distillation:
    """The second phase of training."""

    def __init__(
        self, config: Config, spec: DrafterSpec, target: ModelFile, collected: Collected, device: torch.device
    ) -> None:
        self._config, self._spec, self._target, self._collected = config, spec, target, collected
        train, features, self._clock = config.train, collected.features, Clock(collected.seconds)
        self._head = Head(target, device, train.temperature)
        self._greedy_tokens = features.label(self._head)
        self._corpus = Corpus(collected.training, train, spec.shapes.block, device)
        self._held_out = Corpus(collected.held_out, train, spec.shapes.block, device)
        scales = features.scales(self._corpus.reply_rows(_CALIBRATION_TOKENS))
        self._model = Model(spec.drafter, features, self._head.embedding, scales)

    def run(self, checkpoint: Checkpoint, start: Path | None, output: Path) -> Trained:
        train = self._config.train
        saved = checkpoint.load("learning")
        if saved:
            self._model.load({name: weight.numpy() for name, weight in saved["weights"].items()})
        elif start:
            self._load(start)
        else:
            self._model.load(self._spec.random_arrays(train.seed), folded=False)
        optimizer = Optimizer(self._model, self._collected.features, self._head, train)
        if saved:
            optimizer.restore(saved)
        step, clock = (saved["step"], Clock(saved["seconds"])) if saved else (0, self._clock)

        def save() -> None:
            # The output is written first. That fails if the weights have diverged, which keeps the last checkpoint.
            self._spec.write(output, self._model.arrays())
            checkpoint.save("learning", step=step, seconds=clock.seconds, **optimizer.state())
            clock.did("save")

        with clock.deferring_signals():
            while not clock.interrupted and (progress := self._progress(step, clock)) < 1:
                optimizer.step(self._corpus.sample(train.seed * 1_000_003 + step), step, progress)
                step += 1
                if clock.due("save", train.save_seconds):
                    save()
                if clock.due("report", train.report_seconds):
                    notice(f"{clock}  step {step:,}, {progress:.0%}: held out, {self._score()}")
                    clock.did("report")
            save()
        self._load(output)
        return Trained(output, output.stat().st_size, self._corpus.size, step, self._score())

    def _progress(self, step: int, clock: Clock) -> float:
        """Returns the phase's progress from 0 to 1, by the step count or by the clock, whichever is further on."""
        train, began = self._config.train, self._collected.seconds
        by_clock = (clock.seconds - began) / max(train.minutes * 60 - began, 1e-9)
        by_steps = step / train.steps if train.steps else 0
        return max(by_clock, by_steps) if step else 0  # every run takes at least one step

    def _load(self, path: Path) -> None:
        self._model.load(read_arrays(path, self._config, self._target.header))

    def _score(self) -> AcceptanceLength:
        return score(self._model, self._held_out, self._head, self._greedy_tokens, self._config.ddtree)
