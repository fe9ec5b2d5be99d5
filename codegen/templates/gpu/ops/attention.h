// FlashAttention over the paged KV cache, for chains and token trees. It runs on every matrix layer and at every head
// size, and in the Megakernel. Where attention_transposed.h applies, that kernel is faster and takes its place.
//
// An online softmax keeps the scores in registers. Decode has too few queries to fill the GPU, so the keys are split
// among blocks: each writes a partial output and its LSE (split_kv.h), and attention_merge.h combines them.
//
// Layout: Q stays in registers as A fragments, in whose 16 rows the heads of a GQA group lie together. KV tiles pass
// through a cp.async pipeline of STAGES stages. A tile that is not fp16 is copied in its cached type, and the whole
// block converts it to fp16 in shared memory.
//
// Work: attention_work.h gives a block its tiles, and 16 queries for each of its QUERY_WARPS. DIM_WARPS warps share
// the same queries: each computes all of Q K^T, but only its part of the output's dimensions, to save registers.
#pragma once
#include "gpu/tiles/online_softmax.h"

template <class Spec>
struct Attention {
    using Heads = typename Spec::Heads;
    using Cache = KvCache<Heads>;
    using Keys = typename Cache::Keys;
    using Values = typename Cache::Values;
    static constexpr int DIM = Heads::HEAD_DIM;
    static constexpr int QUERIES = 16 * Spec::QUERY_WARPS;
    using Work = AttentionWork<Spec, QUERIES>;
    static constexpr int WARP_DIM = DIM / Spec::DIM_WARPS;
    static constexpr int THREADS = 32 * Spec::WARPS;
    static constexpr int STAGE_BYTES = Keys::STAGED_BYTES + Values::STAGED_BYTES;
    static constexpr int SHARED_BYTES =
        Spec::STAGES * STAGE_BYTES + Keys::DEQUANTIZED_BYTES + Values::DEQUANTIZED_BYTES;
    using Softmax = OnlineSoftmax<Spec, Work, DIM, WARP_DIM>;

    using Operands = typename Spec::Operands;

    // The tails come last, so that they fill the SMs that the splits leave idle.
    static LUCE_INLINE int items(const Counts& bound) { return Work::split_items(bound) + Work::tail_items(bound); }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        const int tail = item - Work::split_items(pass.bound);
        const bool is_tail = Spec::KvSplit::EXACT_TREES && tail >= 0;
        Work work(pass, operands, is_tail ? tail : item, is_tail);
        if (!work.has_results) return wait();
        if constexpr (Spec::SPARSE_BLOCK > 0) {
            wait();
            work.load_block_masks();
        }
        auto stage = [&](int tile) { return shared_memory() + unsigned(tile) % Spec::STAGES * STAGE_BYTES; };
        auto fetch = [&](int tile) {
            if (tile < work.tiles) {
                const int page = work.page(tile);
                Keys::template fetch<THREADS>(stage(tile), work.cache_tile(false, tile, page));
                Values::template fetch<THREADS>(stage(tile) + Keys::STAGED_BYTES, work.cache_tile(true, tile, page));
            }
            async_commit_group();
        };
        int fetched = 0;
        for (; fetched < Spec::STAGES && work.is_committed(fetched); fetched++) fetch(fetched);
        if constexpr (Spec::SPARSE_BLOCK == 0) wait();
        for (; fetched < Spec::STAGES; fetched++) fetch(fetched);

        const int first_dim = warp_index() % Spec::DIM_WARPS * WARP_DIM;
        Softmax softmax(work, work.first_query + warp_index() / Spec::DIM_WARPS * 16);
        if (softmax.has_work()) softmax.load_queries(operands.queries);
        for (int tile = 0; tile < work.tiles; tile++) {
            async_wait_group<Spec::STAGES - 1>();
            __syncthreads();
            const int start = work.first_key(tile);
            uint8_t* staged_values = stage(tile) + Keys::STAGED_BYTES;
            work.template gather_ancestors<Keys>(stage(tile), false, start);
            work.template gather_ancestors<Values>(staged_values, true, start);
            uint8_t* dequantized = shared_memory() + Spec::STAGES * STAGE_BYTES;
            const uint8_t* key_tile = Keys::template dequantize<THREADS>(stage(tile), dequantized);
            const uint8_t* value_tile =
                Values::template dequantize<THREADS>(staged_values, dequantized + Keys::DEQUANTIZED_BYTES);
            if constexpr (!Keys::IS_FP16 || !Values::IS_FP16) __syncthreads();
            if (softmax.has_work()) {
                typename Softmax::Scores scores = {};
                softmax.score(scores, key_tile);
                softmax.add(scores, value_tile + 2 * first_dim, start);
            }
            __syncthreads();
            fetch(tile + Spec::STAGES);
        }
        if (softmax.has_work()) softmax.store_results(operands.out, first_dim);
    }
};
