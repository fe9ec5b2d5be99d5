"""Decides the settings that a config leaves to the device's memory: expert offload, the KV type and the savings."""

import platform
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import NamedTuple

from luce.codegen.generate import can_keep_embedding_on_host
from luce.codegen.manifest import Manifest
from luce.conf.schema import Config
from luce.conf.schema.context import KvType
from luce.conf.schema.hardware import Backend
from luce.engine.startup.checks import has_experts, require_features
from luce.engine.startup.memory import MIN_AUTO_CONTEXT, MemoryPlan, wanted_context
from luce.models.network import Network
from luce.progress import notice_once

# From the most exact to the smallest.
KV_TYPES = (KvType.f16, KvType.q8_0, KvType.q4_0, KvType.tq3_0)
# The bytes of pinned memory that WSL2 is sure to grant.
WSL_PINNED = 2**29


class _Candidate(NamedTuple):
    config: Config
    plan: MemoryPlan
    # The context that was asked for, or the one that an unset `kv.context` aims at.
    wanted_context: int


@dataclass(frozen=True)
class MemoryResolver:
    """It never changes the given config. With `quiet` it gives no notice of what it decides."""

    network: Network
    plan_manifest: Callable[[Config], Manifest]
    plan_memory: Callable[[Manifest, Config], MemoryPlan]
    quiet: bool = False

    def resolve(self, config: Config) -> Config:
        """Returns a resolved copy. Expert offload and the savings are lossless, so they precede a smaller KV type."""
        require_features(self.network, config)
        resolved = deepcopy(config)
        resolved.experts.offload = self.offload(config)
        resolved.experts.device = _expert_device(resolved)
        return self.fit_kv_cache(resolved)

    def offload(self, config: Config) -> bool | None:
        """Returns `experts.offload`. Unset, it is true if the experts would not fit, or would leave a short context."""
        if config.experts.offload is not None or not has_experts(self.network):
            return config.experts.offload
        kv_type = config.kv.type or (KvType.f16 if config.kv.context else KvType.q8_0)
        plans = (self._plan(each) for each in self._savings(_with_kv_type(config, kv_type)))
        if any(not plan.problem and plan.context >= min(wanted, MIN_AUTO_CONTEXT) for _, plan, wanted in plans):
            return False
        self._notice("Not all of the experts fit the device beside the context, so some are offloaded.")
        return True

    def fit_kv_cache(self, config: Config) -> Config:
        """Sets `kv.type` and the savings to the first that reach the context, or else to those that come nearest."""
        nearest: _Candidate | None = None
        for kv_type in _kv_types(config):
            for each in self._savings(_with_kv_type(config, kv_type)):
                candidate = self._plan(each)
                if not candidate.plan.problem and candidate.plan.context >= candidate.wanted_context:
                    return self._announced(candidate, config)
                if not nearest or _reach(candidate.plan) > _reach(nearest.plan):
                    nearest = candidate
        assert nearest
        return self._announced(nearest, config)

    def with_savings(self, config: Config) -> Config:
        """Turns on the unset savings that apply."""
        memory = config.memory
        host_embedding = self._suits_the_host(config) if memory.host_embedding is None else memory.host_embedding
        pool_slots = memory.pool_slots is not False and len(config.split.devices) < 2
        return replace(config, memory=replace(memory, pool_slots=pool_slots, host_embedding=host_embedding))

    def _savings(self, config: Config) -> Iterator[Config]:
        """Yields the config without the unset savings, and then with them. Offloaded experts can use any room."""
        if not config.experts.offload:
            yield config
        yield self.with_savings(config)

    def _suits_the_host(self, config: Config) -> bool:
        """The plan must not count on pinned memory that WSL2 may refuse."""
        pinned = sum(table.nbytes for table in self.network.lookup_tables)
        may_be_refused = "microsoft" in platform.release().lower() and pinned > WSL_PINNED
        return can_keep_embedding_on_host(self.network, config) and not may_be_refused

    def _plan(self, config: Config) -> _Candidate:
        manifest = self.plan_manifest(config)
        wanted = config.kv.context or wanted_context(manifest, config)
        return _Candidate(config, self.plan_memory(manifest, config), wanted)

    def _announced(self, chosen: _Candidate, asked: Config) -> Config:
        config, plan, _ = chosen
        if plan.problem or config.kv.type in (asked.kv.type, KvType.f16):
            return config
        if asked.kv.context:
            self._notice(f"A context of {plan.context} tokens needs kv.type={config.kv.type}, which is lossy.")
        else:
            self._notice(
                f"The KV cache is in {config.kv.type}, which is nearly lossless, for a context of {plan.context:,} "
                "tokens. With kv.type=f16 it is exact, and shorter."
            )
        return config

    def _notice(self, text: str) -> None:
        if not self.quiet:
            notice_once(text)


def _expert_device(config: Config) -> str | None:
    """The model's default applies where one discrete GPU offloads experts."""
    is_discrete = config.hardware.backend is not Backend.cpu and not config.hardware.unified_memory
    takes_default = config.experts.offload and is_discrete and not config.split.devices
    return config.experts.device or (config.model.expert_device if takes_default else None)


def _kv_types(config: Config) -> tuple[KvType | None, ...]:
    """Only an explicit context may choose a type that is lossier than q8_0. None stands for f16."""
    if config.kv.type:
        return (config.kv.type,)
    return KV_TYPES if config.kv.context else (None, KvType.q8_0)


def _with_kv_type(config: Config, kv_type: KvType | None) -> Config:
    return replace(config, kv=replace(config.kv, type=kv_type))


def _reach(plan: MemoryPlan) -> tuple[int, int, int]:
    """Ranks plans that fall short: by the context that fits, then by the largest that could, then by their size."""
    return 0 if plan.problem else plan.context, plan.largest_context or 0, -plan.total
