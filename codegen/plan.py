"""A program lowered for one back end: its kernels, the calls of each stage, and the buffers that they use."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import count

from luce.codegen.kernel_spec import Access, KernelSpec
from luce.codegen.program import BODY, EXPERT_INPUTS, EXPERT_OUTPUTS, HEAD, MODEL
from luce.models.tensor import Tensor

PAGE_TOKENS = 64
ALIGNMENT = 256


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


@dataclass(frozen=True)
class Region:
    """One allocation of a loaded model. Each weight group is a region, after the four that every build has."""

    index: int
    name: str


# KV is laid out for one page, and STATE for one slot. The order is that of templates/common/program.h.
SCRATCH, KV, STATE = Region(0, "scratch"), Region(1, "kv"), Region(2, "state")
# What crosses a cut between two devices. It is host memory, which a GPU's kernels read and write in place.
LINK = Region(3, "link")
FIXED_REGIONS = (SCRATCH, KV, STATE, LINK)


class Form(StrEnum):
    """How a tensor is kept on the device."""

    PACKED = "PACKED"  # A matrix in the back end's layout.
    PACKED_EXPERTS = "PACKED_EXPERTS"  # Routed experts in the CPU's layout, which keeps their codebook indices.
    FLOATS = "FLOATS"
    RAW = "RAW"  # The bytes of its file.
    EXPERT_POINTERS = "EXPERT_POINTERS"  # The address of each expert's packed matrix.


@dataclass(eq=False)
class Buffer:
    """A range of a region. In KV it has `nbytes` for each page, and in STATE for each slot."""

    region: Region
    label: str
    nbytes: int
    # A transient buffer holds its contents only from its first use to its last, and shares its memory otherwise.
    transient: bool = False
    # The buffer whose memory it lies in, if it has none of its own.
    alias_of: "Buffer | None" = None
    offset: int = 0
    # Whether the host writes to a transient buffer before the body, so that it is live from the body's first call.
    is_prewritten: bool = False

    @property
    def whole(self) -> "Buffer":
        return self


@dataclass(frozen=True)
class Interior:
    """A pointer into a buffer. Calls that read different columns of one buffer through these can share a kernel."""

    whole: Buffer
    skipped_bytes: int

    @property
    def region(self) -> Region:
        return self.whole.region

    @property
    def label(self) -> str:
        return f"{self.whole.label} + {self.skipped_bytes}"

    @property
    def offset(self) -> int:
        return self.whole.offset + self.skipped_bytes


Pointer = Buffer | Interior | None


@dataclass(frozen=True)
class SlotLayout:
    """Where the state slots lie (codegen/slot_layout.py)."""

    # The distance between two slots' parts of a state buffer.
    stride: int = 0
    # A pooled slot is a run of `pages` KV pages, and has a stripe in each of the first `stripes` KV buffers.
    pages: int = 0
    stripes: int = 0


@dataclass(frozen=True)
class Kernel:
    index: int
    name: str
    spec: KernelSpec

    @property
    def template(self) -> str:
        return self.spec.template


# What a call passes for one operand: a buffer, a null pointer, the items of an array, or the members of a struct.
Argument = Pointer | Sequence[Buffer | None] | Mapping[str, Buffer | None]


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    # The pointers of the kernel's `Operands` struct, in order.
    pointers: tuple[Pointer, ...]
    reads: frozenset[Buffer]
    writes: frozenset[Buffer]
    # The share of its weights that the call reads for one token.
    weights_read: float = 1.0
    # With offloaded experts: whether the host acts on its routing, and whether it reads the results of a peer.
    calls_host: bool = False
    awaits_peer: bool = False
    # Whether it may change the batch itself, as the ops that build and accept a tree do.
    writes_batch: bool = False
    # The sizes of pass in which it runs, if not all. In the others, different calls do its work (gpu/fusion.py).
    tokens: range | None = None
    # The calls that a fused call stands for.
    parts: tuple["Call", ...] = ()

    def serves(self, tokens: int) -> bool:
        return self.tokens is None or tokens in self.tokens


@dataclass(frozen=True)
class Placement:
    tensor: Tensor
    form: Form
    buffer: Buffer
    # The size of the matrix behind each of its EXPERT_POINTERS.
    expert_bytes: int = 0

    @property
    def resident_bytes(self) -> int:
        return self.expert_bytes * self.tensor.matrices or self.buffer.nbytes


@dataclass(frozen=True)
class Export:
    """Rows of `width` 32-bit words, `stride` apart, that the host may read and write."""

    buffer: Buffer
    width: int
    stride: int
    max_rows: int


@dataclass(frozen=True)
class LayerCut:
    """A place in the body at which a pass can be suspended, as in templates/common/program.h."""

    call: int
    live: tuple[Buffer, ...] = ()


@dataclass(frozen=True)
class ExpertLink:
    """The buffers of templates/common/expert_link.h. Without a peer there is only the first."""

    routing: Buffer
    inputs: Buffer | None = None
    outputs: Buffer | None = None


@dataclass
class Plan:
    # The group of each weight that is not in MODEL.
    weight_groups: Mapping[Tensor, str] = field(default_factory=dict)
    # The experts' matrices of each layer whose experts the host places. They are kept as EXPERT_POINTERS.
    offloaded_layers: Sequence[Sequence[Tensor]] = ()
    stages: dict[str, list[Call]] = field(default_factory=dict)
    # The stages in whose batches every token is an output.
    all_output_stages: set[str] = field(default_factory=set)
    exports: dict[str, Export] = field(default_factory=dict)
    buffers: list[Buffer] = field(default_factory=list)
    # The counters of fused kernels, which are adjacent, and are zeroed when the model is loaded.
    counters: list[Buffer] = field(default_factory=list)
    # Set when the buffers get their offsets (codegen/liveness.py).
    region_bytes: dict[Region, int] = field(default_factory=dict)
    slot_layout: SlotLayout = SlotLayout()
    # The start of each layer, and then the body's end (codegen/layer_cuts.py).
    layer_cuts: list[LayerCut] = field(default_factory=list)
    # Whether the weight groups have no memory until the host makes them resident.
    defers_weights: bool = False
    expert_link: ExpertLink | None = None
    _kernels: dict[KernelSpec, Kernel] = field(default_factory=dict)
    _placements: dict[str, Placement] = field(default_factory=dict)
    _named: dict[tuple[Region, str], Buffer] = field(default_factory=dict)

    def __post_init__(self) -> None:
        groups = dict.fromkeys([MODEL, *self.weight_groups.values()])
        self.weight_regions = {name: Region(index, name) for index, name in enumerate(groups, len(FIXED_REGIONS))}
        self.offloaded = {matrix: layer for layer, matrices in enumerate(self.offloaded_layers) for matrix in matrices}

    @property
    def regions(self) -> list[Region]:
        return [*FIXED_REGIONS, *self.weight_regions.values()]

    @property
    def kernels(self) -> list[Kernel]:
        return list(self._kernels.values())

    @property
    def placements(self) -> list[Placement]:
        return list(self._placements.values())

    @property
    def cache_buffers(self) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.region in (KV, STATE)]

    @property
    def forward_calls(self) -> list[Call]:
        return self.stages[BODY] + self.stages[HEAD]

    @property
    def expert_calls(self) -> list[tuple[int, int]]:
        """Returns the two positions of each ExpertLayer (templates/common/program.h). A peer's body has no calls."""
        body = self.stages[BODY]
        routers = [index for index, call in enumerate(body) if call.calls_host] or [0] * len(self.offloaded_layers)
        resumes = [index for index, call in enumerate(body) if call.awaits_peer] or [index + 1 for index in routers]
        return list(zip(routers, resumes, strict=True))

    def all_calls(self) -> Iterator[Call]:
        for calls in self.stages.values():
            yield from calls

    def call(self, spec: KernelSpec, name: str | None = None, /, **arguments: Argument) -> Call:
        """Binds each of the spec's operands by name. A new kernel is named `name`, or after its template."""
        operands = spec.operands()
        assert arguments.keys() == operands.keys(), f"{spec.template} takes {list(operands)}, not {list(arguments)}"
        pointers: list[Pointer] = []
        used: dict[Access, set[Buffer]] = {Access.READ: set(), Access.WRITE: set()}
        for operand_name, operand in operands.items():
            argument = arguments[operand_name]
            buffers: list[Pointer]
            if isinstance(argument, Mapping):
                buffers = [argument[member] for member in operand.members]
            else:
                buffers = list(argument) if isinstance(argument, Sequence) else [argument]
            assert len(buffers) == operand.pointers, f"{spec.template} has another size of {operand_name}"
            pointers += buffers
            for access in operand.access:
                used[access].update(pointer.whole for pointer in buffers if pointer)
        kernel = self._kernel(spec, name or spec.template)
        return Call(kernel, tuple(pointers), frozenset(used[Access.READ]), frozenset(used[Access.WRITE]))

    def fused_call(self, spec: KernelSpec, name: str, parts: Sequence[Call], counters: Sequence[Buffer]) -> Call:
        """Returns the call of a kernel that does the work of `parts`, and takes their operands in order."""
        pointers = (*(pointer for part in parts for pointer in part.pointers), *counters)
        reads = frozenset(counters).union(*(part.reads for part in parts))
        writes = frozenset(counters).union(*(part.writes for part in parts))
        return Call(self._kernel(spec, name), pointers, reads, writes, parts=tuple(parts))

    def allocate(self, region: Region, label: str, nbytes: int) -> Buffer:
        self.buffers.append(Buffer(region, label, nbytes))
        return self.buffers[-1]

    def transient(self, label: str, nbytes: int) -> Buffer:
        self.buffers.append(Buffer(SCRATCH, label, nbytes, transient=True))
        return self.buffers[-1]

    def named(self, region: Region, name: str, nbytes: int) -> Buffer:
        """Returns the region's buffer of this name, grown to hold `nbytes`."""
        if (region, name) not in self._named:
            self._named[region, name] = self.allocate(region, name, 0)
        buffer = self._named[region, name]
        buffer.nbytes = max(buffer.nbytes, nbytes)
        return buffer

    def export_memory(self, name: str, nbytes: int) -> Buffer:
        """Returns the buffer of an input or an export, which no other value shares."""
        return self.named(LINK if name in (EXPERT_INPUTS, EXPERT_OUTPUTS) else SCRATCH, name, nbytes)

    def matrix(self, tensor: Tensor, packed_bytes: int, form: Form = Form.PACKED) -> Buffer:
        if tensor in self.offloaded:
            expert_bytes = round_up(packed_bytes // tensor.matrices, ALIGNMENT)
            return self._place(tensor, 8 * tensor.matrices, Form.EXPERT_POINTERS, expert_bytes)
        return self._place(tensor, packed_bytes, form)

    def floats(self, tensor: Tensor | None) -> Buffer | None:
        return self._place(tensor, 4 * tensor.size, Form.FLOATS) if tensor else None

    def raw(self, tensor: Tensor) -> Buffer:
        return self._place(tensor, tensor.nbytes, Form.RAW)

    def _kernel(self, spec: KernelSpec, name: str) -> Kernel:
        if spec not in self._kernels:
            taken = {kernel.name for kernel in self._kernels.values()}
            candidates = (name if number == 1 else f"{name}_{number}" for number in count(1))
            unique = next(candidate for candidate in candidates if candidate not in taken)
            self._kernels[spec] = Kernel(len(self._kernels), unique, spec)
        return self._kernels[spec]

    def _place(self, tensor: Tensor, nbytes: int, form: Form, expert_bytes: int = 0) -> Buffer:
        if tensor.name not in self._placements:
            region = self.weight_regions[self.weight_groups.get(tensor, MODEL)]
            # The label is a number, because a tensor's name comes from the file and must not reach the compiler.
            buffer = self.allocate(region, f"tensor {len(self._placements)}", nbytes)
            self._placements[tensor.name] = Placement(tensor, form, buffer, expert_bytes)
        placement = self._placements[tensor.name]
        assert placement.form is form, f"{tensor.name} is needed both as {placement.form} and as {form}"
        return placement.buffer
