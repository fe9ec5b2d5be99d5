// RoPE on a GPU. The fused attention kernel and the portable ops all take their rotations from here.
#pragma once
#include "common/rope.h"
#include "gpu/target.h"

template <class Rotary>
struct RotaryEmbedding : RotaryPairs<Rotary> {
    using Yarn = typename Rotary::Yarn;

    // Returns a pair's frequency, in revolutions per position.
    static DEVICE float frequency(int pair, const float* frequency_factors) {
        float frequency = exp2f(pair * (-Rotary::LOG2_BASE / RotaryPairs<Rotary>::PAIRS)) * 0.15915494309f;
        if constexpr (Yarn::FACTOR != 1) {
            constexpr float RAMP = Yarn::LAST - Yarn::FIRST;
            frequency *= 1 - (1 - 1 / Yarn::FACTOR) * fminf(fmaxf(pair - Yarn::FIRST, 0), RAMP) / RAMP;
        }
        if constexpr (Rotary::HAS_FREQUENCY_FACTORS) frequency /= frequency_factors[pair];
        return frequency;
    }

    // The FMA drops whole revolutions without rounding, so far positions are as exact as near ones.
    static DEVICE Rotation rotation(float position, float frequency, float magnitude = Yarn::MAGNITUDE) {
        float revolutions = fmaf(position, frequency, -rintf(position * frequency));
        float sine, cosine;
        __sincosf(revolutions * 6.28318530718f, &sine, &cosine);
        return {magnitude * cosine, magnitude * sine};
    }
};

// RoPE for one value of a head: the result is value * cosine + partner * sine.
template <class Rotary>
struct RopeMixing {
    using Embedding = RotaryEmbedding<Rotary>;
    int partner;
    float cosine, sine;

    static DEVICE int position(const luce_token& token, const luce_sequence& sequence, int dim) {
        return Embedding::position(token, sequence, Embedding::pair_of(dim));
    }

    static DEVICE RopeMixing of(int dim, int position, const float* frequency_factors,
                                float magnitude = Rotary::Yarn::MAGNITUDE) {
        if constexpr (Rotary::DIMS > 0) {
            if (dim < Rotary::DIMS) {
                float frequency = Embedding::frequency(Embedding::pair_of(dim), frequency_factors);
                Rotation rotation = Embedding::rotation(position, frequency, magnitude);
                if (Embedding::is_second(dim)) return {dim - Embedding::DISTANCE, rotation.cosine, rotation.sine};
                return {dim + Embedding::DISTANCE, rotation.cosine, -rotation.sine};
            }
        }
        return {dim, 1.f, 0.f};
    }
};
