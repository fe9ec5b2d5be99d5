// Reads weights in the CPU's layout (common/cpu_layout.h), so that a GPU can repack the experts that a CPU holds.
// InCpuLayout<Format> has the accessors that repack.h uses, on a CpuBlock in place of a GGUF block.
#pragma once
#include "common/cpu_layout.h"

// One output's part of a block of a CPU's tile. A null `start` stands for padding.
struct CpuBlock {
    const uint8_t* start;
    int tile, output;
    bool signed_bytes;  // whether the CPU's vector path stores 8-bit codes as signed

    LUCE_INLINE explicit operator bool() const { return start; }
};

template <class Format>
LUCE_INLINE uint8_t header_byte(const CpuBlock& block, int i) {
    return block.start[i / 2 * 2 * block.tile + 2 * block.output + i % 2];
}

template <class Format>
struct InCpuLayout : Format {
    static LUCE_INLINE float value(const CpuBlock& block) {
        return Format::value(block.start + block.output * Format::BYTES);
    }

    static LUCE_INLINE int code(const CpuBlock& block, int k) {
        const int stored = from_planes<Format::BITS>(block, k / cpu_layout::K_STEP * Format::BITS, k % cpu_layout::K_STEP);
        return Format::BITS == 8 && block.signed_bytes ? stored ^ 128 : stored;
    }

    static LUCE_INLINE int is_negative(const CpuBlock& block, int k) {
        return field(block, cpu_layout::IndexedLayout<Format>::sign(k), 1);
    }

    static LUCE_INLINE int high_bits(const CpuBlock& block, int entry) {
        return from_planes<Format::HIGH_BITS>(block, Format::BLOCK / cpu_layout::K_STEP, entry);
    }

    static LUCE_INLINE int index(const CpuBlock& block, int entry) {
        if constexpr (Format::TERNARY) {
            return field(block, {entry / 4, entry % 4 * 8}, 8) | (high_bits(block, entry) & 7) << 8;
        } else {
            using Layout = cpu_layout::IndexedLayout<Format>;
            return field(block, Layout::low_byte(entry), 8) | field(block, Layout::high_bits(entry), Layout::HIGH_BITS) << 8;
        }
    }

private:
    static LUCE_INLINE int field(const CpuBlock& block, cpu_layout::Field at, int bits) {
        const auto* words = reinterpret_cast<const uint32_t*>(block.start + Format::HEADER_BYTES * block.tile);
        return words[at.word * block.tile + block.output] >> at.shift & ((1 << bits) - 1);
    }

    // Reads item k of the 32 in the bit planes that start at `first_word`.
    template <int BITS>
    static LUCE_INLINE int from_planes(const CpuBlock& block, int first_word, int k) {
        int code = 0;
        cpu_layout::for_each_plane<BITS>(k / 4, [&](int word, int shift, int low, uint32_t mask) {
            code |= (field(block, {first_word + word, k % 4 * 8 + shift}, 8) & mask) << low;
        });
        return code;
    }
};
