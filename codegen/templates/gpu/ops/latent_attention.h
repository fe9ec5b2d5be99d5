// FlashAttention for multi-head latent attention (MLA) in the absorbed form, on every matrix layer.
//
// As in FlashMLA, a tile of cache rows is fetched once, and is then both the K tile and the V tile of all heads.
// A query of 576 values and its output fit neither one warp's registers nor, beside the tiles, a small GPU's shared
// memory. So DIM_WARPS warps share 16 queries, and divide the dimensions of both GEMMs. In Q K^T that is split-K: the
// warps exchange their partial scores through shared memory, and each then runs the same softmax. No MMA is repeated.
//
// Layout: shared memory has STAGES tiles in their cached type, one tile in fp16 if that type is quantized, and the
// partial scores (partial_scores.h).
// Work: attention_work.h gives a block its tiles, and 16 queries for each of its QUERY_WARPS.
#pragma once
#include "gpu/tiles/online_softmax.h"
#include "gpu/tiles/partial_scores.h"

template <class Spec>
struct LatentAttention {
    using Cache = KvCache<typename Spec::Heads>;
    using Rows = typename Cache::Keys;
    using Work = AttentionWork<Spec, 16 * Spec::QUERY_WARPS>;
    static constexpr int DIM_WARPS = 4, STAGES = Spec::STAGES, THREADS = 32 * Spec::WARPS;
    static constexpr int QK_DIM = Spec::Heads::HEAD_DIM / DIM_WARPS, OUT_DIM = Cache::VALUE_DIM / DIM_WARPS;
    using Softmax = OnlineSoftmax<Spec, Work, QK_DIM, OUT_DIM>;
    using Scores = typename Softmax::Scores;
    static constexpr int TILE_BYTES = STAGES * Rows::STAGED_BYTES + Rows::DEQUANTIZED_BYTES;
    using Exchange = PartialScores<Scores, TILE_BYTES>;
    static constexpr int SHARED_BYTES = TILE_BYTES + Spec::QUERY_WARPS * DIM_WARPS * 32 * sizeof(Scores);
    // A quantized tile frees its stage once it is dequantized. Any other is multiplied in place, so its stage is
    // refilled a tile later, or after a barrier of its own if it is the only one.
    static constexpr bool REFILLS_LAST = STAGES == 1 && !Rows::Element::QUANTIZED;
    static constexpr int PREFETCH_DEPTH = Rows::Element::QUANTIZED || STAGES == 1 ? STAGES : STAGES - 1;

    using Operands = typename Spec::Operands;

    // The tails come last, so that they fill the SMs that the splits leave idle.
    static LUCE_INLINE int items(const Counts& bound) { return Work::split_items(bound) + Work::tail_items(bound); }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        const int tail = item - Work::split_items(pass.bound);
        const bool is_tail = Spec::KvSplit::EXACT_TREES && tail >= 0;
        const Work work(pass, operands, is_tail ? tail : item, is_tail);
        if (!work.has_results) return wait();
        auto stage = [&](int tile) { return shared_memory() + unsigned(tile) % STAGES * Rows::STAGED_BYTES; };
        auto fetch = [&](int tile, int page) {
            if (tile < work.tiles) Rows::template fetch<THREADS>(stage(tile), work.cache_tile(false, tile, page));
            async_commit_group();
        };
        int fetched = 0;
        for (; fetched < PREFETCH_DEPTH && work.is_committed(fetched); fetched++) fetch(fetched, work.page(fetched));
        wait();
        for (; fetched < PREFETCH_DEPTH; fetched++) fetch(fetched, work.page(fetched));

        const int dim_warp = warp_index() % DIM_WARPS;
        Softmax softmax(work, work.first_query + warp_index() / DIM_WARPS * 16);
        if (softmax.has_work()) softmax.load_queries(operands.queries + dim_warp * QK_DIM);
        _Pragma("unroll 1") for (int tile = 0; tile < work.tiles; tile++) {
            // The page table is read here, so that the wait hides its latency.
            const int start = work.first_key(tile), next_page = work.page(tile + PREFETCH_DEPTH);
            async_wait_group<PREFETCH_DEPTH - 1>();
            __syncthreads();  // this tile has arrived, and every warp is done with the previous one and its scores
            work.template gather_ancestors<Rows>(stage(tile), false, start);
            const uint8_t* rows =
                Rows::template dequantize<THREADS>(stage(tile), shared_memory() + STAGES * Rows::STAGED_BYTES);
            if constexpr (!Rows::IS_FP16) __syncthreads();
            if constexpr (!REFILLS_LAST) fetch(tile + PREFETCH_DEPTH, next_page);

            Scores scores = {};
            if (softmax.has_work()) {
                softmax.score(scores, rows + 2 * dim_warp * QK_DIM);
                Exchange::store(scores);
            }
            __syncthreads();
            if (softmax.has_work()) {
                Exchange::add(scores);
                softmax.add(scores, rows + 2 * dim_warp * OUT_DIM, start);
            }
            if constexpr (REFILLS_LAST) {
                __syncthreads();
                fetch(tile + 1, next_page);
            }
        }
        if (softmax.has_work()) softmax.store_results(operands.out, dim_warp * OUT_DIM);
    }
};
