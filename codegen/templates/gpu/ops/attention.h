// Flash attention over the paged cache, for chains and trees. It writes Splits (kv.h), which merge.h adds up.
//
// The queries of a sequence that share a KV head are numbered node * GROUPED + head. A block takes 16 of them for each
// of its QUERY_WARPS, and one split of the keys, whose tiles pass through STAGES stages of shared memory. DIM_WARPS
// warps work on the same queries: each finds all the weights, and sums its own part of the values' dimensions.
// Tiles of another type than f16 arrive as they are cached, and the whole block expands each into halves.
// With Spec::BLOCK, the splits share only the tiles that some query of the block sees (sparse.h).
#pragma once
#include "gpu/tiles/kv.h"
#include "gpu/tiles/sparse.h"

template <class Spec>
struct Attention {
    using Heads = typename Spec::Heads;
    using Out = Splits<typename Spec::Splitting>;
    using Cache = KvCache<Heads>;
    using Keys = typename Cache::Keys;
    using Values = typename Cache::Values;
    static constexpr int DIM = Heads::HEAD_DIM, GROUPED = Heads::HEADS / Heads::KV_HEADS, KEYS = Cache::KEYS;
    static constexpr int QUERIES = 16 * Spec::QUERY_WARPS, WARP_DIM = DIM / Spec::DIM_WARPS;
    static constexpr int THREADS = 32 * Spec::WARPS;
    static constexpr int STRIDE = Keys::STRIDE, STAGE_BYTES = Keys::STAGED_BYTES + Values::STAGED_BYTES;
    static constexpr int SHARED_BYTES = Spec::STAGES * STAGE_BYTES + Keys::EXPANDED_BYTES + Values::EXPANDED_BYTES;
    static constexpr int GROUP = Layout::GROUP, SUMS = Layout::SUMS, OWN = Layout::OWN;

    struct Operands {
        Out out;
        const uint16_t* queries;
        Cache cache;
        const uint64_t* seen;
    };

    static LUCE_INLINE int items(const Counts& bound) {
        int query_blocks = ceil_div(bound.rows * GROUPED, QUERIES) + bound.sequences - 1;
        return query_blocks * Heads::KV_HEADS * Out::count(bound);
    }

    // The running softmax of a warp's 16 queries.
    struct Softmax {
        Pack<uint32_t, 4> queries[DIM / 16];
        float values[WARP_DIM / GROUP][SUMS] = {};
        float highest[OWN], total[OWN] = {};

        template <class Visible>
        DEVICE void add(const uint8_t* key_tile, const uint8_t* value_tile, bool masked, Visible visible) {
            float scores[KEYS / GROUP][SUMS] = {};
            UNROLL for (int step = 0; step < DIM / 16; step += 2) {
                Rows rows[2] = {make_rows(queries[step]), make_rows(queries[step + 1])};
                UNROLL for (int g = 0; g < KEYS / GROUP; g++) {
                    Columns keys[2];
                    load_columns(keys, key_tile + g * GROUP * STRIDE + 32 * step, STRIDE);
                    UNROLL for (int n = 0; n < 2; n++) multiply_halves(scores[g], rows[n], keys[n]);
                }
            }
            if (masked) {
                UNROLL for (int g = 0; g < KEYS / GROUP; g++)
                    UNROLL for (int i = 0; i < SUMS; i++)
                        if (!visible(Layout::own_of_sum(i), g * GROUP + Layout::column_of_sum(i))) scores[g][i] = -INFINITY;
            }
            UNROLL for (int own = 0; own < OWN; own++) weigh(scores, own);
            keep_order();
            UNROLL for (int step = 0; step < KEYS / 16; step++)
                add_transposed_product(values, sums_as_rows(scores, step), value_tile + 16 * step * STRIDE, STRIDE);
        }

        // Turns one query's scores into weights, and rescales what it has summed so far.
        DEVICE void weigh(float (&scores)[KEYS / GROUP][SUMS], int own) {
            float top = -INFINITY;
            UNROLL for (int g = 0; g < KEYS / GROUP; g++)
                UNROLL for (int i = 0; i < SUMS; i++)
                    if (Layout::own_of_sum(i) == own) top = fmaxf(top, scores[g][i]);
            top = fmaxf(highest[own], warp_max<Layout::ROW_LANES, Layout::ROW_STEP>(top) * Spec::LOG2_SCALE);
            float shrink = exp2f(highest[own] - top), sum = 0;
            UNROLL for (int i = 0; i < SUMS; i++) {
                if (Layout::own_of_sum(i) != own) continue;
                UNROLL for (int g = 0; g < KEYS / GROUP; g++) sum += scores[g][i] = exp2f(fmaf(scores[g][i], Spec::LOG2_SCALE, -top));
                UNROLL for (int g = 0; g < WARP_DIM / GROUP; g++) values[g][i] *= shrink;
            }
            highest[own] = top;
            total[own] = fmaf(total[own], shrink, sum);
        }
    };

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        int splits = Out::count(pass.bound), split = item % splits, kv_head = item / splits % Heads::KV_HEADS;
        int block = item / splits / Heads::KV_HEADS;
        const luce_sequence& sequence = pass.sequence_holding(block, [&](int s) { return pass.sequences[s].first_row * GROUPED / QUERIES + s; });
        const int cached = sequence.cached, queries = sequence.rows * GROUPED, first_row = sequence.first_row;
        const bool is_tree = sequence.log_row >= 0;
        // The last queries have the most keys, so they go first.
        int first_query = (ceil_div(queries, QUERIES) - 1 - block) * QUERIES;
        if (first_query < 0) return wait();
        int keys = Out::keys_of(sequence, (min(first_query + QUERIES, queries) - 1) / GROUPED);
        if (split * KEYS >= keys) return wait();
        // Turns that lie wholly before every query's window. A split that has no others still gives its weight of zero.
        int oldest = Spec::WINDOW ? cached + (is_tree ? 0 : first_query / GROUPED) + 1 - Spec::WINDOW : 0;
        int skipped = oldest > 0 ? ceil_div(oldest / KEYS - split, splits) : 0;
        Sparse<Spec::BLOCK, KEYS, Heads::KV_HEADS> sparse = {operands.seen, kv_head};
        if constexpr (Spec::BLOCK > 0) {
            wait();
            sparse.gather(first_row + first_query / GROUPED, first_row + (min(first_query + QUERIES, queries) - 1) / GROUPED);
        }
        int turns = ceil_div(sparse.tiles_below(keys) - split, splits) - skipped;

        auto first_key = [&](int turn) { return sparse.tile((skipped + turn) * splits + split) * KEYS; };
        auto stage = [&](int turn) { return shared_memory() + unsigned(turn) % Spec::STAGES * STAGE_BYTES; };
        auto fetch = [&](int turn) {
            if (turn < turns) {
                auto tile = [&](bool of_values) { return operands.cache.tile(pass, sequence, of_values, kv_head, first_key(turn)); };
                const uint8_t *key_tile = tile(false), *value_tile = tile(true);
                Keys::template fetch<THREADS>(stage(turn), key_tile);
                Values::template fetch<THREADS>(stage(turn) + Keys::STAGED_BYTES, value_tile);
            }
            close_copies();
        };
        int fetched = 0;
        for (; fetched < Spec::STAGES && first_key(fetched) + KEYS <= cached; fetched++) fetch(fetched);
        if constexpr (Spec::BLOCK == 0) wait();
        for (; fetched < Spec::STAGES; fetched++) fetch(fetched);

        int warp_query = first_query + warp_index() / Spec::DIM_WARPS * 16, first_dim = warp_index() % Spec::DIM_WARPS * WARP_DIM;
        bool has_work = warp_query < min(first_query + QUERIES, queries);
        // Worked out where they are needed: the loop has no registers to spare.
        auto query_of = [&](int own) { return min(warp_query + Layout::row(own), queries - 1); };
        auto slot_of = [&](int own) { return (first_row + query_of(own) / GROUPED) * Heads::HEADS + kv_head * GROUPED + query_of(own) % GROUPED; };
        Softmax softmax;
        UNROLL for (int own = 0; own < OWN; own++) softmax.highest[own] = -1e30f;
        if (has_work) {
            UNROLL for (int word = 0; word < 4; word++) {
                const uint16_t* from = operands.queries + slot_of(Layout::own_of_word(word)) * DIM + Layout::byte_of_word(word) / 2;
                UNROLL for (int step = 0; step < DIM / 16; step++) softmax.queries[step][word] = *reinterpret_cast<const uint32_t*>(from + 16 * step);
            }
        }

        int seen_by_all = is_tree ? cached : Out::keys_of(sequence, warp_query / GROUPED);
        int within_every_window = Spec::WINDOW ? cached + (warp_query + 15) / GROUPED + 1 - Spec::WINDOW : 0;
        for (int turn = 0; turn < turns; turn++) {
            await_copies<Spec::STAGES - 1>();
            __syncthreads();
            uint8_t* room = shared_memory() + Spec::STAGES * STAGE_BYTES;
            const uint8_t* key_tile = Keys::template expand<THREADS>(stage(turn), room);
            const uint8_t* value_tile = Values::template expand<THREADS>(stage(turn) + Keys::STAGED_BYTES, room + Keys::EXPANDED_BYTES);
            if constexpr (!Keys::IS_HALVES || !Values::IS_HALVES) __syncthreads();
            const int start = first_key(turn);
            auto visible = [&](int own, int key) {
                int node = query_of(own) / GROUPED, index = start + key, other = index - cached;
                const luce_row& row = pass.rows[first_row + node];
                if (Spec::WINDOW && index <= row.position - sequence.skipped - Spec::WINDOW) return false;
                if (!sparse.sees(first_row + node, start)) return false;
                return other < 0 || (index < Out::keys_of(sequence, node) && (!is_tree || in_lineage(row, other)));
            };
            bool masked = start + KEYS > seen_by_all || (Spec::WINDOW && start < within_every_window) || !sparse.all_see(start);
            if (has_work) softmax.add(key_tile, value_tile + 2 * first_dim, masked, visible);
            __syncthreads();
            fetch(turn + Spec::STAGES);
        }
        if (!has_work) return;

        UNROLL for (int own = 0; own < OWN; own++) {
            float total = warp_sum<Layout::ROW_LANES, Layout::ROW_STEP>(softmax.total[own]);
            if (warp_query + Layout::row(own) >= queries) continue;
            float inverse = total > 0 ? __fdividef(1.f, total) : 0.f;
            int at = slot_of(own) * splits + split;
            if (first_dim + Layout::column_of_sum(0) == 0) operands.out.log_weights[at] = softmax.highest[own] + log2f(total);
            UNROLL for (int g = 0; g < WARP_DIM / GROUP; g++)
                UNROLL for (int i = 0; i < SUMS; i += 2) {
                    uint16_t* to = operands.out.means + size_t(at) * DIM + first_dim + g * GROUP + Layout::column_of_sum(i);
                    if (Layout::own_of_sum(i) == own)
                        *reinterpret_cast<uint32_t*>(to) = pack_halves(softmax.values[g][i] * inverse, softmax.values[g][i + 1] * inverse);
                }
        }
    }
};
