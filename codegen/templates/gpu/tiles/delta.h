// The data that the ops of a Gated DeltaNet or Mamba-2 layer pass to each other, and the state that a sequence keeps.
#pragma once
#include "common/linear_attention.h"
#include "gpu/op.h"

// A chain with more tokens than the threshold takes the chunked form.
template <class Shape>
DEVICE bool uses_chunked_form(const luce_sequence& sequence) {
    return sequence.log_offset < 0 && sequence.token_count > Shape::CHUNKED_THRESHOLD;
}

struct alignas(16) Gates {
    float decay, beta, log_decay;
    // The weight of the token's own delta in its output, or in Mamba-2 that of its own v.
    // A record holds only the part that needs no k and q: Mamba-2's skip.
    float diagonal;
};

// A token's record holds all of its inputs to the delta rule, in fp32:
//
//     the channels after the convolution and the norm | the channels before the convolution | each value head's Gates
//
// A chain's records are scratch. A pending tree's go to the layer's tree log, from which a commit replays them.
template <class Shape>
struct DeltaInputs {
    static constexpr int CHANNELS = LinearAttention<Shape>::CHANNELS;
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
        return in_slot(floats, sequence.slot) + column * Shape::KEY_DIM;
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
