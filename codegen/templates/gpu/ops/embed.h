// The embedding lookup: x[token] = table[token id] * SCALE, as [token][WIDTH] fp32.
// With TAKES_GIVEN it skips a token whose embedding is given, since the host has already written that row of x.
//
// Layout: the table is repacked like any GEMM weight (weights.h), so a tied LM head shares it.
// Work: a warp dequantizes one K tile of the 16 rows that include the token's. The lanes that hold that row write it.
#pragma once
#include "gpu/tiles/weights.h"

template <class Spec>
struct Embed {
    using Format = typename Spec::Format;
    using Weights = WeightTile<Format>;
    using Task = WarpTask<Spec::WARPS, ceil_div(Spec::WIDTH, Weights::K)>;
    static constexpr int THREADS = 32 * Spec::WARPS, SHARED_BYTES = 0;

    using Operands = typename Spec::Operands;

    static LUCE_INLINE int items(const Counts& bound) { return Task::items(bound.tokens); }

    static DEVICE float weight(const Weights& tile, int k_step, int reg, uint32_t levels, int i) {
        if constexpr (Format::FLOAT) {
            return unpack_fp16(levels, i);
        } else {
            int lane_row = Layout::lane_row_of_a(reg);
            int group = (k_step * 32 + reg / 2 * 16) / Format::GROUP;
            int block = Weights::SUPERBLOCK ? 0 : group;
            float scale = tile.scale(lane_row, block);
            float min = Format::MIN_SIGN ? tile.min(lane_row, block) : 0.f;
            if constexpr (Weights::SUPERBLOCK) {
                scale *= tile.group_scale(lane_row, group);
                if constexpr (Format::MIN_SIGN != 0)
                    min *= Format::mins(tile.header[lane_row], group / 4) >> group % 4 * 8 & 255;
            }
            return scale * int8_t(levels >> 8 * i) + min;
        }
    }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        constexpr int PER_REGISTER = Weights::K / 64;
        Task task(item);
        wait();
        if (task.token >= pass.counts().tokens) return;
        if (Spec::TAKES_GIVEN && pass.tokens[task.token].id < 0) return;
        int token_id = table_row(pass.tokens[task.token]);
        Weights tile;
        tile.open(
            operands.table + (size_t(task.index) * ceil_div(Spec::VOCAB_SIZE, 16) + token_id / 16) * Weights::BYTES,
            global_codebook<Format>());
        UNROLL for (int k_step = 0; k_step < K_STEPS; k_step++) {
            Registers levels = tile.unpack(k_step);
            UNROLL for (int reg = 0; reg < 4; reg++) {
                int column = task.index * Weights::K + (k_step * 32 + Layout::byte_of_a(reg)) / 4 * PER_REGISTER;
                Pack<float, PER_REGISTER> values;
                UNROLL for (int i = 0; i < PER_REGISTER; i++)
                    values[i] = Spec::SCALE * weight(tile, k_step, reg, levels[reg], i);
                if (Layout::row(Layout::lane_row_of_a(reg)) == token_id % 16 && column < Spec::WIDTH)
                    values.store(operands.out + task.token * Spec::WIDTH + column);
            }
        }
    }
};
