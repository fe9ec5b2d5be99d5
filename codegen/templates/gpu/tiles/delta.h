// The data that the ops of a Gated DeltaNet layer pass to each other, and the state that a sequence keeps.
#pragma once
#include "gpu/op.h"

// Shape gives KEY_HEADS, VALUE_HEADS, HEAD_DIM, CONV_KERNEL and CHUNKED_THRESHOLD.
// A chain with more tokens than the threshold takes the chunked form.
template <class Shape>
DEVICE bool uses_chunked_form(const luce_sequence& sequence) {
    return sequence.log_offset < 0 && sequence.token_count > Shape::CHUNKED_THRESHOLD;
}

struct alignas(16) Gates {
    float decay, beta, log_decay;
    float key_dot_query;  // only the recurrence computes it, in shared memory
};

// A token's record holds all of its inputs to the delta rule, in fp32:
//
//     q | k | v after the convolution and the norm | the same channels before the convolution | each value head's Gates
//
// A chain's records are scratch. A pending tree's go to the layer's tree log, from which a commit replays them.
template <class Shape>
struct DeltaInputs {
    static constexpr int DIM = Shape::HEAD_DIM;
    static constexpr int KEYS_OFFSET = Shape::KEY_HEADS * DIM;
    static constexpr int VALUES_OFFSET = 2 * KEYS_OFFSET;
    static constexpr int CHANNELS = VALUES_OFFSET + Shape::VALUE_HEADS * DIM;
    static constexpr int RAW_OFFSET = CHANNELS;
    static constexpr int GATES_OFFSET = 2 * CHANNELS;
    static constexpr int FLOATS = GATES_OFFSET + 4 * Shape::VALUE_HEADS;
    float *scratch, *tree_log;

    DEVICE float* of(const luce_sequence& sequence) const {
        return sequence.log_offset < 0 ? scratch + size_t(sequence.first_token) * FLOATS
                                       : tree_log + size_t(sequence.log_offset) * FLOATS;
    }
};

// A slot's recurrent state, as [value head][column][key dimension] fp32. A column is one dimension of the values.
template <class Shape>
struct RecurrentState {
    float* floats;

    // Columns are numbered consecutively across the heads.
    DEVICE float* column(const luce_sequence& sequence, int column) const {
        return in_slot(floats, sequence.slot) + column * Shape::HEAD_DIM;
    }
};

// The convolution's inputs for the last committed tokens, oldest first. A slot has [CONV_KERNEL - 1][CHANNELS] fp32.
template <class Shape>
struct ConvState {
    static constexpr int LENGTH = Shape::CONV_KERNEL - 1;
    float* floats;

    DEVICE float* of(const luce_sequence& sequence, int age) const {
        return in_slot(floats, sequence.slot) + age * DeltaInputs<Shape>::CHANNELS;
    }
};
