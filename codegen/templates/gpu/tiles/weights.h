// A matrix as the kernels read it: [step][tile] of 16 outputs by one step of inputs, at the size it has in the file.
//
// A quantized tile is 256 inputs deep, in eight parts of 32. Its codes come first, cut into planes of 8, 4, 2 or 1
// bits: a plane of width W is W x 32 lanes x 16 bytes, and each byte holds the bits of one weight from each of 8 / W
// parts. A shift and a mask thus turn a lane's 16 bytes into its four words of a part. The 16 outputs' headers follow,
// as the file has them. A float tile is 128 inputs deep: [8 parts][32 lanes] x 16 bytes of halves.
#pragma once
#include "gpu/tiles/inputs.h"

constexpr int PARTS = 8, PLANE_BYTES = 32 * 16;
using Words = Pack<uint32_t, 4>;

template <class Format, bool FLOAT = Format::FLOAT>
struct Tile;

template <class Format>
struct Tile<Format, true> {
    using Encoding = Halves;
    static constexpr int INPUTS = 128, BYTES = PARTS * PLANE_BYTES;
    const uint8_t* bytes;

    DEVICE void open(const uint8_t* tile) { bytes = tile; }
    DEVICE Words words(int part) const { return Words::load(bytes + part * PLANE_BYTES + lane_index() * 16); }
};

template <class Format>
struct Tile<Format, false> {
    static constexpr bool GROUPED = Format::BLOCK == 256;
    using Encoding = std::conditional_t<GROUPED, Q256, Q32>;
    static constexpr int INPUTS = 256, BLOCKS = INPUTS / Format::BLOCK, BYTES = 16 * BLOCKS * Format::BYTES;
    // Whole words of each header lie together, so that they stay aligned; an odd half comes after all of them.
    static constexpr int HEADER_BYTES = BLOCKS * Format::HEADER_BYTES, HEADER_WORDS = HEADER_BYTES / 4;
    static constexpr int HEADERS_AT = Format::BITS * PLANE_BYTES, ODD_HALVES_AT = HEADERS_AT + 16 * 4 * HEADER_WORDS;
    // Signed codes sit at the top of their byte, where they need no sign extension, and scale() makes up for it.
    static constexpr int LIFT = Format::ZERO ? 8 - Format::BITS : 0;
    static_assert(Format::ZERO == 0 || Format::ZERO == 1 << (Format::BITS - 1));

    const uint8_t* bytes;
    uint32_t header[Layout::OWN][HEADER_WORDS + 1];
    Words planes[Format::BITS];

    static DEVICE constexpr int header_offset(int row, int byte) {
        return byte < 4 * HEADER_WORDS ? HEADERS_AT + row * 4 * HEADER_WORDS + byte : ODD_HALVES_AT + row * 2 + byte % 2;
    }

    // The plane of this width holds a code's bits from low_bit(), and starts at plane index low_bit() too.
    static DEVICE constexpr int low_bit(int width) { return Format::BITS & ~(2 * width - 1); }

    DEVICE void open(const uint8_t* tile) {
        bytes = tile;
        UNROLL for (int own = 0; own < Layout::OWN; own++) {
            auto words = Pack<uint32_t, HEADER_WORDS>::load(tile + header_offset(Layout::row(own), 0));
            UNROLL for (int i = 0; i < HEADER_WORDS; i++) header[own][i] = words[i];
            if constexpr (HEADER_BYTES % 4) header[own][HEADER_WORDS] = half_bits(own, 4 * HEADER_WORDS);
        }
    }

    // A part's levels as int8. The parts must be asked for in order: each plane is loaded when first needed.
    DEVICE Words words(int part) {
        Words levels = {};
        UNROLL for (int width = 8; width > 0; width /= 2) {
            if (!(Format::BITS & width)) continue;
            int plane = low_bit(width) + part * width / 8, from = part * width % 8, to = low_bit(width) + LIFT;
            if (from == 0) planes[plane] = Words::load(bytes + plane * PLANE_BYTES + lane_index() * 16);
            UNROLL for (int word = 0; word < 4; word++) {
                uint32_t moved = from > to ? planes[plane][word] >> (from - to) : planes[plane][word] << (to - from);
                levels[word] |= moved & 0x01010101u * (((1 << width) - 1) << to);
            }
        }
        if constexpr (Format::TABLE) {
            constexpr uint32_t LEVELS[4] = {Format::levels(0), Format::levels(1), Format::levels(2), Format::levels(3)};
            UNROLL for (int word = 0; word < 4; word++) levels[word] = look_up(LEVELS, levels[word]);
        }
        return levels;
    }

    DEVICE float scale(int own, int block = 0) const { return header_half(own, block, Format::SCALE_AT) * (1.f / (1 << LIFT)); }
    DEVICE float min(int own, int block = 0) const { return header_half(own, block, Format::MIN_AT) * Format::MIN_SIGN; }
    DEVICE int group_scale(int own, int group) const { return int8_t(Format::scales(header[own], group / 4) >> group % 4 * 8); }

    // The mins as a row of 16 halves, one for each 16 inputs, to multiply with the inputs' sums.
    DEVICE Words min_words() const {
        static_assert(Format::GROUP == 32);
        Words mins;
        UNROLL for (int word = 0; word < 4; word++) {
            int own = Layout::own_of_word(word), group = Layout::byte_of_word(word) / 4;
            if constexpr (GROUPED) {
                constexpr uint32_t TWICE_1024 = 0x64006400;  // the last bits of this half count in ones
                uint32_t min = Format::mins(header[own], word / 2) >> group % 4 * 8 & 255;
                mins[word] = subtract_halves(min * 0x10001 + TWICE_1024, TWICE_1024);
            } else {
                mins[word] = half_bits(own, group * Format::HEADER_BYTES + Format::MIN_AT) * 0x10001;
            }
        }
        return mins;
    }

    DEVICE uint32_t half_bits(int own, int byte) const {
        return *reinterpret_cast<const uint16_t*>(bytes + header_offset(Layout::row(own), byte));
    }

    DEVICE float header_half(int own, int block, int at) const {
        int byte = block * Format::HEADER_BYTES + at;
        return half_of(header[own][byte / 4], byte / 2 % 2);
    }
};
