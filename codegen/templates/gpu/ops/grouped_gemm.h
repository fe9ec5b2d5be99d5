// The MoE grouped GEMM: out = W[expert] x + bias[expert] for each (token, expert) pair, in one launch for all experts.
//
// It shares the dense GEMM's mainloop (mainloop.h). The copy to shared memory gathers an expert's tokens and the
// epilogue scatters them, so the activations are never permuted in global memory.
//
// Layout: out is [token][TOP_K][N] fp32. Each expert's matrix is repacked separately, and may be in host memory.
// With PER_EXPERT_INPUTS (the down projection), a token has TOP_K inputs in a row, each padded to whole K tiles.
// Work: a block takes one M tile of the dispatch table (common/routing.h), and BLOCK_TILES weight tiles of its expert.
// The grid is sized for the most M tiles possible, and the surplus blocks return at once.
#pragma once
#include "common/routing.h"
#include "gpu/tiles/mainloop.h"

template <class Spec>
struct GroupedGemm {
    using Dispatch = DispatchTable<typename Spec::Dispatch>;
    static constexpr int THREADS = 32 * Spec::WARPS;
    static constexpr int SHARED_BYTES = Spec::SHARED_BYTES;
    static constexpr int TOP_K = Dispatch::TOP_K;
    static constexpr int BLOCK_M = Dispatch::block_m(Spec::LARGE_M);
    static constexpr int N = Spec::Result::STRIDE / TOP_K;
    static_assert(BLOCK_M == Spec::M_WARPS * Spec::WARP_M_FRAGMENTS * Layout::COLUMNS);

    using Operands = typename Spec::Operands;

    static LUCE_INLINE int items(const Counts& bound) {
        return Dispatch::max_m_tiles(bound.tokens, Spec::LARGE_M) * Spec::BLOCKS;
    }

    struct Item {
        int m_tile, block;

        DEVICE Item(const Counts&, int item) : m_tile(item / Spec::BLOCKS), block(item % Spec::BLOCKS) {}
    };

    // Gathers the M tile's activations, a K tile at a time. A thread copies the same 16-byte chunks of every K tile.
    template <class Encoding, int K_TILES>
    struct GatherCopier {
        static constexpr int ROW_CHUNKS = Encoding::STRIDE / 16;
        static constexpr int ITERATIONS = ceil_div(BLOCK_M * ROW_CHUNKS, THREADS);
        const uint8_t* k_tile;
        int offsets[ITERATIONS], chunks;

        template <class PairOf>
        DEVICE GatherCopier(const uint8_t* activations, PairOf pair_of, int rows)
            : k_tile(activations), chunks(rows * ROW_CHUNKS) {
            UNROLL for (int iteration = 0; iteration < ITERATIONS; iteration++) {
                int chunk = iteration * THREADS + threadIdx.x;
                int pair = pair_of(min(chunk / ROW_CHUNKS, rows - 1));
                offsets[iteration] =
                    activation_offset<Encoding>(Spec::PER_EXPERT_INPUTS ? pair % TOP_K * K_TILES : 0, pair / TOP_K) +
                    chunk % ROW_CHUNKS * 16;
            }
        }

        DEVICE void copy_next(uint8_t* shared) {
            UNROLL for (int iteration = 0; iteration < ITERATIONS; iteration++)
                if (int chunk = iteration * THREADS + threadIdx.x; chunk < chunks)
                    async_copy_16(shared + 16 * chunk, k_tile + offsets[iteration]);
            k_tile += activation_offset<Encoding>(1, 0);
        }
    };

    template <class Format, int BLOCK_TILES, int WARP_TILES, int STAGES, int CODEBOOK_COPIES, class Wait>
    static DEVICE void multiply(const Pass&, const Operands& operands, const Item& item, Matrix matrix, Wait wait) {
        using Block = BlockGemm<Spec, Format, BLOCK_TILES, WARP_TILES, STAGES, CODEBOOK_COPIES>;
        using Encoding = typename Block::Encoding;
        // Which weights to read depends on the router, so nothing can be prefetched before the wait.
        wait();
        const Dispatch& dispatch = *operands.dispatch;
        const auto m_tile = dispatch.m_tiles[Spec::LARGE_M][item.m_tile];
        if (!Spec::ONE_TOKEN && item.m_tile >= dispatch.m_tile_count(Spec::LARGE_M)) return;
        const int32_t* pairs = dispatch.pairs[m_tile.expert] + m_tile.first_pair;
        // With one token, M tile i is pair i (portable/moe_route.h), which saves a round trip to memory.
        auto pair_of = [&](int row) { return Spec::ONE_TOKEN ? item.m_tile : pairs[row]; };
        const int rows = Spec::ONE_TOKEN ? 1 : dispatch.rows_of(m_tile, Spec::LARGE_M);
        matrix.tiles = expert_matrix<Spec::INDIRECT>(m_tile.expert, matrix.tiles,
                                                     Block::K_TILES * (matrix.n / 16) * Block::Weights::BYTES);
        if (Spec::INDIRECT && !matrix.tiles) return;  // another device computes this expert

        Block block(matrix, item.block);
        auto weights = block.weight_copier(matrix, 0);
        // Further weights follow their activations, which would otherwise queue behind them all.
        block.prefetch(weights, Block::K_TILES, Block::WEIGHT_BYTES, 0);
        if (Spec::HAS_BIAS && matrix.bias) block.start_from_bias(matrix.bias + m_tile.expert * matrix.n, matrix.n);
        if constexpr (Block::IS_RESIDENT) {
            const typename Block::Resident activations(pair_of(0) * Block::K_TILES, Block::K_TILES);
            wait.fill(activations, [] {});
            if (!block.run(weights, activations, Block::K_TILES, rows)) return;
        } else {
            GatherCopier<Encoding, Block::K_TILES> activations(operands.x.template of<Encoding>(), pair_of, rows);
            if (!block.run(weights, activations, Block::K_TILES, rows)) return;
        }
        float* out = operands.out + matrix.first_column;
        const float scale = Spec::HAS_WEIGHT_SCALES && matrix.scale ? matrix.scale[m_tile.expert] : 1.f;
        auto store = [&](int m, int n, float value) { out[size_t(pair_of(m)) * N + n] = value * scale; };
        block.for_each_accumulator(matrix, rows, store);
    }
};
