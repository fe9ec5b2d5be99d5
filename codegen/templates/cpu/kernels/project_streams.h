// The first kernel of a hyper-connection. With UPDATES, it remixes the residual streams and adds the sublayer's output.
// It then multiplies the streams by the next mixing matrix, if that has OUTPUTS.
//
// Layout: common/stream_mixing.h describes `partials`.
// Work: a task takes a few K splits of a few tokens, so that its weights stay in the cache.
#pragma once
#include "cpu/thread_group.h"
#include "cpu/vector.h"

#include "common/stream_mixing.h"

template <class Spec>
struct ProjectStreams : Spec::Operands {
    using Mixing = StreamMixing<Spec>;
    static constexpr int COUNT = Mixing::COUNT, SIZE = Mixing::SIZE, COLUMNS = COUNT * SIZE;
    static constexpr int TASK_TOKENS = 16, TASK_SPLITS = 2, PARTS = ceil_div(Mixing::SPLITS, TASK_SPLITS);
    const Pass& pass;

    void run() const {
        pass.pool.run(ceil_div(pass.token_count, TASK_TOKENS) * PARTS, [&](int task, int) {
            const int first_token = task / PARTS * TASK_TOKENS, first_split = task % PARTS * TASK_SPLITS;
            for (int split = first_split; split < std::min(first_split + TASK_SPLITS, Mixing::SPLITS); split++)
                for (int token = first_token; token < std::min(first_token + TASK_TOKENS, pass.token_count); token++)
                    run_split(token, split);
        });
    }

    void run_split(size_t token, int split) const {
        const int first = split * STREAM_SPLIT_COLUMNS, end = std::min(first + STREAM_SPLIT_COLUMNS, SIZE);
        const float* streams = this->x.values + token * Spec::X::STRIDE;
        if constexpr (Spec::UPDATES) {
            float* updated = this->out + token * Spec::X::WIDTH;
            update(token, streams, updated, first, end);
            streams = updated;
        }
        if constexpr (Spec::OUTPUTS > 0) {
            float* partial = this->partials + (token * Mixing::SPLITS + split) * Mixing::PARTIAL_STRIDE;
            partial[0] = dot(streams, streams, first, end);
            for (int i = 0; i < Spec::OUTPUTS; i++)
                partial[1 + i] = dot(streams, this->weight + i * COLUMNS, first, end);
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
        Floats acc[COUNT] = {};
        for (int column = first; column < end; column += LANES)
            UNROLL for (int i = 0; i < COUNT; i++)
                acc[i] = mul_add(load<Floats>(a + i * SIZE + column), load<Floats>(b + i * SIZE + column), acc[i]);
        UNROLL for (int i = 1; i < COUNT; i++) acc[0] += acc[i];
        return sum_of(acc[0]);
    }
};
