// Restores a chunk of a vision encoder's residual stream, as the previous stage left it.
#pragma once
#include "portable/elementwise.h"
#include "portable/encoder_caches.h"

namespace portable {

template <class Spec>
struct LoadHidden : Elementwise<LoadHidden<Spec>, Spec> {
    template <class ThreadGroup, class Operands>
    static GROUP_FUNCTION float element(const ThreadGroup& group, const Operands& operands, int token, int column) {
        return operands.hidden[size_t(index_in_image(group, token)) * Spec::WIDTH + column];
    }
};

}  // namespace portable
