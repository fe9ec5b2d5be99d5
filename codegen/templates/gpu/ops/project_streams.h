// The first kernel of a hyper-connection. With UPDATES, it remixes the residual streams and adds the sublayer's output.
// It then multiplies the streams by the next mixing matrix, if that has OUTPUTS. That GEMM is in fp32, since the
// streams are not normalized. One SM would take too long to read its weights, so it uses split-K.
//
// Layout: common/stream_mixing.h describes `partials`. Shared memory has the new streams, as [token][stream][lane].
// Work: a block takes one K split of BLOCK_TOKENS tokens, and a lane has four columns of each stream. The warps first
// take turns at the tokens. Each then multiplies every token by the weights of a few outputs, held in registers.
#pragma once
#include "gpu/thread_group.h"

#include "common/stream_mixing.h"

template <class Spec>
struct ProjectStreams {
    using Mixing = StreamMixing<Spec>;
    using Float4 = Pack<float, 4>;
    static constexpr int COUNT = Mixing::COUNT, SIZE = Mixing::SIZE, COLUMNS = COUNT * SIZE, OUTPUTS = Spec::OUTPUTS;
    static constexpr int WARPS = Spec::WARPS, THREADS = 32 * WARPS, BLOCK_TOKENS = Spec::BLOCK_TOKENS;
    static constexpr int WARP_OUTPUTS = OUTPUTS ? ceil_div(OUTPUTS, WARPS) : 1;
    static constexpr int SHARED_BYTES = OUTPUTS ? BLOCK_TOKENS * COUNT * 32 * sizeof(Float4) : 0;
    static_assert(STREAM_SPLIT_COLUMNS == 4 * 32);

    using Operands = typename Spec::Operands;

    static LUCE_INLINE int items(const Counts& bound) {
        return ceil_div(row_count<Spec>(bound), BLOCK_TOKENS) * Mixing::SPLITS;
    }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        const int split = item % Mixing::SPLITS, first_token = item / Mixing::SPLITS * BLOCK_TOKENS;
        const int tokens = min(BLOCK_TOKENS, row_count<Spec>(pass.counts()) - first_token);
        // Lanes beyond a stream's end load its last columns, and count as zeros.
        const int own_column = split * STREAM_SPLIT_COLUMNS + 4 * lane_index(), column = min(own_column, SIZE - 4);
        const bool is_inside = SIZE % STREAM_SPLIT_COLUMNS == 0 || own_column < SIZE;
        auto output_of = [](int n) { return n * WARPS + warp_index(); };
        auto partial_of = [&](int i) {
            return operands.partials + (size_t(first_token + i) * Mixing::SPLITS + split) * Mixing::PARTIAL_STRIDE;
        };
        [[maybe_unused]] Float4 weights[WARP_OUTPUTS][COUNT];
        if constexpr (OUTPUTS > 0) {
            UNROLL for (int n = 0; n < WARP_OUTPUTS; n++)
                UNROLL for (int s = 0; s < COUNT; s++)
                    weights[n][s] = Float4::load(operands.weight + min(output_of(n), OUTPUTS - 1) * COLUMNS +
                                                 s * SIZE + column);
        }
        wait();

        _Pragma("unroll 1") for (int i = warp_index(); i < tokens; i += WARPS) {
            Float4 streams[COUNT];
            UNROLL for (int s = 0; s < COUNT; s++)
                streams[s] = operands.x.partials.template load<4>(pass, first_token + i, s * SIZE + column);
            if constexpr (Spec::UPDATES) update(pass, operands, streams, first_token + i, column, is_inside);
            if constexpr (OUTPUTS > 0) {
                UNROLL for (int s = 0; s < COUNT; s++) staged(i, s) = streams[s] = is_inside ? streams[s] : Float4{};
                const float squares = dot(streams, streams);
                if (lane_index() == 0) partial_of(i)[0] = squares;
            }
        }
        if constexpr (OUTPUTS > 0) {
            __syncthreads();
            _Pragma("unroll 1") for (int i = 0; i < tokens; i++) {
                Float4 streams[COUNT];
                UNROLL for (int s = 0; s < COUNT; s++) streams[s] = staged(i, s);
                float acc[WARP_OUTPUTS];
                UNROLL for (int n = 0; n < WARP_OUTPUTS; n++) acc[n] = dot(streams, weights[n]);
                UNROLL for (int n = 0; n < WARP_OUTPUTS; n++)
                    if (lane_index() == 0 && output_of(n) < OUTPUTS) partial_of(i)[1 + output_of(n)] = acc[n];
            }
        }
    }

private:
    static DEVICE Float4& staged(int token, int stream) {
        return reinterpret_cast<Float4*>(shared_memory())[(token * COUNT + stream) * 32 + lane_index()];
    }

    static DEVICE float dot(const Float4 (&a)[COUNT], const Float4 (&b)[COUNT]) {
        float sum = 0;
        UNROLL for (int s = 0; s < COUNT; s++)
            UNROLL for (int i = 0; i < 4; i++) sum = fmaf(a[s][i], b[s][i], sum);
        return warp_sum(sum);
    }

    static DEVICE void update(const Pass& pass, const Operands& operands, Float4 (&streams)[COUNT], int token,
                              int column, bool is_inside) {
        const Float4 y = operands.y.partials.template load<4>(pass, token, column);
        const auto mixing = Pack<float, Mixing::WIDTH>::load(operands.mixing + token * Mixing::WIDTH);
        Float4 updated[COUNT];
        UNROLL for (int to = 0; to < COUNT; to++)
            UNROLL for (int i = 0; i < 4; i++) {
                float sum = y[i] * mixing[Mixing::POST + to];
                UNROLL for (int from = 0; from < COUNT; from++)
                    sum = fmaf(streams[from][i], mixing[Mixing::MATRIX + from * COUNT + to], sum);
                updated[to][i] = sum;
            }
        float* out = operands.out + size_t(token) * Spec::X::WIDTH;
        UNROLL for (int s = 0; s < COUNT; s++) {
            streams[s] = updated[s];
            if (is_inside) updated[s].store(out + s * SIZE + column);
        }
        // The first split's lanes also write the lagged columns.
        if (is_inside && column < Spec::X::WIDTH - COLUMNS) {
            Float4 lagged = {};
            UNROLL for (int s = 0; s < COUNT; s++) lagged[s % 4] = s / 4 * 4 == column ? mixing[s] : lagged[s % 4];
            lagged.store(out + COLUMNS + column);
        }
    }
};
