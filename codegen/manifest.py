"""A build's description of itself, which is all that the engine needs in order to load and run it."""

from typing import Literal

from gguf import GGMLQuantizationType
from pydantic import BaseModel

from luce.codegen.program import DRAFTER, MODEL
from luce.conf.schema.hardware import Backend
from luce.models.tensor import Tensor

ABI_VERSION = 9
# This export has a row for each of `expert_layers`. In place of floats it holds int32 counts, which wrap around.
EXPERT_USAGE = "uses"


class TensorEntry(BaseModel, frozen=True):
    name: str
    shape: tuple[int, ...]
    type: str
    group: str = MODEL
    # For offloaded experts, the size of one expert's packed matrix.
    expert_bytes: int = 0

    @property
    def drafter(self) -> bool:
        return self.group == DRAFTER

    @property
    def file_bytes(self) -> int:
        return Tensor(self.name, self.shape, GGMLQuantizationType[self.type]).nbytes


class KernelEntry(BaseModel, frozen=True):
    """One kernel, with how often a forward pass calls it and how many bytes of weights those calls read in all."""

    name: str
    summary: str
    calls: int
    weight_bytes: int
    # What its calls read in a pass of one token. Fused kernels take the place of some others there.
    decode_bytes: int = 0


class Resources(BaseModel, frozen=True):
    """What one GPU function uses of a multiprocessor."""

    registers: int
    shared_bytes: int
    spill_bytes: int


class Limits(BaseModel, frozen=True):
    tokens: int
    outputs: int
    tree_tokens: int
    page_tokens: int


class Sizes(BaseModel, frozen=True):
    """The bytes of device memory that a build needs. `weights` leaves out the drafter and `host_weights`."""

    weights: int
    scratch: int
    kv_page: int
    state_slot: int
    drafter: int = 0
    # The weights that stay in pinned host memory.
    host_weights: int = 0
    # If state slots are pooled with the KV cache, each takes the place of this many pages.
    slot_pages: int = 0

    @property
    def device_slot(self) -> int:
        """What a slot takes of the device. A pooled slot has gaps, so it is larger than its copy, `state_slot`."""
        return self.slot_pages * self.kv_page or self.state_slot

    def total(self, pages: int, slots: int) -> int:
        return self.weights + self.drafter + self.scratch + pages * self.kv_page + slots * self.device_slot


class Manifest(BaseModel, frozen=True):
    version: Literal[1] = 1
    abi: int = ABI_VERSION
    backend: Backend
    arch: str
    vocab: int
    trained_context: int
    limits: Limits
    sizes: Sizes
    # The C interface refers to the items of these five by their index.
    stages: tuple[str, ...] = ()
    weight_groups: tuple[str, ...] = (MODEL,)
    tensors: tuple[TensorEntry, ...]
    kernels: tuple[KernelEntry, ...]
    exports: dict[str, int] = {}  # The value is the width of a row.
    # For each layer with offloaded experts, the indices of their tensors. `sizes` leaves those experts out.
    expert_layers: tuple[tuple[int, ...], ...] = ()
    # By GPU function. The plan gives the dynamic shared memory, and the build adds what the compiler reports.
    resources: dict[str, Resources] = {}
    # Whether the build can verify draft trees, and accept their paths.
    speculates: bool = False
    # The NVIDIA archs beside `arch` whose SASS the build holds, so that they need no PTX.
    extra_sass: tuple[str, ...] = ()
    # How many layers the body has, between any two of which a pass can be suspended.
    layers: int = 1
    # Whether RoPE has three axes, so that an image's tokens need positions of their own.
    mrope: bool = False
    # Whether some layer lets an image's tokens see each other, so that an image must be in one pass.
    bidirectional_images: bool = False
    # The exports that the host fills before every pass, from Engram's tables.
    ngram_inputs: tuple[str, ...] = ()
    # For a model that is split by layers: each part's own manifest, in pipeline order, and `split.layers`.
    parts: tuple["Manifest", ...] = ()
    split_layers: tuple[int, ...] = ()
    # With `experts.device`, the manifest of the build that computes experts there.
    peer: "Manifest | None" = None
