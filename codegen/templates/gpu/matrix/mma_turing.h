// Turing's tensor cores: the same fragments as later ones, a quarter or a half of a tile at a time.
#pragma once
#include "gpu/matrix/ldmatrix.h"

DEVICE void multiply_16_bytes(int (&sums)[4], const Rows& rows, const Columns& columns, int half) {
    UNROLL for (int own = 0; own < 2; own++) ptx::mma_m8n8k16_s8(sums[2 * own], sums[2 * own + 1], rows[2 * half + own], columns[half]);
}

DEVICE void multiply_bytes(int (&sums)[4], const Rows& rows, const Columns& columns) {
    UNROLL for (int half = 0; half < 2; half++) multiply_16_bytes(sums, rows, columns, half);
}

DEVICE void multiply_halves(float (&sums)[4], const Rows& rows, const Columns& columns) {
    UNROLL for (int half = 0; half < 2; half++) ptx::mma_m16n8k8_f16(sums, rows[2 * half], rows[2 * half + 1], columns[half]);
}
