// Flash-decoding's reduction: merges attention's KV splits (split_kv.h), weighted by their LSEs.
// An attention sink is one more split, whose LSE is the sink and whose output is zero.
// The kernel then undoes a quantized cache's Hadamard rotation, applies the gate, and quantizes for the next GEMM.
//
// Work: a warp takes one segment (segment_op.h), and a lane takes eight values of one head.
#pragma once
#include "gpu/tiles/kv_cache.h"
#include "gpu/tiles/segment_op.h"
#include "gpu/tiles/split_kv.h"

template <class Spec>
struct AttentionMergeSegment {
    using Heads = typename Spec::Heads;
    using Gate = typename Spec::Gate;
    using Partial = SplitKv<typename Spec::KvSplit>;
    static constexpr int DIM = KvCache<Heads>::VALUE_DIM;
    static constexpr int WIDTH = Heads::HEADS * DIM, COUNT = ceil_div(WIDTH, SEGMENT);
    // The loads of this many slots are in flight together. With more than 17, a thread would run out of registers.
    static constexpr int MAX_SLOTS = Spec::KvSplit::SPLITS + Spec::KvSplit::EXACT_TREES;
    static constexpr int MAX_BATCH = ceil_div(MAX_SLOTS, ceil_div(MAX_SLOTS, 17));

    using Operands = typename Spec::Operands;

    int token, column, used;
    float log2_sink;

    template <int BATCH>
    DEVICE Float8 merge(const Partial& splits, size_t first, int dim) const {
        Float8 sum = {};
        float max_lse = Spec::HAS_SINKS ? log2_sink : -1e30f, total = Spec::HAS_SINKS ? 1.f : 0.f;
        for (int start = 0; start < used; start += BATCH) {
            Pack<uint32_t, 4> partial_out[BATCH];
            float lse[BATCH], new_max = max_lse;
            UNROLL for (int n = 0; n < BATCH; n++) {
                size_t partial = first + min(start + n, used - 1);
                partial_out[n] = Pack<uint32_t, 4>::load(splits.partial_out + partial * DIM + dim);
                lse[n] = splits.lse[partial];
                new_max = fmaxf(new_max, lse[n]);
            }
            float rescale = exp2f(max_lse - new_max);
            max_lse = new_max;
            total *= rescale;
            UNROLL for (int i = 0; i < 8; i++) sum[i] *= rescale;
            UNROLL for (int n = 0; n < BATCH; n++) {
                float weight = start + n < used ? exp2f(lse[n] - new_max) : 0.f;
                total += weight;
                UNROLL for (int i = 0; i < 8; i++)
                    sum[i] = fmaf(weight, unpack_fp16(partial_out[n][i / 2], i % 2), sum[i]);
            }
        }
        UNROLL for (int i = 0; i < 8; i++) sum[i] = __fdividef(sum[i], total);
        return sum;
    }

    DEVICE void prefetch(const Pass& pass, const Operands& operands, int of_token, int segment) {
        token = of_token;
        column = segment * SEGMENT + 8 * lane_index();
        used = Partial::used_slots(pass.bound, pass.sequences[pass.tokens[token].sequence], pass.tokens[token]);
        if constexpr (Spec::HAS_SINKS) log2_sink = operands.sinks[min(column, WIDTH - 1) / DIM] * 1.44269504089f;
    }

    DEVICE Float8 compute(const Pass& pass, const Operands& operands) const {
        int head = column / DIM;
        int dim = column % DIM;
        Float8 out = {};
        [[maybe_unused]] Float8 gate = {};
        if (column < WIDTH) {
            if constexpr (Gate::ELEMENTWISE)
                gate = operands.x.template load<8>(pass, token, Gate::OFFSET + head * Gate::STRIDE + dim);
            if constexpr (Gate::PER_HEAD)
                gate[0] = operands.x.template load<1>(pass, token, Gate::OFFSET + head * Gate::STRIDE)[0];
            size_t first = size_t(token * Heads::HEADS + head) * Partial::slots(pass.bound);
            // A prefill has few slots, and many tokens to hide the loads' latency.
            if (Partial::is_small(pass.bound) || used > 4) out = merge<MAX_BATCH>(operands.splits, first, dim);
            else out = merge<2>(operands.splits, first, dim);
        }
        KvCache<Heads>::Values::inverse_hadamard(out.data, dim);
        if constexpr (Gate::ELEMENTWISE) {
            UNROLL for (int i = 0; i < 8; i++) out[i] *= sigmoid(gate[i]);
        }
        if constexpr (Gate::PER_HEAD) {
            UNROLL for (int i = 0; i < 8; i++) out[i] *= softplus(gate[0]);
        }
        if (Spec::WRITES_FP32 && column < WIDTH) out.store(operands.out_fp32 + size_t(token) * WIDTH + column);
        return out;
    }
};

template <class Spec>
using AttentionMerge = SegmentOp<Spec, AttentionMergeSegment<Spec>>;
