// The MoE dispatch table, which lists the tokens that each expert must multiply.
//
// A pair is one token's use of one expert, numbered token * TOP_K + choice. The router appends pairs to their experts'
// lists with atomics, so nothing is sorted or padded. Their order varies, but no result depends on it.
//
// An M tile is up to block_m consecutive pairs of one expert, and is the grouped GEMM's unit of work along M.
// The table lists the M tiles twice, for a small and a large block_m.
// Shape gives EXPERTS, TOP_K, SMALL_BLOCK_M and LARGE_BLOCK_M.
#pragma once
#include "common/portable.h"
#include "model.h"

// One of the experts that a token is routed to, and the weight of its output.
struct ExpertChoice {
    int32_t expert;
    float weight;
};

template <class Shape>
struct DispatchTable {
    static constexpr int EXPERTS = Shape::EXPERTS, TOP_K = Shape::TOP_K;

    struct MTile {
        int32_t expert, first_pair;
    };

    // The number of pairs of each expert, then the number of small and of large M tiles. All are zero before routing.
    int32_t counts[EXPERTS + 2];
    MTile m_tiles[2][EXPERTS + MAX_TOKENS * TOP_K / Shape::SMALL_BLOCK_M];
    int32_t pairs[EXPERTS][MAX_TOKENS];

    static LUCE_INLINE constexpr int block_m(bool large) { return large ? Shape::LARGE_BLOCK_M : Shape::SMALL_BLOCK_M; }

    static LUCE_INLINE int max_m_tiles(int tokens, bool large) {
        int pairs = tokens * TOP_K;
        int experts = pairs < EXPERTS ? pairs : EXPERTS;
        return experts + (tokens > block_m(large) ? (pairs - experts) / block_m(large) : 0);
    }

    LUCE_INLINE int m_tile_count(bool large) const { return counts[EXPERTS + large]; }

    LUCE_INLINE int rows_of(const MTile& tile, bool large) const {
        int remaining = counts[tile.expert] - tile.first_pair;
        return remaining < block_m(large) ? remaining : block_m(large);
    }
};

// `matrices` holds the experts' matrices contiguously, or with INDIRECT, a pointer to each.
// A null pointer stands for an expert that another device computes.
template <bool INDIRECT>
LUCE_INLINE const uint8_t* expert_matrix(int expert, const uint8_t* matrices, size_t bytes) {
    if constexpr (INDIRECT) return reinterpret_cast<const uint8_t* const*>(matrices)[expert];
    else return matrices + expert * bytes;
}
