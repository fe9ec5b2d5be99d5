"""The target's embedding and LM head, which the drafter shares, and the gradient of the distillation loss.

With p = softmax(W y) and the target's distribution t, the gradient of the cross entropy with respect to y is p W - t W.
So a soft label is stored as the vector t W, of the hidden size. Logits exist only for one chunk of tokens at a time.

A logit softcap gives each vocabulary entry its own derivative, which rules that out.
The label is then the input of the target's LM head, and t is recomputed from it at each step.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from luce.models.families import network_of
from luce.models.gguf.file import ModelFile
from luce.models.ops.norms import RmsNorm
from luce.models.reference.weights import CHUNK_WEIGHTS, WeightReader
from luce.models.tensor import Tensor as FileTensor
from luce.optimizations.dflash.target import Target

# The number of logits in one chunk.
_CHUNK_LOGITS = {"cuda": 2**28, "cpu": 2**24}


class Head:
    def __init__(self, target: ModelFile, device: torch.device, temperature: float) -> None:
        network = network_of(target.header)
        reference, shapes = WeightReader(target), Target.of(network)
        (norm,) = network.final_norm.find(RmsNorm)
        assert norm.weight
        # This is fp16 because bf16 would round a logit of 30 to a multiple of 0.125.
        dtype = torch.float16 if device.type == "cuda" else torch.float32
        self.embedding = _matrix(reference, network.embedding_table, device, dtype).mul_(shapes.embedding_scale)
        self._output = _matrix(reference, network.lm_head_weight, device, dtype).mul_(shapes.logit_scale)
        self._cap, self._temperature = shapes.logit_cap, temperature
        if not self._cap:  # softmax ignores a shift of all logits, and centred weights round more accurately
            self._output -= self._output.mean(0)
        self._norm, self._eps = torch.tensor(reference.floats(norm.weight), device=device), norm.eps
        self.chunk_tokens = max(1, _CHUNK_LOGITS[device.type] // network.vocab)

    def logits(self, y: Tensor) -> Tensor:
        logits = y.to(self._output.dtype) @ self._output.T
        return self._cap * torch.tanh(logits / self._cap) if self._cap else logits

    def labels(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the soft labels and the greedy tokens for up to `chunk_tokens` outputs of the target's last layer."""
        normed = rms_norm(hidden.float(), self._norm.shape, self._norm, self._eps)
        probabilities = self._probabilities(normed)
        return normed if self._cap else probabilities @ self._output, probabilities.argmax(-1)

    @torch.no_grad()
    def gradient(self, y: Tensor, labels: Tensor) -> Tensor:
        """Returns the gradient of each token's cross entropy with respect to its hidden state in `y`."""
        parts = (rows.flatten(0, -2).split(self.chunk_tokens) for rows in (y, labels))
        return torch.cat(list(map(self._gradient, *parts))).view(y.shape)

    def _gradient(self, y: Tensor, labels: Tensor) -> Tensor:
        logits = self.logits(y)
        if not self._cap:
            return (logits.softmax(-1) @ self._output).float() - labels.float()
        slopes = 1 - (logits / self._cap).square()
        return ((logits.softmax(-1) - self._probabilities(labels)) * slopes @ self._output).float()

    def _probabilities(self, normed: Tensor) -> Tensor:
        """Returns the target's next-token distribution at the training temperature."""
        return (self.logits(normed) / self._temperature).softmax(-1)


def _matrix(reference: WeightReader, matrix: FileTensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    result, step = torch.empty(matrix.shape, dtype=dtype, device=device), CHUNK_WEIGHTS // matrix.shape[1]
    for start in range(0, len(result), step):
        rows = slice(start, start + step)
        result[rows] = torch.from_numpy(np.array(reference.rows(matrix, rows)))
    return result.mul_(reference.scale_of(matrix))
