// Adds position embeddings for SIDE x SIDE patches, resampled bilinearly to the image's grid with aligned corners.
#pragma once
#include "portable/elementwise.h"
#include "portable/encoder_caches.h"

namespace portable {

template <class Spec>
struct InterpolatedPositions : Elementwise<InterpolatedPositions<Spec>, Spec> {
    template <class ThreadGroup, class Operands>
    static GROUP_FUNCTION float element(const ThreadGroup& group, const Operands& operands, int token, int column) {
        using Format = typename Spec::Format;
        auto embedding = [&](int y, int x) {
            const size_t row = y * Spec::SIDE + x;
            return Format::value(operands.table + (row * Spec::WIDTH + column) * Format::BYTES);
        };
        // Interpolates between two values of at(), for a patch that is `index` of `count` along one axis.
        auto interpolate = [](int index, int count, auto at) {
            const float place = float(index * (Spec::SIDE - 1)) / maximum(count - 1, 1);
            const int low = int(place), high = minimum(low + 1, Spec::SIDE - 1);
            return at(low) + (place - low) * (at(high) - at(low));
        };
        const PatchPosition patch(operands.grid, index_in_image(group, token));
        auto in_row = [&](int y) {
            return interpolate(patch.column, operands.grid[1], [&](int x) { return embedding(y, x); });
        };
        return operands.x.at(group, token, column) + interpolate(patch.row, operands.grid[0], in_row);
    }
};

}  // namespace portable
