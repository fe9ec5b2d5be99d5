"""Views, concatenation and gathering. A fused view always points into a buffer, never into another view."""

from collections.abc import Sequence

from luce.codegen.fusion.context import Fusion
from luce.codegen.portable import Portable
from luce.codegen.program import GatherOutputs, LinkValue
from luce.models.graph import Value
from luce.models.ops.columns import Concat, View

# Tuned kernels load this many columns at a time, and have no loop for a remainder.
COLUMN_ALIGNMENT = 32


def view_or_concat(op: Value, fusion: Fusion) -> Value | None:
    if isinstance(op, View):
        return view(fusion[op.x], op.offset, op.size, op.groups, op.stride)
    if isinstance(op, LinkValue):
        return fusion[op.x]
    if isinstance(op, Concat):
        return copy_side_by_side([fusion[part] for part in parts_of(op)])
    return None


def gather_outputs(op: Value, fusion: Fusion) -> Value | None:
    if not isinstance(op, GatherOutputs):
        return None
    return Portable("gather_outputs", {"width": op.width}, {"x": fusion[op.x]}, op.width, gathers_outputs=True)


def view(x: Value, offset: int, size: int, groups: int = 1, stride: int = 0) -> Value:
    if groups == 1 or stride == size:
        size, groups, stride = groups * size, 1, 0
    if size == x.width:
        return x
    if isinstance(x, View) and x.groups == 1:
        return View(x.x, x.offset + offset, size, groups, stride)
    return View(dense(x), offset, size, groups, stride)


def as_view(x: Value) -> View:
    return x if isinstance(x, View) else View(x, 0, x.width)


def dense(x: Value) -> Value:
    """Copies a view to a buffer of its own, for a kernel that reads whole buffers."""
    return copy_side_by_side([x]) if isinstance(x, View) else x


def in_runs_of(x: Value, size: int) -> Value:
    """Copies a view to a buffer of its own, unless each run of `size` of its columns is contiguous and aligned."""
    if isinstance(x, View) and (x.size % size or any(n % COLUMN_ALIGNMENT for n in (x.offset, x.stride, x.x.width))):
        return dense(x)
    return x


def in_one_buffer(parts: Sequence[Value]) -> list[View]:
    """Copies the parts to one buffer, for a kernel that reads all of its inputs through one operand."""
    joined = copy_side_by_side(parts)
    views, offset = [], 0
    for part in parts:
        views.append(View(joined, offset, part.width))
        offset += part.width
    return views


def copy_side_by_side(parts: Sequence[Value]) -> Value:
    """Each part has a copy of its own, so that it need not outlive the op that follows its producer."""
    width = sum(part.width for part in parts)
    joined, offset = None, 0
    for part in parts:
        constants = {"width": width, "offset": offset}
        joined = Portable("copy_columns", constants, {"x": part}, width, into=joined, warps=8)
        offset += part.width
    assert joined
    return joined


def parts_of(x: Value) -> list[Value]:
    return [*parts_of(x.x), *parts_of(x.y)] if isinstance(x, Concat) else [x]
