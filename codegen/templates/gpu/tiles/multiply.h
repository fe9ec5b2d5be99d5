// One step of a product for one warp: TILES tiles of weights by GROUPS groups of rows, all in shared memory.
//
// Every instruction that touches a sum is spelled out, so that all shapes of block round alike.
#pragma once
#include "gpu/tiles/weights.h"

template <class Format, int TILES, int GROUPS, int FIRM_SUMS>
struct WarpProduct {
    using Weights = Tile<Format>;
    static constexpr int STRIDE = Weights::Encoding::STRIDE, SUMS = Layout::SUMS;

    float sums[TILES][GROUPS][SUMS] = {};

    DEVICE void add(const uint8_t* weights, Book book, const uint8_t* inputs) {
        Weights tiles[TILES];
        UNROLL for (int t = 0; t < TILES; t++) tiles[t].open(weights + t * Weights::BYTES, book);
        if constexpr (Format::FLOAT) add_halves(tiles, inputs);
        else if constexpr (Weights::GROUPED) add_grouped(tiles, inputs);
        else add_blocks(tiles, inputs);
    }

private:
    // With many sums, loads that ran far ahead would push them out of their registers.
    static DEVICE void hold_loads_back() {
        constexpr bool MANY_SCALES = Format::BLOCK < 256 && GROUPS >= 4;
        if constexpr (!Format::FLOAT && (TILES * GROUPS * SUMS >= FIRM_SUMS || (MANY_SCALES && TILES == 1))) insist_on_order();
        else if constexpr (!Format::FLOAT && TILES * GROUPS * SUMS > 8) keep_order();
    }

    static DEVICE const uint8_t* group(const uint8_t* inputs, int g) { return inputs + g * Layout::GROUP * STRIDE; }

    static DEVICE float input_scale(const uint8_t* inputs, int g, int sum, int block) {
        return reinterpret_cast<const float*>(group(inputs, g) + Layout::column_of_sum(sum) * STRIDE + SCALES_AT)[block];
    }

    // Calls visit(t, g, part, rows, columns) for each pair of operands, unpacking and loading each of them once.
    template <class Visit>
    static DEVICE void each_part(Weights (&tiles)[TILES], const uint8_t* inputs, Visit visit) {
        UNROLL for (int part = 0; part < PARTS; part += 2) {
            if (part > 0) hold_loads_back();
            Rows rows[TILES][2];
            UNROLL for (int t = 0; t < TILES; t++)
                UNROLL for (int n = 0; n < 2; n++) rows[t][n] = make_rows(tiles[t].words(part + n));
            UNROLL for (int g = 0; g < GROUPS; g++) {
                if (GROUPS >= 8 && g == GROUPS / 2) hold_loads_back();
                Columns columns[2];
                load_columns(columns, group(inputs, g) + 32 * part, STRIDE);
                UNROLL for (int t = 0; t < TILES; t++)
                    UNROLL for (int n = 0; n < 2; n++) visit(t, g, part + n, rows[t][n], columns[n]);
            }
        }
    }

    static DEVICE void add_mins(float (&to)[SUMS], const Rows& mins, const uint8_t* inputs, int g) {
        Columns input_sums[1];
        load_columns(input_sums, group(inputs, g) + SUMS_AT, STRIDE);
        multiply_halves(to, mins, input_sums[0]);
    }

    DEVICE void add_halves(Weights (&tiles)[TILES], const uint8_t* inputs) {
        each_part(tiles, inputs, [&](int t, int g, int, const Rows& rows, const Columns& columns) { multiply_halves(sums[t][g], rows, columns); });
    }

    // The groups' scales are integers, so a whole step adds up exactly and meets floats once.
    DEVICE void add_grouped(Weights (&tiles)[TILES], const uint8_t* inputs) {
        constexpr int PER_PART = 32 / Format::GROUP;
        int whole[TILES][GROUPS][SUMS] = {};
        each_part(tiles, inputs, [&](int t, int g, int part, const Rows& rows, const Columns& columns) {
            UNROLL for (int half = 0; half < PER_PART; half++) {
                int dots[SUMS] = {};
                if constexpr (PER_PART == 1) multiply_bytes(dots, rows, columns);
                else multiply_16_bytes(dots, rows, columns, half);
                UNROLL for (int i = 0; i < SUMS; i++)
                    whole[t][g][i] += times_small(dots[i], tiles[t].group_scale(Layout::own_of_sum(i), part * PER_PART + half));
            }
        });
        hold_loads_back();
        UNROLL for (int t = 0; t < TILES; t++) {
            [[maybe_unused]] Rows mins;
            if constexpr (Format::MIN_SIGN != 0) mins = make_rows(tiles[t].min_words());
            UNROLL for (int g = 0; g < GROUPS; g++) {
                [[maybe_unused]] float offsets[SUMS] = {};
                if constexpr (Format::MIN_SIGN != 0) add_mins(offsets, mins, inputs, g);
                UNROLL for (int i = 0; i < SUMS; i++) {
                    float step = tiles[t].scale(Layout::own_of_sum(i)) * float(whole[t][g][i]);
                    if constexpr (Format::MIN_SIGN != 0) step = fmaf(tiles[t].min(Layout::own_of_sum(i)), offsets[i], step);
                    sums[t][g][i] = fmaf(input_scale(inputs, g, i, 0), step, sums[t][g][i]);
                }
            }
        }
    }

    DEVICE void add_blocks(Weights (&tiles)[TILES], const uint8_t* inputs) {
        // Integers added to these bits stay exact as floats, and a subtraction is cheaper than a conversion.
        constexpr int BIAS_BITS = 0x4b400000;
        constexpr float BIAS = 12582912.f;
        each_part(tiles, inputs, [&](int t, int g, int part, const Rows& rows, const Columns& columns) {
            int dots[SUMS];
            UNROLL for (int i = 0; i < SUMS; i++) dots[i] = BIAS_BITS;
            multiply_bytes(dots, rows, columns);
            UNROLL for (int i = 0; i < SUMS; i++) {
                float scale = tiles[t].scale(Layout::own_of_sum(i), part) * input_scale(inputs, g, i, part);
                sums[t][g][i] = fmaf(bits_as<float>(dots[i]) - BIAS, scale, sums[t][g][i]);
            }
        });
        if constexpr (Format::MIN_SIGN != 0) {
            static_assert(Format::MIN_SIGN == 1);
            UNROLL for (int t = 0; t < TILES; t++) {
                Rows mins = make_rows(tiles[t].min_words());
                UNROLL for (int g = 0; g < GROUPS; g++) add_mins(sums[t][g], mins, inputs, g);
            }
        }
    }
};
