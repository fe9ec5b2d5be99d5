"""The entry point of an encoder's code generation. As for a decoder, planning alone gives the sizes."""

from luce.codegen.cpu import encoder as cpu
from luce.codegen.cpu.project import cpu_project
from luce.codegen.encoder.lowering import lower_encoder
from luce.codegen.gpu import encoder as gpu
from luce.codegen.gpu.project import gpu_project
from luce.codegen.manifest import Manifest
from luce.codegen.plan import Plan
from luce.codegen.planning import describe_plan
from luce.codegen.project import Project
from luce.conf.schema import BatchConfig, Config
from luce.conf.schema.hardware import Backend
from luce.models.vision.network import VisionNetwork

# A CPU's GEMM gains nothing by longer chunks, and shorter ones return to the scheduler sooner.
CPU_CHUNK_PATCHES = 256


def generate_encoder(network: VisionNetwork, config: Config) -> Project:
    """`config` describes the encoder's own device. On a GPU, the network's matrices must not be quantized."""
    config = _encoder_config(config)
    plan = _plan(network, config)
    manifest = describe_plan(plan, config)
    if config.hardware.backend is Backend.cpu:
        return cpu_project(plan, manifest, config)
    return gpu_project(plan, manifest, config, passes=())


def encoder_manifest(network: VisionNetwork, config: Config) -> tuple[Manifest, int]:
    """Returns the manifest, and the bytes of its largest weight group."""
    config = _encoder_config(config)
    plan = _plan(network, config)
    return describe_plan(plan, config), max(plan.region_bytes[region] for region in plan.weight_regions.values())


def _plan(network: VisionNetwork, config: Config) -> Plan:
    return lower_encoder(network, config, (cpu if config.hardware.backend is Backend.cpu else gpu).native_calls)


def _encoder_config(config: Config) -> Config:
    """Keeps only the device's settings, so that another batch size or drafter does not make the encoder build again."""
    on_cpu = config.hardware.backend is Backend.cpu
    tokens = CPU_CHUNK_PATCHES if on_cpu else config.kernels.gpu.encoder.chunk_patches
    return Config(hardware=config.hardware, kernels=config.kernels, batch=BatchConfig(tokens, outputs=1, tree_tokens=1))
