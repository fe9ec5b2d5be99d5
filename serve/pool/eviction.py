"""Decides which models fit a device together, and which are evicted to make room for another."""

from collections.abc import Collection, Sequence

from luce.serve.pool.served import ModelState, ServedModel


def fit_together(models: Collection[ServedModel], device: str, device_bytes: float, max_loaded: int | None) -> bool:
    """A model alone on the device always counts as fitting, since start-up has checked that."""
    present = [plans for model in models if (plans := model.planned_by_device.get(device))]
    if len(present) <= 1:
        return True
    plans = [plan for own in present for plan in own]
    needed = sum(plan.total for plan in plans) + max(plan.headroom for plan in plans)
    return needed <= device_bytes and len(present) <= (max_loaded or len(present))


def device_capacity(models: Collection[ServedModel], device: str) -> float:
    """Returns the bytes that the models of one device share. Each was planned while the device was empty."""
    shares = (model.planned_by_device.get(device, ()) for model in models)
    return max(sum(plan.capacity or float("inf") for plan in plans) for plans in shares)


def choose_victims(wanted: ServedModel, others: Sequence[ServedModel], max_loaded: int | None) -> list[ServedModel]:
    """Returns the models that must be unloaded before `wanted` fits each of its devices.

    Models that are being unloaded anyway go first, then the idle ones in LRU order, and then the busy ones.
    """
    capacities = {device: device_capacity([wanted, *others], device) for device in wanted.planned_by_device}

    def eviction_order(model: ServedModel) -> tuple[bool, bool, float]:
        is_leaving = model.state is ModelState.UNLOADING or model.is_unload_requested
        return not is_leaving, bool(model.leases) or model.state is ModelState.LOADING, model.last_used

    kept, victims = [wanted], []
    # Keeping models in the reverse order also spares a small one whose eviction would not have been enough.
    for model in sorted((model for model in others if model.holds_memory), key=eviction_order, reverse=True):
        if all(fit_together([*kept, model], device, nbytes, max_loaded) for device, nbytes in capacities.items()):
            kept.append(model)
        else:
            victims.append(model)
    return victims
