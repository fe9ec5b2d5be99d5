// A task is one output. Each filter only raises a floor on the score, and nothing is sorted.
#include "cpu/sampler.h"

#include <cmath>
#include <functional>

#include "common/sampling.h"
#include "cpu/vector.h"

namespace {

// Returns the scores: the logits themselves if nothing changes them, or else a copy in `room`.
const float* adjust(const luce_batch& batch, int row, const float* logits, float* room) {
    const luce_sequence& sequence = batch.sequences[batch.rows[row].sequence];
    const luce_sampler& sampler = sequence.sampler;
    int path[LUCE_MAX_TREE_ROWS], depth = 0;
    if (sequence.log_row >= 0)
        for (const luce_row* node = batch.rows + row; node->parent >= 0;
             node = batch.rows + sequence.first_row + node->parent)
            path[depth++] = node->token;
    const uint32_t* mask = mask_of(batch.masks, sequence, batch.rows[row]);
    if (depth == 0 && sampler.adjustments == 0 && !mask) return logits;
    memcpy(room, logits, VOCAB * sizeof(float));
    auto apply = [&](int token, int seen, float bias) {
        room[token] = adjusted(logits[token], seen + std::count(path, path + depth, token), bias, sampler);
    };
    for (int i = 0; i < depth; i++) apply(path[i], 0, 0);
    for (int i = 0; i < sampler.adjustments; i++) {
        const luce_adjustment& adjustment = batch.adjustments[sampler.first_adjustment + i];
        apply(adjustment.token, adjustment.seen, adjustment.bias);
    }
    for (int token = 0; mask && token < VOCAB; token++)
        if (!(mask[token / 32] >> token % 32 & 1)) room[token] = FORBIDDEN;
    return room;
}

// Calls visit(token) for each score at or above `floor`, which it may raise. Most stretches are passed over whole.
template <class Visit>
void each_above(const float* scores, const float& floor, Visit visit) {
    constexpr int STRETCH = 64;
    for (int first = 0; first < VOCAB; first += STRETCH) {
        if (first + STRETCH <= VOCAB) {
            Floats highest = splat(-INFINITY);
            UNROLL for (int i = 0; i < STRETCH; i += LANES) highest = max(load<Floats>(scores + first + i), highest);
            if (max_of(highest) < floor) continue;
        }
        for (int token = first; token < std::min(VOCAB, first + STRETCH); token++)
            if (scores[token] >= floor) visit(token);
    }
}

int best_token(const float* scores) {
    int best = 0;
    float floor = -INFINITY;
    each_above(scores, floor, [&](int token) {
        if (scores[token] > floor) best = token, floor = scores[token];
    });
    return best;
}

float top_k_floor(const float* scores, int k, float* room) {
    float floor = -INFINITY;
    int count = 0;
    auto prune = [&] {
        std::nth_element(room, room + k - 1, room + count, std::greater<float>());
        floor = room[k - 1];
        count = k;
    };
    each_above(scores, floor, [&](int token) {
        room[count++] = scores[token];
        if (count == 2 * k + 64) prune();
    });
    if (count >= k) prune();
    return floor;
}

// Halves the candidates about their median until one is left: the score at which the mass from the top reaches top_p.
float top_p_floor(const float* scores, float floor, float best, const luce_sampler& sampler, float* room) {
    auto mass_of = [&](const float* from, const float* to) {
        uint64_t sum = 0;
        for (; from < to; from++) sum += mass(*from, best, sampler.temperature);
        return sum;
    };
    float *first = room, *last = room;
    each_above(scores, floor, [&](int token) { *last++ = scores[token]; });
    uint64_t wanted = nucleus(mass_of(first, last), sampler.top_p);
    for (uint64_t above = 0; last - first > 1;) {
        float* middle = first + (last - first) / 2;
        std::nth_element(first, middle, last, std::greater<float>());
        uint64_t with_upper = above + mass_of(first, middle);
        if (with_upper >= wanted) last = middle;
        else first = middle, above = with_upper;
    }
    return first < last ? *first : floor;
}

int draw(const float* scores, const luce_sampler& sampler, int position, float* room) {
    int drawn = best_token(scores);
    float best = scores[drawn], temperature = sampler.temperature;
    if (!(temperature > 0) || !std::isfinite(best)) return drawn;
    // gumbel() spans less than 26, and mass() is zero well before that.
    float floor = best - 26 * temperature;
    if (sampler.top_k > 0 && sampler.top_k < VOCAB) floor = std::max(floor, top_k_floor(scores, sampler.top_k, room));
    if (sampler.top_p < 1) floor = top_p_floor(scores, floor, best, sampler, room);
    if (sampler.min_p > 0) floor = std::max(floor, best + temperature * logf(sampler.min_p));
    float highest = -INFINITY;
    each_above(scores, floor, [&](int token) {
        float noisy = perturbed(scores[token], best, sampler, position, token);
        if (noisy > highest) drawn = token, highest = noisy;
    });
    return drawn;
}

}  // namespace

void sample(const Pass& pass, const float* logits, int32_t* tokens) {
    float* rooms = pass.workspace.reserve<float>(size_t(2) * VOCAB * pass.pool.threads());
    pass.pool.run(pass.batch.output_count, [&](int output, int thread) {
        int row = pass.batch.outputs[output];
        float* room = rooms + size_t(2) * VOCAB * thread;
        const float* scores = adjust(pass.batch, row, logits + size_t(output) * VOCAB, room);
        tokens[output] = draw(scores, pass.sequence_of(row).sampler, pass.batch.rows[row].position, room + VOCAB);
    });
}
