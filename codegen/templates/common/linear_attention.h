// The shape of a Gated DeltaNet layer or of a Mamba-2 layer, which every back end runs with the same kernels.
//
// By the state space duality (SSD), Mamba-2 is linear attention too. Its C, B and x are q, k and v, a group is a key
// head, the state size is KEY_DIM, and dt is alpha. With S the state of a head, a token computes
//
//     S = decay S + k delta^T        where  DeltaNet:  delta = beta (v - decay S^T k)      out = S^T q
//                                           Mamba-2:   delta = beta v                      out = S^T q + skip v
//
// Mamba-2's beta is its time step. Its convolution has a bias, and its q and k are not normalized.
// Its gate comes before its norm, and DeltaNet's after.
#pragma once
#include "common/work.h"

template <class Shape>
struct LinearAttention {
    using Columns = typename Shape::Columns;
    static constexpr int KEY_SIZE = Shape::KEY_HEADS * Shape::KEY_DIM;
    static constexpr int VALUE_SIZE = Shape::VALUE_HEADS * Shape::VALUE_DIM;
    static constexpr int GROUP_HEADS = Shape::VALUE_HEADS / Shape::KEY_HEADS;
    static constexpr int NORM_SIZE = Shape::IS_MAMBA ? GROUP_HEADS * Shape::VALUE_DIM : Shape::VALUE_DIM;
    // The convolution's channels are [q | k | v] in DeltaNet, and [v | k | q] in Mamba-2.
    static constexpr int CHANNELS = 2 * KEY_SIZE + VALUE_SIZE;
    static constexpr int KEYS_OFFSET = Shape::IS_MAMBA ? VALUE_SIZE : KEY_SIZE;
    static constexpr int QUERIES_OFFSET = Shape::IS_MAMBA ? KEYS_OFFSET + KEY_SIZE : 0;
    static constexpr int VALUES_OFFSET = Shape::IS_MAMBA ? 0 : KEYS_OFFSET + KEY_SIZE;

    static LUCE_INLINE int key_head_of(int head) {
        return Shape::GROUPED_HEADS ? head / GROUP_HEADS : head % Shape::KEY_HEADS;
    }
    static LUCE_INLINE int first_head_of(int key_head) {
        return Shape::GROUPED_HEADS ? key_head * GROUP_HEADS : key_head;
    }

    // These four give a column of the op's input buffer.
    static LUCE_INLINE int channel_column(int channel) {
        if (channel >= KEYS_OFFSET && channel < KEYS_OFFSET + KEY_SIZE)
            return buffer_column<typename Columns::K>(channel - KEYS_OFFSET);
        if (Shape::IS_MAMBA ? channel < KEYS_OFFSET : channel >= VALUES_OFFSET)
            return buffer_column<typename Columns::V>(channel - VALUES_OFFSET);
        return buffer_column<typename Columns::Q>(channel - QUERIES_OFFSET);
    }
    static LUCE_INLINE int z_column(int column) { return buffer_column<typename Columns::Z>(column); }
    static LUCE_INLINE int beta_column(int head) { return buffer_column<typename Columns::Beta>(head); }
    static LUCE_INLINE int alpha_column(int head) { return buffer_column<typename Columns::Alpha>(head); }
};
