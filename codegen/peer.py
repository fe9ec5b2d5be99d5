"""The program of a peer: the second device of `experts.device`, which computes routed experts and nothing else.

It has a stage for each MoE layer, with the ops between that layer's router and its combine.
So a peer runs any family's experts, with the kernels that it would use if it had the whole model.
"""

from luce.codegen.program import EXPERT_INPUTS, EXPERT_OUTPUTS, Program, ReceivedRoutes
from luce.codegen.split import copy_ops
from luce.errors import LuceError
from luce.models.graph import Input, schedule
from luce.models.network import Network
from luce.models.ops.moe import CombineExperts, ExpertLinear, Route


def peer_program(network: Network) -> Program:
    program = Program(network, offloads_experts=True, has_peer=True)
    sublayers = [sublayer for sublayer in network.sublayers if sublayer.find(ExpertLinear)]
    if not sublayers:
        raise LuceError("this model has no experts for experts.device to compute; leave it out")
    for index, sublayer in enumerate(sublayers):
        (route,), (combine,) = sublayer.find(Route), sublayer.find(CombineExperts)
        x = sublayer.find(ExpertLinear)[0].x
        received = program.inputs.setdefault(EXPERT_INPUTS, Input(x.width))
        assert received.width == x.width == combine.width
        given = {x: received, route: ReceivedRoutes(route.experts, route.top_k)}
        copies = copy_ops(schedule([combine.x], known=list(given)), given)
        program.stage(f"experts {index}").exports[EXPERT_OUTPUTS] = copies[combine.x]
    return program
