// What the ops of a Gated DeltaNet layer hand each other, and what a sequence keeps of it.
#pragma once
#include "gpu/op.h"

// Shape gives KEY_HEADS, VALUE_HEADS, HEAD_DIM and TAPS.
//
// A row's record has all that the recurrence needs of it, as floats:
//   q | k | v, convolved and scaled;  the same channels before the convolution;  decay and beta for each value head.
// A chain's records last for the layer only. A pending tree's go to the layer's log, from which a commit replays them.
template <class Shape>
struct Records {
    static constexpr int DIM = Shape::HEAD_DIM, KEYS_AT = Shape::KEY_HEADS * DIM, VALUES_AT = 2 * KEYS_AT;
    static constexpr int CHANNELS = VALUES_AT + Shape::VALUE_HEADS * DIM, RAW_AT = CHANNELS, GATES_AT = 2 * CHANNELS;
    // A head's two gates are padded to one 16-byte copy.
    static constexpr int FLOATS = GATES_AT + 4 * Shape::VALUE_HEADS;
    float *passing, *log;

    DEVICE float* of(const luce_sequence& sequence) const {
        return sequence.log_row < 0 ? passing + size_t(sequence.first_row) * FLOATS : log + size_t(sequence.log_row) * FLOATS;
    }
};

// The raw channels of the last committed tokens: [slot][TAPS - 1][CHANNELS], the oldest first.
template <class Shape>
struct History {
    static constexpr int LENGTH = Shape::TAPS - 1;
    float* floats;

    DEVICE float* of(const luce_sequence& sequence, int age) const {
        return floats + (size_t(sequence.slot) * LENGTH + age) * Records<Shape>::CHANNELS;
    }
};
