// One warp's part of FlashAttention on any matrix layer: the online softmax of 16 queries, in base 2.
//
// Layout: Q stays in registers as A fragments, and KV tiles are fp16 rows in shared memory.
// Work: the warp multiplies QK_DIM dimensions of its queries with the keys, and has OUT_DIM dimensions of their output.
#pragma once
#include "gpu/tiles/attention_work.h"

template <class Spec, class Work, int QK_DIM, int OUT_DIM>
class OnlineSoftmax {
public:
    using Cache = KvCache<typename Spec::Heads>;
    static constexpr int COLUMNS = Layout::COLUMNS, ACC_SIZE = Layout::ACC_SIZE, LANE_ROWS = Layout::LANE_ROWS;
    static constexpr int KEY_FRAGMENTS = Cache::TILE_TOKENS / COLUMNS;
    using Scores = float[KEY_FRAGMENTS][ACC_SIZE];

    DEVICE OnlineSoftmax(const Work& work, int first_query) : work_(work), first_query_(first_query) {
        UNROLL for (int lane_row = 0; lane_row < LANE_ROWS; lane_row++) row_max_[lane_row] = -1e30f;
    }

    // A warp with none of the block's queries must call nothing else.
    DEVICE bool has_work() const { return first_query_ < work_.end_query; }

    // `queries` points to the warp's first dimension in the batch's first query. Queries lie QUERY_STRIDE apart.
    template <int QUERY_STRIDE = Spec::Heads::HEAD_DIM>
    DEVICE void load_queries(const uint16_t* queries) {
        UNROLL for (int reg = 0; reg < 4; reg++) {
            int head = work_.head_index(query_of(Layout::lane_row_of_a(reg)));
            const uint16_t* from = queries + head * QUERY_STRIDE + Layout::byte_of_a(reg) / 2;
            UNROLL for (int k_step = 0; k_step < K_STEPS; k_step++)
                queries_[k_step][reg] = *reinterpret_cast<const uint32_t*>(from + 16 * k_step);
        }
    }

    // scores += Q K^T. `keys` points to the warp's first dimension in the tile.
    DEVICE void score(Scores& scores, const uint8_t* keys) const {
        UNROLL for (int k_step = 0; k_step + 1 < K_STEPS; k_step += 2) {
            score_steps<2>(scores, keys, k_step);
            if (k_step % 4 == 2)
                UNROLL for (int g = 0; g < KEY_FRAGMENTS; g++) compute_before_later_loads(scores[g][0]);
        }
        if constexpr (K_STEPS % 2) score_steps<1>(scores, keys, K_STEPS - 1);
    }

    // Adds the tile whose first key is `start`: the mask, the softmax's update, and out += P V.
    DEVICE void add(Scores& scores, const uint8_t* values, int start) {
        if (work_.needs_mask(first_query_, first_query_ + 15, start)) mask(scores, start);
        float rescales[LANE_ROWS];
        UNROLL for (int lane_row = 0; lane_row < LANE_ROWS; lane_row++)
            rescales[lane_row] = update_row(scores, lane_row);
        if constexpr (Spec::Heads::FP16_ACCUMULATORS) accumulate_in_fp16(scores, values, rescales);
        else accumulate(scores, values, rescales);
    }

    // The epilogue normalizes this split's output, and writes it with its LSE.
    DEVICE void store_results(const typename Work::Partial& results, int first_dim) const {
        UNROLL for (int lane_row = 0; lane_row < LANE_ROWS; lane_row++) {
            float row_sum = warp_sum<Layout::ROW_LANES, Layout::ROW_STEP>(row_sum_[lane_row]);
            if (first_query_ + Layout::row(lane_row) >= work_.end_query) continue;
            float inverse = row_sum > 0 ? __fdividef(1.f, row_sum) : 0.f;
            int partial = work_.partial_index(query_of(lane_row));
            if (first_dim + Layout::column_of_acc(0) == 0) results.lse[partial] = row_max_[lane_row] + log2f(row_sum);
            UNROLL for (int g = 0; g < OUT_DIM / COLUMNS; g++)
                UNROLL for (int i = 0; i < ACC_SIZE; i += 2) {
                    uint16_t* to = results.partial_out + size_t(partial) * Cache::VALUE_DIM + first_dim + g * COLUMNS +
                                   Layout::column_of_acc(i);
                    if (Layout::lane_row_of_acc(i) == lane_row)
                        *reinterpret_cast<uint32_t*>(to) = pack_fp16x2(out_[g][i] * inverse, out_[g][i + 1] * inverse);
                }
        }
    }

private:
    static constexpr int K_STEPS = QK_DIM / 16, KEY_STEPS = Cache::TILE_TOKENS / 16, STRIDE = Cache::Keys::STRIDE;

    // This is recomputed at each use, because the mainloops have no registers to spare.
    DEVICE int query_of(int lane_row) const { return min(first_query_ + Layout::row(lane_row), work_.end_query - 1); }

    template <int STEPS>
    DEVICE void score_steps(Scores& scores, const uint8_t* keys, int k_step) const {
        FragmentA a[STEPS];
        UNROLL for (int n = 0; n < STEPS; n++) a[n] = make_fragment_a(queries_[k_step + n]);
        UNROLL for (int g = 0; g < KEY_FRAGMENTS; g++) {
            FragmentB b[STEPS];
            load_fragments_b(b, keys + g * COLUMNS * STRIDE + 32 * k_step, STRIDE);
            UNROLL for (int n = 0; n < STEPS; n++) mma_fp16(scores[g], a[n], b[n]);
        }
    }

    DEVICE void mask(Scores& scores, int start) const {
        // Shifting by the lane's first column leaves constant bit positions, which then need no registers.
        const int first_column = Layout::column_of_acc(0);
        uint32_t masks[LANE_ROWS];
        UNROLL for (int lane_row = 0; lane_row < LANE_ROWS; lane_row++)
            masks[lane_row] = uint32_t(work_.visible_keys(query_of(lane_row), start)) >> first_column;
        UNROLL for (int g = 0; g < KEY_FRAGMENTS; g++)
            UNROLL for (int i = 0; i < ACC_SIZE; i++)
                if (!(masks[Layout::lane_row_of_acc(i)] >> (g * COLUMNS + Layout::column_of_acc(i) - first_column) & 1))
                    scores[g][i] = -INFINITY;
    }

    // Turns one query's scores into unnormalized probabilities. Returns the factor for its earlier output.
    DEVICE float update_row(Scores& scores, int lane_row) {
        float new_max = -INFINITY;
        UNROLL for (int g = 0; g < KEY_FRAGMENTS; g++)
            UNROLL for (int i = 0; i < ACC_SIZE; i++)
                if (Layout::lane_row_of_acc(i) == lane_row) new_max = fmaxf(new_max, scores[g][i]);
        new_max = fmaxf(row_max_[lane_row], warp_max<Layout::ROW_LANES, Layout::ROW_STEP>(new_max) * Spec::LOG2_SCALE);
        float rescale = exp2f(row_max_[lane_row] - new_max), sum = 0;
        UNROLL for (int i = 0; i < ACC_SIZE; i++) {
            if (Layout::lane_row_of_acc(i) != lane_row) continue;
            UNROLL for (int g = 0; g < KEY_FRAGMENTS; g++) {
                scores[g][i] = exp2f(fmaf(scores[g][i], Spec::LOG2_SCALE, -new_max));
                sum += scores[g][i];
            }
        }
        row_max_[lane_row] = new_max;
        row_sum_[lane_row] = fmaf(row_sum_[lane_row], rescale, sum);
        return rescale;
    }

    DEVICE void accumulate(const Scores& p, const uint8_t* values, const float (&rescales)[LANE_ROWS]) {
        UNROLL for (int g = 0; g < OUT_DIM / COLUMNS; g++)
            UNROLL for (int i = 0; i < ACC_SIZE; i++) out_[g][i] *= rescales[Layout::lane_row_of_acc(i)];
        soft_scheduling_barrier();
        UNROLL for (int step = 0; step < KEY_STEPS; step++)
            gemm_fp16_transposed(out_, accumulators_to_fragment_a(p, step), values + 16 * step * STRIDE, STRIDE);
    }

    // The fp16 accumulators sum only this tile, which then joins the fp32 ones.
    DEVICE void accumulate_in_fp16(const Scores& p, const uint8_t* values, const float (&rescales)[LANE_ROWS]) {
        FragmentA a[KEY_STEPS];
        UNROLL for (int step = 0; step < KEY_STEPS; step++) a[step] = accumulators_to_fragment_a(p, step);
        UNROLL for (int g = 0; g < OUT_DIM / COLUMNS; g += 2) {
            FragmentB b[KEY_STEPS][2];
            UNROLL for (int step = 0; step < KEY_STEPS; step++)
                load_fragments_b_transposed(b[step], values + 16 * step * STRIDE + 2 * g * COLUMNS, STRIDE);
            UNROLL for (int n = 0; n < 2; n++) {
                const auto sums = mma_fp16_in_fp16(a, b, n);
                UNROLL for (int i = 0; i < ACC_SIZE; i++)
                    out_[g + n][i] =
                        fmaf(out_[g + n][i], rescales[Layout::lane_row_of_acc(i)], unpack_fp16(sums[i / 2], i % 2));
            }
        }
    }

    const Work& work_;
    const int first_query_;
    Pack<uint32_t, 4> queries_[K_STEPS];
    float out_[OUT_DIM / COLUMNS][ACC_SIZE] = {};
    // These are FlashAttention's m and l.
    float row_max_[LANE_ROWS], row_sum_[LANE_ROWS] = {};
};
