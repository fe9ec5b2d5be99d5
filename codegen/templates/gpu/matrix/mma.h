// Tensor cores from Ampere on: one instruction for each tile.
#pragma once
#include "gpu/matrix/ldmatrix.h"

DEVICE void multiply_bytes(int (&sums)[4], const Rows& rows, const Columns& columns) {
    ptx::mma_m16n8k32_s8(sums, rows.at, columns.at);
}

DEVICE void multiply_16_bytes(int (&sums)[4], const Rows& rows, const Columns& columns, int half) {
    ptx::mma_m16n8k16_s8(sums, rows[2 * half], rows[2 * half + 1], columns[half]);
}

DEVICE void multiply_halves(float (&sums)[4], const Rows& rows, const Columns& columns) {
    ptx::mma_m16n8k16_f16(sums, rows.at, columns.at);
}
