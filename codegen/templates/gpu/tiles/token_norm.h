// RMSNorm of one token that a whole block holds in registers. The block's warps take turns at the segments.
#pragma once
#include "gpu/tiles/activations.h"

// x = RMSNorm(x) * weight. `squares` is shared memory, with a float for each segment.
template <int WIDTH, int WARPS, int ITERATIONS>
DEVICE void normalize_segments(Float8 (&x)[ITERATIONS], const Float8 (&weight)[ITERATIONS], float eps, float* squares) {
    constexpr int SEGMENTS = ceil_div(WIDTH, SEGMENT);
    UNROLL for (int it = 0; it < ITERATIONS; it++) {
        float sum = 0;
        UNROLL for (int i = 0; i < 8; i++) sum = fmaf(x[it][i], x[it][i], sum);
        sum = warp_sum(sum);
        const int segment = it * WARPS + warp_index();
        if (lane_index() == 0 && segment < SEGMENTS) squares[segment] = sum;
    }
    __syncthreads();
    float total = 0;
    UNROLL for (int i = 0; i < SEGMENTS; i++) total += squares[i];
    float scale = rsqrtf(fmaf(total, 1.f / WIDTH, eps));
    UNROLL for (int it = 0; it < ITERATIONS; it++)
        UNROLL for (int i = 0; i < 8; i++) x[it][i] *= scale * weight[it][i];
}
