"""Settings of speculative decoding: the drafter that proposes tokens, and the tree in which the model verifies them."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt

from luce.conf.schema.hardware import DeviceName
from luce.conf.schema.model import DecoderShapes, HubConfig


class DraftKind(StrEnum):
    none = "none"
    lookup = "lookup"
    mtp = "mtp"
    dflash = "dflash"  # also DFlash2 and DSpark, which a file's tensors tell apart

    @property
    def has_weights(self) -> bool:
        return self in (DraftKind.mtp, DraftKind.dflash)


class Residency(StrEnum):
    persistent = "persistent"
    # The drafter's weights are on the device only while requests run.
    request = "request"


@dataclass
class LookupConfig:
    """N-gram lookup proposes the tokens that followed earlier occurrences of the context's last tokens."""

    # The min length of a matching n-gram.
    min_match: Annotated[int, Field(ge=1, le=16)] = 2
    # The max earlier occurrences that one step compares and continues.
    matches: PositiveInt = 8
    # Whether the lookup's continuation joins the trees of a DFlash or MTP drafter. It never joins a chain.
    joint: bool = True
    # A joint tree grows beyond `ddtree.budget`, up to this many nodes, while the reply copies earlier text.
    max_nodes: Annotated[int, Field(ge=1, le=127)] = 63


@dataclass
class DraftShapes(DecoderShapes):
    """These suffice to list a drafter's tensors and to write its file. A file's own header always wins."""

    # The target model, whose hidden size and vocabulary the drafter shares.
    target: str = ""
    target_layers: int = 0
    # The target's layers whose hidden states are the drafter's input features, counted from 0.
    feature_layers: list[int] = field(default_factory=list)
    context: int = 262144
    block: int = 16
    mask_token: int = 0
    # These four mean the same as in DraftConfig.
    window: int = 0
    sliding: list[int] | None = None
    causal: bool | None = None
    shifted: bool = False
    own_embedding: bool = False
    # If above 0, the drafter has its own LM head with this vocabulary size.
    # If that is below `vocab`, the file also maps each draft token to the target's token id.
    output_vocab: int = 0
    # DFlash2's dynamic convolution and candidate selector. A kernel size or a rank of 0 means that there is none.
    conv_kernel: int = 0
    conv_group: int = 16
    selector_rank: int = 0
    selector_top_k: int = 16
    # DSpark's Markov head and confidence head. A rank of 0 means that there are none.
    markov_rank: int = 0
    confidence: bool = False
    # Laguna's variant has an RMSNorm for each feature layer, and an output gate for each attention head.
    laguna: bool = False
    # Whether the q, k, v and output projections have biases.
    attention_bias: bool = False
    # Any other GGUF keys, nested at their dots, such as YaRN's.
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass
class DraftConfig:
    name: str = "none"
    kind: DraftKind = DraftKind.none
    # A GGUF file, a checkpoint folder or a hub id, given in place of a config's name.
    source: str | None = None
    hub: HubConfig = field(default_factory=HubConfig)
    # The name of a drafter file that is installed with luce.
    packaged: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] | None = None
    # The quantization to download, to import a checkpoint as, or to give random weights.
    quant: str = "Q8_0"
    shapes: DraftShapes = field(default_factory=DraftShapes)
    # The tokens in the drafter's block, including the anchor. If unset, it is the trained size, or 4 for MTP.
    block: Annotated[int, Field(ge=2, le=32)] | None = None
    # Each of the next seven settings, if set, overrides the drafter's file.
    feature_layers: list[NonNegativeInt] | None = None
    rope_base: Annotated[float, Field(ge=1, le=1e12)] | None = None
    mask_token: NonNegativeInt | None = None
    # A sliding-window layer attends to the positions less than this far back. 0 gives every layer full attention.
    window: Annotated[int, Field(ge=0, le=2**30)] | None = None
    # The drafter's sliding-window layers. If the file does not list them either, all layers use the window.
    sliding: list[NonNegativeInt] | None = None
    # Whether attention within the block is causal. If the file does not say either, it is in sliding-window layers.
    causal: bool | None = None
    # Whether each position of the block predicts the next token, and not the token at that position.
    shifted: bool | None = None
    residency: Residency = Residency.persistent
    # The drafter's device, such as cpu or cuda:1. If unset, it is the model's device.
    device: DeviceName | None = None
    lookup: LookupConfig = field(default_factory=LookupConfig)
    # Whether the model runs without this drafter if it cannot be fetched or does not fit.
    # It is true for a drafter that luce chose by itself: a recognised file's, or the file's MTP block.
    optional: bool = False
    # If set, the drafter's LM head reads only this many leading rows. BPE gives the frequent tokens the lowest ids.
    vocab: Annotated[int, Field(ge=32)] | None = None
    # The types of a published file, as in `model.quant_overrides`.
    quant_overrides: dict[str, dict[str, str]] = field(default_factory=dict)


@dataclass
class DdtreeConfig:
    # The max nodes in a draft tree, apart from its root. 0 verifies the drafter's greedy chain.
    budget: Annotated[int, Field(ge=0, le=127)] = 22
    # Verifies only the nodes whose expected gain exceeds their cost, and stops drafting while drafting is slower.
    adaptive: bool = True
    # The max children of a node.
    width: Annotated[int, Field(ge=1, le=16)] = 16
    # The tree always holds the drafter's greedy chain to this depth, however improbable the chain is.
    chain: NonNegativeInt = 0
    # The sampler's Gumbel noise is known in advance, so the tree can favour the tokens that will be sampled.
    # This is the weight of that noise, at temperature 1, in ranking a node's children.
    noise: Annotated[float, Field(ge=0, le=4)] = 1.0
