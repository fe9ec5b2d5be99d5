// Commits the KV of each accepted path, by moving it to the cache indices that a chain would have used.
#pragma once
#include "cpu/kernels/kv_cache.h"

template <class Spec>
struct KvCommit : Spec::Operands {
    using Kv = typename Spec::Kv;
    const Pass& pass;

    void run() const {
        pass.pool.run(pass.batch.sequence_count * Kv::KV_HEADS, [&](int task, int) {
            const luce_sequence& sequence = pass.batch.sequences[task / Kv::KV_HEADS];
            PagedHead<Kv> head(this->cache, pass.batch, sequence, task % Kv::KV_HEADS);
            for (int depth = 0; depth < sequence.token_count; depth++) {
                int from = sequence.cached + pass.batch.tokens[sequence.first_token + depth].node;
                int to = sequence.cached + depth;
                if (from == to) continue;
                head.keys(to).put(to % PAGE_TOKENS, head.keys(from).get(from % PAGE_TOKENS));
                if constexpr (!PagedHead<Kv>::IS_LATENT)
                    head.values(to).put(to % PAGE_TOKENS, head.values(from).get(from % PAGE_TOKENS));
            }
        });
    }
};
