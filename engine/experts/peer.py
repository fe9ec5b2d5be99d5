"""The open build of `experts.device`. The main build calls it natively, so this only loads it."""

import numpy as np
from numpy.typing import NDArray

from luce.build.builder import Build
from luce.codegen.manifest import Manifest
from luce.conf.detect.amd import hide_unusable_gpus
from luce.conf.peer import Peer
from luce.conf.schema.hardware import Backend
from luce.engine.experts.slots import can_stream
from luce.engine.runtime.library import NativeError, NativeModel
from luce.progress import notice_once


class PeerModel:
    """Tensors are named by their indices in `main`, the main build's manifest."""

    def __init__(self, main: Manifest, peer: Peer, build: Build) -> None:
        self._main, self._manifest = main, build.manifest
        self._indices = {tensor.name: index for index, tensor in enumerate(build.manifest.tensors)}
        self._stream_tokens = peer.config.experts.stream_tokens if can_stream(main) else 0
        self._wants_pinning = bool(self._stream_tokens)
        self.label = peer.device.label
        if peer.device.backend is Backend.hip:
            hide_unusable_gpus()
        threads = peer.config.hardware.compute_units
        self._model = NativeModel(build.library, pages=1, slots=1, threads=threads, device=peer.device.index)

    def close(self) -> None:
        self._model.close()

    def attach_to(self, main: NativeModel, nbytes: int) -> None:
        """Allocates `nbytes` for the peer's experts."""
        self._model.allocate_experts(nbytes, 0)
        main.attach_peer(self._model, self._stream_tokens)
        self._wants_pinning &= nbytes > 0

    def pin_for(self, main: NativeModel) -> None:
        """Call this once the experts are loaded, so that the peer's threads, and not the driver, fault the pages in."""
        if not self._wants_pinning:
            return
        self._wants_pinning = False
        try:
            main.pin_peer_memory()
        except NativeError:
            notice_once("The system refused to pin the CPU's experts, so long prompts will be slower.")

    def load_tensor(self, name: str, data: NDArray[np.uint8]) -> None:
        """Beside their matrices, experts may have biases and scales. Any other tensor is ignored."""
        if name in self._indices:
            self._model.load_tensor(self._indices[name], data)

    def matrix_bytes(self, tensor: int) -> int:
        return self._manifest.tensors[self._own(tensor)].expert_bytes

    def load_matrix(self, tensor: int, expert: int, offset: int, data: NDArray[np.uint8]) -> None:
        self._model.move_expert(self._own(tensor), expert, offset, data)

    def release_matrix(self, tensor: int, expert: int) -> None:
        self._model.release_expert(self._own(tensor), expert)

    def _own(self, tensor: int) -> int:
        return self._indices[self._main.tensors[tensor].name]
