// What sampling works on: for each output, its scores in spans of 256 tokens, and the highest score of each span.
// Scores are the logits themselves unless the sequence has a bias, a penalty or a mask.
#pragma once
#include "common/sampling.h"
#include "gpu/tiles/inputs.h"

struct Scores {
    static constexpr int SPANS = ceil_div(VOCAB, SPAN);
    const float* logits;
    float *adjusted, *span_tops;

    static DEVICE bool penalises(const luce_sampler& sampler) {
        return sampler.presence_penalty != 0 || sampler.frequency_penalty != 0 || sampler.repetition_penalty != 1;
    }

    static DEVICE bool adjusts(const luce_sampler& sampler) { return sampler.adjustments > 0 || sampler.first_mask >= 0 || penalises(sampler); }

    // This lane's eight values of a span; those beyond the vocabulary can never be drawn.
    static DEVICE Eight load(const float* rows, int output, int span) {
        int token = span * SPAN + 8 * lane_index();
        Eight values = {};
        if (token < VOCAB) values = Eight::load(rows + size_t(output) * LOGITS_STRIDE + token);
        UNROLL for (int i = 0; i < 8; i++) values[i] = token + i < VOCAB ? values[i] : -INFINITY;
        return values;
    }
};
