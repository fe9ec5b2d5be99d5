// The part of RoPE that the back ends share: which dimensions of a head make a pair, and how a pair is rotated.
// Each back end's rotary.h adds frequency() and rotation(). `Rotary` is generated (codegen/constants.py).
#pragma once
#include "common/luce.h"
#include "common/portable.h"

struct Rotation {
    float cosine, sine;

    LUCE_INLINE float first(float a, float b) const { return a * cosine - b * sine; }
    LUCE_INLINE float second(float a, float b) const { return a * sine + b * cosine; }
};

template <class Rotary>
struct RotaryPairs {
    static constexpr int PAIRS = Rotary::DIMS / 2;
    // How far a pair's second dimension lies after its first.
    static constexpr int DISTANCE = Rotary::INTERLEAVED ? 1 : PAIRS;

    static LUCE_INLINE int first_dim(int pair) { return Rotary::INTERLEAVED ? 2 * pair : pair; }
    static LUCE_INLINE int pair_of(int dim) { return Rotary::INTERLEAVED ? dim / 2 : dim % PAIRS; }
    static LUCE_INLINE bool is_second(int dim) { return Rotary::INTERLEAVED ? dim % 2 : dim >= PAIRS; }

    // Returns the position by which a token's pair is rotated. Ordinary RoPE has no offsets, even in a drafter whose
    // target has M-RoPE.
    static LUCE_INLINE int position(const luce_token& token, const luce_sequence& sequence, int pair) {
        if constexpr (Rotary::HEIGHT_PAIRS + Rotary::WIDTH_PAIRS == 0) return token.position;
        const int axis = pair % 3;
        const bool is_spatial = pair / 3 < (axis == 1 ? Rotary::HEIGHT_PAIRS : Rotary::WIDTH_PAIRS);
        const int offset = token.rope_offsets[is_spatial ? axis : 0];
        return token.position + sequence.rope_offset + (sequence.log_offset < 0 ? offset : 0);
    }

    static LUCE_INLINE void rotate(float* head, int pair, Rotation rotation) {
        float* first = head + first_dim(pair);
        float a = first[0];
        float b = first[DISTANCE];
        first[0] = rotation.first(a, b);
        first[DISTANCE] = rotation.second(a, b);
    }
};

// Returns the factor of the query at this position (Temperature, in models/ops/attention.py).
template <class Temperature>
LUCE_INLINE float query_factor(int position) {
    if constexpr (Temperature::BETA == 0) return 1;
    else return fmaf(Temperature::BETA, logf(float(1 + position / Temperature::INTERVAL)), 1.f);
}
