// Adds the embedding of each patch's column, and that of its row. The table is [2][POSITIONS][WIDTH], in that order.
#pragma once
#include "portable/elementwise.h"
#include "portable/encoder_caches.h"

namespace portable {

template <class Spec>
struct AxialPositions : Elementwise<AxialPositions<Spec>, Spec> {
    template <class ThreadGroup, class Operands>
    static GROUP_FUNCTION float element(const ThreadGroup& group, const Operands& operands, int token, int column) {
        using Format = typename Spec::Format;
        auto embedding = [&](int axis, int position) {
            const size_t row = axis * Spec::POSITIONS + minimum(position, Spec::POSITIONS - 1);
            return Format::value(operands.table + (row * Spec::WIDTH + column) * Format::BYTES);
        };
        const PatchPosition patch(operands.grid, index_in_image(group, token));
        return operands.x.at(group, token, column) + embedding(0, patch.column) + embedding(1, patch.row);
    }
};

}  // namespace portable
