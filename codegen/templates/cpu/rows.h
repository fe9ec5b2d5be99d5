// Reads a row of DeepSeek V4's caches (kv/rows.h) as floats.
#pragma once
#include <array>

#include "cpu/vector.h"
#include "kv/rows.h"

template <class Element>
inline const std::array<float, 2 * Element::SIGN> CODE_VALUES = [] {
    std::array<float, 2 * Element::SIGN> values;
    for (uint32_t code = 0; code < values.size(); code++) values[code] = Element::decode(code);
    return values;
}();

template <class Rows>
LUCE_INLINE void load_row(const uint8_t* row, float* to) {
    using Row = kv::Row<Rows>;
    constexpr int PER_BYTE = 8 / Rows::BITS, MASK = (1 << Rows::BITS) - 1;
    for (int block = 0; block < Row::BLOCKS; block++) {
        const float scale = Row::scale_of(row[Row::SCALES_OFFSET + block]);
        for (int i = block * Rows::BLOCK; i < (block + 1) * Rows::BLOCK; i++) {
            const int code = row[Row::CODES_OFFSET + i / PER_BYTE] >> i % PER_BYTE * Rows::BITS & MASK;
            to[i] = scale * CODE_VALUES<typename Row::Element>[code];
        }
    }
    for (int i = 0; i < Rows::FP16_CHANNELS; i += LANES)
        store(to + Row::CODED + i, from_fp16(load<Uint16s>(row + 2 * i)));
}
