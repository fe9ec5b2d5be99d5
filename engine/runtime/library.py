"""The ctypes binding of luce.h: the layouts of its structs, and a model that is open in a build's shared library."""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, byref, c_char_p, c_float, c_int32, c_int64, c_uint64, c_void_p
from pathlib import Path
from struct import Struct

import numpy as np
from numpy.typing import NDArray

from luce.codegen.manifest import ABI_VERSION
from luce.errors import LuceError

MAX_TREE_TOKENS = 128
MAX_STOPS = 16
GIVEN_EMBEDDING = -(2**31)

# Each layout is that of the struct which its comment names.
# Those that every step writes are packed by `struct`, which is several times faster than ctypes' fields.

# luce_token: id, position, sequence, node, parent, and tree_mask or rope_offsets
TOKEN = Struct("=5i16s")
# The start of luce_sampler: seed, temperature, top_k, top_p, min_p and the three penalties
SAMPLER = Struct("=Qfi5f")
# luce_sequence: first_token, token_count, cached, skipped, slot, first_page, log_offset, rope_offset, image_start,
# image_end, SAMPLER, and the rest of luce_sampler: first_adjustment, adjustment_count, first_mask
SEQUENCE = Struct(f"=10i{SAMPLER.size}s3i")
# luce_logit_adjustment: token_id, occurrences, bias
ADJUSTMENT = Struct("=2if")
# luce_batch: the addresses of the tokens, sequences, outputs, pages, adjustments and masks, then the count of each
BATCH = Struct("=6Q6i")
# luce_step: the addresses of the draft blocks, the batch and the trees, then verify
STEP = Struct("=3Qi4x")
# luce_cache_location: host, index
CACHE_LOCATION = Struct("=Qi4x")
# luce_expert_move: tensor, expert, to, from, data
EXPERT_MOVE = Struct("=2i3Q")
# luce_tree
TREE = np.dtype(
    [
        # block_offset, max_depth, max_children, chain_depth, node_budget, min_probability, noise_weight, forced_length
        ("inputs", "i4, i4, i4, i4, i4, f4, f4, i4"),
        ("stop_ids", "i4", MAX_STOPS),
        ("lookup_count", "i4"),
        ("lookup_ids", "i4", MAX_TREE_TOKENS),
        ("lookup_probabilities", "f4", MAX_TREE_TOKENS),
        ("counts", "i4", 3),  # token_count, found_count, accepted_count
        ("probabilities", "f4", MAX_TREE_TOKENS),
        *((name, "i4", MAX_TREE_TOKENS) for name in ("token_ids", "parents", "output_ids")),
    ]
)

# Where a KV page or a state slot is: its index on the device, or its bytes on the host.
CacheLocation = int | NDArray[np.uint8]


class Link(ctypes.Structure):
    """A `luce_link`, which one build fills and another reads."""

    _fields_ = (("rows", c_void_p), ("written", c_void_p))


_ROUTING_CALLBACK = ctypes.CFUNCTYPE(c_int32, c_int32)
_ARGUMENTS: dict[str, list[type]] = {
    "luce_open": [POINTER(c_int32), POINTER(c_void_p)],
    "luce_close": [c_void_p],
    "luce_load_tensor": [c_void_p, c_int32, c_void_p, c_uint64],
    "luce_forward": [c_void_p, c_void_p, c_void_p],
    "luce_start_forward": [c_void_p, c_void_p],
    "luce_wait": [c_void_p],
    "luce_forward_layers": [c_void_p, c_void_p, c_int32, c_int32, c_void_p],
    "luce_commit": [c_void_p, c_void_p],
    "luce_speculate": [c_void_p, c_void_p],
    "luce_run_stage": [c_void_p, c_int32, c_void_p],
    "luce_set_weights_resident": [c_void_p, c_int32, c_int32],
    "luce_allocate_experts": [c_void_p, c_uint64, c_uint64, c_int32],
    "luce_set_expert_source": [c_void_p, c_int32, c_void_p, c_uint64],
    "luce_release_expert": [c_void_p, c_int32, c_int32, c_int64],
    "luce_describe_peer": [c_void_p, POINTER(c_void_p)],
    "luce_attach_peer": [c_void_p, c_void_p, c_int32],
    "luce_pin_peer_memory": [c_void_p],
    "luce_move_expert": [c_void_p, c_char_p],
    "luce_set_routing_callback": [c_void_p, c_void_p],
    "luce_copy": [c_void_p, c_int32, c_char_p, c_char_p],
    "luce_clear_slot": [c_void_p, c_int32],
    "luce_read": [c_void_p, c_int32, c_int32, c_int32, c_void_p],
    "luce_write": [c_void_p, c_int32, c_int32, c_int32, c_void_p],
    "luce_pin_memory": [c_void_p, c_void_p, c_uint64],
    "luce_describe_link": [c_void_p, c_int32, POINTER(Link)],
    "luce_receive": [c_void_p, c_int32, c_int32, POINTER(Link)],
    "luce_time_kernels": [c_void_p, c_void_p, POINTER(c_float)],
}


class NativeError(LuceError):
    """A call into the build failed, because of its arguments or because of the device."""


class NativeModel:
    """Wraps a `luce_model`. The arguments `batch`, `step` and `tokens` are addresses."""

    def __init__(self, library: Path, *, pages: int, slots: int, threads: int, device: int) -> None:
        self._api = _bind(library)
        # The build has only the callback's address, so this reference keeps it alive.
        self._routing_callback: object = None
        # An exception cannot unwind through C. One from the callback waits here until the call has returned.
        self._raised: BaseException | None = None
        # Pinned memory must outlive the model.
        self._pinned: list[NDArray[np.float32]] = []
        handle = c_void_p()
        self._check(self._api.luce_open((c_int32 * 4)(pages, slots, threads, device), byref(handle)))
        self._handle: c_void_p | None = handle

    def close(self) -> None:
        handle, self._handle = self._handle, None
        if handle:
            self._api.luce_close(handle)

    def load_tensor(self, index: int, data: NDArray[np.uint8]) -> None:
        data = np.ascontiguousarray(data)
        self._check(self._api.luce_load_tensor(self._open(), index, data.ctypes.data, data.nbytes))

    def forward(self, batch: int, tokens: int) -> None:
        self._check(self._api.luce_forward(self._open(), batch, tokens))

    def start_forward(self, batch: int) -> None:
        self._check(self._api.luce_start_forward(self._open(), batch))

    def wait(self) -> None:
        self._check(self._api.luce_wait(self._open()))

    def forward_layers(self, batch: int, layers: range, tokens: int) -> None:
        self._check(self._api.luce_forward_layers(self._open(), batch, layers.start, layers.stop, tokens))

    def commit(self, batch: int) -> None:
        self._check(self._api.luce_commit(self._open(), batch))

    def speculate(self, step: int) -> None:
        self._check(self._api.luce_speculate(self._open(), step))

    def run_stage(self, stage: int, batch: int) -> None:
        self._check(self._api.luce_run_stage(self._open(), stage, batch))

    def set_weights_resident(self, group: int, resident: bool) -> None:
        self._check(self._api.luce_set_weights_resident(self._open(), group, resident))

    def allocate_experts(self, device_bytes: int, host_bytes: int, cache_slots: int = 0) -> None:
        self._check(self._api.luce_allocate_experts(self._open(), device_bytes, host_bytes, cache_slots))

    def set_expert_source(self, tensor: int, data: NDArray[np.uint8]) -> None:
        """The caller must keep `data`, which is contiguous, until it gives another source or closes the model."""
        self._check(self._api.luce_set_expert_source(self._open(), tensor, data.ctypes.data, data.nbytes))

    def release_expert(self, tensor: int, expert: int, peer_offset: int = -1) -> None:
        self._check(self._api.luce_release_expert(self._open(), tensor, expert, peer_offset))

    def attach_peer(self, peer: "NativeModel", stream_tokens: int) -> None:
        """The peer must stay open until this model is closed."""
        description = c_void_p()
        peer._check(peer._api.luce_describe_peer(peer._open(), byref(description)))
        self._check(self._api.luce_attach_peer(self._open(), description, stream_tokens))

    def pin_peer_memory(self) -> None:
        self._check(self._api.luce_pin_peer_memory(self._open()))

    def move_expert(self, tensor: int, expert: int, to: int, source: CacheLocation) -> None:
        """`to` is an offset into the memory for experts. `source` is one too, or else the matrix's bytes in a GGUF."""
        origin = (source, 0) if isinstance(source, int) else (0, source.ctypes.data)
        self._check(self._api.luce_move_expert(self._open(), EXPERT_MOVE.pack(tensor, expert, to, *origin)))

    def set_routing_callback(self, callback: Callable[[int], None] | None) -> None:
        def guarded(layer: int) -> bool:
            try:
                if callback:
                    callback(layer)
            except BaseException as error:
                self._raised = error
                return True
            return False

        self._routing_callback = _ROUTING_CALLBACK(guarded) if callback else None
        self._check(self._api.luce_set_routing_callback(self._open(), self._routing_callback))

    def copy(self, to: CacheLocation, source: CacheLocation, *, is_state: bool) -> None:
        locations = [
            CACHE_LOCATION.pack(0, at) if isinstance(at, int) else CACHE_LOCATION.pack(at.ctypes.data, 0)
            for at in (to, source)
        ]
        self._check(self._api.luce_copy(self._open(), is_state, *locations))

    def clear_slot(self, slot: int) -> None:
        self._check(self._api.luce_clear_slot(self._open(), slot))

    def read(self, export: int, first: int, rows: int, width: int) -> NDArray[np.float32]:
        floats = np.empty((rows, width), np.float32)
        self.read_into(export, floats, first)
        return floats

    def read_into(self, export: int, floats: NDArray[np.float32], first: int = 0) -> None:
        self._check(self._api.luce_read(self._open(), export, first, len(floats), floats.ctypes.data))

    def write(self, export: int, floats: NDArray[np.float32], first: int = 0) -> None:
        self._check(self._api.luce_write(self._open(), export, first, len(floats), floats.ctypes.data))

    def pin_memory(self, floats: NDArray[np.float32]) -> None:
        """The array must share no page with other data."""
        self._check(self._api.luce_pin_memory(self._open(), floats.ctypes.data, floats.nbytes))
        self._pinned.append(floats)

    def describe_link(self, export: int) -> Link:
        link = Link()
        self._check(self._api.luce_describe_link(self._open(), export, link))
        return link

    def receive(self, export: int, rows: int, link: Link) -> None:
        self._check(self._api.luce_receive(self._open(), export, rows, link))

    def time_kernels(self, batch: int, kernels: int) -> list[float]:
        milliseconds = (c_float * kernels)()
        self._check(self._api.luce_time_kernels(self._open(), batch, milliseconds))
        return list(milliseconds)

    def _open(self) -> c_void_p:
        if self._handle is None:
            raise ValueError("the model has been closed")
        return self._handle

    def _check(self, status: int) -> None:
        if status:
            raised, self._raised = self._raised, None
            raise raised or NativeError(self._api.luce_error().decode(errors="replace"))


def _bind(library: Path) -> ctypes.CDLL:
    remedy = f"delete {library.parent} so that it is built again"
    try:
        api = ctypes.CDLL(str(library.absolute()))
        abi = api.luce_abi_version()
    except (OSError, AttributeError) as error:
        raise LuceError(f"cannot load the build ({error}); {remedy}") from error
    if abi != ABI_VERSION:
        raise LuceError(f"the build has interface version {abi}, but this luce needs {ABI_VERSION}; {remedy}")
    for name, arguments in _ARGUMENTS.items():
        getattr(api, name).argtypes = arguments
    api.luce_error.restype = c_char_p
    api.luce_close.restype = None
    return api
