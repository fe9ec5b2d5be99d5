// The CPU's repacked layout of a weight matrix, for any format in quants/.
// A GPU reads it too, when it streams the experts that a CPU holds.
//
// A tile is a few vectors of outputs, one output for each lane, and its blocks are contiguous along K. So a GEMM reads
// memory sequentially, and needs no horizontal sums. Within a block, each field is an array over the outputs:
//
//   floating-point types   the value
//   quantized types        each 16 bits of the header; then BITS words of codes for each K step of 32 weights
//
// A K step's codes are split into bit planes of 8, 4, 2 or 1 bits, whose widths sum to BITS. A quad is four consecutive
// weights. A plane of b bits takes b words, and byte i of each word holds those bits of weight i of 8 / b quads. So a
// shift and a mask extract a quad.
//
// The matrix keeps its size in the file, except for the last tile's padding and for the types that formats.py lists.
// An IQ2 or IQ3 codebook's entries are looked up once, during repacking, and are stored as codes.
// That is up to half larger, so routed experts, which are most of a MoE model, keep their indices (IndexedLayout).
// The IQ1 types always keep theirs: a word of low bytes for each K step, and then the high bits of all 32 entries, in
// the bit planes of one K step.
#pragma once
#include <type_traits>

#include "quants/format.h"

namespace cpu_layout {

constexpr int K_STEP = 32, STEP_QUADS = K_STEP / 4;

// An IQ2 or IQ3 type that is stored in the IndexedLayout.
template <class F>
struct Indexed : F {
    static constexpr bool INDEXED = true;
};

template <class F>
using ExpertFormat = std::conditional_t<F::CODEBOOK, Indexed<F>, F>;

// The position of a bit field among the words that follow a block's header.
struct Field {
    int word, shift;
};

// The words are the indices' high bits, and then for each K step a word of signs and the indices' low bytes.
// The halves of a word serve a pair of consecutive entries, so that one 16-bit table lookup expands both.
// A quad therefore has two weights of each entry. The activations are permuted to match, within each 16.
template <class F>
struct IndexedLayout {
    static constexpr int HIGH_BITS = F::INDEX_BITS - 8, STEP_PAIRS = K_STEP / F::ENTRY / 2;
    static constexpr int HIGH_WORDS = STEP_PAIRS * HIGH_BITS / 2, STEP_WORDS = 1 + STEP_PAIRS / 2;
    static constexpr int WORDS = HIGH_WORDS + F::BLOCK / K_STEP * STEP_WORDS;

    static LUCE_INLINE constexpr int first_word(int k_step) { return HIGH_WORDS + k_step * STEP_WORDS; }

    static LUCE_INLINE constexpr Field low_byte(int entry) {
        return {first_word(entry / 2 / STEP_PAIRS) + 1 + entry / 2 % STEP_PAIRS / 2, entry % 2 * 16 + entry / 2 % 2 * 8};
    }

    static LUCE_INLINE constexpr Field high_bits(int entry) {
        return {entry / 2 * HIGH_BITS / 16, entry % 2 * 16 + entry / 2 * HIGH_BITS % 16};
    }

    // Returns where weight k of a K step is multiplied, as 4 * quad + byte.
    static LUCE_INLINE constexpr int position(int k) {
        return k / (2 * F::ENTRY) * 2 * F::ENTRY + k % F::ENTRY / 2 * 4 + k / F::ENTRY % 2 * 2 + k % 2;
    }

    // Two quads are expanded into the nibbles of one word. A sign lies in its weight's nibble, at that word's number.
    static LUCE_INLINE constexpr Field sign(int k) {
        const int at = position(k % K_STEP);
        return {first_word(k / K_STEP), at % 4 * 8 + at / 4 % 2 * 4 + at / 8};
    }
};

// The bytes of one output's block.
template <class F>
LUCE_INLINE constexpr int block_bytes() {
    if constexpr (F::FLOAT) return F::BYTES;
    else if constexpr (F::TERNARY) return F::BYTES;
    else if constexpr (F::INDEXED) return F::HEADER_BYTES + 4 * IndexedLayout<F>::WORDS;
    else return F::HEADER_BYTES + F::BLOCK * F::BITS / 8;
}

// Calls visit(word, shift, low, mask) for each bit plane.
// Bits `mask << low` of a quad's codes are in `word`, at `shift`.
template <int BITS, int WIDTH = 8, class Visit>
LUCE_INLINE void for_each_plane(int quad, Visit visit) {
    constexpr int LOW = BITS & ~(2 * WIDTH - 1);
    if constexpr (BITS & WIDTH) visit(LOW + quad * WIDTH / 8, quad * WIDTH % 8, LOW, 0x01010101u * ((1 << WIDTH) - 1));
    if constexpr (WIDTH > 1) for_each_plane<BITS, WIDTH / 2>(quad, visit);
}

}  // namespace cpu_layout
