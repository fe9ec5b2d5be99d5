"""Describes a plan in a manifest."""

from collections import defaultdict
from collections.abc import Sequence

from luce.codegen.manifest import KernelEntry, Limits, Manifest, Sizes, TensorEntry
from luce.codegen.plan import KV, PAGE_TOKENS, SCRATCH, STATE, Call, Kernel, Placement, Plan
from luce.codegen.program import ACCEPT, DRAFTER, HOST, ngram_input
from luce.conf.schema import Config
from luce.models.network import Network
from luce.models.ops.attention import Rope
from luce.models.ops.engram import NgramEmbed


def manifest_of(plan: Plan, network: Network, config: Config) -> Manifest:
    decoder = {
        "vocab": network.vocab,
        "trained_context": network.trained_context,
        "mrope": any(rope.config.sections for rope in network.find(Rope)),
        "bidirectional_images": network.has_bidirectional_images,
        "ngram_inputs": tuple(name for name in map(ngram_input, network.find(NgramEmbed)) if name in plan.exports),
    }
    return describe_plan(plan, config).model_copy(update=decoder)


def describe_plan(plan: Plan, config: Config) -> Manifest:
    """Leaves out what only a decoder has. In any other build, every token's id is 0."""
    sizes, batch = plan.region_bytes, config.batch
    group_bytes = {name: sizes[region] for name, region in plan.weight_regions.items()}
    indices = {placement.tensor: index for index, placement in enumerate(plan.placements)}
    return Manifest(
        backend=config.hardware.backend,
        arch=config.hardware.arch,
        vocab=1,
        trained_context=0,
        limits=Limits(
            tokens=batch.tokens, outputs=batch.outputs, tree_tokens=batch.tree_tokens, page_tokens=PAGE_TOKENS
        ),
        sizes=Sizes(
            weights=sum(nbytes for name, nbytes in group_bytes.items() if name not in (DRAFTER, HOST)),
            drafter=group_bytes.get(DRAFTER, 0),
            scratch=sizes[SCRATCH],
            kv_page=sizes[KV],
            state_slot=sizes[STATE],
            host_weights=group_bytes.get(HOST, 0),
            slot_pages=plan.slot_layout.pages,
        ),
        stages=tuple(plan.stages),
        weight_groups=tuple(group_bytes),
        tensors=tuple(map(_tensor_entry, plan.placements)),
        kernels=_kernel_entries(plan),
        exports={name: export.width for name, export in plan.exports.items()},
        expert_layers=tuple(tuple(indices[tensor] for tensor in layer) for layer in plan.offloaded_layers),
        speculates=bool(plan.stages[ACCEPT]),
        layers=len(plan.layer_cuts) - 1,
    )


def _tensor_entry(placement: Placement) -> TensorEntry:
    tensor = placement.tensor
    return TensorEntry(
        name=tensor.name,
        shape=tensor.shape,
        type=tensor.type.name,
        group=placement.buffer.region.name,
        expert_bytes=placement.expert_bytes,
    )


def _kernel_entries(plan: Plan) -> tuple[KernelEntry, ...]:
    resident_bytes = {placement.buffer: placement.resident_bytes for placement in plan.placements}

    def weights_of(call: Call) -> int:
        if call.parts:
            return sum(map(weights_of, call.parts))
        return int(call.weights_read * sum(resident_bytes.get(each.whole, 0) for each in call.pointers if each))

    # A kernel that a fusion replaces in some passes counts the calls of a pass in which it runs.
    def calls_of(kernel: Kernel) -> list[Call]:
        calls = by_kernel[kernel.index]
        tokens = max(call.tokens.stop - 1 if call.tokens else 1 for call in calls) if calls else 1
        return [call for call in calls if call.serves(tokens)]

    by_kernel: dict[int, list[Call]] = defaultdict(list)
    for call in plan.forward_calls:
        by_kernel[call.kernel.index].append(call)
    return tuple(
        KernelEntry(
            name=kernel.name,
            summary=str(kernel.spec),
            calls=len(calls_of(kernel)),
            weight_bytes=sum(map(weights_of, calls_of(kernel))),
            decode_bytes=sum(weights_of(call) for call in by_kernel[kernel.index] if call.serves(1)),
        )
        for kernel in plan.kernels
    )


def merged_manifest(parts: Sequence[Manifest], split_layers: Sequence[int]) -> Manifest:
    """Describes a split model as a whole. Its sizes are sums; its device, stages and exports are the last part's."""
    main = parts[-1]
    kernels = [
        kernel.model_copy(update={"name": f"{kernel.name} (part {number})"})
        for number, part in enumerate(parts, 1)
        for kernel in part.kernels
    ]
    # A flag holds for the model if it holds for any part.
    flags = {name: any(getattr(part, name) for part in parts) for name, value in main if isinstance(value, bool)}
    return main.model_copy(
        update={
            **flags,
            "sizes": Sizes(**{name: sum(getattr(part.sizes, name) for part in parts) for name in Sizes.model_fields}),
            "tensors": tuple({tensor.name: tensor for part in parts for tensor in part.tensors}.values()),
            "kernels": tuple(kernels),
            "expert_layers": (),
            "parts": tuple(parts),
            "split_layers": tuple(split_layers),
        }
    )
