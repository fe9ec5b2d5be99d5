// Merges the KV splits of DeepSeek V4's attention with its sinks, as attention_merge.h does.
// It then undoes the queries' RoPE on the result, and quantizes that for the next GEMM.
#pragma once
#include "common/attended_keys.h"
#include "gpu/ops/attention_merge.h"
#include "gpu/tiles/row_chunks.h"

template <class Spec>
struct CompressedAttentionMergeSegment : AttentionMergeSegment<Spec> {
    using Base = AttentionMergeSegment<Spec>;
    using Base::column, Base::DIM, Base::token, Base::WIDTH;
    using Partial = typename Base::Partial;

    ChunkRotation<typename Spec::Rotary, DIM> rotation;

    DEVICE void prefetch(const Pass& pass, const typename Spec::Operands& operands, int of_token, int segment) {
        token = of_token;
        column = segment * SEGMENT + 8 * lane_index();
        const TokenPath path(pass, token);
        const int tiles = ceil_div(AttendedKeys<typename Spec::Keys>(path).count, Partial::TILE_TOKENS);
        this->used = min(tiles, Partial::max_splits(pass.bound));
        this->log2_sink = operands.sinks[min(column, WIDTH - 1) / DIM] * 1.44269504089f;
        rotation.set(column % DIM, -path.position());
    }

    DEVICE Float8 compute(const Pass& pass, const typename Spec::Operands& operands) const {
        if (!is_within<WIDTH>(column)) return {};
        const size_t first = size_t(token * Spec::Heads::HEADS + column / DIM) * Partial::slots(pass.bound);
        Float8 out = Partial::slots(pass.bound) > 1
                         ? this->template merge<Base::MAX_BATCH>(operands.splits, first, column % DIM)
                         : this->template merge<1>(operands.splits, first, column % DIM);
        rotation.apply(out);
        if constexpr (Spec::WRITES_FP32) out.store(operands.out_fp32 + size_t(token) * WIDTH + column);
        return out;
    }
};

template <class Spec>
using CompressedAttentionMerge = SegmentOp<Spec, CompressedAttentionMergeSegment<Spec>>;
