// Where a vision encoder keeps what outlasts a pass (codegen/encoder/ops.py).
//
// A pass is one sequence, whose tokens are a chunk of the image, and whose `cached` is the index of the first of them.
// The image has all the pages, in order, so each cache is one array over its patches.
#pragma once
#include "common/work.h"
#include "model.h"

// Returns a token's index in the whole image.
template <class ThreadGroup>
LUCE_INLINE int index_in_image(const ThreadGroup& group, int token) {
    return group.batch.sequences[0].cached + token;
}

// `grid` has the image's rows and columns of patches.
struct PatchPosition {
    int row, column;

    LUCE_INLINE PatchPosition(const int32_t* grid, int patch) : row(patch / grid[1]), column(patch % grid[1]) {}
};

// Queries are [patch][head][ROW]. Keys and values are [page][head][keys, then values][PAGE_TOKENS][ROW], so one head's
// page is contiguous. Nothing writes the end of a row beyond the head, which keeps the zeros that it starts with.
template <class Spec>
struct EncoderCaches {
    static constexpr int ROW = round_up(Spec::HEAD_DIM, 16);

    static LUCE_INLINE size_t query(int patch, int head) { return (size_t(patch) * Spec::HEADS + head) * ROW; }
    static LUCE_INLINE size_t page(int index, int head) {
        return (size_t(index) * Spec::HEADS + head) * 2 * PAGE_TOKENS * ROW;
    }
    static LUCE_INLINE size_t key(int patch, int head) {
        return page(patch / PAGE_TOKENS, head) + patch % PAGE_TOKENS * ROW;
    }
    static LUCE_INLINE size_t value(int patch, int head) { return key(patch, head) + PAGE_TOKENS * ROW; }
};
