"""Translates the placement of luce's layers and experts into llama.cpp's flags, so that both use the same devices."""

from collections import Counter

from luce.conf.schema import Config
from luce.conf.schema.hardware import Backend
from luce.conf.split import split_devices
from luce.engine.startup.memory import MemoryPlan
from luce.errors import LuceError
from luce.models.families import network_of
from luce.models.gguf.header import Header
from luce.models.network import Network
from luce.models.ops.moe import Route


def placement_flags(header: Header, config: Config, plan: MemoryPlan) -> list[str]:
    """`config` is resolved. There are no flags for a model that lies wholly on the CPU or on the first GPU."""
    if config.hardware.backend is Backend.cpu:
        return []
    return [*_layer_flags(header, config), *_expert_flags(network_of(header), config, plan)]


def _layer_flags(header: Header, config: Config) -> list[str]:
    on_gpu: Counter[int] = Counter()
    on_cpu = 0
    for device, layers in zip(split_devices(config), config.split.layers, strict=True):
        if device.backend is Backend.cpu:
            on_cpu += layers
        elif device.backend is config.hardware.backend:
            on_gpu[device.index] += layers
        else:
            raise LuceError("llama.cpp's timer takes the GPUs of one vendor; leave out bench.llama_cpp")
    flags = []
    if on_cpu:
        # llama.cpp also leaves the first layers on the CPU. It counts the LM head and any MTP block as layers.
        flags += ["-ngl", str(header.metadata[f"{header.architecture}.block_count"] + 1 - on_cpu)]
    if last := max(on_gpu, default=0):
        flags += ["-ts", ",".join(str(on_gpu[index]) for index in range(last + 1))]
    return flags


def _expert_flags(network: Network, config: Config, plan: MemoryPlan) -> list[str]:
    """luce places single experts and llama.cpp whole layers of them, so the two match in the share on the GPU."""
    slots = [own.expert_slots for own in plan.part_plans]
    if not (config.experts.offload and any(own.device for own in slots)):
        return []
    moe_layers = [
        (index, route)
        for index, layer in enumerate(network.layers)
        for sublayer in layer.sublayers
        for route in sublayer.find(Route)
    ]
    experts = len(moe_layers) * moe_layers[0][1].logits.width
    resident = sum(count for own in slots for count in own.device.values()) / experts
    on_cpu = round(len(moe_layers) * (1 - resident))
    # The flag counts dense layers too.
    return ["--n-cpu-moe", str(moe_layers[on_cpu - 1][0] + 1)] if on_cpu > 0 else []
