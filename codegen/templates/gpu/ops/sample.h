// The second op of sampling: top-k, top-p, min-p and the Gumbel-max sample, as common/sampling.h defines them.
//
// Nothing is sorted. Each filter raises a threshold on the logits. Once few candidates are left, as after top-k's first
// bound, they are compacted into shared memory and ranked by counting. A larger set takes a radix select.
// Both sum integers, so the result does not depend on the order of the atomics.
//
// Layout: logits come in segments of 256, with the maximum of each (logits.h). Only the segments whose maximum reaches
// the threshold are read again, which with top-k is about k of them.
// Work: a block takes one output. Its warps take turns at the live segments, and its threads at the compacted list.
#pragma once
#include "gpu/tiles/logits.h"

template <class Spec>
struct Sample {
    using Sum = unsigned long long;

    // Ranking by counting is quadratic, and with this many candidates it is still faster than the radix select.
    static constexpr int MAX_LISTED = 512;
    // The first bound of top-k comes from the maxima of this many groups of segments.
    static constexpr int GROUPS = 128;

    struct List {
        float logits[MAX_LISTED];
        int token_ids[MAX_LISTED];
    };

    struct Shared {
        List lists[2];  // each compaction reads one, and writes the other
        float group_max[GROUPS], warp_maxima[32];
        Sum masses[MAX_LISTED], bins[256], coarse_bins[16], winner;
        uint32_t selected_key;
        int appended;
        float segment_max[Logits::SEGMENTS];
        int live[Logits::SEGMENTS];
    };

    static constexpr int THREADS = 32 * Spec::WARPS;
    static constexpr int SHARED_BYTES = sizeof(Shared);
    // The Gumbel noise spans less than this, so a token that is further below the maximum cannot win.
    static constexpr float NOISE_RANGE = 26.f;

    using Operands = typename Spec::Operands;

    static LUCE_INLINE int items(const Counts& bound) { return bound.outputs; }

    // The logits at or above `threshold`. They are in `list` if that is not null.
    // Otherwise `shared.live` lists the segments that have any. `count` is the length of either.
    struct Candidates {
        Shared& shared;
        const float* logits;
        int output;
        float threshold = -INFINITY;
        const List* list = nullptr;
        int count = 0;

        DEVICE void raise_threshold(float to) {
            if (list && !(to > threshold)) return;
            threshold = fmaxf(threshold, to);
            if (!list) {
                count = count_appended([&] {
                    for (int segment = threadIdx.x; segment < Logits::SEGMENTS; segment += THREADS)
                        if (shared.segment_max[segment] >= threshold) shared.live[append()] = segment;
                });
                // So many segments are unlikely to fit, and the attempt would cost a pass over them.
                if (count > MAX_LISTED / 4) return;
            }
            List& compacted = shared.lists[list == shared.lists];
            const int listed = count_appended([&] {
                for_each([&](int token_id, float logit) {
                    if (int i = append(); i < MAX_LISTED) compacted.logits[i] = logit, compacted.token_ids[i] = token_id;
                });
            });
            if (listed <= MAX_LISTED) list = &compacted, count = listed;
        }

        template <class Visit>
        DEVICE void for_each(Visit visit) const {
            if (!list) return for_each_in_segments(visit);
            for (int i = threadIdx.x; i < count; i += THREADS)
                if (list->logits[i] >= threshold) visit(list->token_ids[i], list->logits[i]);
        }

        template <class Visit>
        DEVICE void for_each_in_segments(Visit visit) const {
            for (int n = warp_index(); n < count; n += Spec::WARPS) {
                Float8 values = Logits::load(logits, output, shared.live[n]);
                UNROLL for (int i = 0; i < 8; i++)
                    if (values[i] >= threshold) visit(shared.live[n] * SEGMENT + 8 * lane_index() + i, values[i]);
            }
        }

    private:
        DEVICE int append() const { return atomicAdd(&shared.appended, 1); }

        // Returns how often the block called append() in fill().
        template <class Fill>
        DEVICE int count_appended(Fill fill) const {
            __syncthreads();
            if (threadIdx.x == 0) shared.appended = 0;
            __syncthreads();
            fill();
            __syncthreads();
            return shared.appended;
        }
    };

    // Returns the highest of the logits at which the weights, summed from the top, reach `needed`.
    // If they never do, it returns -inf. The logits are in shared memory, and weight(i) is that of logits[i].
    template <class Total, class Weight>
    static DEVICE float counting_select(Shared& shared, const float* logits, int count, Weight weight, Total needed) {
        __syncthreads();
        if (threadIdx.x == 0) shared.selected_key = to_sort_key(-INFINITY);
        __syncthreads();
        for (int first = 32 * warp_index(); first < count; first += THREADS) {
            const float logit = logits[min(first + lane_index(), count - 1)];
            Total at_or_above = 0;
            _Pragma("unroll 8") for (int i = 0; i < count; i++) at_or_above += logits[i] >= logit ? weight(i) : 0;
            const float selected = warp_max(at_or_above >= needed ? logit : -INFINITY);
            if (lane_index() == 0) atomicMax(&shared.selected_key, to_sort_key(selected));
        }
        __syncthreads();
        return from_sort_key(shared.selected_key);
    }

    static DEVICE float kth_highest(Shared& shared, const float* logits, int count, int k) {
        return counting_select(shared, logits, count, [](int) { return 1; }, k);
    }

    // A weighted radix select, eight bits at a time. It returns the highest logit at which the weights, summed from
    // the top, reach needed(total weight). If they never do, it returns -inf.
    // for_each(add) must call add(logit, weight) for this thread's share of the candidates.
    template <class ForEach, class Needed>
    static DEVICE float radix_select(Shared& shared, ForEach for_each, Needed needed) {
        uint32_t prefix = 0;
        Sum remaining = 0;
        for (int shift = 24; shift >= 0; shift -= 8) {
            __syncthreads();
            for (int i = threadIdx.x; i < 256; i += THREADS) shared.bins[i] = 0;
            if (threadIdx.x < 16) shared.coarse_bins[threadIdx.x] = 0;
            __syncthreads();
            // The leading digits are mostly equal, so a thread sums a run of equal digits before it issues an atomic.
            uint32_t digit = 0;
            Sum run = 0;
            auto flush = [&] {
                if (run) atomicAdd(&shared.bins[digit], run), atomicAdd(&shared.coarse_bins[digit / 16], run);
                run = 0;
            };
            for_each([&](float logit, Sum weight) {
                uint32_t key = to_sort_key(logit) >> shift;
                if (key >> 8 != prefix) return;
                if ((key & 255) != digit) flush();
                digit = key & 255;
                run += weight;
            });
            flush();
            __syncthreads();
            if (shift == 24) {
                Sum total = 0;
                UNROLL for (int i = 0; i < 16; i++) total += shared.coarse_bins[i];
                remaining = needed(total);
                if (remaining > total) return -INFINITY;
            }
            int coarse = find_bin(shared.coarse_bins, remaining);
            prefix = prefix << 8 | (16 * coarse + find_bin(shared.bins + 16 * coarse, remaining));
        }
        return from_sort_key(prefix);
    }

    // Scans 16 bins from the top, and returns the one in which `remaining` runs out.
    // The bins above that one are subtracted from `remaining`.
    static DEVICE int find_bin(const Sum* bins, Sum& remaining) {
        int bin = 15;
        UNROLL for (int i = 15; i > 0; i--) {
            Sum weight = bins[i];
            if (bin == i && weight < remaining) remaining -= weight, bin--;
        }
        return bin;
    }

    // The k-th highest of the maxima of any disjoint sets is a lower bound on the k-th highest logit.
    static DEVICE float top_k_bound(Shared& shared, int k) {
        if (k > GROUPS / 2) {
            auto maxima = [&](auto add) {
                for (int segment = threadIdx.x; segment < Logits::SEGMENTS; segment += THREADS)
                    add(shared.segment_max[segment], 1);
            };
            return radix_select(shared, maxima, [&](Sum) { return Sum(k); });
        }
        // The groups are strided, because the most probable tokens tend to have low ids.
        for (int group = threadIdx.x; group < GROUPS; group += THREADS) {
            float max_logit = -INFINITY;
            UNROLL for (int first = 0; first < Logits::SEGMENTS; first += GROUPS)
                if (first + group < Logits::SEGMENTS) max_logit = fmaxf(max_logit, shared.segment_max[first + group]);
            shared.group_max[group] = max_logit;
        }
        return kth_highest(shared, shared.group_max, GROUPS, k);
    }

    static DEVICE float top_k_threshold(const Candidates& candidates, int k) {
        if (candidates.list) return kth_highest(candidates.shared, candidates.list->logits, candidates.count, k);
        auto ones = [&](auto add) { candidates.for_each_in_segments([&](int, float logit) { add(logit, 1); }); };
        return radix_select(candidates.shared, ones, [&](Sum) { return Sum(k); });
    }

    static DEVICE float top_p_threshold(const Candidates& candidates, const luce_sampler& sampler, float max_logit) {
        Shared& shared = candidates.shared;
        auto mass_of = [&](float logit) { return probability_mass(logit, max_logit, sampler.temperature); };
        auto needed = [&](Sum total) { return maximum<Sum>(1, nucleus_mass(total, sampler.top_p)); };
        if (!candidates.list) {
            auto masses = [&](auto add) {
                candidates.for_each_in_segments([&](int, float logit) { add(logit, mass_of(logit)); });
            };
            return radix_select(shared, masses, needed);
        }
        const float* logits = candidates.list->logits;
        for (int i = threadIdx.x; i < candidates.count; i += THREADS) shared.masses[i] = mass_of(logits[i]);
        __syncthreads();
        Sum total = 0;
        _Pragma("unroll 8") for (int i = 0; i < candidates.count; i++) total += shared.masses[i];
        return counting_select(shared, logits, candidates.count, [&](int i) { return shared.masses[i]; }, needed(total));
    }

    // Applies top-k and top-p, and returns the threshold that also applies min-p.
    static DEVICE float filter(Candidates& candidates, const luce_sampler& sampler, float max_logit) {
        float threshold = max_logit - NOISE_RANGE * sampler.temperature;
        if (sampler.top_k > 0) {
            candidates.raise_threshold(fmaxf(threshold, top_k_bound(candidates.shared, sampler.top_k)));
            threshold = top_k_threshold(candidates, sampler.top_k);
        }
        if (sampler.top_p < 1) {
            candidates.raise_threshold(threshold);
            threshold = top_p_threshold(candidates, sampler, max_logit);
        }
        return fmaxf(threshold, max_logit + sampler.temperature * logf(sampler.min_p));
    }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int output, Wait wait) {
        if (output >= pass.counts().outputs) return wait();
        const luce_token& token = pass.tokens[pass.outputs[output]];
        const luce_sampler sampler = pass.sequences[token.sequence].sampler;
        const int position = token.position;
        Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
        wait();

        float max_logit = -INFINITY;
        for (int segment = threadIdx.x; segment < Logits::SEGMENTS; segment += THREADS)
            max_logit = fmaxf(max_logit, shared.segment_max[segment] =
                                             operands.logits.segment_max[output * Logits::SEGMENTS + segment]);
        max_logit = warp_max(max_logit);
        if (lane_index() == 0) shared.warp_maxima[warp_index()] = max_logit;
        if (threadIdx.x == 0) shared.winner = 0;
        __syncthreads();
        for (int warp = 0; warp < Spec::WARPS; warp++) max_logit = fmaxf(max_logit, shared.warp_maxima[warp]);

        Candidates candidates = {shared,
                                 Logits::needs_processing(sampler) ? operands.logits.processed : operands.logits.raw,
                                 output};
        bool greedy = sampler.temperature <= 0;
        candidates.raise_threshold(greedy ? max_logit : filter(candidates, sampler, max_logit));

        // An argmax on (sort key, reversed token id).
        // The lowest id wins a tie, and no candidate at all gives the last id.
        Sum winner = 0;
        candidates.for_each([&](int token_id, float logit) {
            float noisy = greedy ? logit : gumbel_perturbed(logit, max_logit, sampler, position, token_id);
            Sum entry = Sum(to_sort_key(noisy)) << 32 | uint32_t(VOCAB - 1 - token_id);
            if (token_id < VOCAB && entry > winner) winner = entry;
        });
        // A 64-bit atomic in shared memory is a compare-and-swap loop, so only one lane of a warp issues it.
        UNROLL for (int mask = 1; mask < 32; mask *= 2) winner = maximum<Sum>(winner, shuffle_xor_64(winner, mask));
        if (winner && lane_index() == 0) atomicMax(&shared.winner, winner);
        __syncthreads();
        if (threadIdx.x == 0) pass.sampled[output] = VOCAB - 1 - int(uint32_t(shared.winner));
    }
};
