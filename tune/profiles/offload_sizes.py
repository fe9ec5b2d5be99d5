"""The memory sizes of expert offload. In the tuner and in a profile, a size is a maximum that free memory may lower."""

from math import ceil, floor

from luce.codegen.manifest import Manifest
from luce.conf import detect
from luce.conf.schema import Config
from luce.conf.schema.hardware import Backend
from luce.engine.experts.slots import all_experts, bytes_of, expert_sizes
from luce.engine.startup.checks import require_device
from luce.engine.startup.loading import usable_bytes
from luce.engine.startup.memory import MIN_AUTO_CONTEXT, MemoryPlan
from luce.models.network import Network
from luce.pipeline import plan_manifest, plan_memory
from luce.progress import notice
from luce.tune.profiles.values import Values, describe, value_of, with_values

RESIDENT, HOST_GB = SIZES = ("experts.resident", "experts.host_gb")
# Offloaded experts are in pinned memory, which cannot be paged out, so they get at most this share of what is free.
MAX_SHARE_OF_FREE = 0.9


def largest_sizes(manifest: Manifest, config: Config) -> dict[str, float]:
    """Returns the largest sizes on an idle machine, so they are the same in every run. The config's sizes cap them."""
    if not manifest.expert_layers:
        return {}
    whole = bytes_of(all_experts(manifest)) + sum(set(expert_sizes(manifest)))  # plus one spare slot of each size
    host = min(whole, MAX_SHARE_OF_FREE * detect.devices(Backend.cpu)[0].total_bytes)
    largest = {RESIDENT: _max_resident(manifest, config, None), HOST_GB: ceil(host / 1e8) / 10}
    limits = {RESIDENT: config.experts.resident, HOST_GB: config.experts.host_gb}
    return {key: largest[key] if limit is None else min(limit, largest[key]) for key, limit in limits.items()}


def lowered_sizes(manifest: Manifest, config: Config) -> Values:
    """Returns each size in the config that exceeds the memory that is free now, with the largest value that fits."""
    if not manifest.expert_layers:
        return {}
    device = usable_bytes(config, require_device(config.hardware))
    host = int(MAX_SHARE_OF_FREE * detect.devices(Backend.cpu)[0].free_bytes)
    if config.hardware.unified_memory:
        device = min(device, host)
    # A size that is already chosen takes precedence over the headroom, and over a long automatic context.
    auto_context = min(config.kv.auto_context, MIN_AUTO_CONTEXT)
    config = with_values(config, {"kv.auto_context": auto_context, "memory.headroom_gib": 0})
    lowered: Values = {}
    cache_bytes = plan_memory(manifest, config, device).expert_slots.cache_bytes
    if (config.experts.resident or 0) > (largest := _max_resident(manifest, config, device, cache_bytes)):
        lowered[RESIDENT] = largest
    plan = plan_memory(manifest, with_values(config, lowered), device)
    has_cpu_peer = manifest.peer is not None and manifest.peer.backend is Backend.cpu
    room = max(0, host - plan.total * config.hardware.unified_memory)
    if config.experts.host_gb and bytes_of(plan.expert_slots.host) + plan.expert_slots.peer_bytes * has_cpu_peer > room:
        lowered[HOST_GB] = floor(room / 1e7) / 100
    return lowered


def fit_sizes(network: Network, config: Config, keys: set[str]) -> None:
    """Lowers the sizes named in `keys` to what fits, in place, and tells the user."""
    if any(key in keys and value_of(config, key) for key in SIZES):
        lowered = lowered_sizes(plan_manifest(network, config), config)
        if lowered := {key: size for key, size in lowered.items() if key in keys}:
            wanted = describe({key: value_of(config, key) for key in lowered})
            notice(f"Too little memory is free for {wanted} beside the context, so using {describe(lowered)}.")
            config.experts = with_values(config, lowered).experts


def as_expert_slots(values: Values, plan: MemoryPlan) -> dict[str, object]:
    """Replaces each size with its slot counts, so that two sizes that hold the same experts compare equal."""
    slots = {RESIDENT: plan.expert_slots.device, HOST_GB: plan.expert_slots.host or plan.expert_slots.peer}
    return {key: slots[key] if key in SIZES and value is not None else value for key, value in values.items()}


def _max_resident(manifest: Manifest, config: Config, free_bytes: int | None, cache_bytes: int = 0) -> float:
    """Returns the largest resident share that keeps the context which the memory plan would choose by itself.

    `cache_bytes` is the expert cache, which depends on the host's free memory.
    """
    plan = plan_memory(manifest, with_values(config, {RESIDENT: None}), free_bytes)
    if plan.capacity is None:
        return 1.0
    share = (plan.capacity - plan.headroom - plan.total + plan.experts - cache_bytes) / bytes_of(all_experts(manifest))
    return min(1.0, max(0, floor(share * 1000)) / 1000)
