// FlashAttention for a vision encoder, in which every patch sees every other. The scores stay in registers, and the
// online softmax works in base 2. An image has enough queries to fill the GPU, so the keys are not split.
//
// Layout: Q is held as A fragments. Each page of keys and values (portable/encoder_caches.h) is one stage of a
// cp.async pipeline, in the layout that `Mma` gives it. A head of 72 is padded with zeros to 80 for Q K^T.
// Work: a block takes one head of 16 queries for each warp. The queries vary fastest, so a head's pages stay in L2.
//
// `Mma` has the two GEMMs:
//   STAGE_BYTES, OUT_FRAGMENTS
//   RELOADS_QUERIES                   whether Q lies in shared memory, after the stages, and is loaded for each page
//   chunk(index)                      where one of the 16-byte chunks of a page comes from, and where it goes
//   publish()                         what a thread must do between its copies' arrival and the barrier
//   score(scores, q, stage)           scores = Q K^T, where they start as zeros
//   accumulate(out, scores, stage)    out += P V
#pragma once
#include "gpu/float16.h"
#include "gpu/op.h"
#include "portable/encoder_caches.h"

// Byte offsets in a page and in a stage.
struct ChunkCopy {
    int from, to;
};

template <class Spec, class Mma>
class EncoderFlashAttention {
public:
    using Operands = typename Spec::Operands;
    static constexpr int THREADS = 32 * Spec::WARPS, PIPELINE_BYTES = Spec::STAGES * Mma::STAGE_BYTES;
    static constexpr int QUERY_BYTES = 16 * Spec::WARPS * EncoderCaches<Spec>::ROW * sizeof(uint16_t);
    static constexpr int SHARED_BYTES = PIPELINE_BYTES + (Mma::RELOADS_QUERIES ? QUERY_BYTES : 0);

    static LUCE_INLINE int items(const Counts& bound) { return query_blocks(bound) * Spec::HEADS; }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        wait();
        const int head = item / query_blocks(pass.bound), first_query = item % query_blocks(pass.bound) * QUERIES;
        const int tokens = pass.counts().tokens, keys = operands.grid[0] * operands.grid[1];
        if (first_query >= tokens) return;
        const int pages = ceil_div(keys, PAGE_TOKENS), warp_query = first_query + 16 * warp_index();
        UNROLL for (int page = 0; page < Spec::STAGES - 1; page++) fetch(operands, head, page, pages);

        FragmentA q[K_STEPS];
        load_queries(q, operands, head, pass.sequences[0].cached, warp_query, tokens);
        if constexpr (Mma::RELOADS_QUERIES)
            UNROLL for (int k_step = 0; k_step < K_STEPS; k_step++) q[k_step].store(shared_query(k_step));
        Softmax softmax;
        _Pragma("unroll 1") for (int page = 0; page < pages; page++) {
            async_wait_group<Spec::STAGES - 2>();
            Mma::publish();
            __syncthreads();  // this page has arrived, and every warp is done with the previous one
            fetch(operands, head, page + Spec::STAGES - 1, pages);
            if constexpr (Mma::RELOADS_QUERIES)
                UNROLL for (int k_step = 0; k_step < K_STEPS; k_step++)
                    q[k_step] = FragmentA::load(shared_query(k_step));
            Scores scores = {};
            Mma::score(scores, q, stage(page));
            if (page == pages - 1) mask(scores, keys - page * PAGE_TOKENS);
            softmax.update(scores);
            Mma::accumulate(softmax.out, scores, stage(page));
        }
        softmax.store(operands.out + size_t(warp_query) * WIDTH + head * Spec::HEAD_DIM, tokens - warp_query);
    }

private:
    using Caches = EncoderCaches<Spec>;
    static constexpr int QUERIES = 16 * Spec::WARPS, K_STEPS = Caches::ROW / 16, WIDTH = Spec::HEADS * Spec::HEAD_DIM;
    static constexpr int COLUMNS = Layout::COLUMNS, ACC_SIZE = Layout::ACC_SIZE, LANE_ROWS = Layout::LANE_ROWS;
    static constexpr int KEY_FRAGMENTS = PAGE_TOKENS / COLUMNS;
    using Scores = float[KEY_FRAGMENTS][ACC_SIZE];

    struct Softmax {
        float out[Mma::OUT_FRAGMENTS][ACC_SIZE] = {};
        // These are FlashAttention's m and l. Each lane sums only its own columns until the end.
        float row_max[LANE_ROWS], row_sum[LANE_ROWS] = {};

        DEVICE Softmax() {
            UNROLL for (int lane_row = 0; lane_row < LANE_ROWS; lane_row++) row_max[lane_row] = -1e30f;
        }

        // Turns the scores into unnormalized probabilities, and rescales the output to their maximum.
        DEVICE void update(Scores& scores) {
            UNROLL for (int lane_row = 0; lane_row < LANE_ROWS; lane_row++) {
                float new_max = -INFINITY, sum = 0;
                for_each_in_row(scores, lane_row, [&](float score) { new_max = fmaxf(new_max, score); });
                new_max = warp_max<Layout::ROW_LANES, Layout::ROW_STEP>(new_max) * Spec::LOG2_SCALE;
                new_max = fmaxf(new_max, row_max[lane_row]);
                for_each_in_row(scores, lane_row, [&](float& score) {
                    score = fast_exp2(fmaf(score, Spec::LOG2_SCALE, -new_max));
                    sum += score;
                });
                const float rescale = fast_exp2(row_max[lane_row] - new_max);
                for_each_in_row(out, lane_row, [&](float& value) { value *= rescale; });
                row_max[lane_row] = new_max;
                row_sum[lane_row] = fmaf(row_sum[lane_row], rescale, sum);
            }
        }

        // `to` points to this head of the warp's first query, and `rows` of the warp's queries exist.
        template <class Element>
        DEVICE void store(Element* to, int rows) const {
            float inverse[LANE_ROWS];
            UNROLL for (int lane_row = 0; lane_row < LANE_ROWS; lane_row++)
                inverse[lane_row] = __fdividef(1.f, warp_sum<Layout::ROW_LANES, Layout::ROW_STEP>(row_sum[lane_row]));
            UNROLL for (int f = 0; f < Mma::OUT_FRAGMENTS; f++)
                UNROLL for (int i = 0; i < ACC_SIZE; i += 2) {
                    const int lane_row = Layout::lane_row_of_acc(i), dim = f * COLUMNS + Layout::column_of_acc(i);
                    Pack<Element, 2> pair;
                    UNROLL for (int n = 0; n < 2; n++) pair[n] = out[f][i + n] * inverse[lane_row];
                    if (Layout::row(lane_row) < rows && dim < Spec::HEAD_DIM)
                        pair.store(to + Layout::row(lane_row) * WIDTH + dim);
                }
        }
    };

    template <int FRAGMENTS, class Visit>
    static DEVICE void for_each_in_row(float (&acc)[FRAGMENTS][ACC_SIZE], int lane_row, Visit visit) {
        UNROLL for (int f = 0; f < FRAGMENTS; f++)
            UNROLL for (int i = 0; i < ACC_SIZE; i++)
                if (Layout::lane_row_of_acc(i) == lane_row) visit(acc[f][i]);
    }

    static LUCE_INLINE int query_blocks(const Counts& bound) { return ceil_div(bound.tokens, QUERIES); }
    static DEVICE uint8_t* stage(int page) {
        return shared_memory() + unsigned(page) % Spec::STAGES * Mma::STAGE_BYTES;
    }

    // Each thread reads back only its own fragments.
    static DEVICE uint8_t* shared_query(int k_step) {
        return shared_memory() + PIPELINE_BYTES + (k_step * THREADS + threadIdx.x) * sizeof(FragmentA);
    }

    static DEVICE void fetch(const Operands& operands, int head, int page, int pages) {
        constexpr int CHUNKS = 2 * PAGE_TOKENS * Caches::ROW / 8;
        if (page < pages) {
            const uint8_t* from = reinterpret_cast<const uint8_t*>(operands.kv + Caches::page(page, head));
            UNROLL for (int first = 0; first < CHUNKS; first += THREADS)
                if (first + THREADS <= CHUNKS || first + int(threadIdx.x) < CHUNKS) {
                    const ChunkCopy chunk = Mma::chunk(first + threadIdx.x);
                    async_copy_16(stage(page) + chunk.to, from + chunk.from);
                }
        }
        async_commit_group();
    }

    // A row beyond the chunk's last query repeats that query.
    static DEVICE void load_queries(FragmentA (&q)[K_STEPS], const Operands& operands, int head, int first_patch,
                                    int first_query, int tokens) {
        UNROLL for (int k_step = 0; k_step < K_STEPS; k_step++) {
            Pack<uint32_t, 4> regs;
            UNROLL for (int reg = 0; reg < 4; reg++) {
                const int query = min(first_query + Layout::row(Layout::lane_row_of_a(reg)), tokens - 1);
                const uint16_t* row = operands.queries + Caches::query(first_patch + query, head);
                regs[reg] = *reinterpret_cast<const uint32_t*>(row + 16 * k_step + Layout::byte_of_a(reg) / 2);
            }
            q[k_step] = make_fragment_a(regs);
        }
    }

    // The rest of the last page holds zeros or an earlier image's keys and values, which are finite.
    static DEVICE void mask(Scores& scores, int keys) {
        UNROLL for (int f = 0; f < KEY_FRAGMENTS; f++)
            UNROLL for (int i = 0; i < ACC_SIZE; i++)
                if (f * COLUMNS + Layout::column_of_acc(i) >= keys) scores[f][i] = -INFINITY;
    }
};
