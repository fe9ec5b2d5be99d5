// Packs and unpacks the codes of IQ2 and IQ3 experts, which keep their codebook indices (common/cpu_layout.h).
//
// The codebook is compressed to 16 bits an entry, which hold the rank of each weight's magnitude. A rank and its
// sign then make a nibble, as in a 4-bit type with a table of levels.
#pragma once
#include <array>

#include "common/cpu_layout.h"
#include "cpu/vector.h"

template <class F>
class IndexedCodes {
public:
    using Layout = cpu_layout::IndexedLayout<F>;
    static constexpr int NIBBLE_WORDS = cpu_layout::STEP_QUADS / 2;

    // Expands a K step into words with the codes of two quads each. word_at(i) loads word i of the block.
    template <class WordAt>
    static LUCE_INLINE void unpack(int k_step, WordAt word_at, Words (&nibbles)[NIBBLE_WORDS]) {
        constexpr int PAIR_WORDS = NIBBLE_WORDS / Layout::STEP_PAIRS, SIGN_BIT = F::BITS - 1;
        constexpr uint32_t SIGNS = 0x11111111u << SIGN_BIT, HIGHS = 0x01000100u * ((1 << Layout::HIGH_BITS) - 1);
        const cpu_layout::Field high = Layout::high_bits(2 * Layout::STEP_PAIRS * k_step);
        Words highs = {};
        if constexpr (Layout::HIGH_BITS > 0) highs = word_at(high.word) >> high.shift;
        const Words signs = word_at(Layout::first_word(k_step));
        UNROLL for (int first = 0; first < Layout::STEP_PAIRS; first += 2) {
            const Words lows = word_at(Layout::first_word(k_step) + 1 + first / 2);
            Words ranks[2];
            UNROLL for (int i = 0; i < 2; i++)
                ranks[i] = (lows >> 8 * i & 0x00ff00ff) | (highs << (8 - (first + i) * Layout::HIGH_BITS) & HIGHS);
            RANKS.lookup(ranks);
            UNROLL for (int i = 0; i < 2 * PAIR_WORDS; i++) {
                const int word = first * PAIR_WORDS + i;
                const Words aligned = word > SIGN_BIT ? signs >> (word - SIGN_BIT) : signs << (SIGN_BIT - word);
                nibbles[word] = (PAIR_WORDS > 1 ? ranks[i / 2] >> i % 2 * 2 & 0x33333333 : ranks[i]) | (aligned & SIGNS);
            }
        }
    }

    // Computes the words of one output's block from its bytes in the file.
    static LUCE_INLINE void pack(const uint8_t* source, uint32_t (&words)[Layout::WORDS]) {
        for (uint32_t& word : words) word = 0;
        auto set = [&](cpu_layout::Field field, uint32_t bits) { words[field.word] |= bits << field.shift; };
        UNROLL for (int octet = 0; octet < F::BLOCK / 8; octet++) {
            set(Layout::sign(8 * octet), SPREAD_SIGNS[F::signs(source, octet)]);
            UNROLL for (int entry = 8 * octet / F::ENTRY; entry < 8 * (octet + 1) / F::ENTRY; entry++) {
                const int index = F::index(source, entry);
                set(Layout::low_byte(entry), index & 255);
                if constexpr (Layout::HIGH_BITS > 0) set(Layout::high_bits(entry), index >> 8);
            }
        }
    }

private:
    static constexpr int ENTRIES = 1 << F::INDEX_BITS;

    // The weights of an entry take the nibbles in the order of their positions. An IQ2 entry has two in each nibble.
    static inline const ShortTable<ENTRIES> RANKS = [] {
        ShortTable<ENTRIES> table = {};
        const auto* magnitudes = reinterpret_cast<const uint8_t*>(F::codebook());
        for (int index = 0; index < ENTRIES; index++) {
            uint16_t ranks = 0;
            for (int k = 0; k < F::ENTRY; k++)
                ranks |= *magnitudes++ / F::RANK_STEP << (k % 2 * 8 + k / 2 % 2 * 4 + k / 4 * 2);
            table.set(index, ranks);
        }
        return table;
    }();

    // Moves the signs of eight weights to their bits, relative to the first weight's.
    static inline const std::array<uint32_t, 256> SPREAD_SIGNS = [] {
        std::array<uint32_t, 256> spread = {};
        for (uint32_t signs = 0; signs < 256; signs++)
            for (int k = 0; k < 8; k++) spread[signs] |= (signs >> k & 1) << Layout::sign(k).shift;
        return spread;
    }();
};
