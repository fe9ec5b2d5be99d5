// The mixing weights of hyper-connections (models/ops/hyper_connections.py), as one thread computes them.
// The back end that includes this has defined UNROLL and GROUP_FUNCTION.
//
// Layout: project_streams.h is a split-K GEMM, in which a split has STREAM_SPLIT_COLUMNS columns of each stream.
// Its `partials` are [token][split][PARTIAL_STRIDE]: the sum of squares, each output's dot product, and then padding.
#pragma once
#include "common/work.h"

constexpr int STREAM_SPLIT_COLUMNS = 128;

template <class Spec>
struct StreamMixing {
    static constexpr int COUNT = Spec::Streams::COUNT, SIZE = Spec::Streams::SIZE, OUTPUTS = Spec::OUTPUTS;
    static constexpr int SPLITS = ceil_div(SIZE, STREAM_SPLIT_COLUMNS), PARTIAL_STRIDE = round_up(1 + OUTPUTS, 4);
    // Where `post` and the matrix start among a token's mixing weights, and how many those are.
    static constexpr int POST = COUNT, MATRIX = 2 * COUNT, WIDTH = MATRIX + COUNT * COUNT;

    // In these three, `affine` has the op's `bias` and `scales`, and `acc` has a token's reduced partials.
    // Sinkhorn's iterations are a long chain, so `math` has the back end's fastest sigmoid, exp and reciprocal.
    template <class Affine>
    static GROUP_FUNCTION float logit(const Affine& affine, const float* acc, int output) {
        const float inverse_rms = 1 / sqrtf(acc[0] / (COUNT * SIZE) + Spec::MIXING_NORM_EPS);
        return fmaf(acc[1 + output] * inverse_rms, affine.scales[minimum(output / COUNT, 2)], affine.bias[output]);
    }

    template <class Affine, class Math>
    static GROUP_FUNCTION float pre(const Affine& affine, const float* acc, int stream, Math math) {
        return math.sigmoid(logit(affine, acc, stream)) + Spec::MIXING_EPS;
    }

    template <class Affine, class Math>
    static GROUP_FUNCTION void compute(const Affine& affine, const float* acc, float* out, Math math) {
        UNROLL for (int i = 0; i < COUNT; i++) out[i] = pre(affine, acc, i, math);
        if constexpr (OUTPUTS > COUNT) {
            UNROLL for (int i = POST; i < MATRIX; i++) out[i] = 2 * math.sigmoid(logit(affine, acc, i));
            UNROLL for (int i = MATRIX; i < WIDTH; i++) out[i] = logit(affine, acc, i);
            float* matrix = out + MATRIX;
            UNROLL for (int row = 0; row < COUNT; row++) softmax(matrix + row * COUNT, math);
            normalize<1, COUNT>(matrix, math);
            for (int iteration = 1; iteration < Spec::SINKHORN_ITERATIONS; iteration++) {
                normalize<COUNT, 1>(matrix, math);
                normalize<1, COUNT>(matrix, math);
            }
        }
    }

private:
    template <class Math>
    static GROUP_FUNCTION void softmax(float* row, Math math) {
        float highest = row[0], sum = 0;
        UNROLL for (int i = 1; i < COUNT; i++) highest = fmaxf(highest, row[i]);
        UNROLL for (int i = 0; i < COUNT; i++) sum += row[i] = math.exp(row[i] - highest);
        UNROLL for (int i = 0; i < COUNT; i++) row[i] = fmaf(row[i], math.reciprocal(sum), Spec::MIXING_EPS);
    }

    // Divides each line of the matrix by its sum. Lines start LINE_STEP apart, and their elements lie STEP apart.
    template <int LINE_STEP, int STEP, class Math>
    static GROUP_FUNCTION void normalize(float* matrix, Math math) {
        UNROLL for (int line = 0; line < COUNT; line++) {
            float sum = Spec::MIXING_EPS;
            UNROLL for (int i = 0; i < COUNT; i++) sum += matrix[line * LINE_STEP + i * STEP];
            const float factor = math.reciprocal(sum);
            UNROLL for (int i = 0; i < COUNT; i++) matrix[line * LINE_STEP + i * STEP] *= factor;
        }
    }
};
