// What the ops of a Gated DeltaNet layer hand each other, and what a sequence keeps of it.
#pragma once
#include "gpu/op.h"

// Shape gives KEY_HEADS, VALUE_HEADS, HEAD_DIM, TAPS and LONG_CHAIN: a chain of more rows takes the chunked form.
template <class Shape>
DEVICE bool is_long_chain(const luce_sequence& sequence) {
    return sequence.log_row < 0 && sequence.rows > Shape::LONG_CHAIN;
}

struct alignas(16) Gates {
    float decay, beta, log_decay;
};

// A row's record has all that the recurrence needs of it, as floats:
//   q | k | v, convolved and scaled;  the same channels before the convolution;  the Gates of each value head.
// A chain's records last for the layer only. A pending tree's go to the layer's log, from which a commit replays them.
template <class Shape>
struct Records {
    static constexpr int DIM = Shape::HEAD_DIM, KEYS_AT = Shape::KEY_HEADS * DIM, VALUES_AT = 2 * KEYS_AT;
    static constexpr int CHANNELS = VALUES_AT + Shape::VALUE_HEADS * DIM, RAW_AT = CHANNELS, GATES_AT = 2 * CHANNELS;
    static constexpr int FLOATS = GATES_AT + 4 * Shape::VALUE_HEADS;
    float *passing, *log;

    DEVICE float* of(const luce_sequence& sequence) const {
        return sequence.log_row < 0 ? passing + size_t(sequence.first_row) * FLOATS : log + size_t(sequence.log_row) * FLOATS;
    }
};

// The recurrent state: [slot][value head][column][key] floats, where a column is one dimension of the head's values.
template <class Shape>
struct States {
    float* floats;

    // Columns are numbered through all heads.
    DEVICE float* column(const luce_sequence& sequence, int column) const {
        return floats + (size_t(sequence.slot) * Shape::VALUE_HEADS * Shape::HEAD_DIM + column) * Shape::HEAD_DIM;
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
