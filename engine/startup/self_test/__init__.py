"""Checks a build against the NumPy reference on the device at hand, once, before it serves anything.

The build's own kernels run at their real sizes, but on few and simple weights (weights.py).
A split model's links come first, then the sampler, each kind of drafter layer, and each kind of the model's sublayers.
Only the part under test has random weights, so that no other drowns its errors.
The rest hold the zeros that a GPU build starts with, and add nothing to the residual stream.

A right build must never fail through a near tie.
So a discrete choice is either checked against the device's own logits, or is made so clear that rounding cannot tip it.
"""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from luce.build.builder import Build
from luce.codegen.plan import ceil_div
from luce.conf.detect.device import Device
from luce.conf.schema.context import KvConfig
from luce.conf.schema.hardware import Backend
from luce.engine.runtime.runner import Runner
from luce.engine.startup.self_test.drafting import DrafterCase, check_drafter
from luce.engine.startup.self_test.links import check_links
from luce.engine.startup.self_test.peer import check_peer, empty_peer, peer_test_slots
from luce.engine.startup.self_test.results import TOLERANCE, Result, require_passed_once
from luce.engine.startup.self_test.sampling import check_sampler
from luce.engine.startup.self_test.sublayers import PASS_TOKENS, PATH, TREE, check_sublayer
from luce.engine.startup.self_test.weights import PERIOD, PeriodicReference, WeightLoader
from luce.models.graph import Block
from luce.models.network import Layer, Network
from luce.models.sublayers import isolated, kind_of

__all__ = ["PASS_TOKENS", "PATH", "PERIOD", "TOLERANCE", "TREE", "require_self_test", "self_test", "worst_result"]

# A batch has this many sequences, unless the memory plan has fewer state slots.
MAX_SLOTS = 2
# Beside PASS_TOKENS, the sequences need room for a few short passes, and each ends in a page that is partly empty.
_SPARE_PAGES = 3


def require_self_test(
    build: Build,
    network: Network,
    kv: KvConfig,
    device: Device,
    index: int = 0,
    *,
    drafters: Iterable[DrafterCase] = (),
    slots: int = MAX_SLOTS,
) -> None:
    """Success is recorded beside the build, for this model of GPU and this driver."""
    identity = f"{device.name} {device.arch} {device.driver} {min(slots, MAX_SLOTS)}"
    others = [(part.device, own) for part, own in build.parts]
    if build.peer:
        others.append((build.peer[0].device, build.peer[1]))
    for other, own in others:
        found = other.require_present()
        identity += f" {own.directory.name} {other.label} {found.name} {found.driver}"
    test = partial(worst_result, build, network, kv, index, drafters=drafters, slots=slots)
    require_passed_once(build, device, identity, test)


def self_test(
    build: Build, network: Network, kv: KvConfig, device: int = 0, *, drafters: Iterable[DrafterCase] = ()
) -> float:
    """Returns the largest relative error of a token's logits, or infinity for a wrong discrete choice."""
    return worst_result(build, network, kv, device, drafters=drafters).error


def worst_result(
    build: Build,
    network: Network,
    kv: KvConfig,
    device: int = 0,
    *,
    drafters: Iterable[DrafterCase] = (),
    slots: int = MAX_SLOTS,
) -> Result:
    """Returns the first result that fails, or else the one with the largest error."""
    results = []
    pages = ceil_div(sum(PASS_TOKENS), build.manifest.limits.page_tokens) + _SPARE_PAGES
    slots = min(slots, MAX_SLOTS)
    expert_slots = peer_test_slots(build.manifest)
    with Runner(build, None, pages=pages, slots=slots, device=device, expert_slots=expert_slots) as runner:
        for result in _results(runner, build, slots, network, kv, drafters):
            if not result.passed:
                return result
            results.append(result)
    return max(results, key=lambda result: result.error)


def _results(
    runner: Runner, build: Build, slots: int, network: Network, kv: KvConfig, drafters: Iterable[DrafterCase]
) -> Iterator[Result]:
    loader = WeightLoader(runner, network)
    empty_peer(runner)
    # The layers stay in place, though empty, because a drafter names its feature layers by their index.
    bare = replace(network, layers=(Layer(()),) * len(network.layers))
    reference = PeriodicReference(bare, kv)
    loader.load(reference, bare.weights)
    if build.parts:
        yield check_links(runner, reference, [part.device.label for part, _ in build.parts])
    yield check_sampler(runner, slots, reference.outlier_rows(network.lm_head_weight))

    for case in drafters:
        reference = PeriodicReference(bare, kv, case.weights)
        loader.load(reference, bare.weights | case.weights.tensors)
        yield from check_drafter(runner, slots, reference, case)

    # Each GPU of a split model has kernels of its own. As in a model that is not split, a CPU's are left out.
    on_gpus = [part.layers for part, own in build.parts if own.manifest.backend is not Backend.cpu]
    for layers in on_gpus if build.parts else [range(len(network.layers))]:
        for sublayer in _first_of_each_kind(network.layers[layers.start : layers.stop]):
            reference = PeriodicReference(isolated(sublayer, network), kv)
            loader.load(reference, reference.network.weights)
            yield from check_sublayer(runner, slots, reference, sublayer)
            yield from check_peer(runner, slots, reference, sublayer)


def _first_of_each_kind(layers: Iterable[Layer]) -> Iterable[Block]:
    first_of_kind: dict[Hashable, Block] = {}
    for sublayer in (sublayer for layer in layers for sublayer in layer.sublayers):
        first_of_kind.setdefault(kind_of(sublayer), sublayer)
    return first_of_kind.values()
