// A product's result: [slice][bound rows][STRIDE] floats, which its reader adds up.
//
// With few rows a product cuts its inputs into slices, to have work for the whole chip. The cuts depend on the matrix
// alone and the slices are added in order, so a row's sum is the same whatever rows are beside it.
#pragma once
#include "gpu/op.h"

// Shape gives STRIDE and SLICES. Beyond SLICED_ROWS a product has one slice, and its readers are told so.
template <class Shape>
struct Partials {
    float* values;

    DEVICE float* at(int bound_rows, int slice, int row) const { return values + size_t(slice * bound_rows + row) * Shape::STRIDE; }

    template <int COUNT>
    DEVICE Pack<float, COUNT> load(const Pass& pass, int row, int column) const {
        using Values = Pack<float, COUNT>;
        Values sum = Values::load(at(pass.bound.rows, 0, row) + column);
        UNROLL for (int slice = 1; slice < Shape::SLICES; slice++) {
            Values more = Values::load(at(pass.bound.rows, slice, row) + column);
            UNROLL for (int i = 0; i < COUNT; i++) sum[i] += more[i];
        }
        return sum;
    }
};
