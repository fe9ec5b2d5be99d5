// The first op of sampling: applies logit bias, penalties and the token mask, and finds each segment's maximum.
//
// Layout: see logits.h.
// Work: a block takes WARP_SEGMENTS segments of one output for each of its warps. It first scatters the sequence's
// sparse list of adjustments into a dense table in shared memory, for those token ids.
#pragma once
#include "gpu/tiles/logits.h"

template <class Spec>
struct LogitsProcessor {
    static constexpr int BLOCK_SEGMENTS = Spec::WARPS * Spec::WARP_SEGMENTS;
    static constexpr int BLOCK_IDS = BLOCK_SEGMENTS * SEGMENT;
    static constexpr int BLOCKS = ceil_div(Logits::SEGMENTS, BLOCK_SEGMENTS);
    static constexpr int THREADS = 32 * Spec::WARPS;
    static constexpr int SHARED_BYTES = 8 * BLOCK_IDS;

    using Operands = typename Spec::Operands;

    struct Adjustments {
        int occurrences[BLOCK_IDS];
        float bias[BLOCK_IDS];

        DEVICE void gather(const Pass& pass, const luce_token& token, const luce_sequence& sequence, int first_id) {
            UNROLL for (int first = 0; first < BLOCK_IDS; first += 4 * THREADS) {
                Pack<int, 4>{}.store(occurrences + first + 4 * threadIdx.x);
                Pack<float, 4>{}.store(bias + first + 4 * threadIdx.x);
            }
            __syncthreads();
            for (int i = threadIdx.x; i < sequence.sampler.adjustment_count; i += THREADS) {
                luce_logit_adjustment adjustment = pass.adjustments()[sequence.sampler.first_adjustment + i];
                unsigned local = adjustment.token_id - first_id;
                if (local < BLOCK_IDS)
                    atomicAdd(&occurrences[local], adjustment.occurrences), bias[local] = adjustment.bias;
            }
            // The penalties also count the tokens between the root and this node.
            for (int node = 1 + threadIdx.x; sequence.log_offset >= 0 && node <= token.node; node += THREADS) {
                unsigned local = pass.tokens[sequence.first_token + node].id - first_id;
                if (local < BLOCK_IDS && in_tree_mask(token, node)) atomicAdd(&occurrences[local], 1);
            }
            __syncthreads();
        }

        // Adjusts eight logits, of which the first has index `local` in the table. `allowed` has a bit for each.
        DEVICE void apply(Float8& logits, int local, uint32_t allowed, const luce_sampler& sampler) const {
            const auto counts = Pack<int, 8>::load(occurrences + local);
            const Float8 biases = Float8::load(bias + local);
            UNROLL for (int i = 0; i < 8; i++)
                logits[i] = allowed >> i & 1 ? apply_adjustments(logits[i], counts[i], biases[i], sampler) : MASKED_LOGIT;
        }
    };

    static LUCE_INLINE int items(const Counts& bound) { return bound.outputs * BLOCKS; }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        int output = item / BLOCKS;
        int first_segment = item % BLOCKS * BLOCK_SEGMENTS + warp_index() * Spec::WARP_SEGMENTS;
        if (output >= pass.counts().outputs) return wait();
        const luce_token& token = pass.tokens[pass.outputs[output]];
        const luce_sequence& sequence = pass.sequences[token.sequence];
        bool needs_processing = Logits::needs_processing(sequence.sampler);
        auto& adjustments = *reinterpret_cast<Adjustments*>(shared_memory());
        if (needs_processing) adjustments.gather(pass, token, sequence, item % BLOCKS * BLOCK_IDS);
        const luce_sampler sampler = sequence.sampler;
        const uint32_t* mask = mask_of(pass.masks(), sequence, token);
        wait();

        // All loads are issued before the first store, so that their latencies overlap.
        Float8 logits[Spec::WARP_SEGMENTS];
        UNROLL for (int s = 0; s < Spec::WARP_SEGMENTS; s++)
            logits[s] = Logits::load(operands.logits.raw, output, first_segment + s);
        UNROLL for (int s = 0; s < Spec::WARP_SEGMENTS; s++) {
            const int segment = first_segment + s, token_id = segment * SEGMENT + 8 * lane_index();
            if (needs_processing && token_id < VOCAB) {
                uint32_t allowed = mask ? mask[token_id / 32] >> token_id % 32 : ~0u;
                adjustments.apply(logits[s], token_id - item % BLOCKS * BLOCK_IDS, allowed, sampler);
                logits[s].store(operands.logits.processed + size_t(output) * LOGITS_STRIDE + token_id);
            }
            float max_logit = -INFINITY;
            UNROLL for (int i = 0; i < 8; i++) max_logit = fmaxf(max_logit, logits[s][i]);
            max_logit = warp_max(max_logit);
            if (lane_index() == 0 && segment < Logits::SEGMENTS)
                operands.logits.segment_max[output * Logits::SEGMENTS + segment] = max_logit;
        }
    }
};
