// Which rows each expert must multiply. A pair is row * USED + choice: one row's use of one expert.
//
// Each expert lists its pairs in the order in which they arrive, which no result depends on. A job is a run of them
// that one block or task takes past the expert's weights. Jobs are listed twice, for two heights of block.
// Shape gives EXPERTS, USED and the heights SHORT and TALL.
#pragma once
#include "common/portable.h"
#include "model.h"

template <class Shape>
struct Routing {
    static constexpr int EXPERTS = Shape::EXPERTS, USED = Shape::USED;

    struct Job {
        int32_t expert, first;
    };

    // The pairs of each expert, then the jobs of each height. They are zero before a layer is routed.
    int32_t counts[EXPERTS + 2];
    Job jobs[2][EXPERTS + MAX_ROWS * USED / Shape::SHORT];
    int32_t pairs[EXPERTS][MAX_ROWS];

    static LUCE_INLINE constexpr int height(bool tall) { return tall ? Shape::TALL : Shape::SHORT; }

    static LUCE_INLINE int most_jobs(int rows, bool tall) {
        int pairs = rows * USED, experts = pairs < EXPERTS ? pairs : EXPERTS;
        return experts + (rows > height(tall) ? (pairs - experts) / height(tall) : 0);
    }

    LUCE_INLINE int job_count(bool tall) const { return counts[EXPERTS + tall]; }

    LUCE_INLINE int rows_of(const Job& job, bool tall) const {
        int left = counts[job.expert] - job.first;
        return left < height(tall) ? left : height(tall);
    }
};

// `matrices` is the experts' matrices one after another, or else a table of their addresses.
template <bool BY_ADDRESS>
LUCE_INLINE const uint8_t* matrix_of(int expert, const uint8_t* matrices, size_t bytes) {
    if constexpr (BY_ADDRESS) return reinterpret_cast<const uint8_t* const*>(matrices)[expert];
    else return matrices + expert * bytes;
}
