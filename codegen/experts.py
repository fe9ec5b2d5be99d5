"""The ops on either side of the experts' products, which are the same for every back end."""

from dataclasses import dataclass

from luce.codegen.program import Portable, Scratch
from luce.models.ops import Mix, Route


@dataclass(frozen=True)
class Lists:
    """The shape of a Routing (templates/common/routing.h), whose jobs have `short` or `tall` rows."""

    experts: int
    used: int
    short: int
    tall: int

    @property
    def counts(self) -> int:
        return self.experts + 2

    def scratch(self, rows: int) -> Scratch:
        jobs = self.experts + rows * self.used // self.short
        return Scratch("experts' lists", 4 * (self.counts + 4 * jobs + self.experts * rows))


def unroute(lists: Lists, rows: int) -> Portable:
    return Portable("unroute", {"counts": lists.counts}, others=(lists.scratch(rows),))


def route(op: Route, lists: Lists, rows: int, tally: Scratch | None) -> Portable:
    constants = {name: getattr(op, name) for name in ("first", "sigmoid", "sharpness", "factor", "gates_shared")}
    constants |= {"lists": lists, "biased": op.bias is not None}
    others = (lists.scratch(rows), op.bias, op.expert_factors, tally)
    return Portable("route", constants, op.out, {"x": op.x}, others, 1, 4 * (2 * op.experts + op.used))


def mix(op: Mix, lists: Lists, rows: int) -> Portable:
    constants = {"width": op.out.width, "used": lists.used, "counts": lists.counts}
    norms = {"normed": op.shared_norm is not None, "eps": op.eps}
    reads = {"x": op.x, "routes": op.routes, "beside": op.shared}
    others = (lists.scratch(rows), op.shared_norm, op.routed_norm)
    return Portable("mix", constants | norms, op.out, reads, others, warps=32 if op.shared_norm else 8)
