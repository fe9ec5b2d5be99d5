// The keys of one token in DeepSeek V4's attention, numbered from 0: its window rows, and then its compressed entries.
#pragma once
#include "common/row_cache.h"
#include "common/work.h"

// Keys is a KeyRule (codegen/lowering/compressed_attention.py).
template <class Keys>
struct AttendedKeys {
    int first_position, rows, count;

    LUCE_INLINE explicit AttendedKeys(const TokenPath& path) {
        const luce_sequence& sequence = path.sequence;
        int end = Keys::CAUSAL ? path.position() + 1 : sequence.cached + sequence.token_count;
        first_position = (Keys::CAUSAL ? end : sequence.cached) - Keys::WINDOW;
        if constexpr (Keys::BIDIRECTIONAL_IMAGES) {
            // An image is padded until a token closes a group of four. Those pads are causal, as text is.
            const int image_begin = (sequence.cached + sequence.image_start) | 3;
            if (path.position() >= image_begin && path.node < sequence.image_end) {
                first_position = minimum(first_position, image_begin);
                end = sequence.cached + sequence.image_end;
            }
        }
        if (first_position < 0) first_position = 0;
        rows = end - first_position;
        int entries = 0;
        if constexpr (Keys::RATIO > 0) entries = (path.position() + 1) / Keys::RATIO;
        count = rows + (Keys::TOP_K > 0 && entries > Keys::TOP_K ? Keys::TOP_K : entries);
    }

    LUCE_INLINE bool is_entry(int key) const { return Keys::RATIO > 0 && key >= rows; }

    // Returns a key's index in its cache. `selection` has TOP_K entries for each token.
    LUCE_INLINE int index(const int32_t* selection, int token, int key) const {
        if (!is_entry(key)) return first_position + key;
        return Keys::TOP_K > 0 ? selection[size_t(token) * Keys::TOP_K + key - rows] : key - rows;
    }
};
