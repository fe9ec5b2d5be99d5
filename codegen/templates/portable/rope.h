// RoPE on each head of x, for the rare model in which attention cannot apply it.
#pragma once
#include "portable/elementwise.h"

namespace portable {

template <class Spec>
struct Rope : Elementwise<Rope<Spec>, Spec> {
    template <class ThreadGroup, class Operands>
    static GROUP_FUNCTION float element(const ThreadGroup& group, const Operands& operands, int token, int column) {
        using Embedding = RotaryEmbedding<typename Spec::Rotary>;
        int dim = column % Spec::HEAD_DIM;
        if (dim >= Spec::Rotary::DIMS) return operands.x.at(group, token, column);
        const luce_token& entry = group.batch.tokens[token];
        int position = Embedding::position(entry, group.batch.sequences[entry.sequence], Embedding::pair_of(dim));
        auto frequency = Embedding::frequency(Embedding::pair_of(dim), operands.frequency_factors);
        Rotation rotation = Embedding::rotation(position, frequency);
        int first = Embedding::is_second(dim) ? column - Embedding::DISTANCE : column;
        float a = operands.x.at(group, token, first);
        float b = operands.x.at(group, token, first + Embedding::DISTANCE);
        return Embedding::is_second(dim) ? rotation.second(a, b) : rotation.first(a, b);
    }
};

}  // namespace portable
