// The contract of a GPU op. An op is written once, as a struct that any executor can run. It defines:
//
//   THREADS, SHARED_BYTES            the thread block that it needs
//   Operands                         Spec::Operands, generated from the kernel's description (codegen/gpu/specs/)
//   items(bound)                     the number of work items, one thread block each, for a pass of this size
//   run(pass, operands, item, wait)  computes one work item
//
// run() first fetches what no earlier op of the pass writes (weights, the batch, old state). It then calls wait(), once
// and on every thread, and only then reads its inputs or writes anything. That lets its prologue overlap the previous
// op, under programmatic dependent launch or in the Megakernel.
//
// A block may have more warps than an op can use. The extra warps still help to copy, and reach every barrier.
#pragma once
#include "common/work.h"
#include "gpu/target.h"

#include "model.h"

constexpr int LOGITS_STRIDE = round_up(VOCAB, 8);

// The batch, in device memory. Grids are sized for the upper bound `bound`, so one CUDA graph serves many batch sizes.
struct Pass {
    struct alignas(8) Header {
        Counts counts;
        int adjustments_offset, masks_offset;  // in 32-bit words from `pages`
    };

    Counts bound;
    const Header* header;
    const luce_sequence* sequences;
    const luce_token* tokens;
    const int32_t* outputs;
    const int32_t* pages;
    // These two are in pinned host memory.
    int32_t* sampled;
    luce_tree* trees;

    DEVICE const Counts& counts() const { return header->counts; }

    // Binary search from a work item to its sequence. first(s) is the first item of sequence s, and never decreases.
    // `index` becomes sequence-local. The caller must check that the sequence has that many items.
    template <class First>
    DEVICE const luce_sequence& find_sequence(int& index, First first) const {
        int low = 0;
        for (int high = counts().sequences - 1; low < high;) {
            int middle = (low + high + 1) / 2;
            if (first(middle) <= index) low = middle;
            else high = middle - 1;
        }
        if (low) index -= first(low);
        return sequences[low];
    }

    DEVICE const luce_logit_adjustment* adjustments() const {
        return reinterpret_cast<const luce_logit_adjustment*>(pages + header->adjustments_offset);
    }
    DEVICE const uint32_t* masks() const { return reinterpret_cast<const uint32_t*>(pages + header->masks_offset); }
};

// A kernel in the head has a row for each output, and any other has a row for each token.
template <class Spec>
LUCE_INLINE int row_count(const Counts& counts) {
    return counts_for<Spec>(counts).tokens;
}

DEVICE bool in_tree_mask(const luce_token& token, int node) { return token.tree_mask[node / 32] >> node % 32 & 1; }

// What one block of an op has written, for an epilogue that is fused to the op (gpu/fused/epilogue.h).
// Blocks with the same `group` have the same tokens, and `splits` blocks write a partial sum of each column.
struct OutputTile {
    int group, first_token, tokens, first_column, columns, splits;
};

struct OperandPointers {
    void* pointers[MAX_OPERANDS];

    template <class Operands>
    DEVICE Operands as() const {
        static_assert(sizeof(Operands) <= sizeof pointers);
        Operands operands;
        // HIP's memcpy is a loop over bytes, which would leave a struct of over 20 pointers in scratch memory.
        __builtin_memcpy(&operands, pointers, sizeof operands);
        return operands;
    }
};

// For ops in which each warp works alone. It identifies this warp's token, and its task among that token's.
template <int WARPS, int TASKS_PER_TOKEN>
struct WarpTask {
    int token, index;

    DEVICE explicit WarpTask(int item)
        : token((item * WARPS + warp_index()) / TASKS_PER_TOKEN),
          index((item * WARPS + warp_index()) % TASKS_PER_TOKEN) {}
    static LUCE_INLINE int items(int tokens) { return ceil_div(tokens * TASKS_PER_TOKEN, WARPS); }
};
