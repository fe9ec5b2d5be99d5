// RoPE on the CPU. The fused attention kernel and the portable ops all take their rotations from here.
// Angles are computed in double precision, so far positions are as exact as near ones.
#pragma once
#include <algorithm>

#include "common/rope.h"

template <class Rotary>
struct RotaryEmbedding : RotaryPairs<Rotary> {
    using Yarn = typename Rotary::Yarn;
    static constexpr double TWO_PI = 6.283185307179586;

    // Returns a pair's frequency, in revolutions per position.
    static double frequency(int pair, const float* frequency_factors) {
        double ramp = std::clamp((double(pair) - Yarn::FIRST) / (double(Yarn::LAST) - Yarn::FIRST), 0., 1.);
        double frequency = pow(double(Rotary::BASE), -double(pair) / RotaryPairs<Rotary>::PAIRS) / TWO_PI;
        frequency *= 1 - ramp * (1 - 1. / Yarn::FACTOR);
        return Rotary::HAS_FREQUENCY_FACTORS ? frequency / frequency_factors[pair] : frequency;
    }

    static Rotation rotation(double position, double frequency) {
        double angle = position * frequency * TWO_PI;
        return {float(Yarn::MAGNITUDE * cos(angle)), float(Yarn::MAGNITUDE * sin(angle))};
    }
};
