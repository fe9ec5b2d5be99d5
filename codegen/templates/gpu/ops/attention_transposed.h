// FlashAttention with its operands swapped: S^T = K Q^T, and O^T = V^T P^T. It serves decode, trees and prefill.
//
// The KV tile is the MMAs' A operand, as the weights are in a GEMM, and the queries lie along N. That has three uses.
// A quantized tile is dequantized in registers, once for all the block's queries. N may be any multiple of 8, so the
// 6 queries of one token or the 144 of a tree waste little of an MMA. And a tree's whole output fits one block.
//
// Layout: Q and P^T are in shared memory (transposed_mma.h). K and V tiles each have STAGES pipeline stages.
// Work: attention_work.h gives a block its queries and tiles. A block is two warpgroups. For S^T, a warp takes 16 keys
// and half of the queries. For O^T, it takes 32 dimensions, and all the queries or, with a head of 128, half of them.
#pragma once
#include "gpu/tiles/tma_pipeline.h"
#include "gpu/tiles/transposed_block.h"

// The mainloop with cp.async, in which both warpgroups take each step together.
template <class Spec, int QUERIES>
struct LockstepAttention {
    using Block = TransposedBlock<Spec, QUERIES, 1>;
    using Shared = typename Block::Shared;
    using Keys = typename Block::Keys;
    using Values = typename Block::Values;
    static constexpr int STAGES = Spec::STAGES, THREADS = 32 * Spec::WARPS;

    template <class Wait>
    static DEVICE void run(const typename Block::Work& work, const typename Spec::Operands& operands, Wait wait) {
        if (!work.has_results) return wait();
        // The copies alternate between K and V, and each is a group of its own.
        auto fetch = [&](bool is_value, int tile, int page) {
            if (tile < work.tiles) {
                const uint8_t* from = work.cache_tile(is_value, tile, page);
                if (is_value) Values::template fetch<THREADS>(Block::stage(true, tile), from);
                else Keys::template fetch<THREADS>(Block::stage(false, tile), from);
            }
            async_commit_group();
        };
        int page = Block::prologue(work, operands.queries, fetch, wait);
        Block block(work);
        _Pragma("unroll 1") for (int tile = 0; tile < work.tiles; tile++) {
            const bool is_masked = block.prepare_mask(tile);
            async_wait_group<2 * STAGES - 2>();
            __syncthreads();  // these keys have arrived, and every warp is done with the previous values
            fetch(true, tile + STAGES - 1, page);
            // The page table is read here, so that the scores hide its latency.
            page = work.page(tile + STAGES);
            work.template gather_ancestors<Keys>(Block::stage(false, tile), false, work.first_key(tile));
            typename Block::Scores scores = {};
            if (block.has_scores()) block.score(scores, tile, is_masked);

            __syncthreads();  // every warp is done with these keys
            fetch(false, tile + STAGES, page);
            // Few tiles raise a reference. The hint moves that code out of the mainloop.
            if (__builtin_expect(block.has_exceeded(tile, 0) | block.has_exceeded(tile, 1), false))
                block.raise_references(scores, tile, [] { __syncthreads(); });
            if (block.has_scores()) block.store_probabilities(scores, tile);

            async_wait_group<2 * STAGES - 1>();
            __syncthreads();  // these values have arrived, and the probabilities are complete
            work.template gather_ancestors<Values>(Block::stage(true, tile), true, work.first_key(tile));
            block.accumulate(tile);
        }
        block.store_results(operands.out);
    }
};

// Hopper's mainloop for quantized tiles, with TMA and FlashAttention-3's ping-pong schedule.
// Between two barriers, the first warpgroup scores a tile and then accumulates the previous one, and the second does
// the same in the other order. So each one's softmax overlaps the other's wgmmas. The results are those of lockstep.
template <class Spec, int QUERIES>
struct PingPongAttention {
    using Block = TransposedBlock<Spec, QUERIES, 2>;
    static constexpr int STAGES = Spec::STAGES;

    struct Shared {
        typename Block::Shared block;
        // The bulk copies complete on these mbarriers, one for each stage of K and of V.
        uint64_t full[2][STAGES];
        // The threads meet at these: each warpgroup by itself, and both together.
        // Named barriers would do that too, but with them compute-sanitizer's racecheck reports false hazards.
        uint64_t one_warpgroup[2], both_warpgroups;
    };

    static DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

    static DEVICE void arrive_and_wait(uint64_t* barrier) {
        const uint64_t state = ptx::mbarrier_arrive_state(barrier);
        while (!ptx::mbarrier_try_wait(barrier, state)) {}
    }
    static DEVICE void sync_warpgroup() { arrive_and_wait(&shared().one_warpgroup[threadIdx.x / warpgroup::THREADS]); }
    // Unlike __syncthreads(), this may be reached at different places.
    static DEVICE void sync_both_warpgroups() { arrive_and_wait(&shared().both_warpgroups); }

    static DEVICE uint64_t* mbarrier(bool is_value, int tile) {
        return &shared().full[is_value][unsigned(tile) % STAGES];
    }
    static DEVICE void wait_for_tile(bool is_value, int tile) {
        wait_for_phase(mbarrier(is_value, tile), unsigned(tile) / STAGES % 2);
    }

    template <class Wait>
    static DEVICE void run(const typename Block::Work& work, const typename Spec::Operands& operands, Wait wait) {
        if (!work.has_results) return wait();
        // Two threads of the second warpgroup start the copies, since that one is idle when there are few queries.
        auto copies = [](bool is_value) { return int(threadIdx.x) == warpgroup::THREADS + 32 * is_value; };
        auto fetch = [&](bool is_value, int tile, int page) {
            if (!copies(is_value) || tile >= work.tiles) return;
            const int bytes = is_value ? Block::Values::BYTES : Block::Keys::BYTES;
            const uint8_t* from = work.cache_tile(is_value, tile, page);
            ptx::mbarrier_arrive_expect_tx(mbarrier(is_value, tile), bytes);
            ptx::cp_async_bulk(Block::stage(is_value, tile), from, bytes, mbarrier(is_value, tile));
        };
        if (copies(false) || copies(true)) {
            UNROLL for (int stage = 0; stage < STAGES; stage++) ptx::mbarrier_init(mbarrier(copies(true), stage), 1);
            warpgroup::publish_shared_memory();
        }
        if (threadIdx.x < 2) ptx::mbarrier_init(&shared().one_warpgroup[threadIdx.x], warpgroup::THREADS);
        if (threadIdx.x == 0) ptx::mbarrier_init(&shared().both_warpgroups, 2 * warpgroup::THREADS);
        int page = Block::prologue(work, operands.queries, fetch, wait);
        __syncthreads();

        Block block(work);
        const bool lags = warpgroup::index() == 0;
        _Pragma("unroll 1") for (int tile = 0; tile < work.tiles + lags; tile++) {
            const int next_page = work.page(tile + STAGES);
            if (tile < work.tiles && block.has_scores()) {
                const bool is_masked = block.prepare_mask(tile);
                if (is_masked) sync_warpgroup();
                wait_for_tile(false, tile);
                typename Block::Scores scores;
                block.score(scores, tile, is_masked);
                sync_warpgroup();
                if (block.has_exceeded(tile, threadIdx.x / warpgroup::THREADS))
                    block.raise_references(scores, tile, [] { sync_warpgroup(); });
                block.store_probabilities(scores, tile);
            }
            // Past the barrier, this tile's probabilities are complete, and its K and the previous V stages are free.
            if (!lags) {
                sync_both_warpgroups();
                fetch(true, tile + STAGES - 1, page);
                fetch(false, tile + STAGES, page = next_page);
            }
            if (tile >= lags) {
                wait_for_tile(true, tile - lags);
                block.accumulate(tile - lags);
            }
            if (lags && tile < work.tiles) sync_both_warpgroups();
        }
        block.store_results(operands.out);
    }
};

template <class Spec>
struct AttentionTransposed {
    using Split = std::conditional_t<Spec::PING_PONG, PingPongAttention<Spec, Spec::QUERIES>,
                                     LockstepAttention<Spec, Spec::QUERIES>>;
    // A tail has the queries of one token, so it runs with the narrowest MMAs.
    using Tail = LockstepAttention<Spec, 16>;
    using SplitWork = typename Split::Block::Work;
    static constexpr int THREADS = 32 * Spec::WARPS, SHARED_BYTES = sizeof(typename Split::Shared);

    using Operands = typename Spec::Operands;

    // The tails come last, so that they fill the SMs that the splits leave idle.
    static LUCE_INLINE int items(const Counts& bound) {
        return SplitWork::split_items(bound) + Tail::Block::Work::tail_items(bound);
    }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        const int tail = item - SplitWork::split_items(pass.bound);
        if (Spec::KvSplit::EXACT_TREES && tail >= 0) Tail::run({pass, operands, tail, true}, operands, wait);
        else Split::run({pass, operands, item, false}, operands, wait);
    }
};
