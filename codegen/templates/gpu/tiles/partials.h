// A product's result: [slice][bound rows][STRIDE] floats, which its reader adds up.
//
// With few rows a product cuts its inputs into slices, to have work for the whole chip. The cuts depend on the matrix
// alone and the slices are added in order, so a row's sum is the same whatever rows are beside it.
#pragma once
#include "gpu/op.h"

// Shape gives STRIDE, SLICES and SLICED_ROWS, the most rows for which the product is sliced.
template <class Shape>
struct Partials {
    float* values;

    static LUCE_INLINE int slices(int bound_rows) { return bound_rows <= Shape::SLICED_ROWS ? Shape::SLICES : 1; }

    DEVICE float* at(int bound_rows, int slice, int row) const { return values + size_t(slice * bound_rows + row) * Shape::STRIDE; }

    template <int COUNT>
    DEVICE Pack<float, COUNT> load(const Pass& pass, int row, int column) const {
        using Values = Pack<float, COUNT>;
        Values sum = Values::load(at(pass.bound.rows, 0, row) + column);
        if (slices(pass.bound.rows) > 1) {
            UNROLL for (int slice = 1; slice < Shape::SLICES; slice++) {
                Values more = Values::load(at(pass.bound.rows, slice, row) + column);
                UNROLL for (int i = 0; i < COUNT; i++) sum[i] += more[i];
            }
        }
        return sum;
    }
};
