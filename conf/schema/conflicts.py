"""Lists the pairs of features that cannot be combined. A test checks that docs/configuration.md lists the same."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from luce.conf.schema.context import KvType
from luce.conf.schema.draft import DraftKind, Residency
from luce.conf.schema.hardware import Backend
from luce.errors import LuceError

if TYPE_CHECKING:
    from luce.conf.schema import Config


class Lacks(NamedTuple):
    """These are the parts that a model is known to lack. All are False until its tensor table has been read."""

    experts: bool = False
    mtp: bool = False
    # Pages that attention can do without. A compressed entry is found by its position, so all pages must be present.
    evictable_pages: bool = False
    compressed_attention: bool = False


class Conflict(NamedTuple):
    setting: str
    beside: str
    reason: str
    remedy: str
    holds: Callable[["Config", Lacks], object]


CONFLICTS = (
    Conflict(
        "megakernel.enabled=true",
        "the CPU",
        "the Megakernel is a GPU's kernel",
        "leave it out, or name a GPU with hardware=",
        lambda config, _: config.megakernel.enabled and config.hardware.backend is Backend.cpu,
    ),
    Conflict(
        "draft.device",
        "draft=mtp",
        "the block is a part of the model, and runs on its device",
        "leave out draft.device",
        lambda config, _: config.draft.device and config.draft.kind is DraftKind.mtp,
    ),
    Conflict(
        "draft.device",
        "draft=lookup",
        "a lookup runs on the host",
        "leave out draft.device",
        lambda config, _: config.draft.device and config.draft.kind is DraftKind.lookup,
    ),
    Conflict(
        "draft.residency=request",
        "draft=lookup",
        "a lookup has no weights to free",
        "set draft.residency=persistent",
        lambda config, _: config.draft.residency is Residency.request and config.draft.kind is DraftKind.lookup,
    ),
    Conflict(
        "ddtree.chain",
        "draft=lookup",
        "a lookup's tree grows by its matches alone",
        "set ddtree.chain=0",
        lambda config, _: config.ddtree.chain and config.draft.kind is DraftKind.lookup,
    ),
    Conflict(
        "draft=mtp",
        "a file with no whole MTP block",
        "that block is the drafter",
        "use a file that has one, such as model=unsloth/Qwen3.6-27B-MTP-GGUF, or another draft",
        lambda config, lacks: config.draft.kind is DraftKind.mtp and lacks.mtp,
    ),
    Conflict(
        "experts.device",
        "experts.offload=false",
        "it computes the experts that are offloaded",
        "leave out experts.offload",
        lambda config, _: config.experts.device and config.experts.offload is False,
    ),
    Conflict(
        "experts.device",
        "split.devices",
        "a model is split either by experts or by layers",
        "leave out one of them",
        lambda config, _: config.experts.device and config.split.devices,
    ),
    Conflict(
        "experts.offload=true",
        "a model without experts",
        "only experts can leave the device",
        "leave out experts.offload, experts.resident, experts.host_gb and experts.device",
        lambda config, lacks: config.experts.offload and lacks.experts,
    ),
    Conflict(
        "kvflash.pool",
        "DeepSeek V4 or V4.1",
        "its KV cache is already compressed, and attention needs every page of it",
        "leave out kvflash.pool",
        lambda config, lacks: config.kvflash.pool and lacks.evictable_pages,
    ),
    Conflict(
        "kv.type=fp8_fp4",
        "any model but DeepSeek V4 and V4.1",
        "only their caches were trained with that rounding",
        "choose another kv.type, such as q8_0",
        lambda config, lacks: KvType.fp8_fp4 in config.kv.types and lacks.compressed_attention,
    ),
    Conflict(
        "memory.pool_slots=true",
        "split.devices",
        "all devices number their KV pages alike",
        "leave out memory.pool_slots",
        lambda config, _: config.memory.pool_slots and len(config.split.devices) > 1,
    ),
)


def refuse_conflicts(config: "Config", lacks: Lacks) -> None:
    for each in CONFLICTS:
        if each.holds(config, lacks):
            raise LuceError(f"{each.setting} cannot be combined with {each.beside}: {each.reason}; {each.remedy}")
