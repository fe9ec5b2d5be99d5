"""KVFlash replaces the KV cache manager."""

from luce.optimizations.interface import Optimization
from luce.optimizations.kvflash.decode import open_kv_manager

OPTIMIZATION = Optimization(open_kv_manager=open_kv_manager)
