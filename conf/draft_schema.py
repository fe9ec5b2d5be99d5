"""Settings of speculation: what proposes tokens, and the tree in which the model checks them."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from luce.conf.model_schema import HubConfig


class DraftKind(StrEnum):
    none = "none"
    lookup = "lookup"
    dflash = "dflash"  # DFlash2 and DSpark too: a file's tensors say which


class Residency(StrEnum):
    persistent = "persistent"
    # On the device only while requests run.
    request = "request"


@dataclass
class LookupConfig:
    """Proposes what followed the text's last tokens where they occurred before."""

    shortest: Annotated[int, Field(ge=1, le=16)] = 2
    # Earlier occurrences that one step compares and follows.
    matches: PositiveInt = 8


@dataclass
class DraftConfig:
    name: str = "none"
    kind: DraftKind = DraftKind.none
    # A GGUF file, a checkpoint folder or a hub id, given in place of a config's name.
    source: str | None = None
    hub: HubConfig = field(default_factory=HubConfig)
    # Rows of the drafter's block, the anchor included. Unset, as many as it was trained with.
    block: Annotated[int, Field(ge=2, le=32)] | None = None
    residency: Residency = Residency.persistent
    lookup: LookupConfig = field(default_factory=LookupConfig)


@dataclass
class DdtreeConfig:
    # The most nodes that a tree has beside its root; 0 verifies the drafter's best chain.
    budget: Annotated[int, Field(ge=0, le=127)] = 22
    # Spend only the nodes that are likely to pay for their rows, and none while drafting loses.
    adaptive: bool = True
    # Children that a node may have.
    width: Annotated[int, Field(ge=1, le=16)] = 16
    # The drafter's best chain is taken to this depth first, however unlikely it is.
    chain: NonNegativeInt = 0
