// Packs and unpacks the tiles of a weight matrix, whose layout common/cpu_layout.h describes.
// A tile is TILE outputs, one for each lane of TILE_VECTORS vectors.
#pragma once
#include <type_traits>

#include "common/cpu_layout.h"
#include "cpu/indexed_codes.h"
#include "cpu/vector.h"

using namespace cpu_layout;

constexpr int TILE = TILE_VECTORS * LANES;

template <class F>
LUCE_INLINE constexpr size_t tile_bytes(int k_size) {
    return size_t(k_size / F::BLOCK) * block_bytes<F>() * TILE;
}

// Extracts one quad of codes from the BITS words of a K step.
template <int BITS>
LUCE_INLINE Words quad_of(const Words* words, int quad) {
    Words bytes = {};
    for_each_plane<BITS>(quad, [&](int word, int shift, int low, uint32_t mask) {
        Words plane = words[word];
        bytes |= (shift > low ? plane >> (shift - low) : plane << (low - shift)) & mask << low;
    });
    return bytes;
}

// Stores one output's K step of codes as BITS words, which lie a whole tile apart.
template <int BITS>
LUCE_INLINE void store_planes(uint8_t* to, const uint8_t (&codes)[K_STEP]) {
    uint32_t words[BITS] = {};
    UNROLL for (int quad = 0; quad < STEP_QUADS; quad++)
        for_each_plane<BITS>(quad, [&](int word, int shift, int low, uint32_t mask) {
            words[word] |= (load<uint32_t>(codes + 4 * quad) >> low & mask) << shift;
        });
    for (int word = 0; word < BITS; word++) store(to + word * 4 * TILE, words[word]);
}

struct F32;
struct F16;
struct BF16;

// Loads LANES values of a floating-point format as fp32. The common formats have vectorized paths.
template <class F>
LUCE_INLINE Floats load_floats(const uint8_t* at) {
    if constexpr (std::is_same_v<F, F32>) return load_in_order<Floats>(at);
    if constexpr (std::is_same_v<F, F16>) return from_fp16(load_in_order<Uint16s>(at));
    if constexpr (std::is_same_v<F, BF16>) return Floats(widen(load_in_order<Uint16s>(at)) << 16);
    float values[LANES];
    NO_UNROLL for (int lane = 0; lane < LANES; lane++) values[lane] = F::value(at + lane * F::BYTES);
    return load<Floats>(values);
}

// One vector's outputs of a repacked quantized block: weight = scale(g) * (quad() - ZERO_POINT) + min(g).
template <class F>
class PackedBlock {
public:
    static_assert(F::HEADER_BYTES % 2 == 0);
    static constexpr int GROUPS = F::BLOCK / F::GROUP;
    // 8-bit levels are stored signed or unsigned, whichever the vector path's dot product takes.
    // A codebook's levels lie within 64 of zero, so seven unsigned bits hold them, which spares AVX2 its sign handling.
    static constexpr int LEVEL_BITS = F::TERNARY ? 5 : F::CODEBOOK ? 7 : F::TABLE ? 8 : F::BITS;
    static constexpr int ZERO_POINT = F::TERNARY         ? 9
                                      : F::CODEBOOK      ? 64
                                      : LEVEL_BITS < 8   ? F::ZERO_POINT
                                      : UNSIGNED_WEIGHTS ? 128
                                                         : 0;
    static constexpr bool HAS_PLANES = !F::TERNARY && !F::INDEXED;

    LUCE_INLINE void open(const uint8_t* block, int vector) {
        const uint8_t* header = block + 2 * LANES * vector;
        codes = block + F::HEADER_BYTES * TILE + 4 * LANES * vector;
        Uint16s header_bits[F::HEADER_BYTES / 2];
        UNROLL for (int i = 0; i < F::HEADER_BYTES / 2; i++)
            header_bits[i] = load_in_order<Uint16s>(header + 2 * i * TILE);
        Uint16s scale = header_bits[F::SCALE_OFFSET / 2];
        block_scale = (F::BF16_SCALE ? Floats(widen(scale) << 16) : from_fp16(scale)) * F::SCALE_FACTOR;
        if constexpr (F::MIN_SIGN != 0) block_min = from_fp16(header_bits[F::MIN_OFFSET / 2]) * float(F::MIN_SIGN);
        if constexpr (F::TERNARY || F::E4M3_SCALES) first_word = widen(header_bits[0]) | widen(header_bits[1]) << 16;
        if constexpr (F::BLOCK == 256) read_groups(header_bits);
    }

    LUCE_INLINE Floats scale(int group) const {
        if constexpr (F::E4M3_SCALES)
            return from_fp16(convert<Uint16s>(e4m3_as_fp16(first_word, group))) * F::SCALE_FACTOR;
        else return GROUPS > 1 ? block_scale * byte_of(scales, group) : block_scale;
    }
    LUCE_INLINE Floats min(int group) const { return GROUPS > 1 ? block_min * byte_of(mins, group) : block_min; }

    LUCE_INLINE Words word(int k_step, int word) const { return word_at(k_step * F::BITS + word); }

    // Extracts one quad of levels from the BITS words of a K step.
    static LUCE_INLINE Words quad(const Words* words, int quad) { return levels_of(quad_of<F::BITS>(words, quad)); }

    static LUCE_INLINE Words levels_of(Words bytes) {
        if constexpr (F::TABLE) {
            Vector<uint32_t, 4> table = {F::levels(0), F::levels(1), F::levels(2), F::levels(3)};
            return lookup_bytes(Vector<uint32_t, 4>(Vector<uint8_t, 16>(table) + uint8_t(ZERO_POINT)), bytes);
        }
        return bytes;
    }

    // Calls visit(quad, levels) for each quad of a K step.
    template <class Visit>
    LUCE_INLINE void for_each_quad(int k_step, Visit visit) const {
        if constexpr (F::TERNARY) {
            Words planes[F::HIGH_BITS];
            UNROLL for (int plane = 0; plane < F::HIGH_BITS; plane++) planes[plane] = word_at(BLOCK_STEPS + plane);
            const Words lows = word_at(k_step), highs = quad_of<F::HIGH_BITS>(planes, k_step);
            UNROLL for (int i = 0; i < 4; i++) {
                Words entry = gather(F::codebook(), (lows >> 8 * i & 255) | (highs >> 8 * i & 7) << 8);
                Words negative_delta = highs >> (8 * i + 3) & 1;
                if constexpr (F::HIGH_BITS == 3) negative_delta = F::header_delta(first_word, k_step);
                UNROLL for (int half = 0; half < 2; half++)
                    visit(2 * i + half, F::offset_levels(entry, half, negative_delta));
            }
        } else if constexpr (F::INDEXED) {
            Words nibbles[IndexedCodes<F>::NIBBLE_WORDS];
            IndexedCodes<F>::unpack(k_step, [&](int index) { return word_at(index); }, nibbles);
            UNROLL for (int i = 0; i < STEP_QUADS; i++) visit(i, levels_of(quad_of<4>(nibbles, i)));
        } else {
            Words words[F::BITS];
            UNROLL for (int i = 0; i < F::BITS; i++) words[i] = word(k_step, i);
            UNROLL for (int i = 0; i < STEP_QUADS; i++) visit(i, quad(words, i));
        }
    }

    // Repacks one output's block from the file into its lane.
    static void pack(const uint8_t* source, uint8_t* block, int output) {
        UNROLL for (int at = 0; at < F::HEADER_BYTES; at++)
            block[at / 2 * 2 * TILE + 2 * output + at % 2] = header_byte<F>(source, at);
        uint8_t* to = block + F::HEADER_BYTES * TILE + 4 * output;
        uint8_t bytes[K_STEP];
        if constexpr (F::TERNARY) {
            for (int entry = 0; entry < K_STEP; entry++) {
                to[entry / 4 * 4 * TILE + entry % 4] = uint8_t(F::index(source, entry));
                bytes[entry] = F::high_bits(source, entry);
            }
            store_planes<F::HIGH_BITS>(to + BLOCK_STEPS * 4 * TILE, bytes);
        } else if constexpr (F::INDEXED) {
            uint32_t words[IndexedLayout<F>::WORDS];
            IndexedCodes<F>::pack(source, words);
            for (int word = 0; word < IndexedLayout<F>::WORDS; word++) store(to + word * 4 * TILE, words[word]);
        } else {
            UNROLL for (int k_step = 0; k_step < BLOCK_STEPS; k_step++) {
                for (int k = 0; k < K_STEP; k++)
                    bytes[k] = F::code(source, k_step * K_STEP + k) + (F::BITS == 8 ? ZERO_POINT - F::ZERO_POINT : 0);
                store_planes<F::BITS>(to + k_step * F::BITS * 4 * TILE, bytes);
            }
        }
    }

private:
    static constexpr int BLOCK_STEPS = F::BLOCK / K_STEP;

    LUCE_INLINE Words word_at(int index) const { return load_in_order<Words>(codes + index * 4 * TILE); }

    // The format decodes one header at a time, and the compiler vectorizes the loop over the lanes.
    LUCE_INLINE void read_groups(const Uint16s* header_bits) {
        constexpr int WORDS = ceil_div(F::HEADER_BYTES, 4);
        uint32_t headers[WORDS][LANES];
        UNROLL for (int at = 0; at < F::HEADER_BYTES; at += 4) {
            Words word = widen(header_bits[at / 2]);
            if (at + 2 < F::HEADER_BYTES) word |= widen(header_bits[at / 2 + 1]) << 16;
            store(headers[at / 4], word);
        }
        NO_UNROLL for (int lane = 0; lane < LANES; lane++) {
            uint32_t words[WORDS];
            UNROLL for (int word = 0; word < WORDS; word++) words[word] = headers[word][lane];
            UNROLL for (int quad = 0; quad < GROUPS / 4; quad++) {
                scales[quad][lane] = F::scales(words, quad);
                if constexpr (F::MIN_SIGN != 0) mins[quad][lane] = F::mins(words, quad);
            }
        }
    }

    static LUCE_INLINE Floats byte_of(const uint32_t (*quads)[LANES], int group) {
        return convert<Floats>(Ints(load<Words>(quads[group / 4]) << (24 - group % 4 * 8)) >> 24);
    }

    const uint8_t* codes;
    Floats block_scale, block_min;
    Words first_word;  // of the header
    uint32_t scales[ceil_div(GROUPS, 4)][LANES], mins[ceil_div(GROUPS, 4)][LANES];
};

// Repacks `outputs` rows from `source` into a tile. The remaining lanes stay zero.
template <class F>
void pack_tile(const uint8_t* source, int outputs, int k_size, uint8_t* tile) {
    size_t blocks = k_size / F::BLOCK;
    for (size_t b = 0; b < blocks; b++)
        for (int output = 0; output < outputs; output++) {
            const uint8_t* from = source + (output * blocks + b) * F::BYTES;
            uint8_t* block = tile + b * tile_bytes<F>(F::BLOCK);
            if constexpr (F::FLOAT) memcpy(block + output * F::BYTES, from, F::BYTES);
            else PackedBlock<F>::pack(from, block, output);
        }
}

// Dequantizes one row of a repacked matrix.
template <class F>
void unpack_row(const uint8_t* matrix, int output, int k_size, float* out) {
    const uint8_t* at = matrix + output / TILE * tile_bytes<F>(k_size);
    for (int first = 0; first < k_size; first += F::BLOCK, at += tile_bytes<F>(F::BLOCK)) {
        if constexpr (F::FLOAT) {
            out[first] = F::value(at + output % TILE * F::BYTES);
        } else {
            using Block = PackedBlock<F>;
            Block block;
            Words quads[STEP_QUADS];
            block.open(at, output % TILE / LANES);
            for (int k = 0, lane = output % LANES; k < F::BLOCK; k += 4) {
                if (k % K_STEP == 0) block.for_each_quad(k / K_STEP, [&](int i, Words levels) { quads[i] = levels; });
                uint32_t quad = quads[k % K_STEP / 4][lane];
                float scale = block.scale(k / F::GROUP)[lane];
                float min = F::MIN_SIGN ? block.min(k / F::GROUP)[lane] : 0;
                for (int i = 0; i < 4; i++)
                    out[first + k + i] = scale * int8_t((quad >> 8 * i) - Block::ZERO_POINT) + min;
            }
        }
    }
}
