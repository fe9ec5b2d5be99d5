// A matrix as the kernels read it: [step][tile] of 16 outputs by one step of inputs, at about the size it has in the file.
//
// A quantized tile is 256 inputs deep. Its codes come first (codes.h), and the 16 outputs' headers follow.
// A float tile is 128 inputs deep: [8 parts][32 lanes] x 16 bytes of halves.
#pragma once
#include "gpu/tiles/codes.h"
#include "gpu/tiles/inputs.h"

template <class Format, bool FLOAT = Format::FLOAT>
struct Tile;

template <class Format>
struct Tile<Format, true> {
    using Encoding = Halves;
    static constexpr int INPUTS = 128, BYTES = PARTS * PLANE_BYTES, BOOK_BYTES = 0;
    const uint8_t* bytes;

    DEVICE void open(const uint8_t* tile, Book) { bytes = tile; }
    DEVICE Words words(int part) const { return Words::load(bytes + part * PLANE_BYTES + lane_index() * 16); }
};

template <class Format>
struct Tile<Format, false> {
    static constexpr bool GROUPED = Format::BLOCK == 256;
    using Encoding = std::conditional_t<GROUPED, Q256, Q32>;
    using Codes = std::conditional_t<Format::CODEBOOK, BookCodes<Format>, PlaneCodes<Format>>;
    static constexpr int INPUTS = 256, BLOCKS = INPUTS / Format::BLOCK, BOOK_BYTES = Codes::BOOK_BYTES;
    // Whole words of each header lie together, so that they stay aligned; an odd half comes after all of them.
    static constexpr int HEADER_BYTES = BLOCKS * Format::HEADER_BYTES, HEADER_WORDS = HEADER_BYTES / 4;
    static constexpr int HEADERS_AT = Codes::BYTES, ODD_HALVES_AT = HEADERS_AT + 16 * 4 * HEADER_WORDS;
    static constexpr int BYTES = HEADERS_AT + 16 * HEADER_BYTES;

    const uint8_t* bytes;
    Book book;
    uint32_t header[Layout::OWN][HEADER_WORDS + 1];
    Codes codes;

    static DEVICE constexpr int header_offset(int row, int byte) {
        return byte < 4 * HEADER_WORDS ? HEADERS_AT + row * 4 * HEADER_WORDS + byte : ODD_HALVES_AT + row * 2 + byte % 2;
    }

    DEVICE void open(const uint8_t* tile, Book codebook) {
        bytes = tile, book = codebook;
        UNROLL for (int own = 0; own < Layout::OWN; own++) {
            auto words = Pack<uint32_t, HEADER_WORDS>::load(tile + header_offset(Layout::row(own), 0));
            UNROLL for (int i = 0; i < HEADER_WORDS; i++) header[own][i] = words[i];
            if constexpr (HEADER_BYTES % 4) header[own][HEADER_WORDS] = half_bits(own, 4 * HEADER_WORDS);
        }
    }

    DEVICE Words words(int part) { return codes.words(bytes, book, part); }

    DEVICE float scale(int own, int block = 0) const {
        if constexpr (Format::BRAIN_SCALE) return bits_as<float>(header[own][block / 2] >> block % 2 * 16 << 16);
        else return header_half(own, block, Format::SCALE_AT) * (Format::UNIT / (1 << Codes::LIFT));
    }

    DEVICE float min(int own, int block = 0) const { return header_half(own, block, Format::MIN_AT) * Format::MIN_SIGN; }
    DEVICE int group_scale(int own, int group) const { return signed_byte(Format::scales(header[own], group / 4), group % 4); }

    // The mins as a row of 16 halves, one for each 16 inputs, to multiply with the inputs' sums.
    DEVICE Words min_words() const {
        constexpr uint32_t TWICE_1024 = 0x64006400;  // the last bits of this half count in ones
        Words mins;
        UNROLL for (int word = 0; word < 4; word++) {
            int own = Layout::own_of_word(word), group = Layout::byte_of_word(word) / 4;
            if constexpr (Format::GROUP == 16) {
                uint32_t four = group & 2 ? Format::mins(header[own], word / 2 * 2 + 1) : Format::mins(header[own], word / 2 * 2);
                uint32_t two = four >> group % 2 * 16;
                mins[word] = subtract_halves((two & 255) | (two << 8 & 0xff0000) | TWICE_1024, TWICE_1024);
            } else if constexpr (GROUPED) {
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

// Where a format's codebook is in global memory, if it has one.
template <class Format>
DEVICE Book book_of() {
    if constexpr (Tile<Format>::BOOK_BYTES > 0) return {Format::book(), 1};
    else return {};
}
