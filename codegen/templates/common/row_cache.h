// Finds the rows of DeepSeek V4's caches. A row has the index that it would have in a chain, whatever the pass.
// So a tree's node reads the same rows in the same order as plain decoding, and gets the same bits.
//
// Layout:
//   - A window is a ring of RING_ROWS rows in the state slot.
//   - A compressed entry lies in the KV page of the token that closes its group. So a full page never changes, and may
//     be shared, even if a group is longer than a page.
//   - The nodes of a pending tree have their rows in a log, since siblings make different rows of one index.
//   - A chain so long that it would overwrite window rows that it reads has its own in `staged`, until they are read.
// portable/copy_rows.h moves the rows of the last two kinds to their place.
#pragma once
#include "common/pages.h"
#include "kv/rows.h"

// A token of the batch, and its path from the root. In a chain that is all the tokens before it.
struct TokenPath {
    const luce_sequence& sequence;
    const luce_token* tokens;  // the batch's
    const int32_t* pages;
    int node, depth;

    // `batch` is a Pass, a BatchView or a luce_batch.
    template <class Batch>
    LUCE_INLINE TokenPath(const Batch& batch, int token)
        : sequence(batch.sequences[batch.tokens[token].sequence]),
          tokens(batch.tokens),
          pages(batch.pages),
          node(token - sequence.first_token),
          depth(is_tree() ? tokens[token].position - sequence.skipped - sequence.cached : node) {}

    LUCE_INLINE bool is_tree() const { return sequence.log_offset >= 0; }
    LUCE_INLINE int position() const { return sequence.cached + depth; }

    // Returns the path's node at a position of this pass. Above a node whose index is its depth, the tree is a chain.
    LUCE_INLINE int node_at(int position) const {
        const int wanted = position - sequence.cached;
        int ancestor = node, at = depth;
        for (; at > wanted && at < ancestor; at--) ancestor = tokens[sequence.first_token + ancestor].parent;
        return at < ancestor ? ancestor : wanted;
    }
};

// Rows is a RowLayout (codegen/lowering/row_caches.py).
template <class Rows>
struct RowCache {
    static constexpr size_t BYTES = Rows::BYTES, PAGE_BYTES = ceil_div(PAGE_TOKENS, Rows::RATIO) * BYTES;
    static constexpr int MAX_UNSTAGED_TOKENS = Rows::RING_ROWS - Rows::WINDOW;

    uint8_t *rows, *log, *staged;

    static LUCE_INLINE bool is_staged(const luce_sequence& sequence) {
        return Rows::WINDOW > 0 && sequence.log_offset < 0 && sequence.token_count > MAX_UNSTAGED_TOKENS;
    }

    // Both return the row of the group that closes at this position.
    LUCE_INLINE uint8_t* committed(const int32_t* pages, const luce_sequence& sequence, int position) const {
        if constexpr (Rows::WINDOW > 0) {
            return in_slot(rows, sequence.slot) + unsigned(position) % Rows::RING_ROWS * BYTES;
        } else {
            uint8_t* page = page_of<0, PAGE_BYTES>(rows, pages, sequence, position);
            return page + unsigned(position) % PAGE_TOKENS / Rows::RATIO * BYTES;
        }
    }

    LUCE_INLINE uint8_t* closed_at(const TokenPath& path, int position) const {
        const luce_sequence& sequence = path.sequence;
        if (position >= sequence.cached) {
            if (path.is_tree()) return logged(sequence, path.node_at(position));
            if (is_staged(sequence)) return staged_row(sequence, position - sequence.cached);
        }
        return committed(path.pages, sequence, position);
    }

    LUCE_INLINE uint8_t* at(const TokenPath& path, int index) const {
        return closed_at(path, (index + 1) * Rows::RATIO - 1);
    }

    LUCE_INLINE uint8_t* logged(const luce_sequence& sequence, int node) const {
        return log + (sequence.log_offset + node) * BYTES;
    }

    LUCE_INLINE uint8_t* staged_row(const luce_sequence& sequence, int node) const {
        return staged + (sequence.first_token + node) * BYTES;
    }
};
