"""Refuses what cannot run, from the model's tensor table alone, and so before many gigabytes are downloaded."""

from luce.conf import detect
from luce.conf.detect.device import GIB, Device
from luce.conf.schema import Config
from luce.conf.schema.conflicts import Lacks, refuse_conflicts
from luce.conf.schema.hardware import Backend, HardwareConfig
from luce.engine.experts.slots import ExpertSlots
from luce.engine.startup.remedies import cpu_offer
from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.gguf.header import Header
from luce.models.gguf.quant_mix import is_experts
from luce.models.network import Network
from luce.models.ops.compressed_attention import StoreRows
from luce.models.ops.moe import Route

# About this share of a full GPU holds weights. The rest is for the caches, scratch memory and the driver.
LAYER_SHARE = 0.75


def require_device(hardware: HardwareConfig) -> Device:
    for device in detect.devices(hardware.backend):
        return device
    absent = f"hardware={hardware.name} needs a {hardware.backend.upper()} GPU, and none answers"
    raise LuceError(f"{absent}; run `luce check`, or use hardware=auto")


def has_experts(network: Network) -> bool:
    return any(network.find(Route))


def require_features(network: Network, config: Config) -> None:
    is_compressed = any(network.find(StoreRows))
    lacks = Lacks(
        experts=not has_experts(network),
        mtp=network.mtp is None,
        evictable_pages=is_compressed,
        compressed_attention=not is_compressed,
    )
    refuse_conflicts(config, lacks)


def require_room_for_weights(header: Header, config: Config, device: Device) -> None:
    experts = [tensor.nbytes for tensor in header.tensors.values() if is_experts(tensor)]
    on_disk = sum(table.nbytes for table in network_of(header).disk_tables)
    weights = header.nbytes - on_disk - (0 if config.experts.offload is False else sum(experts))
    if weights > device.total_bytes:
        sizes = f"its weights take {weights / GIB:.2f} GiB, and {device.name} has {device.total_bytes / GIB:.2f} GiB"
        offer = () if experts else cpu_offer(config, header.nbytes, 1 - LAYER_SHARE * device.total_bytes / weights)
        raise LuceError(f"the model does not fit: {sizes}; {', or '.join(['use a smaller model or quant', *offer])}")


def require_host_memory(config: Config, slots: ExpertSlots) -> None:
    """A plan takes `experts.host_gb` at its word, since it may be for another machine."""
    is_on_cpu = (config.experts.device or config.model.expert_device) == Backend.cpu
    if not (is_on_cpu and config.experts.host_gb):
        return
    free = detect.devices(Backend.cpu)[0].free_bytes
    if slots.peer_bytes > free:
        sizes = f"the CPU's experts take {slots.peer_bytes / 1e9:.1f} GB, and the host has {free / 1e9:.1f} GB free"
        raise LuceError(f"{sizes}; lower experts.host_gb or leave it out, so that more experts stay on disk")
