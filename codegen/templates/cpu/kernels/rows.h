// The ops that treat each row by itself. Rows are arrays of floats, and a task is a few of them.
#pragma once
#include "cpu/pass.h"
#include "cpu/tiles.h"

template <class F, int WIDTH>
void embed(const Pass& pass, float scale, const uint8_t* table, float* out) {
    pass.each_row(WIDTH, [&](size_t row) {
        unpack_row<F>(table, pass.batch.rows[row].token, WIDTH, out + row * WIDTH);
        for (int i = 0; i < WIDTH; i++) out[row * WIDTH + i] *= scale;
    });
}

// With GATHER it reads the batch's output rows, and leaves x as it was: a row may be asked for twice.
template <int WIDTH, bool GATHER>
void norm(const Pass& pass, float eps, float* x, const float* branch, const float* weight, const float* branch_weight,
          const float* scale, float* out) {
    pass.each_row(WIDTH, [&](size_t row) {
        size_t from = (GATHER ? pass.batch.outputs[row] : row) * WIDTH;
        float *result = out + row * WIDTH, *sum = GATHER && branch ? result : x + from;
        if (branch) {
            if (branch_weight) rms_norm<WIDTH>(branch + from, branch_weight, eps, result);
            const float* added = branch_weight ? result : branch + from;
            for (int i = 0; i < WIDTH; i += LANES)
                store(sum + i, (load<Floats>(x + from + i) + load<Floats>(added + i)) * (scale ? *scale : 1.f));
        }
        rms_norm<WIDTH>(sum, weight, eps, result);
    });
}

// The rows of x lie STRIDE apart.
template <int WIDTH, int PARTS, int STRIDE, bool GELU>
void swiglu(const Pass& pass, const float* x, float* out) {
    pass.each_row(STRIDE, [&](size_t row) {
        for (int part = 0; part < PARTS; part++) {
            const float *gate = x + row * STRIDE + part * 2 * WIDTH, *up = gate + WIDTH;
            for (int i = 0; i < WIDTH; i += LANES) {
                Floats gates = load<Floats>(gate + i);
                store(out + (row * PARTS + part) * WIDTH + i, (GELU ? gelu(gates) : silu(gates)) * load<Floats>(up + i));
            }
        }
    });
}
