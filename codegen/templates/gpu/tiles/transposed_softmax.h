// The online softmax of attention_transposed.h, whose scores are S^T: a row for each key, and a column for each query.
//
// A query's scores are spread over lanes and warps, which makes its running maximum costly to find. So the softmax is
// rescaled lazily, as in FlashAttention-4: a query keeps its reference maximum until a score exceeds it by MAX_EXCESS.
// That rule looks at one query alone, so a query's result does not depend on the others in its block.
#pragma once
#include "gpu/tiles/transposed_mma.h"

// Each warpgroup computes the probabilities of half of the queries, and needs nothing from the other to do so.
// With two BUFFERS, it may do so for one tile while the other warpgroup still uses those of the tile before.
template <class Spec, int QUERIES, int BUFFERS>
class TransposedSoftmax {
public:
    static constexpr int KEY_WARPS = warpgroup::WARPS, DIM_WARPS = Spec::Heads::HEAD_DIM / 32;
    static constexpr int SCORE_FRAGMENTS = QUERIES / 8 / (Spec::WARPS / KEY_WARPS);
    static constexpr int OUT_FRAGMENTS = QUERIES / 8 / (Spec::WARPS / DIM_WARPS);
    using Scores = float[SCORE_FRAGMENTS][4];

    // The part in shared memory.
    struct Shared {
        // For a tile that needs a mask, a bit for each key that a query sees.
        uint64_t visible_keys[QUERIES];
        // A score times its query's scale, less the reference, is the base-2 exponent of its probability.
        float scales[QUERIES], references[QUERIES];
        // Each warp's share of a reduction over the keys. The first row then gets a factor for each query's output.
        float reductions[BUFFERS][KEY_WARPS][QUERIES];
        // For each warpgroup, the last tile in which some score exceeded its reference.
        int exceeded_in[2][2];

        // A barrier must follow.
        DEVICE void reset() {
            if (threadIdx.x < QUERIES) references[threadIdx.x] = -1e30f;
            if (threadIdx.x < 4) exceeded_in[threadIdx.x / 2][threadIdx.x % 2] = -1;
        }
    };

    const int first_score_fragment, first_out_fragment;
    float out[2][OUT_FRAGMENTS][4] = {};

    DEVICE explicit TransposedSoftmax(Shared& shared)
        : first_score_fragment(warpgroup::index() * SCORE_FRAGMENTS),
          first_out_fragment(DIM_WARPS == KEY_WARPS ? first_score_fragment : 0),
          shared_(shared) {}

    static DEVICE int key_warp() { return warp_index() % KEY_WARPS; }

    DEVICE void mask(Scores& scores) const {
        UNROLL for (int f = 0; f < SCORE_FRAGMENTS; f++)
            UNROLL for (int c = 0; c < 2; c++) {
                const int query = 8 * (first_score_fragment + f) + Layout::column_of_acc(c);
                const uint64_t* visible = &shared_.visible_keys[query];
                const uint32_t bits = reinterpret_cast<const uint16_t*>(visible)[key_warp()] >> Layout::row(0);
                UNROLL for (int lane_row = 0; lane_row < 2; lane_row++)
                    if (!(bits >> 8 * lane_row & 1)) scores[f][2 * lane_row + c] = -INFINITY;
            }
    }

    // Returns the query for which this thread does the work that needs one thread for each query, or -1.
    DEVICE int own_query() const {
        const int index = threadIdx.x % warpgroup::THREADS;
        return index < 8 * SCORE_FRAGMENTS ? 8 * first_score_fragment + index : -1;
    }

    // Notes whether any score exceeds its reference. A barrier of at least the warpgroup must follow.
    DEVICE void vote(const Scores& scores, int tile) {
        float excess[2] = {-INFINITY, -INFINITY};
        UNROLL for (int f = 0; f < SCORE_FRAGMENTS; f++) {
            const Float2 references = pair_of(shared_.references, first_score_fragment + f), scales = scales_of(f);
            UNROLL for (int c = 0; c < 2; c++)
                excess[c] = fmaxf(excess[c], fmaf(fmaxf(scores[f][c], scores[f][c + 2]), scales[c], -references[c]));
        }
        if (fmaxf(excess[0], excess[1]) > MAX_EXCESS) exceeded_in(tile, threadIdx.x / warpgroup::THREADS) = tile;
    }

    // Returns the result of one warpgroup's vote.
    DEVICE bool has_exceeded(int tile, int half) { return exceeded_in(tile, half) == tile; }

    // Raises the references that this tile exceeds, and leaves the factors for rescale_output().
    // If there are none, it changes nothing. sync() must be a barrier of at least the warpgroup.
    template <class Sync>
    DEVICE void raise_references(const Scores& scores, int tile, Sync sync) {
        auto& reductions = shared_.reductions[tile % BUFFERS];
        UNROLL for (int f = 0; f < SCORE_FRAGMENTS; f++) {
            Float2 maxima;
            UNROLL for (int c = 0; c < 2; c++) maxima[c] = warp_max<32, 4>(fmaxf(scores[f][c], scores[f][c + 2]));
            if (lane_index() < 4) pair_of(reductions[key_warp()], first_score_fragment + f) = maxima;
        }
        sync();
        if (const int query = own_query(); query >= 0) {
            float max = -INFINITY, scale = shared_.scales[query], old = shared_.references[query];
            UNROLL for (int warp = 0; warp < KEY_WARPS; warp++) max = fmaxf(max, reductions[warp][query]);
            const bool is_exceeded = fmaf(max, scale, -old) > MAX_EXCESS;
            const float raised = is_exceeded ? fmaf(max, scale, HEADROOM) : old;
            shared_.references[query] = raised;
            reductions[0][query] = is_exceeded ? ptx::ex2_approx_ftz(old - raised) : 1.f;
        }
        sync();
        UNROLL for (int f = 0; f < SCORE_FRAGMENTS; f++) sums_[f] = __fmul_rn(sums_[f], reductions[0][summed_query(f)]);
    }

    // This must come before the tile is accumulated, and after a barrier that both warpgroups passed with its scores.
    DEVICE void rescale_output(int tile) {
        UNROLL for (int first = 0; first < OUT_FRAGMENTS; first += SCORE_FRAGMENTS)
            if (has_exceeded(tile, (first_out_fragment + first) / SCORE_FRAGMENTS))
                UNROLL for (int f = first; f < first + SCORE_FRAGMENTS; f++)
                    scale_output(f, pair_of(shared_.reductions[tile % BUFFERS][0], first_out_fragment + f));
    }

    // Writes this warp's part of P^T, whose first fragment is at `to`.
    DEVICE void store_probabilities(const Scores& scores, uint8_t* to) {
        to += first_score_fragment * P_FRAGMENT_BYTES + 2 * key_warp() * CORE_MATRIX_BYTES + 4 * lane_index();
        // Each fragment's loads come before the previous one's stores, across which the compiler would not move them.
        Float2 next_references = pair_of(shared_.references, first_score_fragment), next_scales = scales_of(0);
        UNROLL for (int f = 0; f < SCORE_FRAGMENTS; f++) {
            const Float2 references = next_references, scales = next_scales;
            if (f + 1 < SCORE_FRAGMENTS) {
                next_references = pair_of(shared_.references, first_score_fragment + f + 1);
                next_scales = scales_of(f + 1);
            }
            float p[4];
            UNROLL for (int i = 0; i < 4; i++)
                p[i] = ptx::ex2_approx_ftz(fmaf(scores[f][i], scales[i % 2], -references[i % 2]));
            UNROLL for (int lane_row = 0; lane_row < 2; lane_row++) {
                uint8_t* core_matrix = to + f * P_FRAGMENT_BYTES + lane_row * CORE_MATRIX_BYTES;
                *reinterpret_cast<uint32_t*>(core_matrix) = ptx::cvt_f16x2_f32(p[2 * lane_row], p[2 * lane_row + 1]);
            }
            const float first = p[0] + p[2], second = p[1] + p[3];
            sums_[f] += (sums_second() ? second : first) + shuffle_xor(sums_second() ? first : second, 4);
        }
    }

    // Divides `out` by the sums, and returns the LSE of query threadIdx.x. The whole block must call it.
    DEVICE float normalize() {
        auto& reductions = shared_.reductions[0];
        __syncthreads();  // the last tile's factors have been used
        UNROLL for (int f = 0; f < SCORE_FRAGMENTS; f++) {
            const float sum = warp_sum<32, 8>(sums_[f]);
            if (lane_index() < 8) reductions[key_warp()][summed_query(f)] = sum;
        }
        __syncthreads();
        // Each thread adds the warps' sums for its own queries, which spares a third barrier.
        UNROLL for (int f = 0; f < OUT_FRAGMENTS; f++) {
            Float2 sums = {}, factors;
            UNROLL for (int warp = 0; warp < KEY_WARPS; warp++) {
                const Float2 shares = pair_of(reductions[warp], first_out_fragment + f);
                UNROLL for (int c = 0; c < 2; c++) sums[c] += shares[c];
            }
            UNROLL for (int c = 0; c < 2; c++) factors[c] = sums[c] > 0 ? __fdividef(1.f, sums[c]) : 0.f;
            scale_output(f, factors);
        }
        const int query = min(int(threadIdx.x), QUERIES - 1);
        float sum = 0;
        UNROLL for (int warp = 0; warp < KEY_WARPS; warp++) sum += reductions[warp][query];
        return shared_.references[query] + log2f(sum);
    }

private:
    using Float2 = Pack<float, 2>;
    static constexpr int P_FRAGMENT_BYTES = TransposedMma<Spec>::P_FRAGMENT_BYTES;
    // Both are in base 2. A new reference is HEADROOM above the maximum, and probabilities stay below 2^MAX_EXCESS.
    // With fp16 accumulators they stay below 1, so that a tile's sum cannot overflow.
    static constexpr float MAX_EXCESS = Spec::Heads::FP16_ACCUMULATORS ? 0.f : 8.f;
    static constexpr float HEADROOM = Spec::Heads::FP16_ACCUMULATORS ? 1.f : 0.f;

    // Returns this lane's two entries of an array with a float for each query.
    static DEVICE Float2& pair_of(float (&array)[QUERIES], int fragment) {
        return reinterpret_cast<Float2&>(array[8 * fragment + Layout::column_of_acc(0)]);
    }

    DEVICE Float2 scales_of(int f) const {
        if constexpr (Spec::INT8_QUERIES) return pair_of(shared_.scales, first_score_fragment + f);
        else return {{Spec::LOG2_SCALE, Spec::LOG2_SCALE}};
    }

    // Two lanes with the same two queries each sum one of those, which saves registers.
    static DEVICE bool sums_second() { return lane_index() & 4; }
    DEVICE int summed_query(int f) const {
        return 8 * (first_score_fragment + f) + Layout::column_of_acc(0) + sums_second();
    }

    DEVICE int& exceeded_in(int tile, int half) { return shared_.exceeded_in[tile % BUFFERS][half]; }

    DEVICE void scale_output(int f, const Float2 factors) {
        UNROLL for (int tile = 0; tile < 2; tile++)
            UNROLL for (int i = 0; i < 4; i++) out[tile][f][i] = __fmul_rn(out[tile][f][i], factors[i % 2]);
    }

    Shared& shared_;
    // This lane's share of FlashAttention's l.
    float sums_[SCORE_FRAGMENTS] = {};
};
