// What the scorer's ops share. They read a layer's x = [q | k | v] before attention does, for one sequence, which is a
// window of the text. A pending tree is the question that follows the window.
//
// Keys are kept as [KV_HEADS][CAPACITY][DIM] floats, normalised but not rotated, so that a match does not depend on distance.
#pragma once

namespace portable {

template <class Spec>
struct ScorerHeads {
    static constexpr int DIM = Spec::DIM, GROUPED = Spec::HEADS / Spec::KV_HEADS, QUERY_STRIDE = Spec::GATED ? 2 * DIM : DIM;

    static LUCE_INLINE int query_column(int head) { return head * QUERY_STRIDE; }
    static LUCE_INLINE int key_column(int kv_head) { return Spec::HEADS * QUERY_STRIDE + kv_head * DIM; }
    static LUCE_INLINE size_t key_at(int kv_head, int token) { return (size_t(kv_head) * Spec::CAPACITY + token) * DIM; }

    // By the whole team, which may read `to` afterwards.
    template <class Team, class X>
    static TEAM_CODE void normalise(const Team& team, const X& x, int row, int column, const float* weight, float* to) {
        float squares = 0;
        team.each(DIM, [&](int d) { to[d] = x.at(team, row, column + d), squares += to[d] * to[d]; });
        if (weight) {
            float scale = 1 / sqrtf(team.sum(squares) / DIM + Spec::EPS);
            team.each(DIM, [&](int d) { to[d] *= scale * weight[d]; });
        }
        team.sync();
    }

    // Applies RoPE. With a `span`, it gives the mean over so many positions around this one, in which fast pairs fade.
    template <class Team>
    static TEAM_CODE void rotate(const Team& team, float* head, float position, int span) {
        constexpr int PAIRS = Spec::ROPE_DIMS / 2;
        team.each(PAIRS, [&](int pair) {
            int first = Spec::ADJACENT ? 2 * pair : pair, second = first + (Spec::ADJACENT ? 1 : PAIRS);
            float rate = exp2f(pair * (-Spec::LOG2_BASE / PAIRS)), fade = span ? sinf(rate * span / 2) / (rate * span / 2) : 1;
            float cosine = fade * cosf(rate * position), sine = fade * sinf(rate * position), a = head[first], b = head[second];
            head[first] = a * cosine - b * sine;
            head[second] = a * sine + b * cosine;
        });
        team.sync();
    }

    // Attention's logit. The partial sums let a CPU use its vectors.
    static LUCE_INLINE float match(const float* query, const float* key) {
        float sums[16] = {}, sum = 0;
        for (int d = 0; d < DIM; d += 16)
            for (int i = 0; i < 16; i++) sums[i] += query[d + i] * key[d + i];
        for (int i = 0; i < 16; i++) sum += sums[i];
        return sum / sqrtf(DIM);
    }
};

}  // namespace portable
