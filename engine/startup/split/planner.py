"""Chooses `split.layers` from the devices' memory and bandwidth.

A decode step visits the devices in turn, so it is fastest if the fastest device has as many layers as fit.
Devices of one speed share the layers evenly, which suits pipelined prefill and leaves room for the longest context.

The search is a dynamic program over a linear model of each device's memory: its layers, and an overhead.
A true memory plan is made for each answer. It corrects the overheads, until an answer repeats.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from luce.codegen.plan import PAGE_TOKENS
from luce.codegen.split import LayerGraph
from luce.conf.schema import Config
from luce.conf.schema.context import KvType
from luce.conf.schema.hardware import Backend
from luce.conf.split import config_on, parts_of, pipeline_order, split_devices
from luce.engine.startup.memory import DRIVER_BYTES, MIN_AUTO_CONTEXT, MemoryPlan
from luce.engine.startup.remedies import MIN_USEFUL_CONTEXT, bandwidth_of
from luce.engine.startup.split.memory import capacity_of
from luce.models.caches import CacheKind
from luce.models.graph import Value
from luce.models.network import Layer
from luce.models.ops.moe import ExpertLinear

MAX_ROUNDS = 5
# The weight of the devices' squared times beside their sum. It is small enough only to break ties.
BALANCE_WEIGHT = 1e-3

# Lower is better: the memory that is lacking to run at all, that lacking for the wanted context, and a step's time.
Score = tuple[float, float, float]


class _Load(NamedTuple):
    """The bytes of some layers. `weights` leaves out the experts that may be offloaded, which are `experts`."""

    weights: float = 0
    experts: float = 0
    read_per_token: float = 0
    kv_per_token: float = 0
    state: float = 0


@dataclass
class _Device:
    capacity: int | None
    bandwidth: float
    offloads: bool
    # What it needs beside its layers: the driver, scratch memory, and on the main device the head and the drafter.
    overhead: float
    headroom: int = 0


def plan_layers(
    graph: LayerGraph, config: Config, free_bytes: int | None, plan: Callable[[Config], MemoryPlan]
) -> list[int]:
    """Returns the best `split.layers`, or else those nearest to fitting. `plan` plans the memory of a config."""
    planner = _Planner(graph, config, free_bytes)
    scores: dict[tuple[int, ...], Score] = {}
    while len(scores) < MAX_ROUNDS and (counts := planner.best()) not in scores:
        planner.correct(counts, plan(planner.config_for(counts)))
        scores[counts] = planner.score(counts)
    return planner.config_for(min(scores, key=scores.__getitem__)).split.layers


def shifted_layers(graph: LayerGraph, config: Config) -> list[int]:
    """Returns `split.layers` with its last cut moved by `split.shift` legal cuts, as far as there are any."""
    layers, order = list(config.split.layers), pipeline_order(split_devices(config))
    graph.require_valid([part.layers for part in parts_of(config, layers)])
    if len(order) < 2:
        return layers
    before, main = order[-2:]
    cut = graph.layers - layers[main]
    cuts = [each for each in (0, *graph.legal_cuts()) if each >= cut - layers[before]]
    moved = cut - cuts[min(max(cuts.index(cut) - config.split.shift, 0), len(cuts) - 1)]
    layers[before] -= moved
    layers[main] += moved
    return layers


class _Planner:
    """Its devices, and the counts of layers that it takes and returns, are in pipeline order."""

    def __init__(self, graph: LayerGraph, config: Config, free_bytes: int | None) -> None:
        network, listed = graph.program.network, split_devices(config)
        self._order = pipeline_order(listed)
        main, sharing = listed[self._order[-1]], Counter(device.id for device in listed)
        self._devices = []
        for device in (listed[position] for position in self._order):
            own = config if device is main else config_on(config, device, main)
            capacity = capacity_of(device, own.hardware, main, free_bytes)
            overhead = DRIVER_BYTES * (device.backend is not Backend.cpu) + network.lm_head_weight.nbytes * (
                device is main
            )
            room = capacity and capacity // sharing[device.id]
            self._devices.append(_Device(room, bandwidth_of(own.hardware), bool(own.experts.offload), overhead))

        context = config.kv.context or min(config.kv.auto_context, network.trained_context)
        # Beside a CPU, more KV cache on the GPU means more layers on the CPU, which slows every token.
        if not config.kv.context and len({device.backend is Backend.cpu for device in listed}) > 1:
            context = min(context, MIN_AUTO_CONTEXT)
        kv = replace(
            config.kv, context=context, type=config.kv.type or (KvType.f16 if config.kv.context else KvType.q8_0)
        )
        self._config = replace(config, kv=kv, split=replace(config.split, shift=0))
        self._slots = config.serve.max_running
        self._kv_tokens = config.kvflash.pool * config.kvflash.pools or context
        self._min_kv_tokens = self._kv_tokens if config.kv.context else min(self._kv_tokens, MIN_USEFUL_CONTEXT)
        self._cuts = [0, *graph.legal_cuts(), graph.layers]
        seen: set[str] = set()
        loads = (_load_of(layer, self._config, seen) for layer in network.layers)
        self._before = list(accumulate(loads, lambda a, b: _Load(*map(float.__add__, a, b)), initial=_Load(*[0.0] * 5)))

    def config_for(self, counts: Sequence[int]) -> Config:
        layers = [count for _, count in sorted(zip(self._order, counts, strict=True))]
        return replace(self._config, split=replace(self._config.split, layers=layers))

    def best(self) -> tuple[int, ...]:
        """`reached` has the best way for the devices so far to hold the layers before each cut."""
        reached: dict[int, tuple[Score, tuple[int, ...]]] = {0: ((0, 0, 0), ())}
        for device in self._devices:
            is_main = device is self._devices[-1]
            reached = {
                end: min(
                    (_sum([score, self._score_of(device, start, end)]), (*counts, end - start))
                    for start, (score, counts) in reached.items()
                    if start + is_main <= end
                )
                for end in (self._cuts[-1:] if is_main else self._cuts)
            }
        return reached[self._cuts[-1]][1]

    def score(self, counts: Sequence[int]) -> Score:
        return _sum([self._score_of(*each) for each in self._ranges(counts)])

    def correct(self, counts: Sequence[int], plan: MemoryPlan) -> None:
        """Sets the overheads so that the model gives this plan's totals."""
        self._slots = plan.slots
        used = [each for each in self._ranges(counts) if each[2] > each[1]]
        for (device, start, end), own in zip(used, plan.part_plans, strict=True):
            load = self._load(start, end)
            total = own.total - own.experts + load.experts * device.offloads
            device.overhead, device.headroom = total - self._bytes(load, self._kv_tokens), own.headroom

    def _ranges(self, counts: Sequence[int]) -> list[tuple[_Device, int, int]]:
        ends = zip(self._devices, counts, accumulate(counts), strict=True)
        return [(device, end - count, end) for device, count, end in ends]

    def _load(self, start: int, end: int) -> _Load:
        return _Load(*map(float.__sub__, self._before[end], self._before[start]))

    def _bytes(self, load: _Load, kv_tokens: int) -> float:
        return load.weights + load.experts + self._slots * load.state + kv_tokens * load.kv_per_token

    def _score_of(self, device: _Device, start: int, end: int) -> Score:
        if start == end:
            return 0, 0, 0
        load = self._load(start, end)
        required = device.overhead + self._bytes(load, self._min_kv_tokens) - load.experts * device.offloads
        wanted = device.overhead + self._bytes(load, self._kv_tokens) + device.headroom
        # Squares spread a shortfall over the devices.
        lacking = [max(0.0, each - device.capacity) ** 2 if device.capacity else 0.0 for each in (required, wanted)]
        share = load.read_per_token / self._before[-1].read_per_token
        return lacking[0], lacking[1], share * (1 + BALANCE_WEIGHT * share) / device.bandwidth


def _load_of(layer: Layer, config: Config, seen: set[str]) -> _Load:
    """`seen` has the shared caches that earlier layers hold, and gets this layer's."""
    weights = experts = read = kv = state = 0.0
    for op in (op for sublayer in layer.sublayers for op in sublayer.find(Value)):
        nbytes = sum(tensor.nbytes for tensor in op.weights)
        if isinstance(op, ExpertLinear):
            experts, read = experts + nbytes, read + nbytes * op.routes.width / op.weight.matrices
        else:
            weights, read = weights + nbytes, read + nbytes
        for cache in op.caches(config.kv.types):
            if cache.shared and cache.name in seen:
                continue
            seen.add(cache.name)
            if cache.kind is CacheKind.PAGED:
                kv += cache.entry_bytes / cache.tokens_per_entry
            else:
                ring_tokens = cache.window + config.batch.tokens + PAGE_TOKENS if cache.window else 1
                state += cache.entry_bytes * (cache.ring_entries or ring_tokens)
    return _Load(weights, experts, read, kv, state)


def _sum(scores: Sequence[Score]) -> Score:
    required, wanted, time = map(sum, zip(*scores, strict=True))
    return required, wanted, time
