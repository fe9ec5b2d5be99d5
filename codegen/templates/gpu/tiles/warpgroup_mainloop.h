// The thread block's GEMM mainloop on Hopper for passes of a few dozen tokens, with TMA and wgmma (warpgroup_gemm.h).
//
// With so many activations in each stage, the copies of mainloop.h would take as long as the arithmetic.
// Here they cost the consumers nothing, and the consumers drift apart, so that one's MMAs overlap another's scaling.
//
// Layout: a stage has one K tile of the activations, and of ROUND_TILES weight tiles.
// Work: a block takes BLOCK_TILES weight tiles in rounds of up to ROUND_TILES, one for each consumer warp.
// The producer runs ahead into the next round.
#pragma once
#include "gpu/tiles/mainloop.h"
#include "gpu/tiles/tma_pipeline.h"
#include "gpu/tiles/warpgroup_gemm.h"

template <class Spec, class Format, int BLOCK_TILES, int STAGES>
class WarpgroupMainloop {
public:
    DEVICE WarpgroupMainloop(const Matrix& matrix, int block, int split, int splits)
        : matrix_(matrix),
          first_tile_((block - matrix.first_block) * BLOCK_TILES),
          end_tile_(min(first_tile_ + BLOCK_TILES, ceil_div(matrix.n, 16))),
          first_k_tile_(split * Spec::SEGMENTS / splits),
          end_k_tile_((split + 1) * Spec::SEGMENTS / splits) {}

    // Calls store(m, n, value) for each result, where m counts from `first_m`.
    template <class Store, class Wait>
    DEVICE void run(const TiledActivations& x, int first_m, int rows, Store store, Wait wait) const {
        Pipeline::run([&] { produce(x, first_m, wait); },
                      [&](int consumer) {
                          wait();
                          consume(consumer, rows, store);
                      });
    }

private:
    using Weights = WeightTile<Format>;
    static constexpr int FRAGMENTS = Spec::WARP_M_FRAGMENTS, CONSUMERS = 3, ROUND_TILES = CONSUMERS * warpgroup::WARPS;

    struct Stage {
        StagedActivations<8 * FRAGMENTS> x;
        uint8_t weights[ROUND_TILES][Weights::BYTES];
    };

    using Pipeline = TmaPipeline<Stage, STAGES, CONSUMERS>;
    using Cursor = typename Pipeline::Cursor;
    static_assert(Pipeline::THREADS == 32 * Spec::WARPS && sizeof(typename Pipeline::Shared) <= Spec::SHARED_BYTES);

    DEVICE void copy_weights(const Cursor& cursor, int tile, int k_tile) const {
        const int bytes = min(ROUND_TILES, end_tile_ - tile) * Weights::BYTES;
        const size_t index = size_t(k_tile) * ceil_div(matrix_.stored_n, 16) + tile;
        cursor.acquire(sizeof cursor.stage().x + bytes);
        cursor.copy(cursor.stage().weights, matrix_.tiles + index * Weights::BYTES, bytes);
    }

    template <class Wait>
    DEVICE void produce(const TiledActivations& x, int first_m, Wait wait) const {
        // Weights do not depend on the previous op, so the first stages' loads start before wait().
        const int prefetched = min(STAGES, end_k_tile_ - first_k_tile_);
        _Pragma("unroll 1") for (int n = 0; n < prefetched; n++) copy_weights({n, 0}, first_tile_, first_k_tile_ + n);
        wait();
        Cursor cursor;
        _Pragma("unroll 1") for (int tile = first_tile_; tile < end_tile_; tile += ROUND_TILES)
            _Pragma("unroll 1") for (int k_tile = first_k_tile_; k_tile < end_k_tile_; k_tile++) {
                if (tile > first_tile_ || k_tile >= first_k_tile_ + prefetched) copy_weights(cursor, tile, k_tile);
                auto& staged = cursor.stage().x;
                UNROLL for (int slice = 0; slice < SLICES_PER_K_TILE; slice++)
                    cursor.copy(staged.codes[slice], x.codes(k_tile, first_m, slice * SLICE_K), sizeof staged.codes[0]);
                cursor.copy(staged.sums, x.sums(k_tile, first_m), sizeof staged.sums);
                cursor.copy(staged.scales, x.scales(k_tile, first_m), sizeof staged.scales);
                cursor = cursor.next();
            }
    }

    template <class Store>
    DEVICE void consume(int consumer, int rows, Store store) const {
        Cursor cursor;
        _Pragma("unroll 1") for (int tile = first_tile_; tile < end_tile_; tile += ROUND_TILES) {
            // In a warpgroup with any work, a warp beyond the last tile multiplies stale bytes, and stores nothing.
            const bool has_work = tile + consumer * warpgroup::WARPS < end_tile_;
            WarpgroupGemm<Format, FRAGMENTS> gemm;
            _Pragma("unroll 1") for (int k_tile = first_k_tile_; k_tile < end_k_tile_; k_tile++) {
                cursor.wait_until_full();
                if (has_work) gemm.accumulate(cursor.stage().weights[warp_index()], cursor.stage().x);
                cursor.release();
                cursor = cursor.next();
            }
            UNROLL for (int f = 0; f < FRAGMENTS; f++)
                UNROLL for (int i = 0; i < 4; i++) {
                    const int m = 8 * f + Layout::column_of_acc(i), n = 16 * (tile + warp_index()) + Layout::row(i / 2);
                    if (m < rows && n < min(16 * end_tile_, matrix_.n)) store(m, n, gemm.acc[f][i]);
                }
        }
    }

    const Matrix& matrix_;
    const int first_tile_, end_tile_, first_k_tile_, end_k_tile_;
};
