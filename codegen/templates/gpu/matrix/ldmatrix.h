// The operands of NVIDIA's tensor cores, which are alike from Turing on.
#pragma once
#include "gpu/matrix/layouts.h"

using Layout = QuadLayout;
using Rows = Pack<uint32_t, 4>;
using Columns = Pack<uint32_t, 2>;

DEVICE Rows make_rows(const Pack<uint32_t, 4>& words) { return words; }

// Each eight lanes name the runs of one 8 x 16-byte matrix.
template <int N>
DEVICE void load_columns(Columns (&columns)[N], const uint8_t* shared, int stride) {
    const uint8_t* run = shared + lane_index() % 8 * stride + lane_index() / 8 % (2 * N) * 16;
    if constexpr (N == 1) ptx::ldmatrix_x2(columns[0][0], columns[0][1], run);
    else ptx::ldmatrix_x4(columns[0][0], columns[0][1], columns[1][0], columns[1][1], run);
}

DEVICE void load_transposed(Columns (&columns)[2], const uint8_t* shared, int stride) {
    const uint8_t* run = shared + lane_index() % 16 * stride + lane_index() / 16 * 16;
    ptx::ldmatrix_x4_trans(columns[0][0], columns[0][1], columns[1][0], columns[1][1], run);
}
