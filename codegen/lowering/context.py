"""The state of lowering one stage: where each value lies, who reads it, and how many tokens it has."""

from collections.abc import Iterable, Mapping, Sequence

from luce.codegen.constants import InputLayout, Partials
from luce.codegen.fusion.columns import as_view
from luce.codegen.fusion.fused import AddRmsNorm, SecondResult
from luce.codegen.plan import KV, PAGE_TOKENS, SCRATCH, STATE, Buffer, Export, Interior, Plan, ceil_div
from luce.codegen.portable import Portable
from luce.conf.schema import Config
from luce.models.caches import Cache, CacheKind
from luce.models.graph import Dtype, Value, schedule, users_of
from luce.models.ops.columns import View


class StageContext:
    def __init__(
        self,
        plan: Plan,
        config: Config,
        roots: Iterable[Value],
        exports: Iterable[Value],
        inputs: Mapping[Value, Buffer],
        *,
        all_outputs: bool,
    ) -> None:
        self.plan, self.config = plan, config
        self.ops = schedule(roots)
        # The values that exist only for the tokens that need logits.
        self.on_outputs = _values_on_outputs(self.ops, all_outputs=all_outputs)
        if not all_outputs:  # They make up the head, which runs last.
            self.ops.sort(key=self.on_outputs.__contains__)
        self.users = users_of(self.ops)
        self.exported = frozenset(exports)
        # The dispatch table that each MoeRoute fills.
        self.dispatch_tables: dict[Value, Buffer] = {}
        self._all_outputs = all_outputs
        self._positions = {op: index for index, op in enumerate(self.ops)}
        self._buffers: dict[Value, Buffer] = dict(inputs)
        self._layouts: dict[Value, Partials] = {}
        self._persistent: dict[tuple[Value, str], Buffer] = {}

    def max_tokens(self, value: Value) -> int:
        batch = self.config.batch
        return batch.outputs if self._all_outputs or value in self.on_outputs else batch.tokens

    def buffer(self, value: Value) -> Buffer:
        return self._buffers[value.x if isinstance(value, View) else value]

    def optional_buffer(self, value: Value | None) -> Buffer | None:
        return self.buffer(value) if value else None

    def first_column(self, value: Value) -> Interior:
        """Points at the first column of a value that may be a view."""
        return Interior(self.buffer(value), value.dtype.itemsize * as_view(value).offset)

    def layout(self, value: Value) -> Partials:
        return self._layouts.get(value, Partials(value.width))

    def input_layout(self, value: Value) -> InputLayout:
        view = as_view(value)
        columns = {"width": view.width, "offset": view.offset, "group_size": view.size, "group_stride": view.stride}
        return InputLayout(**vars(self.layout(view.x)), **columns)

    def output(self, value: Value, label: str) -> Buffer:
        """Allocates the value's buffer, with `width` elements for each token."""
        nbytes = value.dtype.itemsize * self.max_tokens(value) * value.width
        return self.bind(value, self.plan.transient(label, nbytes))

    def bind(self, value: Value, buffer: Buffer, layout: Partials | None = None) -> Buffer:
        self._buffers[value] = buffer
        if layout:
            self._layouts[value] = layout
        return buffer

    def second_result(self, op: Value) -> Value | None:
        """Returns the op's second result, if anything reads it."""
        return next((user for user in self.users[op] if isinstance(user, SecondResult)), None)

    def residual_output(self, op: AddRmsNorm, *, in_place: bool = True) -> Buffer | None:
        """Allocates the norm's second result, if anything reads it. In place, it overwrites an x that is dead."""
        residual = self.second_result(op)
        if residual is None:
            return None
        is_dense = in_place and self.layout(op.x) == Partials(op.x.width)
        if is_dense and self._last_reader(op.x) is op and op.x not in self.exported and self.buffer(op.x).transient:
            return self.bind(residual, self.buffer(op.x))
        return self.output(residual, "residual")

    def readers(self, value: Value) -> list[Value]:
        """Lists the ops that read the value's buffer directly, and the views into it."""
        return [user for user in self.users[value] if not isinstance(user, SecondResult)]

    def caches(self, op: Value) -> list[Buffer]:
        return [self.cache(op, cache) for cache in op.caches(self.config.kv.types)]

    def cache(self, op: Value, cache: Cache) -> Buffer:
        """Returns the memory of a declared cache: its part of every KV page, or of every state slot."""
        region = KV if cache.kind is CacheKind.PAGED else STATE
        if cache.kind is CacheKind.STATE:
            entries = 1
        else:
            tokens = (self.ring_pages(cache) or 1) * PAGE_TOKENS
            entries = cache.ring_entries or ceil_div(tokens, cache.tokens_per_entry)
        if cache.shared:
            return self.plan.named(region, cache.name, entries * cache.entry_bytes)
        if (op, cache.name) not in self._persistent:
            self._persistent[op, cache.name] = self.plan.allocate(region, cache.name, entries * cache.entry_bytes)
        return self._persistent[op, cache.name]

    def ring_pages(self, cache: Cache) -> int:
        """A ring buffer holds its window and one batch, wherever they start in a page (templates/common/pages.h)."""
        if cache.kind is not CacheKind.RING:
            return 0
        return ceil_div(cache.window + self.config.batch.tokens, PAGE_TOKENS) + 1

    def tree_log(self, op: Value, token_bytes: int, name: str = "tree log") -> Buffer:
        """Returns the buffer in which verification logs what the op's commit replays."""
        if (op, name) not in self._persistent:
            nbytes = self.config.batch.tree_tokens * token_bytes
            self._persistent[op, name] = self.plan.allocate(SCRATCH, name, nbytes)
        return self._persistent[op, name]

    def export(self, value: Value, memory: str) -> Export:
        """Moves the value's buffer into the memory of this name, where no other op overwrites it."""
        buffer, layout = self.buffer(value), self.layout(value)
        assert layout.split_k == 1
        if buffer.transient:
            buffer.transient, buffer.alias_of = False, self.plan.export_memory(memory, buffer.nbytes)
            buffer.region = buffer.alias_of.region
        words = value.dtype.itemsize // Dtype.FLOAT.itemsize  # The host reads 32-bit words, and a route has two.
        return Export(buffer, words * value.width, words * layout.stride, self.max_tokens(value))

    def prewritten(self, value: Value) -> Export:
        """Lets the host write rows of the value's own buffer before the body, which takes no further memory."""
        buffer = self.buffer(value)
        buffer.is_prewritten = True
        return Export(buffer, value.width, value.width, self.max_tokens(value))

    def _last_reader(self, value: Value) -> Value:
        users = self.users[value]
        through_views = [reader for user in users if isinstance(user, View) for reader in self.users[user]]
        return max([*users, *through_views], key=self._positions.__getitem__)


def _values_on_outputs(ops: Sequence[Value], *, all_outputs: bool) -> set[Value]:
    found: set[Value] = set()
    for op in ops:
        inputs = [value in found for value in op.inputs.values()]
        gathers = isinstance(op, AddRmsNorm | Portable) and op.gathers_outputs
        if gathers or (inputs and all(inputs)):
            found.add(op)
        elif any(inputs) and not all_outputs:
            raise TypeError(f"{op} mixes values of all tokens with values of only the outputs")
    return found
