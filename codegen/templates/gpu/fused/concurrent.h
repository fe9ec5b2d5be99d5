// Horizontal fusion: two independent ops in one grid, such as the shared expert beside the routed ones.
// Neither fills the GPU with a few tokens, so together they take about as long as the longer one.
//
// Work: the first op's items, and then the second's.
#pragma once
#include "gpu/op.h"

template <class Spec>
struct Concurrent {
    using First = typename Spec::First;
    using Second = typename Spec::Second;
    using Operands = typename Spec::Operands;
    static constexpr int THREADS = First::THREADS;
    static constexpr int SHARED_BYTES =
        First::SHARED_BYTES > Second::SHARED_BYTES ? First::SHARED_BYTES : Second::SHARED_BYTES;

    static LUCE_INLINE int items(const Counts& bound) { return First::items(bound) + Second::items(bound); }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        const int first_items = First::items(pass.bound);
        if (item < first_items) First::run(pass, operands.first, item, wait);
        else Second::run(pass, operands.second, item - first_items, wait);
    }
};
