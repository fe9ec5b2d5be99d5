// The second op of sampling: a block draws the token of one output, as common/sampling.h defines it.
//
// Every filter raises a floor under the scores, and only spans that reach the floor are read again: with top-k, about
// k of them. Top-k and top-p find their floors by radix selection on integer sums, so no order of threads can matter.
#pragma once
#include "gpu/tiles/scores.h"

template <class Spec>
struct Draw {
    using Sum = unsigned long long;

    struct Shared {
        Sum bins[256], coarse_bins[16], winner;
        float tops[Scores::SPANS], warp_tops[32];
        int live[Scores::SPANS], live_count;
    };

    static constexpr int THREADS = 32 * Spec::WARPS, SHARED_BYTES = sizeof(Shared);
    // The noise spans less than this, so a token further below the best cannot win.
    static constexpr float REACH = 26.f;

    struct Operands {
        Scores scores;
    };

    static LUCE_INLINE int items(const Counts& bound) { return bound.outputs; }

    struct Candidates {
        Shared& shared;
        const float* scores;
        int output;
        float floor;

        DEVICE void raise_floor(float to) {
            floor = fmaxf(floor, to);
            __syncthreads();
            if (threadIdx.x == 0) shared.live_count = 0;
            __syncthreads();
            for (int span = threadIdx.x; span < Scores::SPANS; span += THREADS)
                if (shared.tops[span] >= floor) shared.live[atomicAdd(&shared.live_count, 1)] = span;
            __syncthreads();
        }

        template <class Visit>
        DEVICE void each(Visit visit) const {
            for (int n = warp_index(); n < shared.live_count; n += Spec::WARPS) {
                Eight values = Scores::load(scores, output, shared.live[n]);
                UNROLL for (int i = 0; i < 8; i++)
                    if (values[i] >= floor) visit(shared.live[n] * SPAN + 8 * lane_index() + i, values[i]);
            }
        }
    };

    // The highest score at which the weights from the top reach needed(their total), or -inf if they never do.
    // each(add) calls add(score, weight) for this thread's share of the candidates.
    template <class Each, class Needed>
    static DEVICE float select(Shared& shared, Each each, Needed needed) {
        uint32_t found = 0;
        Sum left = 0;
        for (int shift = 24; shift >= 0; shift -= 8) {
            __syncthreads();
            for (int i = threadIdx.x; i < 256; i += THREADS) shared.bins[i] = 0;
            if (threadIdx.x < 16) shared.coarse_bins[threadIdx.x] = 0;
            __syncthreads();
            // The leading digits are mostly equal: a thread adds up a run of them before it touches the bins.
            uint32_t digit = 0;
            Sum run = 0;
            auto flush = [&] {
                if (run) atomicAdd(&shared.bins[digit], run), atomicAdd(&shared.coarse_bins[digit / 16], run);
                run = 0;
            };
            each([&](float score, Sum weight) {
                uint32_t key = key_of(score) >> shift;
                if (key >> 8 != found) return;
                if ((key & 255) != digit) flush();
                digit = key & 255, run += weight;
            });
            flush();
            __syncthreads();
            if (shift == 24) {
                Sum total = 0;
                UNROLL for (int i = 0; i < 16; i++) total += shared.coarse_bins[i];
                left = needed(total);
                if (left > total) return -INFINITY;
            }
            int coarse = descend(shared.coarse_bins, left);
            found = found << 8 | (16 * coarse + descend(shared.bins + 16 * coarse, left));
        }
        return score_of(found);
    }

    // The one of 16 bins, going down, in which `left` runs out. Takes the bins above it from `left`.
    static DEVICE int descend(const Sum* bins, Sum& left) {
        int bin = 15;
        UNROLL for (int i = 15; i > 0; i--) {
            Sum weight = bins[i];
            if (bin == i && weight < left) left -= weight, bin--;
        }
        return bin;
    }

    static DEVICE void filter(Candidates& candidates, const luce_sampler& sampler, float best) {
        Shared& shared = candidates.shared;
        auto k = [&](Sum) { return Sum(sampler.top_k); };
        float floor = best - REACH * sampler.temperature;
        if (sampler.top_k > 0) {
            // k spans reach the k-th highest of their tops, so the k-th highest score does too.
            auto tops = [&](auto add) {
                for (int span = threadIdx.x; span < Scores::SPANS; span += THREADS) add(shared.tops[span], 1);
            };
            candidates.raise_floor(fmaxf(floor, select(shared, tops, k)));
            floor = select(shared, [&](auto add) { candidates.each([&](int, float score) { add(score, 1); }); }, k);
        }
        if (sampler.top_p < 1) {
            candidates.raise_floor(floor);
            auto masses = [&](auto add) { candidates.each([&](int, float score) { add(score, mass(score, best, sampler.temperature)); }); };
            floor = select(shared, masses, [&](Sum total) { return Sum(nucleus(total, sampler.top_p)); });
        }
        candidates.raise_floor(fmaxf(floor, best + sampler.temperature * logf(sampler.min_p)));
    }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int output, Wait wait) {
        if (output >= pass.counts().outputs) return wait();
        const luce_row& row = pass.rows[pass.outputs[output]];
        const luce_sampler sampler = pass.sequences[row.sequence].sampler;
        const int position = row.position;
        Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
        wait();

        float best = -INFINITY;
        for (int span = threadIdx.x; span < Scores::SPANS; span += THREADS)
            best = fmaxf(best, shared.tops[span] = operands.scores.span_tops[output * Scores::SPANS + span]);
        best = warp_max(best);
        if (lane_index() == 0) shared.warp_tops[warp_index()] = best;
        if (threadIdx.x == 0) shared.winner = 0;
        __syncthreads();
        for (int warp = 0; warp < Spec::WARPS; warp++) best = fmaxf(best, shared.warp_tops[warp]);

        Candidates candidates = {shared, Scores::adjusts(sampler) ? operands.scores.adjusted : operands.scores.logits, output, -INFINITY};
        bool greedy = sampler.temperature <= 0;
        if (greedy) candidates.raise_floor(best);
        else filter(candidates, sampler, best);

        // The token goes below the key, reversed, so that the lowest of equals wins and "none" reads as the last one.
        Sum winner = 0;
        candidates.each([&](int token, float score) {
            float noisy = greedy ? score : perturbed(score, best, sampler, position, token);
            Sum entry = Sum(key_of(noisy)) << 32 | uint32_t(VOCAB - 1 - token);
            if (token < VOCAB && entry > winner) winner = entry;
        });
        if (winner) atomicMax(&shared.winner, winner);
        __syncthreads();
        if (threadIdx.x == 0) pass.tokens[output] = VOCAB - 1 - int(uint32_t(shared.winner));
    }
};
