// What crosses between the devices in a layer with offloaded experts. It lies in host memory, in the region LINK.
//
//   routing   a RoutingMessage, which the router writes and the host reads
//   inputs    the experts' input as [token][width] fp32, if there is a peer
//   outputs   the peer's results as [token][top_k][width] fp32. Only the rows of the peer's own pairs are written
//
// No flag guards any of it, and no kernel waits for another device. The host reads the link only after an event that
// follows the router, and launches the kernel that reads the outputs only after the peer has returned.
#pragma once
#include "common/portable.h"

// The expert of each pair (common/routing.h) follows this header.
struct RoutingMessage {
    // The host puts this in place of an expert that the peer holds but must not compute.
    static constexpr int32_t STREAMED = -1;

    int32_t tokens, top_k, width;

    LUCE_INLINE int pairs() const { return tokens * top_k; }
    LUCE_INLINE int32_t* experts() { return reinterpret_cast<int32_t*>(this + 1); }
};
