// The quantized GEMM: out[m][n] = sum over k of x[m][k] W[n][k] + bias[n], where m is a token.
//
// As in Marlin, weights stay quantized, are repacked at load into fragment order (weights.h), and stream through a
// multistage cp.async pipeline (mainloop.h). Unlike Marlin, they are not dequantized to fp16: they meet int8
// activations in int8 MMAs, which a GeForce card runs four times as fast as fp16 MMAs with fp32
// accumulators (warp_gemm.h).
// The same code serves every M, with different tile shapes. Super-block types have two faster forms: on Hopper
// warpgroup_mainloop.h for a few dozen tokens, and from Ampere on w8a8.h for a long prefill.
//
// Layout: one launch serves all the matrices that read the same x, such as Q, K and V, even if their types differ
// (gemm.h.j2). Their outputs are side by side in fp32. With split-K, the consumer sums the partials (split_k.h).
// With a BATCH above 1, each of that many matrices multiplies its own group of x, which is padded to whole K tiles.
// Work: a block takes BLOCK_TILES weight tiles of 16 outputs, BLOCK_M tokens, and one split of K or one group.
#pragma once
#include "gpu/tiles/split_k.h"
#include "gpu/tiles/mainloop.h"

template <class Spec>
struct Gemm {
    static constexpr int THREADS = 32 * Spec::WARPS;
    static constexpr int WARP_M = Spec::WARP_M_FRAGMENTS * Layout::COLUMNS;
    static constexpr int BLOCK_M = Spec::M_WARPS * WARP_M;
    static constexpr int SHARED_BYTES = Spec::SHARED_BYTES;
    static_assert(Spec::SOFTCAP == 0 || Spec::Result::SPLIT_K == 1, "a softcap needs the whole sum");

    using Operands = typename Spec::Operands;

    static LUCE_INLINE int m_blocks(const Counts& bound) {
        return Spec::SMALL_M ? 1 : ceil_div(row_count<Spec>(bound), BLOCK_M);
    }
    static LUCE_INLINE int splits_of(const Counts& bound) {
        return Spec::SMALL_M || row_count<Spec>(bound) <= Spec::Result::SPLIT_K_TOKENS ? Spec::Result::SPLIT_K : 1;
    }
    static LUCE_INLINE int items(const Counts& bound) {
        return m_blocks(bound) * splits_of(bound) * Spec::BATCH * Spec::BLOCKS;
    }

    // M varies fastest, so blocks that read the same weights run together, and all but the first hit in L2.
    struct Item {
        int first_m, split, splits, block, group;

        DEVICE Item(const Counts& bound, int item) {
            splits = splits_of(bound);
            first_m = item % m_blocks(bound) * BLOCK_M;
            item /= m_blocks(bound);
            block = item % Spec::BLOCKS;
            split = Spec::BATCH > 1 ? 0 : item / Spec::BLOCKS;
            group = Spec::BATCH > 1 ? item / Spec::BLOCKS : 0;
        }
    };

    template <class Format, int BLOCK_TILES, int WARP_TILES, int STAGES, int CODEBOOK_COPIES, class Wait>
    static DEVICE void multiply(const Pass& pass, const Operands& operands, const Item& item, Matrix matrix, Wait wait) {
        using Block = BlockGemm<Spec, Format, BLOCK_TILES, WARP_TILES, STAGES, CODEBOOK_COPIES>;
        using Encoding = typename Block::Encoding;
        matrix.tiles += item.group * (Block::K_TILES * (matrix.n / 16) * Block::Weights::BYTES);
        matrix.first_column += item.group * matrix.n;
        Block block(matrix, item.block);
        int first_k_tile = item.split * Block::K_TILES / item.splits;
        int k_tiles = (item.split + 1) * Block::K_TILES / item.splits - first_k_tile;
        const int first_input = item.group * Block::K_TILES + first_k_tile;
        auto weights = block.weight_copier(matrix, first_k_tile);
        auto prefetch_and_wait = [&] {
            block.prefetch(weights, k_tiles, Spec::PREFETCH_BYTES, Spec::PREFETCH_BYTES_IN_FLIGHT);
            wait();
        };
        if constexpr (Block::IS_RESIDENT) {
            const typename Block::Resident activations(first_input, k_tiles);
            wait.fill(activations, prefetch_and_wait);
            if (!block.run(weights, activations, k_tiles, 1)) return;
        } else {
            const int rows = min(BLOCK_M, row_count<Spec>(pass.counts()) - item.first_m);
            prefetch_and_wait();
            StridedCopier<THREADS, Block::ACTIVATION_BYTES> activations(
                operands.x.template of<Encoding>() + activation_offset<Encoding>(first_input, item.first_m),
                rows * Encoding::STRIDE, activation_offset<Encoding>(1, 0));
            if (!block.run(weights, activations, k_tiles, rows)) return;
        }

        // `rows` is recomputed, because the mainloop has no register to keep it in.
        const int rows = Block::IS_RESIDENT ? 1 : row_count<Spec>(pass.counts()) - item.first_m;
        block.for_each_accumulator(matrix, rows, epilogue(pass, operands, item, matrix));
    }

    // For a fused epilogue at small M (gpu/fused/epilogue.h).
    static constexpr int COLUMN_STEP = 16;

    // `block` counts from the first block of a matrix that has n outputs.
    static DEVICE OutputTile tile_of(const Pass& pass, int block, int block_tiles, int n, int first_column) {
        const int first = block * block_tiles * 16;
        const int columns = min(block_tiles * 16, n - first);
        return {0, 0, row_count<Spec>(pass.counts()), first_column + first, columns, Spec::Result::SPLIT_K};
    }

    // Runs a mainloop of warpgroup_mainloop.h.
    template <class Mainloop, class Wait>
    static DEVICE void multiply_with_wgmma(const Pass& pass, const Operands& operands, const Item& item,
                                           const Matrix& matrix, Wait wait) {
        const int rows = row_count<Spec>(pass.counts()) - item.first_m;
        Mainloop(matrix, item.block, item.split, item.splits)
            .run(operands.x.tiled, item.first_m, rows, epilogue(pass, operands, item, matrix), wait);
    }

    static DEVICE auto epilogue(const Pass& pass, const Operands& operands, const Item& item, const Matrix& matrix) {
        float* out = operands.out.at(row_count<Spec>(pass.bound), item.split, item.first_m) + matrix.first_column;
        // The partial sums are added later, so only the first of them gets the bias.
        const float* bias = Spec::HAS_BIAS && item.split == 0 ? matrix.bias : nullptr;
        const float weight_scale = Spec::HAS_WEIGHT_SCALES && matrix.scale ? *matrix.scale : 1.f;
        return [=](int m, int n, float value) {
            if constexpr (Spec::HAS_WEIGHT_SCALES) value = __fmul_rn(value, weight_scale);
            if (bias) value += bias[n];
            if constexpr (Spec::SCALE != 1) value *= Spec::SCALE;
            if constexpr (Spec::SOFTCAP > 0) value = Spec::SOFTCAP * tanhf(value * (1 / Spec::SOFTCAP));
            out[m * Spec::Result::STRIDE + n] = value;
        };
    }
};
