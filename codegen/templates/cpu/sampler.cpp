// The CPU's sampler. A task is one output. Each filter raises a threshold on the logits, and nothing is fully sorted.
#include "cpu/sampler.h"

#include <cmath>
#include <functional>

#include "common/sampling.h"
#include "cpu/vector.h"

namespace {

// Applies bias, penalties and the mask to a copy in `buffer`. If none of them applies, it returns `logits` itself.
const float* process_logits(const luce_batch& batch, int token, const float* logits, float* buffer) {
    const luce_sequence& sequence = batch.sequences[batch.tokens[token].sequence];
    const luce_sampler& sampler = sequence.sampler;
    int path[LUCE_MAX_TREE_TOKENS], depth = 0;
    if (sequence.log_offset >= 0)
        for (const luce_token* node = batch.tokens + token; node->parent >= 0;
             node = batch.tokens + sequence.first_token + node->parent)
            path[depth++] = node->id;
    const uint32_t* mask = mask_of(batch.masks, sequence, batch.tokens[token]);
    if (depth == 0 && sampler.adjustment_count == 0 && !mask) return logits;
    memcpy(buffer, logits, VOCAB * sizeof(float));
    auto apply = [&](int token_id, int occurrences, float bias) {
        buffer[token_id] =
            apply_adjustments(logits[token_id], occurrences + std::count(path, path + depth, token_id), bias, sampler);
    };
    for (int i = 0; i < depth; i++) apply(path[i], 0, 0);
    for (int i = 0; i < sampler.adjustment_count; i++) {
        const luce_logit_adjustment& adjustment = batch.adjustments[sampler.first_adjustment + i];
        apply(adjustment.token_id, adjustment.occurrences, adjustment.bias);
    }
    for (int token_id = 0; mask && token_id < VOCAB; token_id++)
        if (!(mask[token_id / 32] >> token_id % 32 & 1)) buffer[token_id] = MASKED_LOGIT;
    return buffer;
}

// Calls visit(token id) for each score at or above `threshold`, which visit may raise.
// A vectorized maximum skips most segments.
template <class Visit>
void for_each_above(const float* scores, const float& threshold, Visit visit) {
    constexpr int SEGMENT = 64;
    for (int first = 0; first < VOCAB; first += SEGMENT) {
        if (first + SEGMENT <= VOCAB) {
            Floats max_score = splat(-INFINITY);
            UNROLL for (int i = 0; i < SEGMENT; i += LANES)
                max_score = max(load<Floats>(scores + first + i), max_score);
            if (max_of(max_score) < threshold) continue;
        }
        for (int token_id = first; token_id < std::min(VOCAB, first + SEGMENT); token_id++)
            if (scores[token_id] >= threshold) visit(token_id);
    }
}

int argmax(const float* scores) {
    int best = 0;
    float threshold = -INFINITY;
    for_each_above(scores, threshold, [&](int token_id) {
        if (scores[token_id] > threshold) best = token_id, threshold = scores[token_id];
    });
    return best;
}

float top_k_threshold(const float* scores, int k, float* buffer) {
    float threshold = -INFINITY;
    int count = 0;
    auto prune = [&] {
        std::nth_element(buffer, buffer + k - 1, buffer + count, std::greater<float>());
        threshold = buffer[k - 1];
        count = k;
    };
    for_each_above(scores, threshold, [&](int token_id) {
        buffer[count++] = scores[token_id];
        if (count == 2 * k + 64) prune();
    });
    if (count >= k) prune();
    return threshold;
}

// A quickselect: halves the candidates at their median until it finds the score at which the mass reaches top_p.
float top_p_threshold(const float* scores, float threshold, float best, const luce_sampler& sampler, float* buffer) {
    auto mass_of = [&](const float* from, const float* to) {
        uint64_t sum = 0;
        for (; from < to; from++) sum += probability_mass(*from, best, sampler.temperature);
        return sum;
    };
    float *first = buffer, *last = buffer;
    for_each_above(scores, threshold, [&](int token_id) { *last++ = scores[token_id]; });
    uint64_t wanted = nucleus_mass(mass_of(first, last), sampler.top_p);
    for (uint64_t above = 0; last - first > 1;) {
        float* middle = first + (last - first) / 2;
        std::nth_element(first, middle, last, std::greater<float>());
        uint64_t with_upper = above + mass_of(first, middle);
        if (with_upper >= wanted) last = middle;
        else first = middle, above = with_upper;
    }
    return first < last ? *first : threshold;
}

// An upper bound on gumbel() that needs no logarithm: the noise is below -log(uniform), and the uniform's leading zeros
// bound that.
float gumbel_bound(uint64_t seed, int position, int token_id) {
    uint64_t uniform = 2 * uint64_t(noise_bits(seed, position, token_id)) + 1;  // in units of 2^-33
    return 0.7f * (__builtin_clzll(uniform) - 30);
}

int sample_token(const float* scores, const luce_sampler& sampler, int position, float* buffer) {
    int sampled = argmax(scores);
    float best = scores[sampled], temperature = sampler.temperature;
    if (!(temperature > 0) || !std::isfinite(best)) return sampled;
    // gumbel() spans less than 26, and probability_mass() reaches zero well within that range.
    float threshold = best - 26 * temperature;
    if (sampler.top_k > 0 && sampler.top_k < VOCAB)
        threshold = std::max(threshold, top_k_threshold(scores, sampler.top_k, buffer));
    if (sampler.top_p < 1) threshold = top_p_threshold(scores, threshold, best, sampler, buffer);
    if (sampler.min_p > 0) threshold = std::max(threshold, best + temperature * logf(sampler.min_p));
    float max_score = -INFINITY;
    // Few tokens have enough noise to beat the most probable one, so only those pay for the exact noise.
    const float to_beat = gumbel(sampler.seed, position, sampled);
    for_each_above(scores, threshold, [&](int token_id) {
        if ((scores[token_id] - best) / temperature + gumbel_bound(sampler.seed, position, token_id) < to_beat) return;
        float noisy = gumbel_perturbed(scores[token_id], best, sampler, position, token_id);
        if (noisy > max_score) sampled = token_id, max_score = noisy;
    });
    return sampled;
}

}  // namespace

void sample(const Pass& pass, const float* logits, int32_t* sampled) {
    float* buffers = pass.workspace.reserve<float>(size_t(2) * VOCAB * pass.pool.threads());
    pass.pool.run(pass.batch.output_count, [&](int output, int thread) {
        int token = pass.batch.outputs[output];
        float* buffer = buffers + size_t(2) * VOCAB * thread;
        const float* scores = process_logits(pass.batch, token, logits + size_t(output) * VOCAB, buffer);
        sampled[output] =
            sample_token(scores, pass.sequence_of(token).sampler, pass.batch.tokens[token].position, buffer + VOCAB);
    });
}
