"""Checks `experts.device`: its kernels, the link to it, and the streaming of its experts in a long pass."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from luce.codegen.manifest import Manifest
from luce.engine.experts.offload import Location
from luce.engine.experts.slots import ExpertSlots, expert_slots_within, layer_experts, peer_slot_sizes
from luce.engine.runtime.runner import Runner
from luce.engine.startup.self_test.results import Result
from luce.engine.startup.self_test.sublayers import check_sublayer
from luce.models.graph import Block
from luce.models.reference import Reference


def peer_test_slots(manifest: Manifest) -> ExpertSlots | None:
    """The peer has room for half of one layer's experts. The main device fetches the others from their source."""
    if not manifest.peer:
        return None
    sizes, count = peer_slot_sizes(manifest), layer_experts(manifest) // 2
    peer = dict.fromkeys(sizes, count)
    return replace(expert_slots_within(manifest, 0, 0), peer=peer, peer_bytes=count * sum(sizes.values()))


def check_peer(runner: Runner, slots: int, reference: Reference, sublayer: Block) -> Iterator[Result]:
    """Runs a sublayer that the main device has passed again, with every second expert on the peer."""
    offload, manifest = runner.experts, runner.manifest
    names = {tensor.name for tensor in sublayer.weights}
    layers = [index for index, layer in enumerate(manifest.expert_layers) if manifest.tensors[layer[0]].name in names]
    if not (offload and offload.peer and layers):
        return
    offload.priority[:] = 0
    offload.priority[layers[0] * offload.per_layer + np.arange(1, offload.per_layer, 2)] = 1
    offload.fill()
    for result in check_sublayer(runner, slots, reference, sublayer):
        yield result._replace(part=f"the link to {offload.peer.label}, with {result.part}")
    empty_peer(runner)


def empty_peer(runner: Runner) -> None:
    """Leaves all the experts to the main device, so that its own errors are not laid to the peer."""
    if (offload := runner.experts) and offload.peer:
        offload.fill()  # or else the first pass would
        for expert in np.flatnonzero(offload.location == Location.PEER).tolist():
            offload.evict(expert)
