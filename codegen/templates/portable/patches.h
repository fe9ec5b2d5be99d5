// Maps each patch's bytes to [-1, 1]. The host writes them as (y, x, channel), and the result is (channel, y, x).
#pragma once
#include "portable/elementwise.h"

namespace portable {

template <class Spec>
struct Patches : Elementwise<Patches<Spec>, Spec> {
    template <class ThreadGroup, class Operands>
    static GROUP_FUNCTION float element(const ThreadGroup&, const Operands& operands, int token, int column) {
        constexpr int AREA = Spec::SIZE * Spec::SIZE, CHANNELS = 3;
        if (column >= CHANNELS * AREA) return 0;
        const uint8_t* patch = operands.pixels + size_t(token) * Spec::PATCH_BYTES;
        return patch[column % AREA * CHANNELS + column / AREA] / 127.5f - 1;
    }
};

}  // namespace portable
