// The second half of DeepSeek V4's indexer: merges the best of a token's splits (entry_scan.h) into its selection.
//
// Layout: `out` is [token][TOP_K], in ascending order. A token with fewer units lists them all, and nothing after them.
// Work: a thread group takes one token, in rounds of ROUND of the splits' results.
#pragma once
#include "common/entry_scan.h"

namespace portable {

template <class Spec>
struct SelectEntries {
    using Operands = typename Spec::Operands;
    using Scan = EntryScan<typename Spec::Shape>;
    static constexpr int TOP_K = Spec::Shape::TOP_K;
    using Shared = TopK<TOP_K, Spec::ROUND>;

    static LUCE_INLINE int items(const Counts& counts) { return counts.tokens; }

    template <class ThreadGroup>
    static GROUP_FUNCTION void run(const ThreadGroup& group, const Operands& operands, int token) {
        const int splits = Scan::splits(group.batch.counts.tokens);
        const Scan scan(TokenPath(group.batch, token), splits);
        int32_t* out = operands.out + size_t(token) * TOP_K;
        if (scan.keeps_all()) return group.for_each(scan.units, [&](int i) { out[i] = i; });

        const int split_kept = minimum(scan.split_units, TOP_K);
        const int total = scan.units / scan.split_units * split_kept + minimum(scan.units % scan.split_units, TOP_K);
        const uint64_t* results = operands.splits + size_t(token) * splits * TOP_K;
        Shared& best = group.shared;
        int kept = 0;
        for (int first = 0; first < total; first += Spec::ROUND) {
            auto result = [&](unsigned i) {
                return results[(first + i) / split_kept * TOP_K + (first + i) % split_kept];
            };
            const int count = minimum(Spec::ROUND, total - first);
            group.for_each(count, [&](int i) { best.keys[kept + i] = uint32_t(result(i) >> 32); });
            group.sync();
            kept = best.keep(group, kept, count, [&](int i) { return int32_t(result(i)); });
        }
        group.for_each(TOP_K, [&](int i) { out[i] = best.indices[i]; });
    }
};

}  // namespace portable
