// What RDNA3 and RDNA4 share. WMMA spreads the columns of its result over the lanes, so luce's rows are its B operand
// and luce's columns its A operand. The including file says which column a lane feeds, so that the sums come out in
// Layout's order, and which WORDS words of it.
#pragma once

template <class T, int COUNT>
struct VectorOf {
    typedef T Type __attribute__((vector_size(sizeof(T) * COUNT)));
};

using Rows = Pack<uint32_t, WORDS>;
using Columns = Pack<uint32_t, WORDS>;

template <int N>
DEVICE void load_columns(Columns (&columns)[N], const uint8_t* shared, int stride) {
    using Half = Pack<uint32_t, WORDS / 2>;
    const uint8_t* run = shared + fed_column() * stride;
    UNROLL for (int n = 0; n < N; n++)
        UNROLL for (int half = 0; half < 2; half++) {
            Half words = Half::load(run + 32 * n + fed_byte(half * WORDS / 2));
            UNROLL for (int word = 0; word < WORDS / 2; word++) columns[n][half * WORDS / 2 + word] = words[word];
        }
}

DEVICE void load_transposed(Columns (&columns)[2], const uint8_t* shared, int stride) {
    UNROLL for (int n = 0; n < 2; n++)
        UNROLL for (int word = 0; word < WORDS; word++)
            columns[n][word] = Layout::gather_word(shared, stride, 16 * n + fed_column(), fed_byte(word));
}

DEVICE void multiply_16_bytes(int (&sums)[8], const Rows& rows, const Columns& columns, int half) {
    VectorOf<int, WORDS / 2>::Type a, b;
    VectorOf<int, 8>::Type c;
    UNROLL for (int word = 0; word < WORDS / 2; word++) a[word] = columns[half * WORDS / 2 + word], b[word] = rows[half * WORDS / 2 + word];
    UNROLL for (int i = 0; i < 8; i++) c[i] = sums[i];
    c = WMMA_BYTES(true, a, true, b, c, false);
    UNROLL for (int i = 0; i < 8; i++) sums[i] = c[i];
}

DEVICE void multiply_bytes(int (&sums)[8], const Rows& rows, const Columns& columns) {
    UNROLL for (int half = 0; half < 2; half++) multiply_16_bytes(sums, rows, columns, half);
}

DEVICE void multiply_halves(float (&sums)[8], const Rows& rows, const Columns& columns) {
    using Halves = VectorOf<_Float16, 2 * WORDS>::Type;
    VectorOf<float, 8>::Type c;
    UNROLL for (int i = 0; i < 8; i++) c[i] = sums[i];
    c = WMMA_HALVES(bits_as<Halves>(columns), bits_as<Halves>(rows), c);
    UNROLL for (int i = 0; i < 8; i++) sums[i] = c[i];
}
