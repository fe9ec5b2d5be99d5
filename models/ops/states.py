"""The states that recurrent ops keep for each sequence, in fp32."""

from luce.models.caches import Cache, CacheKind, Commit
from luce.models.graph import Dtype
from luce.models.tensor import Tensor


def conv_state(weight: Tensor) -> Cache:
    """Declares the last inputs of a causal convolution, whose weight is (channels, kernel size)."""
    channels, kernel = weight.shape
    return Cache("conv state", CacheKind.STATE, Commit.REPLAY, Dtype.FLOAT.itemsize * (kernel - 1) * channels)


def recurrent_state(key_dim: int, value_size: int) -> Cache:
    """Declares the state matrices of linear attention. `value_size` is the width of all value heads together."""
    return Cache("recurrent state", CacheKind.STATE, Commit.REPLAY, Dtype.FLOAT.itemsize * key_dim * value_size)
