// Makes one token of each SIZE x SIZE patches of the stored residual stream. Patches beyond the edge count as zeros.
#pragma once
#include "portable/elementwise.h"
#include "portable/encoder_caches.h"

namespace portable {

template <class Spec>
struct MergePatches : Elementwise<MergePatches<Spec>, Spec> {
    template <class ThreadGroup, class Operands>
    static GROUP_FUNCTION float element(const ThreadGroup& group, const Operands& operands, int token, int column) {
        constexpr int SIZE = Spec::SIZE, AREA = SIZE * SIZE, HIDDEN = Spec::HIDDEN_SIZE;
        const int rows = operands.grid[0], columns = operands.grid[1];
        const int index = index_in_image(group, token), tokens_per_row = ceil_div(columns, SIZE);
        auto patch = [&](int within, int feature) {
            const int y = index / tokens_per_row * SIZE + within / SIZE;
            const int x = index % tokens_per_row * SIZE + within % SIZE;
            return y < rows && x < columns ? operands.hidden[(size_t(y) * columns + x) * HIDDEN + feature] : 0.f;
        };
        if (Spec::Merging::CONCATENATE) return patch(column / HIDDEN, column % HIDDEN);
        if (Spec::Merging::UNFOLD) return patch(column % AREA, column / AREA);
        float sum = 0;
        for (int within = 0; within < AREA; within++) sum += patch(within, column);
        return sum / AREA;
    }
};

}  // namespace portable
