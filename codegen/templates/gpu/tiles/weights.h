// A repacked weight matrix: [K tile][N tile], where a tile is 16 outputs by K inputs.
//
// As in Marlin, the repacking happens once, at load, so that the kernels need only contiguous 16-byte copies and find
// each lane's A fragment in place. A quantized matrix stays at about its size in the file.
//
// A quantized tile has K = 256. Its codes come first (codes.h), and then the block headers of its 16 outputs.
// A floating-point tile has K = 128, as [8 K steps][32 lanes] x 16 bytes of fp16.
#pragma once
#include "gpu/tiles/activations.h"
#include "gpu/tiles/ternary_codes.h"

template <class Format, bool FLOAT = Format::FLOAT>
struct WeightTile;

template <class Format>
struct WeightTile<Format, true> {
    using Encoding = Fp16;
    static constexpr int K = 128;
    static constexpr int BYTES = K_STEPS * PLANE_BYTES;
    static constexpr int CODEBOOK_BYTES = 0;
    const uint8_t* bytes;

    DEVICE void open(const uint8_t* tile, CodebookView) { bytes = tile; }
    DEVICE Registers unpack(int k_step) const {
        return Registers::load(bytes + k_step * PLANE_BYTES + lane_index() * 16);
    }
};

template <class Format>
struct WeightTile<Format, false> {
    static constexpr bool SUPERBLOCK = Format::BLOCK == 256;
    using Encoding = std::conditional_t<SUPERBLOCK, Q256, Q32>;
    using Codes = std::conditional_t<Format::TERNARY, TernaryCodes<Format>,
                                     std::conditional_t<Format::CODEBOOK, CodebookCodes<Format>, PlaneCodes<Format>>>;
    static constexpr int K = 256;
    static constexpr int BLOCKS = K / Format::BLOCK;
    static constexpr int CODEBOOK_BYTES = Codes::CODEBOOK_BYTES;
    // The whole words of each header are stored together, which keeps them aligned.
    // If a header has two bytes left over, those tails follow all the words.
    static constexpr int HEADER_BYTES = BLOCKS * Format::HEADER_BYTES;
    static constexpr int HEADER_WORDS = HEADER_BYTES / 4;
    static constexpr int HEADERS_OFFSET = Codes::BYTES;
    static constexpr int HEADER_TAILS_OFFSET = HEADERS_OFFSET + 16 * 4 * HEADER_WORDS;
    static constexpr int BYTES = HEADERS_OFFSET + 16 * HEADER_BYTES;

    const uint8_t* bytes;
    CodebookView codebook;
    uint32_t header[Layout::LANE_ROWS][HEADER_WORDS + 1];
    Codes codes;

    static DEVICE constexpr int header_offset(int row, int byte) {
        return byte < 4 * HEADER_WORDS ? HEADERS_OFFSET + row * 4 * HEADER_WORDS + byte
                                       : HEADER_TAILS_OFFSET + row * 2 + byte % 2;
    }

    DEVICE void open(const uint8_t* tile, CodebookView view) {
        bytes = tile;
        codebook = view;
        UNROLL for (int lane_row = 0; lane_row < Layout::LANE_ROWS; lane_row++) {
            auto words = Pack<uint32_t, HEADER_WORDS>::load(tile + header_offset(Layout::row(lane_row), 0));
            UNROLL for (int i = 0; i < HEADER_WORDS; i++) header[lane_row][i] = words[i];
            if constexpr (HEADER_BYTES % 4) header[lane_row][HEADER_WORDS] = header_bits(lane_row, 4 * HEADER_WORDS);
        }
    }

    DEVICE Registers unpack(int k_step) {
        if constexpr (Format::TERNARY) return codes.unpack(bytes, codebook, k_step, header);
        else return codes.unpack(bytes, codebook, k_step);
    }

    // With E4M3_SCALES, `block` counts groups.
    DEVICE float scale(int lane_row, int block = 0) const {
        if constexpr (Format::E4M3_SCALES)
            return unpack_fp16(e4m3_as_fp16(header[lane_row][block / 4], block % 4), 0) * Format::SCALE_FACTOR;
        else if constexpr (Format::BF16_SCALE)
            return bits_as<float>(header[lane_row][block / 2] >> block % 2 * 16 << 16);
        else return header_fp16(lane_row, block, Format::SCALE_OFFSET) * (Format::SCALE_FACTOR / (1 << Codes::SHIFT));
    }

    DEVICE float min(int lane_row, int block = 0) const {
        return header_fp16(lane_row, block, Format::MIN_OFFSET) * Format::MIN_SIGN;
    }
    DEVICE int group_scale(int lane_row, int group) const {
        return signed_byte(Format::scales(header[lane_row], group / 4), group % 4);
    }

    // The mins as an A fragment: 16 fp16 values for each output, one for each 16 inputs,
    // to multiply the activation sums.
    DEVICE Registers min_fragment() const {
        Registers mins;
        UNROLL for (int reg = 0; reg < 4; reg++) {
            int lane_row = Layout::lane_row_of_a(reg);
            int group = Layout::byte_of_a(reg) / 4;
            if constexpr (Format::GROUP == 16) {
                uint32_t four = group & 2 ? Format::mins(header[lane_row], reg / 2 * 2 + 1)
                                          : Format::mins(header[lane_row], reg / 2 * 2);
                uint32_t two = four >> group % 2 * 16;
                mins[reg] = sub_fp16x2((two & 255) | (two << 8 & 0xff0000) | FP16X2_1024, FP16X2_1024);
            } else if constexpr (SUPERBLOCK) {
                uint32_t min = Format::mins(header[lane_row], reg / 2) >> group % 4 * 8 & 255;
                mins[reg] = sub_fp16x2(min * 0x10001 + FP16X2_1024, FP16X2_1024);
            } else {
                mins[reg] = header_bits(lane_row, group * Format::HEADER_BYTES + Format::MIN_OFFSET) * 0x10001;
            }
        }
        return mins;
    }

    // Scales a super-block's integer sum. It is never contracted into an FMA, so that every GEMM rounds it alike.
    DEVICE float scale_level_sum(int lane_row, int sum) const { return __fmul_rn(scale(lane_row), float(sum)); }

    DEVICE uint32_t header_bits(int lane_row, int byte) const {
        return *reinterpret_cast<const uint16_t*>(bytes + header_offset(Layout::row(lane_row), byte));
    }

    DEVICE float header_fp16(int lane_row, int block, int offset) const {
        int byte = block * Format::HEADER_BYTES + offset;
        return unpack_fp16(header[lane_row][byte / 4], byte / 2 % 2);
    }
};

// Returns a format's codebook in global memory, or an empty view if it has none.
template <class Format>
DEVICE CodebookView global_codebook() {
    if constexpr (WeightTile<Format>::CODEBOOK_BYTES > 0) return {Format::codebook(), 1};
    else return {};
}
