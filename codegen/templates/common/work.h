// A portable op is written once, for a thread group: a thread block on a GPU, and a single thread on a CPU. It defines:
//
//   Operands                     Spec::Operands, which is generated from the op's record (codegen/portable.py)
//   Shared                       the memory that a group shares
//   items(counts)                the number of work items for a batch of this size
//   run(group, operands, item)   computes one work item
//
// Each back end's thread_group.h defines ThreadGroup, which has:
//
//   batch, shared                the BatchView, and the op's Shared
//   for_each(count, visit)       calls visit(i) for each i < count, spread over the threads
//   for_each<COUNT>(visit)       the same, but unrolled on a GPU, so that a thread's loads overlap
//   for_each_summand(count, ...) the same, but on at most four warps. A floating-point sum then has one order in
//                                both executors, although the Megakernel's thread blocks are larger.
//   is_leader(), sync()          whether this is thread 0, and a barrier
//   reduce_sum(), reduce_max()   reductions whose result every thread receives
//   atomic_increment(counter)    returns the old value, and is atomic across all groups
//   shared_max(word, value)      raises a word of `shared` to this value, atomically within the group
//
// It also defines Input<Layout>, whose at(group, token, column) reads another op's output, and RotaryEmbedding.
// INDEX_SCORER names the header with its part of scan_entries.h.
// In the head, `counts.tokens` is the number of outputs, so the same op serves the body and the head.
#pragma once
#include "common/luce.h"
#include "common/portable.h"

struct Counts {
    int tokens, outputs, sequences;
};

// The batch as a portable op sees it. An op may rewrite it for later stages.
struct BatchView {
    Counts& counts;
    luce_sequence* sequences;
    luce_token* tokens;
    const int32_t* outputs;  // the token of each output
    const int32_t* sampled;  // the sampled token of each output
    luce_tree* trees;        // one for each sequence, in luce_speculate
    const int32_t* pages;
};

template <class Spec>
LUCE_INLINE Counts counts_for(const Counts& batch) {
    return {Spec::OUTPUTS_ONLY ? batch.outputs : batch.tokens, batch.outputs, batch.sequences};
}

// Maps a column of an input to its column in the buffer that the input is a view of.
template <class Layout>
LUCE_INLINE int buffer_column(int column) {
    if constexpr (Layout::GROUP_STRIDE == 0) return Layout::OFFSET + column;
    else return Layout::OFFSET + column / Layout::GROUP_SIZE * Layout::GROUP_STRIDE + column % Layout::GROUP_SIZE;
}

// Maps a float to an unsigned integer with the same order. Adding 0 makes -0 equal to +0.
LUCE_INLINE uint32_t to_sort_key(float score) {
    uint32_t bits = bits_as<uint32_t>(score + 0.f);
    return bits ^ (uint32_t(int32_t(bits) >> 31) | 0x80000000);
}

LUCE_INLINE float from_sort_key(uint32_t key) { return bits_as<float>(key >> 31 ? key & 0x7fffffff : ~key); }

// Packs a score and its index, so that an integer max is an argmax in which the lowest index wins a tie.
struct ScoredIndex {
    static LUCE_INLINE uint64_t pack(float score, int index) {
        return uint64_t(to_sort_key(score)) << 32 | ~uint32_t(index);
    }
    static LUCE_INLINE float score(uint64_t packed) { return from_sort_key(uint32_t(packed >> 32)); }
    static LUCE_INLINE int index(uint64_t packed) { return int(~uint32_t(packed)); }
};

template <class T>
LUCE_INLINE T maximum(T a, T b) {
    return a > b ? a : b;
}

template <class T>
LUCE_INLINE T minimum(T a, T b) {
    return a < b ? a : b;
}

// The sigmoid. The clamp keeps exp() finite.
LUCE_INLINE float logistic(float x) { return 1 / (1 + expf(minimum(-x, 80.f))); }
