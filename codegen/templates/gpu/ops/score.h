// The first op of sampling: applies bias, penalties and a mask, and finds each span's highest score (scores.h).
// A block takes one span for each of its warps, and gathers the adjustments of those tokens in shared memory.
#pragma once
#include "gpu/tiles/scores.h"

template <class Spec>
struct Score {
    static constexpr int TOKENS = Spec::WARPS * SPAN, BLOCKS = ceil_div(Scores::SPANS, Spec::WARPS);
    static constexpr int THREADS = 32 * Spec::WARPS, SHARED_BYTES = 8 * TOKENS;

    struct Operands {
        Scores scores;
    };

    struct Adjustments {
        int seen[TOKENS];
        float bias[TOKENS];

        DEVICE void gather(const Pass& pass, const luce_row& row, const luce_sequence& sequence, int first_token) {
            for (int i = threadIdx.x; i < TOKENS; i += THREADS) seen[i] = 0, bias[i] = 0;
            __syncthreads();
            for (int i = threadIdx.x; i < sequence.sampler.adjustments; i += THREADS) {
                luce_adjustment adjustment = pass.adjustments()[sequence.sampler.first_adjustment + i];
                unsigned at = adjustment.token - first_token;
                if (at < TOKENS) atomicAdd(&seen[at], adjustment.seen), bias[at] = adjustment.bias;
            }
            for (int node = 1 + threadIdx.x; sequence.log_row >= 0 && node <= row.node; node += THREADS) {
                unsigned at = pass.rows[sequence.first_row + node].token - first_token;
                if (at < TOKENS && in_lineage(row, node)) atomicAdd(&seen[at], 1);
            }
            __syncthreads();
        }
    };

    static LUCE_INLINE int items(const Counts& bound) { return bound.outputs * BLOCKS; }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        int output = item / BLOCKS, span = item % BLOCKS * Spec::WARPS + warp_index();
        if (output >= pass.counts().outputs) return wait();
        const luce_row& row = pass.rows[pass.outputs[output]];
        const luce_sequence& sequence = pass.sequences[row.sequence];
        bool adjusts = Scores::adjusts(sequence.sampler);
        auto& adjustments = *reinterpret_cast<Adjustments*>(shared_memory());
        if (adjusts) adjustments.gather(pass, row, sequence, item % BLOCKS * TOKENS);
        wait();
        if (span >= Scores::SPANS) return;

        Eight scores = Scores::load(operands.scores.logits, output, span);
        int token = span * SPAN + 8 * lane_index(), at = 8 * threadIdx.x;
        if (adjusts && token < VOCAB) {
            const uint32_t* mask = mask_of(pass.masks(), sequence, row);
            uint32_t allowed = mask ? mask[token / 32] >> token % 32 : ~0u;
            UNROLL for (int i = 0; i < 8; i++)
                scores[i] = allowed >> i & 1 ? adjusted(scores[i], adjustments.seen[at + i], adjustments.bias[at + i], sequence.sampler) : FORBIDDEN;
            scores.store(operands.scores.adjusted + size_t(output) * LOGITS_STRIDE + token);
        }
        float top = -INFINITY;
        UNROLL for (int i = 0; i < 8; i++) top = fmaxf(top, scores[i]);
        top = warp_max(top);
        if (lane_index() == 0) operands.scores.span_tops[output * Scores::SPANS + span] = top;
    }
};
