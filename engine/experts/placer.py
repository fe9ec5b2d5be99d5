"""The placement policy of expert offload: it counts each expert's uses, and promotes the most used to the device.

Most device slots go to the experts with the highest long-run counts.
The other slots are a cache of the experts that the last few intervals have used.
"""

from collections.abc import Callable
from time import monotonic

import numpy as np
from numpy.typing import NDArray

from luce.conf.schema.experts import ExpertsConfig
from luce.engine.experts.offload import ExpertOffload, Location

Counts = NDArray[np.int64]

# An expert's recent uses are multiplied by this after each interval.
DECAY = 0.75
# A swap costs about as much as this many uses of an expert that is not on the device.
SWAP_COST = 2
# All counts are halved when one reaches this, so that a new workload can come to outweigh the old.
MAX_USES = 2**20
SAVE_SECONDS = 30


class Placer:
    """`counts` are the long-run counts to start from, and `write` saves them."""

    def __init__(
        self, offload: ExpertOffload, settings: ExpertsConfig, counts: Counts, write: Callable[[Counts], None]
    ) -> None:
        self._offload, self._settings, self._write = offload, settings, write
        self._counts, self._recent = counts, np.zeros(len(counts))
        self._last_uses = offload.uses()
        self._passes = 0
        self._saved_at = monotonic()
        offload.priority = counts / MAX_USES

    def before_pass(self) -> None:
        if self._settings.is_placement_fixed:
            return
        if self._passes >= self._settings.interval:
            self._update_counts()
            self._update_priorities()
            self._swap_experts()
            if monotonic() - self._saved_at > SAVE_SECONDS:
                self.save()
        self._passes += 1

    def save(self) -> None:
        self._update_counts()
        self._saved_at = monotonic()
        if self._settings.save_counts and not self._settings.is_placement_fixed and self._counts.any():
            self._write(self._counts)

    def _update_counts(self) -> None:
        if not self._passes:
            return
        before, self._last_uses = self._last_uses, self._offload.uses()
        # A pass reads an expert once for all its tokens. Without this cap, one prefill would outweigh any decoding.
        uses = np.minimum(self._last_uses - before, self._passes)
        self._passes = 0
        self._recent = DECAY * self._recent + uses
        self._counts += uses
        if self._counts.max() >= MAX_USES:
            self._counts //= 2

    def _update_priorities(self) -> None:
        """Recent use gives the priority, and the long-run count breaks ties. The long-run favourites outrank all."""
        offload = self._offload
        offload.priority = self._recent + self._counts / MAX_USES
        bonus = self._recent.max() + 2 * SWAP_COST
        for group in offload.groups.values():
            on_device = offload.location[group] == Location.DEVICE
            # Among equal counts, the experts that are on the device stay there.
            best_first = group[np.lexsort((~on_device, -self._counts[group]))]
            long_run_slots = round((1 - self._settings.cache) * on_device.sum())
            offload.priority[best_first[:long_run_slots]] += bonus

    def _swap_experts(self) -> None:
        offload, priority, max_swaps = self._offload, self._offload.priority, self._settings.moves
        swaps = []
        for group in offload.groups.values():
            worst_first = group[np.argsort(priority[group])]
            on_device = offload.location[worst_first] == Location.DEVICE
            pairs = zip(worst_first[~on_device][::-1], worst_first[on_device][:max_swaps], strict=False)
            swaps += [(priority[promoted] - priority[demoted], promoted, demoted) for promoted, demoted in pairs]
        for gain, promoted, demoted in sorted(swaps, reverse=True)[:max_swaps]:
            if gain > SWAP_COST:
                offload.swap(promoted, demoted)
