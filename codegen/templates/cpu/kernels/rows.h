// The ops that treat each row by itself. Rows are arrays of floats, and a task is a few of them.
#pragma once
#include "cpu/pass.h"
#include "cpu/tiles.h"

template <class F, int WIDTH>
void embed(const Pass& pass, const uint8_t* table, float* out) {
    pass.each_row(WIDTH,
                  [&](size_t row) { unpack_row<F>(table, pass.batch.rows[row].token, WIDTH, out + row * WIDTH); });
}

// With GATHER it reads the batch's output rows, and leaves x as it was: a row may be asked for twice.
template <int WIDTH, bool GATHER>
void norm(const Pass& pass, float eps, float* x, const float* branch, const float* weight, float* out) {
    pass.each_row(WIDTH, [&](size_t row) {
        size_t from = (GATHER ? pass.batch.outputs[row] : row) * WIDTH;
        float* sum = GATHER && branch ? out + row * WIDTH : x + from;
        if (branch)
            for (int i = 0; i < WIDTH; i += LANES)
                store(sum + i, load<Floats>(x + from + i) + load<Floats>(branch + from + i));
        rms_norm<WIDTH>(sum, weight, eps, out + row * WIDTH);
    });
}

template <int WIDTH>
void swiglu(const Pass& pass, const float* x, float* out) {
    pass.each_row(2 * WIDTH, [&](size_t row) {
        const float *gate = x + row * 2 * WIDTH, *up = gate + WIDTH;
        for (int i = 0; i < WIDTH; i += LANES)
            store(out + row * WIDTH + i, silu(load<Floats>(gate + i)) * load<Floats>(up + i));
    });
}
