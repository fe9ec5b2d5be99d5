// The arithmetic of sampling, which the back ends share so that they sample the same tokens from the same logits.
//
// Sampling uses the Gumbel-max trick, which needs no sort and no prefix sum. Among the tokens that pass the filters,
// the one with the highest logit / temperature + gumbel() wins. Each filter is a threshold on the logit:
//
//   top-k   keeps logits at or above the k-th highest
//   top-p   then keeps logits at or above the highest one at which their mass reaches top_p of what top-k kept
//   min-p   keeps logits within temperature * log(min_p) of the highest
#pragma once
#include "common/luce.h"
#include "common/portable.h"
#include "model.h"

LUCE_INLINE float apply_adjustments(float logit, int occurrences, float bias, const luce_sampler& sampler) {
    if (occurrences > 0) logit = logit > 0 ? logit / sampler.repetition_penalty : logit * sampler.repetition_penalty;
    int generated = occurrences & (LUCE_IN_PROMPT - 1);
    if (generated > 0) logit -= sampler.presence_penalty + generated * sampler.frequency_penalty;
    return logit + bias;
}

// The logit of a token that a mask forbids. It stays finite when divided by the lowest temperature.
constexpr float MASKED_LOGIT = -1e30f;

// Returns the token mask of an output, or null if it has none.
LUCE_INLINE const uint32_t* mask_of(const uint32_t* masks, const luce_sequence& sequence, const luce_token& token) {
    int first = sequence.sampler.first_mask;
    return first < 0 ? nullptr : masks + (first + (sequence.log_offset >= 0 ? token.node : 0)) * MASK_WORDS;
}

// The probability relative to the most probable token's. It is in fixed point, so a sum does not depend on its order.
LUCE_INLINE uint64_t probability_mass(float logit, float max_logit, float temperature) {
    return uint64_t(expf((logit - max_logit) / temperature) * 4294967296.f);
}

// The minimum mass that top-p keeps.
LUCE_INLINE uint64_t nucleus_mass(uint64_t total, float top_p) { return uint64_t(ceil(double(top_p) * double(total))); }

LUCE_INLINE uint64_t splitmix64(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

// Counter-based noise, keyed by position and not by a count of samples, so speculation and batching cannot change it.
LUCE_INLINE uint32_t noise_bits(uint64_t seed, int position, int token_id) {
    return splitmix64(splitmix64(seed + 0x9e3779b97f4a7c15) ^ (uint64_t(position) << 32 | uint32_t(token_id))) >> 32;
}

LUCE_INLINE float gumbel(uint64_t seed, int position, int token_id) {
    // Floats are densest near zero, so that end is used for the tail, in which an improbable token wins.
    float uniform = fminf((float(noise_bits(seed, position, token_id)) + 0.5f) / 4294967296.f, 0.99999994f);
    return -logf(-log1pf(-uniform));
}

LUCE_INLINE float gumbel_perturbed(float logit, float max_logit, const luce_sampler& sampler, int position,
                                   int token_id) {
    return (logit - max_logit) / sampler.temperature + gumbel(sampler.seed, position, token_id);
}
