"""Decides which models fit a device together, and which are evicted to make room for another."""

from collections.abc import Collection, Sequence

from luce.serve.pool.served import ModelState, ServedModel


def fit_together(models: Collection[ServedModel], device_bytes: float, max_loaded: int | None) -> bool:
    """The models are on one device. A model alone always counts as fitting, since start-up has checked that."""
    if len(models) <= 1:
        return True
    needed = sum(model.planned.total for model in models) + max(model.planned.headroom for model in models)
    return needed <= device_bytes and len(models) <= (max_loaded or len(models))


def device_capacity(models: Collection[ServedModel]) -> float:
    """Returns the bytes that the models of one device share. Each was planned while the device was empty."""
    return max(model.planned.capacity or float("inf") for model in models)


def choose_victims(wanted: ServedModel, others: Sequence[ServedModel], max_loaded: int | None) -> list[ServedModel]:
    """Returns the models that must be unloaded before `wanted` fits. `others` are the rest of its device's models.

    Models that are being unloaded anyway go first, then the idle ones in LRU order, and then the busy ones.
    """
    capacity = device_capacity([wanted, *others])

    def eviction_order(model: ServedModel) -> tuple[bool, bool, float]:
        is_leaving = model.state is ModelState.UNLOADING or model.is_unload_requested
        return not is_leaving, bool(model.leases) or model.state is ModelState.LOADING, model.last_used

    kept, victims = [wanted], []
    # Keeping models in the reverse order also spares a small one whose eviction would not have been enough.
    for model in sorted((model for model in others if model.holds_memory), key=eviction_order, reverse=True):
        if fit_together([*kept, model], capacity, max_loaded):
            kept.append(model)
        else:
            victims.append(model)
    return victims
