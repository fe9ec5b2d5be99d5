"""Everything that a build computes, at the first level of the IR: named stages of small ops.

A program starts as a network's forward pass. Optimizations add ops to its stages, and stages of their own.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from luce.models.graph import Dtype, Input, Value, op, schedule
from luce.models.network import Network
from luce.models.ops.engram import NgramEmbed
from luce.models.ops.linear import Embed
from luce.models.ops.moe import ExpertLinear
from luce.models.tensor import Tensor

# The stages of a forward pass. The head runs only on the tokens that need logits, and ends with the sampler.
BODY, HEAD = "body", "head"
# The stage that makes every cache keep only the accepted path of a token tree.
COMMIT = "commit"
# A step of speculative decoding runs these two, then a forward pass, then ACCEPT and COMMIT.
DRAFT, BUILD_TREE = "draft", "build_tree"
ACCEPT = "accept"

# Weight groups. A group is allocated, loaded and freed as a whole.
MODEL, DRAFTER = "model", "drafter"
# A GPU keeps this group in pinned host memory, where its kernels read it in place.
HOST = "host"
LOGITS = "logits"
# The export of a drafter's logits.
DRAFTED = "drafted"
# The export to which the host writes given embeddings. It is the result of the body's embedding lookup.
EMBEDDINGS = "embeddings"
# In a model that is split by layers, what a part receives from the part before it, and what it sends to the next.
LINK_INPUT, LINK_OUTPUT = "link input", "link output"
# With `experts.device`, what the main build sends to its peer in each layer, and what it gets back.
EXPERT_INPUTS, EXPERT_OUTPUTS = "expert inputs", "expert outputs"


@op
class LinkValue(Value):
    """Marks a value that another device goes on with (codegen/split.py). It computes nothing."""

    x: Value


@op
class ReceivedRoutes(Value):
    """In a peer's program (codegen/peer.py), the experts that the main device's router has chosen."""

    experts: int
    top_k: int

    def output_width(self) -> int:
        return self.top_k

    def output_dtype(self) -> Dtype:
        return Dtype.ROUTE


@op
class GatherOutputs(Value):
    """Keeps only the tokens that need logits. Whatever is computed from the result belongs to the head."""

    x: Value


def input_embedding(network: Network) -> Value:
    """Inlines the network's embedding, as the one lookup whose rows the host may give."""
    return network.embedding(rewrite=lambda copy: replace(copy, takes_given=True) if isinstance(copy, Embed) else copy)


def ngram_input(lookup: NgramEmbed) -> str:
    """Names the input to which the host writes the op's result."""
    return f"n-grams of layer {lookup.layer}"


@dataclass
class Stage:
    """Ops that run together on one batch."""

    # The ops that the stage runs for their effect, in order. It also runs whatever these and its exports need.
    effects: list[Value] = field(default_factory=list)
    # Values that the host may read after the stage.
    exports: dict[str, Value] = field(default_factory=dict)
    # Whether every token of the stage's batches is an output, so that it has at most `batch.outputs` tokens.
    all_outputs: bool = False

    @property
    def roots(self) -> list[Value]:
        """The logits come last, so that any other export is computed as soon as its inputs are."""
        exports = sorted(self.exports, key=lambda name: name == LOGITS)
        return [*self.effects, *(self.exports[name] for name in exports)]


@dataclass
class Program:
    network: Network
    # BODY may export LOGITS. The head is then split from it, and COMMIT follows from the ops' caches.
    stages: dict[str, Stage] = field(default_factory=dict)
    # The residual stream after each layer of the body.
    layer_outputs: list[Value] = field(default_factory=list)
    # Values that the host writes before a stage.
    inputs: dict[str, Input] = field(default_factory=dict)
    # An export that lies in the memory of another, and so lasts only until that one is computed.
    export_aliases: dict[str, str] = field(default_factory=dict)
    # The group of each weight that is not in MODEL.
    weight_groups: dict[Tensor, str] = field(default_factory=dict)
    # Whether the host decides where each of the network's experts lies, and counts how often it is used.
    offloads_experts: bool = False
    # The headers of the optimizations' portable ops, by path.
    files: dict[str, str] = field(default_factory=dict)
    # The tokens of each sequence in the DRAFT stage.
    draft_block: int = 0
    # Whether the state slots lie in the KV cache, if their sizes allow that (codegen/slot_layout.py).
    pools_slots: bool = False
    # Whether a main build and a peer share the offloaded experts. It is set in the programs of both.
    has_peer: bool = False

    @classmethod
    def forward_pass(cls, network: Network, *, offloads_experts: bool = False) -> "Program":
        program = cls(network, offloads_experts=offloads_experts)
        program.layer_outputs = network.layer_outputs(input_embedding(network), program._with_host_lookups)
        hidden = program.layer_outputs[-1]
        program.stage(BODY).exports[LOGITS] = network.lm_head(network.final_norm(GatherOutputs(hidden)))
        return program

    def _with_host_lookups(self, value: Value) -> Value:
        if isinstance(value, NgramEmbed):
            return self.inputs.setdefault(ngram_input(value), Input(value.width))
        return value

    def stage(self, name: str) -> Stage:
        """Returns the stage of this name, which starts empty."""
        return self.stages.setdefault(name, Stage())

    def add_weight_group(self, group: str, roots: Iterable[Value]) -> None:
        """Puts the weights that these values need in `group`, except for the network's own."""
        own = self.network.weights
        for value in schedule(roots):
            self.weight_groups |= {tensor: group for tensor in value.weights if tensor not in own}

    def offloaded_layers(self) -> list[list[Tensor]]:
        """Lists the experts' matrices of each layer whose experts the host places."""
        if not self.offloads_experts:
            return []
        layers = ([op.weight for op in block.find(ExpertLinear)] for block in self.network.sublayers)
        return [matrices for matrices in layers if matrices]
