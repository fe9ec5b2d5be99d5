// Finds a token's KV page. A full-attention layer uses the sequence's page table.
//
// A sliding-window layer uses a ring buffer of pages in the sequence's state slot, indexed by position. The ring is
// long enough for the window plus the tokens of one pass, so a page is overwritten only once it is outside the window.
#pragma once
#include "common/luce.h"
#include "common/portable.h"
#include "model.h"

// Returns the number of the page that holds this cache index of a sequence, in the pool or in the sequence's ring.
// RING_PAGES is 0 for a layer that uses the page table.
template <int RING_PAGES>
LUCE_INLINE int page_number(const int32_t* pages, const luce_sequence& sequence, int index) {
    if constexpr (RING_PAGES > 0) return unsigned(index + sequence.skipped) / PAGE_TOKENS % RING_PAGES;
    else return pages[sequence.first_page + index / PAGE_TOKENS];
}

// Returns how many later tokens a node sees in a layer with bidirectional images. It is 0 for text.
LUCE_INLINE int image_tokens_after(const luce_sequence& sequence, int node) {
    return node >= sequence.image_start && node < sequence.image_end ? sequence.image_end - 1 - node : 0;
}

template <int RING_PAGES, size_t PAGE_BYTES>
LUCE_INLINE uint8_t* page_address(uint8_t* cache, const luce_sequence& sequence, int number) {
    return (RING_PAGES > 0 ? in_slot(cache, sequence.slot) : cache) + unsigned(number) * PAGE_BYTES;
}

template <int RING_PAGES, size_t PAGE_BYTES>
LUCE_INLINE uint8_t* page_of(uint8_t* cache, const int32_t* pages, const luce_sequence& sequence, int index) {
    return page_address<RING_PAGES, PAGE_BYTES>(cache, sequence, page_number<RING_PAGES>(pages, sequence, index));
}
