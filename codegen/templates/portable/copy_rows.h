// Moves rows of one of DeepSeek V4's caches to their place (common/row_cache.h).
// With IS_COMMIT those are the accepted paths' rows, from the log. Otherwise they are each staged chain's last window.
// A thread group takes one row.
#pragma once
#include "common/row_cache.h"
#include "common/work.h"

namespace portable {

template <class Spec>
struct CopyRows {
    using Operands = typename Spec::Operands;
    using Rows = typename Spec::Rows;
    struct Shared {};

    static LUCE_INLINE int items(const Counts& counts) {
        if constexpr (Spec::IS_COMMIT) return counts.tokens;
        else return counts.tokens > RowCache<Rows>::MAX_UNSTAGED_TOKENS ? counts.sequences * Rows::WINDOW : 0;
    }

    template <class ThreadGroup>
    static GROUP_FUNCTION void run(const ThreadGroup& group, const Operands& operands, int item) {
        auto copy = [&](const luce_sequence& sequence, int depth, const uint8_t* from) {
            uint8_t* to = operands.cache.committed(group.batch.pages, sequence, sequence.cached + depth);
            group.for_each(Rows::BYTES / 8, [&](int i) {
                reinterpret_cast<uint64_t*>(to)[i] = reinterpret_cast<const uint64_t*>(from)[i];
            });
        };
        if constexpr (Spec::IS_COMMIT) {
            const luce_token& token = group.batch.tokens[item];
            const luce_sequence& sequence = group.batch.sequences[token.sequence];
            const int depth = item - sequence.first_token;
            if ((sequence.cached + depth + 1) % Rows::RATIO) return;
            copy(sequence, depth, operands.cache.logged(sequence, token.node));
        } else {
            const luce_sequence& sequence = group.batch.sequences[item / Rows::WINDOW];
            const int node = sequence.token_count - 1 - item % Rows::WINDOW;
            if (!operands.cache.is_staged(sequence) || node < 0) return;
            copy(sequence, node, operands.cache.staged_row(sequence, node));
        }
    }
};

}  // namespace portable
