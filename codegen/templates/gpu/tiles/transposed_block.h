// One thread block of attention_transposed.h: its shared memory, and the steps that both mainloops are made of.
#pragma once
#include "gpu/tiles/attention_work.h"
#include "gpu/tiles/transposed_queries.h"
#include "gpu/tiles/transposed_softmax.h"

template <class Spec, int QUERIES, int P_BUFFERS>
class TransposedBlock {
public:
    using Heads = typename Spec::Heads;
    using Keys = typename KvCache<Heads>::Keys;
    using Values = typename KvCache<Heads>::Values;
    using Mma = TransposedMma<Spec>;
    using Softmax = TransposedSoftmax<Spec, QUERIES, P_BUFFERS>;
    using Scores = typename Softmax::Scores;
    using Work = AttentionWork<Spec, QUERIES>;
    static constexpr int STAGES = Spec::STAGES, DIM = Heads::HEAD_DIM;
    static_assert(Spec::WARPS == 2 * warpgroup::WARPS && Heads::TILE_TOKENS == 64);

    struct alignas(16) Shared {
        uint8_t queries[QUERIES / 8][Mma::Q_FRAGMENT_BYTES];
        uint8_t probabilities[P_BUFFERS][QUERIES / 8][Mma::P_FRAGMENT_BYTES];
        uint8_t keys[STAGES][Keys::STAGED_BYTES];
        uint8_t values[STAGES][Values::STAGED_BYTES];
        typename Softmax::Shared softmax;
        // What only the epilogue needs waits here, because the mainloops have no registers to spare.
        Pack<int, 4> results;
    };

    static DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

    static DEVICE uint8_t* stage(bool is_value, int tile) {
        return is_value ? shared().values[unsigned(tile) % STAGES] : shared().keys[unsigned(tile) % STAGES];
    }

    // Calls fetch(is_value, tile, page) for the first K and V tiles in turn, and wait() as late as those allow.
    // It then stages the queries. It returns the page of the last K tile, whose V tile is the next to fetch.
    template <class Fetch, class Wait>
    static DEVICE int prologue(const Work& work, const uint16_t* queries, Fetch fetch, Wait wait) {
        shared().softmax.reset();
        if (threadIdx.x == 0)
            shared().results = {{work.first_query, work.end_query, work.partial_index(0), work.slots()}};
        int pages[STAGES];
        UNROLL for (int tile = 0; tile < STAGES; tile++) pages[tile] = work.page(tile);
        const bool is_committed = work.is_committed(min(STAGES, work.tiles) - 1);
        if (!is_committed) wait();
        UNROLL for (int copy = 0; copy < 2 * STAGES - 1; copy++) fetch(copy % 2, copy / 2, pages[copy / 2]);
        if (is_committed) wait();
        stage_queries(work, queries);
        if constexpr (Spec::WARPGROUP_MMA) warpgroup::publish_shared_memory();
        return pages[STAGES - 1];
    }

    DEVICE explicit TransposedBlock(const Work& work) : work_(work), softmax_(shared().softmax) {}

    // A warpgroup with none of the block's queries must skip the scores and the probabilities.
    DEVICE bool has_scores() const { return work_.first_query + 8 * softmax_.first_score_fragment < work_.end_query; }

    // Returns whether the tile needs a mask. If so, a barrier of at least the warpgroup must come before score().
    DEVICE bool prepare_mask(int tile) {
        const int start = work_.first_key(tile);
        if (!work_.needs_mask(work_.first_query, work_.end_query - 1, start)) return false;
        if (const int row = softmax_.own_query(); row >= 0)
            shared().softmax.visible_keys[row] = work_.visible_keys(query_of(work_, row), start);
        return true;
    }

    // A barrier of at least the warpgroup must follow.
    DEVICE void score(Scores& scores, int tile, bool is_masked) {
        const uint8_t* queries = shared().queries[softmax_.first_score_fragment];
        Mma::score(scores, stage(false, tile), 16 * softmax_.key_warp(), queries);
        if (is_masked) softmax_.mask(scores);
        softmax_.vote(scores, tile);
    }

    // Returns whether a score of that warpgroup exceeded its reference. If so, it must call raise_references().
    DEVICE bool has_exceeded(int tile, int half) { return softmax_.has_exceeded(tile, half); }

    template <class Sync>
    DEVICE void raise_references(const Scores& scores, int tile, Sync sync) {
        softmax_.raise_references(scores, tile, sync);
    }

    // A barrier of the block must follow.
    DEVICE void store_probabilities(const Scores& scores, int tile) {
        softmax_.store_probabilities(scores, shared().probabilities[tile % P_BUFFERS][0]);
        if constexpr (Spec::WARPGROUP_MMA) warpgroup::publish_shared_memory();
    }

    DEVICE void accumulate(int tile) {
        softmax_.rescale_output(tile);
        Mma::accumulate(softmax_.out, stage(true, tile), warp_index() % Softmax::DIM_WARPS,
                        shared().probabilities[tile % P_BUFFERS][softmax_.first_out_fragment]);
    }

    // The epilogue normalizes this block's output, and writes it with its LSE.
    DEVICE void store_results(const typename Work::Partial& out) {
        const float lse = softmax_.normalize();
        const Pack<int, 4> results = shared().results;
        const int first_query = results[0], rows = results[1] - first_query;
        const int first_partial = results[2], slots = results[3];
        auto partial_of = [&](int row) { return first_partial + Work::head_offset(first_query + row) * slots; };
        if (int(threadIdx.x) < rows) out.lse[partial_of(threadIdx.x)] = lse;
        uint16_t* first_dim = out.partial_out + warp_index() % Softmax::DIM_WARPS * 32 + lane_index() / 4 * 4;
        UNROLL for (int f = 0; f < Softmax::OUT_FRAGMENTS; f++)
            UNROLL for (int c = 0; c < 2; c++) {
                const int row = 8 * (softmax_.first_out_fragment + f) + Layout::column_of_acc(c);
                Pack<uint32_t, 2> quad;
                UNROLL for (int tile = 0; tile < 2; tile++)
                    quad[tile] = ptx::cvt_f16x2_f32(softmax_.out[tile][f][c], softmax_.out[tile][f][c + 2]);
                if (row < rows) quad.store(first_dim + size_t(partial_of(row)) * DIM);
            }
    }

private:
    // Rows beyond the block's last query repeat that query.
    static DEVICE int query_of(const Work& work, int row) { return min(work.first_query + row, work.end_query - 1); }

    static DEVICE void stage_queries(const Work& work, const uint16_t* queries) {
        constexpr int ROUNDS = ceil_div(QUERIES / 8, Spec::WARPS);
        QueryFragment<DIM, Heads::Key::QUANTIZED, Spec::INT8_QUERIES> fragments[ROUNDS];
        auto row_of = [](int round) { return 8 * (round * Spec::WARPS + warp_index()) + lane_index() % 8; };
        UNROLL for (int round = 0; round < ROUNDS; round++)
            fragments[round].load(queries + work.head_index(query_of(work, row_of(round))) * DIM);
        UNROLL for (int round = 0; round < ROUNDS; round++) {
            int row = row_of(round);
            if (row >= QUERIES) break;
            float scale = fragments[round].store(shared().queries[row / 8]);
            if (lane_index() < 8) shared().softmax.scales[row] = scale * Spec::LOG2_SCALE;
        }
    }

    const Work& work_;
    Softmax softmax_;
};
