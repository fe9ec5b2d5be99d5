// No matrix instructions: a lane holds its whole row, and reads its four columns from shared memory as it goes.
#pragma once
#include "gpu/matrix/layouts.h"

using Layout = PairLayout<8>;
using Rows = Pack<uint32_t, 8>;

struct Columns {
    const uint8_t* shared;
    int stride;
    bool transposed;

    DEVICE Pack<uint32_t, 4> words(int sum, int half) const {
        int column = Layout::column_of_sum(sum);
        if (!transposed) return Pack<uint32_t, 4>::load(shared + column * stride + 16 * half);
        Pack<uint32_t, 4> gathered;
        UNROLL for (int word = 0; word < 4; word++) gathered[word] = Layout::gather_word(shared, stride, column, 16 * half + 4 * word);
        return gathered;
    }
};

DEVICE Rows make_rows(const Pack<uint32_t, 4>& words) { return Layout::whole_row(words); }

template <int N>
DEVICE void load_columns(Columns (&columns)[N], const uint8_t* shared, int stride) {
    UNROLL for (int n = 0; n < N; n++) columns[n] = {shared + 32 * n, stride, false};
}

DEVICE void load_transposed(Columns (&columns)[2], const uint8_t* shared, int stride) {
    UNROLL for (int n = 0; n < 2; n++) columns[n] = {shared + 16 * n, stride, true};
}

DEVICE void multiply_16_bytes(int (&sums)[4], const Rows& rows, const Columns& columns, int half) {
    UNROLL for (int i = 0; i < 4; i++) {
        Pack<uint32_t, 4> words = columns.words(i, half);
        UNROLL for (int word = 0; word < 4; word++) sums[i] = dot4(rows[4 * half + word], words[word], sums[i]);
    }
}

DEVICE void multiply_bytes(int (&sums)[4], const Rows& rows, const Columns& columns) {
    UNROLL for (int half = 0; half < 2; half++) multiply_16_bytes(sums, rows, columns, half);
}

DEVICE void multiply_halves(float (&sums)[4], const Rows& rows, const Columns& columns) {
    UNROLL for (int half = 0; half < 2; half++)
        UNROLL for (int i = 0; i < 4; i++) {
            Pack<uint32_t, 4> words = columns.words(i, half);
            UNROLL for (int k = 0; k < 8; k++) sums[i] = fmaf(half_of(rows[4 * half + k / 2], k % 2), half_of(words[k / 2], k % 2), sums[i]);
        }
}
