// DeepSeek V4's attention: FlashAttention over rows that are gathered from two caches, on every matrix layer.
//
// Each token has keys of its own (common/attended_keys.h), so the queries that share a KV tile are one token's heads.
// As in latent_attention.h, a tile is both K and V, and four warps divide the dimensions of 16 queries.
// The block applies the queries' RMSNorm and RoPE itself. A token's keys are numbered as in a chain, and a small pass
// has a fixed number of splits, so trees and batches are exact with no tail (split_kv.h).
//
// Layout: shared memory has STAGES tiles of fp16 rows, and then the partial scores. Quantized rows are dequantized as
// they are fetched. The queries pass through the last stage before the mainloop starts.
// Work: a block takes QUERIES heads of one token, and the tiles s, s + splits, s + 2 splits and so on of split s.
// Consecutive threads fetch one row.
#pragma once
#include "common/attended_keys.h"
#include "gpu/thread_group.h"
#include "gpu/tiles/online_softmax.h"
#include "gpu/tiles/partial_scores.h"
#include "gpu/tiles/row_chunks.h"

template <class Spec>
struct CompressedAttention {
    using Keys = AttendedKeys<typename Spec::Keys>;
    static constexpr int HEADS = Spec::HEAD_COUNT, DIM = Spec::Window::SIZE, STRIDE = 2 * DIM + 16;
    static constexpr int TILE_KEYS = Spec::Heads::TILE_TOKENS, QUERIES = 16 * Spec::QUERY_WARPS;
    static constexpr int HEAD_BLOCKS = ceil_div(HEADS, QUERIES), WARPS = Spec::WARPS, THREADS = 32 * WARPS;
    static constexpr int STAGES = Spec::STAGES, STAGE_BYTES = TILE_KEYS * STRIDE;
    static constexpr int PREFETCH_DEPTH = STAGES - (STAGES > 1);
    static_assert(TILE_KEYS == 32 && QUERIES <= TILE_KEYS);

    // What OnlineSoftmax needs. Queries are numbered from the block's first head.
    struct Work {
        using Partial = SplitKv<typename Spec::KvSplit>;
        int end_query, keys, first_partial, splits;

        static DEVICE int head_index(int query) { return query; }
        DEVICE bool needs_mask(int, int, int start) const { return start + TILE_KEYS > keys; }
        DEVICE uint32_t visible_keys(int, int start) const { return (1u << (keys - start)) - 1; }
        DEVICE int partial_index(int query) const { return first_partial + query * splits; }
    };

    static constexpr int WARP_DIM = DIM / 4;
    using Softmax = OnlineSoftmax<Spec, Work, WARP_DIM, WARP_DIM>;
    using Scores = typename Softmax::Scores;
    using Exchange = PartialScores<Scores, STAGES * STAGE_BYTES>;
    static constexpr int DIM_WARPS = Exchange::DIM_WARPS;
    static constexpr int SHARED_BYTES = STAGES * STAGE_BYTES + Spec::QUERY_WARPS * DIM_WARPS * 32 * sizeof(Scores);

    using Operands = typename Spec::Operands;

    static LUCE_INLINE int items(const Counts& bound) {
        return bound.tokens * Work::Partial::max_splits(bound) * HEAD_BLOCKS;
    }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        const int splits = Work::Partial::max_splits(pass.bound), first_head = item % HEAD_BLOCKS * QUERIES;
        const int split = item / HEAD_BLOCKS % splits, token = item / HEAD_BLOCKS / splits;
        if (token >= pass.counts().tokens) return wait();
        const TokenPath path(pass, token);
        const Keys keys(path);
        if (split * TILE_KEYS >= keys.count) return wait();
        const Work work = {min(QUERIES, HEADS - first_head), keys.count, (token * HEADS + first_head) * splits + split,
                           splits};
        ChunkRotation<typename Spec::Rotary, DIM> rotation;
        rotation.set(first_value(SEGMENTS - 1), path.position());
        wait();

        // A row beyond the last key repeats that key, since a masked row must still hold finite values.
        auto start_of = [&](int tile) { return (split + tile * splits) * TILE_KEYS; };
        auto key_of = [&](int tile) { return min(start_of(tile) + int(threadIdx.x) / WARPS, keys.count - 1); };
        auto index_of = [&](int tile) { return keys.index(operands.selection, token, key_of(tile)); };
        auto row_of = [&](int tile, int index) {
            return keys.is_entry(key_of(tile)) ? operands.entries.at(path, index) : operands.window.at(path, index);
        };
        auto fetch = [&](int tile, const uint8_t* row) {
            if (start_of(tile) < keys.count) {
                if (keys.is_entry(key_of(tile))) fetch_row<typename Spec::Entries>(stage(tile), row);
                else fetch_row<typename Spec::Window>(stage(tile), row);
            }
            async_commit_group();
        };
        const uint8_t* first_rows[PREFETCH_DEPTH];
        UNROLL for (int tile = 0; tile < PREFETCH_DEPTH; tile++) first_rows[tile] = row_of(tile, index_of(tile));
        UNROLL for (int tile = 0; tile < STAGES - 1; tile++) fetch(tile, first_rows[tile]);
        int next_index = index_of(PREFETCH_DEPTH);
        stage_queries(pass, operands, token, first_head, rotation);
        __syncthreads();

        const int first_dim = warp_index() % DIM_WARPS * WARP_DIM;
        Softmax softmax(work, warp_index() / DIM_WARPS * 16);
        if (softmax.has_work())
            softmax.template load_queries<STRIDE / 2>(reinterpret_cast<uint16_t*>(stage(STAGES - 1)) + first_dim);
        if constexpr (STAGES == 1) {
            __syncthreads();
            fetch(0, first_rows[0]);
        }
        _Pragma("unroll 1") for (int tile = 0; start_of(tile) < keys.count; tile++) {
            // The selection is read one tile before the page table, and the wait hides the latency of both.
            const uint8_t* next_row = row_of(tile + PREFETCH_DEPTH, next_index);
            next_index = index_of(tile + PREFETCH_DEPTH + 1);
            async_wait_group<PREFETCH_DEPTH - 1>();
            __syncthreads();  // this tile has arrived, and every warp is done with the previous one and its scores
            if constexpr (STAGES > 1) fetch(tile + PREFETCH_DEPTH, next_row);

            Scores scores = {};
            if (softmax.has_work()) {
                softmax.score(scores, stage(tile) + 2 * first_dim);
                Exchange::store(scores);
            }
            __syncthreads();
            if (softmax.has_work()) {
                Exchange::add(scores);
                softmax.add(scores, stage(tile) + 2 * first_dim, start_of(tile));
            }
            if constexpr (STAGES == 1) {
                __syncthreads();
                fetch(tile + 1, next_row);
            }
        }
        if (softmax.has_work()) softmax.store_results(operands.out, first_dim);
    }

private:
    // A warp covers a query in this many segments of 32 chunks. The last has all the rotated channels.
    static constexpr int SEGMENTS = ceil_div(DIM, 256);

    static DEVICE int first_value(int segment) { return 256 * segment + 8 * lane_index(); }
    static DEVICE uint8_t* stage(int tile) { return shared_memory() + unsigned(tile) % STAGES * STAGE_BYTES; }

    template <class Rows>
    static DEVICE void fetch_row(uint8_t* tile, const uint8_t* row) {
        constexpr int CHUNKS = ceil_div(DIM / 8, WARPS), BATCH = CHUNKS < 4 ? CHUNKS : 4;
        uint8_t* to = tile + threadIdx.x / WARPS * STRIDE;
        // Where the threads do not divide a row evenly, some repeat its last chunk.
        auto first = [](int n) {
            const int value = 8 * (n * WARPS + threadIdx.x % WARPS);
            return DIM % (8 * BATCH * WARPS) == 0 ? value : min(value, DIM - 8);
        };
        if constexpr (ASYNC_COPY && Rows::FP16_CHANNELS == DIM) {
            UNROLL for (int n = 0; n < CHUNKS; n++) async_copy_16(to + 2 * first(n), row + 2 * first(n));
        } else {
            // Unrolled, this loop would keep more offsets in registers than the mainloop has to spare on RDNA.
            _Pragma("unroll 1") for (int start = 0; start < CHUNKS; start += BATCH) {
                Fp16Chunk chunks[BATCH];
                UNROLL for (int n = 0; n < BATCH; n++) chunks[n] = load_chunk<Rows>(row, first(start + n));
                UNROLL for (int n = 0; n < BATCH; n++) chunks[n].store(to + 2 * first(start + n));
            }
        }
    }

    // The warps take turns at the heads.
    template <class Rotation>
    static DEVICE void stage_queries(const Pass& pass, const Operands& operands, int token, int first_head,
                                     const Rotation& rotation) {
        constexpr int ROUNDS = ceil_div(QUERIES, WARPS);
        Pack<float, 8> values[ROUNDS][SEGMENTS] = {};
        UNROLL for (int round = 0; round < ROUNDS; round++) {
            const int head = min(first_head + round * WARPS + warp_index(), HEADS - 1);
            const int column = buffer_column<typename Spec::Q>(head * DIM);
            UNROLL for (int s = 0; s < SEGMENTS; s++)
                if (DIM % 256 == 0 || first_value(s) < DIM)
                    values[round][s] = operands.q.partials.template load<8>(pass, token, column + first_value(s));
        }
        UNROLL for (int round = 0; round < ROUNDS; round++) {
            float scale = 1;
            if constexpr (Spec::Q_NORM_EPS > 0) {
                float squares = 0;
                UNROLL for (int s = 0; s < SEGMENTS; s++)
                    UNROLL for (int i = 0; i < 8; i++)
                        squares = fmaf(values[round][s][i], values[round][s][i], squares);
                scale = rsqrtf(fmaf(warp_sum(squares), 1.f / DIM, Spec::Q_NORM_EPS));
            }
            rotation.apply(values[round][SEGMENTS - 1]);
            const int query = round * WARPS + warp_index();
            UNROLL for (int s = 0; s < SEGMENTS; s++) {
                auto scaled = [&](int i) { return clamp_to_fp16(values[round][s][i] * scale); };
                Fp16Chunk chunk;
                UNROLL for (int i = 0; i < 4; i++) chunk[i] = pack_fp16x2(scaled(2 * i), scaled(2 * i + 1));
                if (query < QUERIES && first_value(s) < DIM)
                    chunk.store(stage(STAGES - 1) + query * STRIDE + 2 * first_value(s));
            }
        }
    }
};
