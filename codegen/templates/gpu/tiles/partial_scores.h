// Split-K of Q K^T, for heads too large for one warp's registers. DIM_WARPS consecutive warps share 16 queries, and
// divide their dimensions. They exchange their partial scores through shared memory, and each gets the whole sums.
//
// Layout: [warp][four accumulators][lane], from byte OFFSET of shared memory on.
#pragma once
#include "gpu/op.h"

template <class Scores, int OFFSET>
class PartialScores {
public:
    static constexpr int DIM_WARPS = 4;

    static DEVICE void store(Scores& scores) {
        UNROLL for (int quad = 0; quad < QUADS; quad++) {
            Quad own;
            UNROLL for (int i = 0; i < 4; i++) own[i] = element(scores, 4 * quad + i);
            at(warp_index(), quad) = own;
        }
    }

    // It needs a barrier after store(). The sum is a butterfly, so all four warps get the same bits.
    static DEVICE void add(Scores& scores) {
        UNROLL for (int quad = 0; quad < QUADS; quad++) {
            Quad others[DIM_WARPS - 1];
            UNROLL for (int n = 1; n < DIM_WARPS; n++) others[n - 1] = at(warp_index() ^ n, quad);
            UNROLL for (int i = 0; i < 4; i++) {
                float& score = element(scores, 4 * quad + i);
                score = (score + others[0][i]) + (others[1][i] + others[2][i]);
            }
        }
    }

private:
    using Quad = Pack<float, 4>;
    static constexpr int QUADS = sizeof(Scores) / sizeof(Quad);

    static DEVICE Quad& at(int warp, int quad) {
        return reinterpret_cast<Quad*>(shared_memory() + OFFSET)[(warp * QUADS + quad) * 32 + lane_index()];
    }
    static DEVICE float& element(Scores& scores, int index) {
        return scores[index / Layout::ACC_SIZE][index % Layout::ACC_SIZE];
    }
};
