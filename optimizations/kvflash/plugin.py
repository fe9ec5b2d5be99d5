"""KVFlash replaces the KV cache manager."""

from luce.optimizations.interface import Optimization
from luce.optimizations.kvflash.decode import check, open_kv_manager

OPTIMIZATION = Optimization(check=check, open_kv_manager=open_kv_manager)
