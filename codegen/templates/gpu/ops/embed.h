// x[row] = table[token] * SCALE, as [row][WIDTH] floats. The table is in tiles like any matrix, so a tied head shares it.
// A warp unpacks one step of the tile that holds the token, and the lanes that own the token's row write it.
#pragma once
#include "gpu/tiles/weights.h"

template <class Spec>
struct Embed {
    using Format = typename Spec::Format;
    using Weights = Tile<Format>;
    using Unit = WarpPerUnit<Spec::WARPS, ceil_div(Spec::WIDTH, Weights::INPUTS)>;
    static constexpr int THREADS = 32 * Spec::WARPS, SHARED_BYTES = 0;

    struct Operands {
        float* x;
        const uint8_t* table;
    };

    static LUCE_INLINE int items(const Counts& bound) { return Unit::items(bound.rows); }

    static DEVICE float weight(const Weights& tile, int part, int word, uint32_t levels, int i) {
        if constexpr (Format::FLOAT) {
            return half_of(levels, i);
        } else {
            int own = Layout::own_of_word(word), block = Weights::GROUPED ? 0 : part;
            float scale = tile.scale(own, block), min = Format::MIN_SIGN ? tile.min(own, block) : 0.f;
            if constexpr (Weights::GROUPED) {
                int group = (part * 32 + word / 2 * 16) / Format::GROUP;
                scale *= tile.group_scale(own, group);
                if constexpr (Format::MIN_SIGN != 0) min *= Format::mins(tile.header[own], group / 4) >> group % 4 * 8 & 255;
            }
            return scale * int8_t(levels >> 8 * i) + min;
        }
    }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        constexpr int PER_WORD = Weights::INPUTS / 64;
        Unit unit(item);
        wait();
        if (unit.row >= pass.counts().rows) return;
        int token = pass.rows[unit.row].token;
        Weights tile;
        tile.open(operands.table + (size_t(unit.index) * ceil_div(Spec::TOKENS, 16) + token / 16) * Weights::BYTES, book_of<Format>());
        UNROLL for (int part = 0; part < PARTS; part++) {
            Words levels = tile.words(part);
            UNROLL for (int word = 0; word < 4; word++) {
                int column = unit.index * Weights::INPUTS + (part * 32 + Layout::byte_of_word(word)) / 4 * PER_WORD;
                Pack<float, PER_WORD> values;
                UNROLL for (int i = 0; i < PER_WORD; i++) values[i] = Spec::SCALE * weight(tile, part, word, levels[word], i);
                if (Layout::row(Layout::own_of_word(word)) == token % 16 && column < Spec::WIDTH)
                    values.store(operands.x + unit.row * Spec::WIDTH + column);
            }
        }
    }
};
