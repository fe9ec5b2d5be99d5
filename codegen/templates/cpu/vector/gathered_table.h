// A ShortTable (vector.h) that needs only gather(), which the path must define before it includes this file.
#pragma once

template <int ENTRIES>
struct GatheredTable {
    uint32_t entries[ENTRIES];

    void set(int index, uint16_t entry) { entries[index] = entry; }

    LUCE_INLINE void lookup(Words (&indices)[2]) const {
        UNROLL for (Words& each : indices) each = gather(entries, each & 0xffff) | gather(entries, each >> 16) << 16;
    }
};
