// The first kernel of a hyper-connection. With UPDATES, it remixes the residual streams and adds the sublayer's output.
// It then multiplies the streams by the next mixing matrix, if that has OUTPUTS.
//
// Layout: common/stream_mixing.h describes `sums`.
// Work: a task takes a few slices of a few tokens, so that its weights stay in the cache.
#pragma once
#include "cpu/thread_group.h"
#include "cpu/vector.h"

#include "common/stream_mixing.h"

template <class Spec>
struct ProjectStreams : Spec::Operands {
    using Mixing = StreamMixing<Spec>;
    static constexpr int COUNT = Mixing::COUNT, SIZE = Mixing::SIZE, COLUMNS = COUNT * SIZE;
    static constexpr int TASK_TOKENS = 16, TASK_SLICES = 2, PARTS = ceil_div(Mixing::SLICES, TASK_SLICES);
    const Pass& pass;

    void run() const {
        pass.pool.run(ceil_div(pass.token_count, TASK_TOKENS) * PARTS, [&](int task, int) {
            const int first_token = task / PARTS * TASK_TOKENS, first_slice = task % PARTS * TASK_SLICES;
            for (int slice = first_slice; slice < std::min(first_slice + TASK_SLICES, Mixing::SLICES); slice++)
                for (int token = first_token; token < std::min(first_token + TASK_TOKENS, pass.token_count); token++)
                    run_slice(token, slice);
        });
    }

    void run_slice(size_t token, int slice) const {
        const int first = slice * STREAM_SLICE, end = std::min(first + STREAM_SLICE, SIZE);
        const float* streams = this->x.values + token * Spec::X::STRIDE;
        if constexpr (Spec::UPDATES) {
            float* updated = this->out + token * Spec::X::WIDTH;
            update(token, streams, updated, first, end);
            streams = updated;
        }
        if constexpr (Spec::OUTPUTS > 0) {
            float* sums = this->sums + (token * Mixing::SLICES + slice) * Mixing::SUMS;
            sums[0] = dot(streams, streams, first, end);
            for (int i = 0; i < Spec::OUTPUTS; i++) sums[1 + i] = dot(streams, this->weight + i * COLUMNS, first, end);
        }
    }

    void update(size_t token, const float* streams, float* updated, int first, int end) const {
        const float* mixing = this->mixing + token * Mixing::WIDTH;
        for (int column = first; column < end; column += LANES) {
            const Floats y = load<Floats>(this->y.values + token * Spec::Y::STRIDE + column);
            UNROLL for (int to = 0; to < COUNT; to++) {
                Floats sum = y * mixing[Mixing::POST + to];
                UNROLL for (int from = 0; from < COUNT; from++) {
                    const Floats weight = splat(mixing[Mixing::MATRIX + from * COUNT + to]);
                    sum = mul_add(load<Floats>(streams + from * SIZE + column), weight, sum);
                }
                store(updated + to * SIZE + column, sum);
            }
        }
        for (int i = 0; first == 0 && COLUMNS + i < Spec::X::WIDTH; i++)
            updated[COLUMNS + i] = i < COUNT ? mixing[i] : 0;
    }

    static float dot(const float* a, const float* b, int first, int end) {
        Floats sums[COUNT] = {};
        for (int column = first; column < end; column += LANES)
            UNROLL for (int i = 0; i < COUNT; i++)
                sums[i] = mul_add(load<Floats>(a + i * SIZE + column), load<Floats>(b + i * SIZE + column), sums[i]);
        UNROLL for (int i = 1; i < COUNT; i++) sums[0] += sums[i];
        return sum_of(sums[0]);
    }
};
