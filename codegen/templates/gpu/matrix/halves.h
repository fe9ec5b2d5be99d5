// Products of 16 rows of halves with several groups of columns, on any of the matrix layers.
#pragma once

// Columns 16 * step onwards of a result, as the rows of another product.
template <int GROUPS>
DEVICE Rows sums_as_rows(const float (&sums)[GROUPS][Layout::SUMS], int step) {
    Pack<uint32_t, 4> words;
    UNROLL for (int word = 0; word < 4; word++) {
        const float* pair = &sums[(8 * step + 2 * word) / Layout::SUMS][2 * word % Layout::SUMS];
        words[word] = pack_halves(pair[0], pair[1]);
    }
    return make_rows(words);
}

// Each column is a run of 16 halves in shared memory.
template <int GROUPS>
DEVICE void add_product(float (&sums)[GROUPS][Layout::SUMS], const Rows& rows, const uint8_t* shared, int stride) {
    UNROLL for (int g = 0; g < GROUPS; g++) {
        Columns columns[1];
        load_columns(columns, shared + g * Layout::GROUP * stride, stride);
        multiply_halves(sums[g], rows, columns[0]);
    }
}

// Each of the 16 depths is a run in shared memory, with a half for every column.
template <int GROUPS>
DEVICE void add_transposed_product(float (&sums)[GROUPS][Layout::SUMS], const Rows& rows, const uint8_t* shared, int stride) {
    UNROLL for (int g = 0; g < GROUPS; g += 2) {
        Columns columns[2];
        load_transposed(columns, shared + 2 * g * Layout::GROUP, stride);
        UNROLL for (int n = 0; n < 2; n++) multiply_halves(sums[g + n], rows, columns[n]);
    }
}
