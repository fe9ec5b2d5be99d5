// What the two mainloops of a vision encoder's GEMM share: the copies of a pipeline stage, and the epilogue.
//
// Layout: the weights are the MMAs' A operand, in the fp16 tiles of weights.h. The activations are row-major fp16.
// A stage holds BLOCK_K inputs of the block's weights, as [tile][K step][lane], and then of its tokens.
// Work: a block takes BLOCK_N outputs by BLOCK_M tokens. M varies fastest, so blocks that share weights run together.
#pragma once
#include "gpu/float16.h"
#include "gpu/tiles/weights.h"

// `Rows` lays out the tokens in a stage. It has their STRIDE, and the offset(row, byte) of each 16 bytes.
template <class Spec, class Rows>
class EncoderGemmBlock {
public:
    using Operands = typename Spec::Operands;
    static constexpr int THREADS = 32 * Spec::WARPS, STEPS = Spec::BLOCK_K / 16;
    static constexpr int K_TILES = ceil_div(Spec::INPUTS, Spec::BLOCK_K);
    static constexpr int WEIGHT_BYTES = 2 * Spec::BLOCK_N * Spec::BLOCK_K;
    static constexpr int STAGE_BYTES = WEIGHT_BYTES + Spec::BLOCK_M * Rows::STRIDE;

    static LUCE_INLINE int m_blocks(const Counts& bound) { return ceil_div(bound.tokens, Spec::BLOCK_M); }
    static LUCE_INLINE int items(const Counts& bound) {
        return m_blocks(bound) * ceil_div(Spec::OUTPUTS, Spec::BLOCK_N);
    }

    DEVICE EncoderGemmBlock(const Pass& pass, const Operands& operands, int item)
        : operands_(operands),
          first_m_(item % m_blocks(pass.bound) * Spec::BLOCK_M),
          first_n_(item / m_blocks(pass.bound) * Spec::BLOCK_N),
          rows_(pass.counts().tokens - first_m_) {}

    DEVICE bool has_work() const { return rows_ > 0; }

    static DEVICE const uint8_t* tokens(int k_tile) { return stage(k_tile) + WEIGHT_BYTES; }
    static DEVICE FragmentA weights(int k_tile, int tile, int step) {
        const uint8_t* plane = stage(k_tile) + (tile * STEPS + step) * PLANE_BYTES;
        return make_fragment_a(Registers::load(plane + 16 * lane_index()));
    }

    // Starts a K tile's copies, as one group. Indices beyond an edge are clamped, so that no copy needs a predicate.
    // The inputs beyond K then meet the zeros that pad the weights.
    DEVICE void fetch(int k_tile) const {
        if (k_tile < K_TILES) {
            const unsigned k = k_tile * Spec::BLOCK_K;
            const uint8_t* matrix =
                operands_.matrix + size_t(k / Tile::K) * N_TILES * Tile::BYTES + k % Tile::K / 16 * PLANE_BYTES;
            for_each_chunk<WEIGHT_BYTES / 16>([&](unsigned chunk) {
                const int tile = min(first_n_ / 16 + int(chunk / TILE_CHUNKS), N_TILES - 1);
                async_copy_16(stage(k_tile) + 16 * chunk, matrix + tile * Tile::BYTES + chunk % TILE_CHUNKS * 16);
            });
            const uint16_t* x = operands_.x + size_t(first_m_) * Spec::INPUTS;
            for_each_chunk<Spec::BLOCK_M * ROW_CHUNKS>([&](unsigned chunk) {
                const int row = chunk / ROW_CHUNKS, byte = chunk % ROW_CHUNKS * 16;
                int column = k + byte / 2;
                if constexpr (Spec::INPUTS % Spec::BLOCK_K != 0) column = min(column, Spec::INPUTS - 8);
                async_copy_16(stage(k_tile) + WEIGHT_BYTES + Rows::offset(row, byte),
                              x + min(row, rows_ - 1) * Spec::INPUTS + column);
            });
        }
        async_commit_group();
    }

    // The epilogue of one of the block's weight tiles, for the fragments of tokens from `first_row` on.
    // A row beyond the edge is a copy of the last, and is stored over it. A branch for each would serialize them all.
    template <int FRAGMENTS>
    DEVICE void store(const float (&acc)[FRAGMENTS][Layout::ACC_SIZE], int tile, int first_row) const {
        constexpr int BATCH = FRAGMENTS % 8 ? FRAGMENTS : 8;
        const int first_output = first_n_ + 16 * tile;
        if (first_output >= Spec::OUTPUTS) return;
        auto output = [&](int i) { return first_output + Layout::row(Layout::lane_row_of_acc(i)); };
        auto exists = [&](int i) { return Spec::OUTPUTS % 16 == 0 || output(i) < Spec::OUTPUTS; };
        auto at = [&](auto* matrix, int f, int i) {
            const int row = min(first_row + f * Layout::COLUMNS + Layout::column_of_acc(i), rows_ - 1);
            return matrix + (size_t(first_m_) * Spec::OUTPUTS + output(0)) + row * Spec::OUTPUTS +
                   (output(i) - output(0));
        };
        float bias[Layout::ACC_SIZE];
        UNROLL for (int i = 0; i < Layout::ACC_SIZE; i++)
            bias[i] = Spec::HAS_BIAS && exists(i) ? operands_.bias[output(i)] : 0;
        UNROLL for (int first = 0; first < FRAGMENTS; first += BATCH) {
            if (first_row + first * Layout::COLUMNS >= rows_) return;
            // A batch's loads all come before its stores, so that their latencies overlap.
            float other[BATCH][Layout::ACC_SIZE];
            UNROLL for (int f = 0; f < BATCH; f++)
                UNROLL for (int i = 0; i < Layout::ACC_SIZE; i++)
                    other[f][i] = !Spec::Combine::NONE && exists(i) ? *at(operands_.other, first + f, i) : 0;
            UNROLL for (int f = 0; f < BATCH; f++)
                UNROLL for (int i = 0; i < Layout::ACC_SIZE; i++)
                    if (exists(i))
                        *at(operands_.out, first + f, i) = combine(activate(acc[first + f][i] + bias[i]), other[f][i]);
        }
    }

private:
    using Tile = WeightTile<Floating>;
    static constexpr int N_TILES = ceil_div(Spec::OUTPUTS, 16);
    // The 16-byte chunks that a stage has of one weight tile, and of one token.
    static constexpr int TILE_CHUNKS = STEPS * PLANE_BYTES / 16, ROW_CHUNKS = Spec::BLOCK_K / 8;
    static_assert(Tile::K % Spec::BLOCK_K == 0 && Spec::INPUTS % 8 == 0 && Spec::STAGES >= 2);

    static DEVICE uint8_t* stage(int k_tile) { return shared_memory() + unsigned(k_tile) % Spec::STAGES * STAGE_BYTES; }

    template <int COUNT, class Copy>
    static DEVICE void for_each_chunk(Copy copy) {
        UNROLL for (int first = 0; first < COUNT; first += THREADS)
            if (first + THREADS <= COUNT || first + int(threadIdx.x) < COUNT) copy(first + threadIdx.x);
    }

    static DEVICE float activate(float x) {
        using Activation = typename Spec::Activation;
        static_assert(Activation::GELU || Activation::GELU_TANH || Activation::SILU);
        if constexpr (!Spec::HAS_ACTIVATION) return x;
        else if constexpr (Activation::GELU) return x * (0.5f + 0.5f * erff(0.7071067812f * x));
        else return Activation::SILU ? silu(x) : gelu(x);
    }

    static DEVICE float combine(float x, float other) {
        return Spec::Combine::ADD ? x + other : Spec::Combine::MULTIPLY ? x * other : x;
    }

    const Operands& operands_;
    const int first_m_, first_n_, rows_;
};
