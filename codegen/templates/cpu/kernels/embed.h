// out[token] = table[id] * SCALE. The table is packed like any matrix, so a tied LM head shares it.
// With TAKES_GIVEN it skips a token whose embedding is given, since the host has already written that row of `out`.
#pragma once
#include "cpu/pass.h"
#include "cpu/tiles.h"

template <class Spec>
struct Embed : Spec::Operands {
    const Pass& pass;

    void run() const {
        pass.for_each_token(Spec::WIDTH, [&](size_t token) {
            if (Spec::TAKES_GIVEN && pass.batch.tokens[token].id < 0) return;
            float* row = this->out + token * Spec::WIDTH;
            unpack_row<typename Spec::Format>(this->table, table_row(pass.batch.tokens[token]), Spec::WIDTH, row);
            for (int i = 0; i < Spec::WIDTH; i++) row[i] *= Spec::SCALE;
        });
    }
};
