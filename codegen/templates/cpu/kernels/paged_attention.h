// Attention over the paged KV cache (kv_cache.h). `Inputs` (attention.h, latent_attention.h) reads the op's operands:
//
//   WRITES_KV                                       is false if another op has written this batch's K and V
//   store_kv(head, token, key, kv_head)             writes a token's K and V at the cache index `key`
//   load_query(token, head, to)                     gives a query after its norm and RoPE
//   store_output(result, factor, token, head, to)   writes result * factor
//   frequency_factors()                             gives those of RoPE, or null
//
// It computes all of a query's scores and then an ordinary softmax. Unlike an online softmax, that gives the same bits
// however the tokens are batched. A masked key gets a weight of exactly zero, so a tree node sums its ancestors in the
// order that a chain would.
//
// Layout: SIMD lanes are keys in Q K^T and dimensions in P V, so each sum stays in one lane and is added in order.
// Work: the batch's K and V are stored first. Then a task is a few queries of one sequence that share a KV head.
#pragma once
#include "cpu/kernels/kv_cache.h"
#include "cpu/rotary.h"

// The inner loop of both Q K^T and P V: acc[q] += factors[q][i] * (row i of the tile, from column `first`), for each
// i < count. It prefetches `next_tile` as it goes.
template <int QUERIES, int VECTORS, class KvTile>
LUCE_INLINE void accumulate_rows(Floats (&acc)[QUERIES][VECTORS], const float* factors, size_t factor_stride,
                                 KvTile tile, int first, int count, const uint8_t* next_tile) {
    tile.template for_each_row<VECTORS>(
        first, count, next_tile, [&](int i, const Floats* vectors) __attribute__((always_inline)) {
            UNROLL for (int q = 0; q < QUERIES; q++)
                UNROLL for (int v = 0; v < VECTORS; v++)
                    acc[q][v] = mul_add(vectors[v], splat(factors[q * factor_stride + i]), acc[q][v]);
        });
}

// Q K^T for the first `count` keys of a tile that is laid out as values are. Its lanes are dimensions, and are summed last.
template <int QUERIES, int VECTORS, int DIM, class KvTile>
void score_rows(float* scores, size_t stride, const float* queries, KvTile tile, int count, float scale,
                const uint8_t* next_tile) {
    Floats sums[PAGE_TOKENS][QUERIES] = {};
    for (int first = 0; first < DIM; first += VECTORS * LANES)
        tile.template for_each_row<VECTORS>(
            first, count, next_tile, [&](int key, const Floats* vectors) __attribute__((always_inline)) {
                UNROLL for (int q = 0; q < QUERIES; q++) {
                    Floats sum = sums[key][q];
                    UNROLL for (int v = 0; v < VECTORS; v++)
                        sum = mul_add(vectors[v], load<Floats>(queries + q * DIM + first + v * LANES), sum);
                    sums[key][q] = sum;
                }
            });
    for (int q = 0; q < QUERIES; q++)
        for (int key = 0; key < count; key++) scores[q * stride + key] = sum_of(sums[key][q]) * scale;
}

// Applies RoPE to one head, with the table that PagedAttention has filled.
template <class Rotary>
void apply_rope(const Pass& pass, size_t token, float* head) {
    using Embedding = RotaryEmbedding<Rotary>;
    const Rotation* rotations = pass.rope_table.rotations.data() + token * Embedding::PAIRS;
    for (int pair = 0; pair < Embedding::PAIRS; pair++) Embedding::rotate(head, pair, rotations[pair]);
}

// Exponentiates a query's scores in [first, length) in place, and returns their sum. Keys outside [window_start, end)
// and keys outside the tree mask get zero. `sink` is one more score, which only joins the sum, or -INFINITY.
inline float softmax(float* scores, int first, int window_start, int end, int length, const luce_token& token,
                     const luce_sequence& sequence, float sink) {
    int unmasked_end = sequence.log_offset < 0 ? end : sequence.cached;
    std::fill(scores + first, scores + window_start, -INFINITY);
    auto is_visible = [&](int key) {
        return key < unmasked_end || token.tree_mask[(key - unmasked_end) / 32] >> (key - unmasked_end) % 32 & 1;
    };
    for (int key = unmasked_end; key < length; key++)
        if (key >= end || !is_visible(key)) scores[key] = -INFINITY;
    Floats row_max = splat(sink), sum = {};
    for (int key = first; key < length; key += LANES) row_max = max(row_max, load<Floats>(scores + key));
    row_max = splat(max_of(row_max));
    int whole = unmasked_end / LANES * LANES;
    for (int key = first; key < length; key += LANES) {
        Floats weights = exp(load<Floats>(scores + key) - row_max);
        store(scores + key, weights);
        if (key < whole) sum += weights;
    }
    // An ancestor is summed in the lane that its position would have in a chain.
    float lanes[LANES];
    store(lanes, sum);
    for (int key = std::max(whole, first), position = 0; key < end; key++)
        if (is_visible(key)) lanes[position++ % LANES] += scores[key];
    return sum_of(load<Floats>(lanes)) + exp(sink - row_max)[0];
}

template <class Spec, class Inputs>
struct PagedAttention : Spec::Operands {
    using Kv = typename Spec::Kv;
    using Embedding = RotaryEmbedding<typename Spec::Rotary>;
    static constexpr int HEADS = Spec::HEADS;
    static constexpr int KV_HEADS = Kv::KV_HEADS;
    static constexpr int DIM = Kv::DIM;
    static constexpr int GQA_RATIO = HEADS / KV_HEADS;
    static constexpr int ROPE_PAIRS = Embedding::PAIRS;
    static constexpr int KEY_VECTORS = VECTOR_REGISTERS / 8,
                         VALUE_VECTORS = DIM % (KEY_VECTORS * LANES) ? 2 : KEY_VECTORS;
    using Head = PagedHead<Kv>;
    static constexpr int VALUE_DIM = Head::IS_LATENT ? Kv::LATENT_VALUE_DIM : DIM;

    using Operands = typename Spec::Operands;
    using Operands::cache, Operands::out, Operands::sinks;
    const Pass& pass;

    Inputs inputs() const { return {*this, pass}; }

    // A sequence's queries for one KV head are numbered node * GQA_RATIO + head.
    struct Task {
        int sequence, first, count;
    };

    void run() const {
        if constexpr (ROPE_PAIRS > 0) fill_rope_table();
        if constexpr (Inputs::WRITES_KV) store_all();
        if constexpr (HEADS > 0) attend_all();
    }

    void store_all() const {
        // The pages are dealt out among the tasks, so no two threads write to one KV tile.
        int partitions = std::min(ceil_div(pass.token_count, PAGE_TOKENS), 2 * pass.pool.threads());
        pass.pool.run(KV_HEADS * partitions, [&](int task, int) {
            for (int token = 0; token < pass.token_count; token++) {
                int key = pass.sequence_of(token).cached + pass.batch.tokens[token].node;
                if ((key / PAGE_TOKENS + pass.batch.tokens[token].sequence) % partitions != task % partitions) continue;
                const int kv_head = task / partitions;
                inputs().store_kv(Head(cache, pass.batch, pass.sequence_of(token), kv_head), token, key, kv_head);
            }
        });
    }

    void attend_all() const {
        int queries_per_task = std::clamp(pass.token_count * HEADS / pass.pool.threads(), 1, ATTENTION_QUERIES);
        std::vector<Task> tasks;
        size_t longest = 0;
        for (int s = 0; s < pass.batch.sequence_count; s++) {
            const luce_sequence& sequence = pass.batch.sequences[s];
            for (int first = 0, all = sequence.token_count * GQA_RATIO; first < all; first += queries_per_task)
                tasks.push_back({s, first, std::min(queries_per_task, all - first)});
            longest = std::max<size_t>(longest, sequence.cached + sequence.token_count);
        }
        size_t scores_per_thread = ATTENTION_QUERIES * score_stride(longest);
        float* scores = pass.workspace.reserve<float>(scores_per_thread * pass.pool.threads());
        pass.pool.run(KV_HEADS * tasks.size(), [&](int task, int thread) {
            attend<ATTENTION_QUERIES>(tasks[task % tasks.size()], task / tasks.size(),
                                      scores + thread * scores_per_thread);
        });
    }

    // The padding avoids a power of two, at which the queries' scores would map to the same cache set.
    static size_t score_stride(int length) { return round_up(length, PAGE_TOKENS) + 16; }

    void fill_rope_table() const {
        RopeTable& table = pass.rope_table;
        const float* frequency_factors = inputs().frequency_factors();
        if (table.kind == &Spec::Rotary::BASE && table.frequency_factors == frequency_factors) return;
        table.kind = &Spec::Rotary::BASE;
        table.frequency_factors = frequency_factors;
        table.rotations.resize(size_t(pass.token_count) * ROPE_PAIRS);
        double frequencies[DIM / 2];
        for (int pair = 0; pair < ROPE_PAIRS; pair++) frequencies[pair] = Embedding::frequency(pair, frequency_factors);
        pass.for_each_token(32 * DIM, [&](size_t token) {
            for (int pair = 0; pair < ROPE_PAIRS; pair++) {
                int position = Embedding::position(pass.batch.tokens[token], pass.sequence_of(token), pair);
                table.rotations[token * ROPE_PAIRS + pair] = Embedding::rotation(position, frequencies[pair]);
            }
        });
    }

    template <int QUERIES>
    __attribute__((noinline)) void attend(const Task& task, int kv_head, float* scores) const {
        if constexpr (QUERIES > 1)
            if (task.count < QUERIES) return attend<QUERIES - 1>(task, kv_head, scores);
        const luce_sequence& sequence = pass.batch.sequences[task.sequence];
        auto token_of = [&](int q) { return size_t(sequence.first_token + (task.first + q) / GQA_RATIO); };
        auto head_of = [&](int q) { return kv_head * GQA_RATIO + (task.first + q) % GQA_RATIO; };
        Head head(cache, pass.batch, sequence, kv_head);
        auto end_of = [&](int q) {
            const int node = pass.batch.tokens[token_of(q)].node;
            const int ahead = Spec::BIDIRECTIONAL_IMAGES ? image_tokens_after(sequence, node) : 0;
            return sequence.cached + (Spec::CAUSAL ? node + 1 + ahead : sequence.token_count);
        };
        auto window_start_of = [&](int q) {
            return Spec::WINDOW
                       ? std::max(0, pass.batch.tokens[token_of(q)].position - sequence.skipped + 1 - Spec::WINDOW)
                       : 0;
        };
        int length = end_of(QUERIES - 1), begin = length;
        for (int q = 0; q < QUERIES; q++) begin = std::min(begin, window_start_of(q) / PAGE_TOKENS * PAGE_TOKENS);
        size_t stride = score_stride(length);
        auto is_visible = [&](int q, int key) {
            // There is a mask for each [token][KV head], with a bit for each visible block of keys.
            if constexpr (Spec::SPARSE_BLOCK > 0) {
                const uint64_t mask = this->block_masks[token_of(q) * KV_HEADS + kv_head];
                return bool(mask >> std::min(key / Spec::SPARSE_BLOCK, 63) & 1);
            }
            return true;
        };
        auto is_visible_to_any = [&](int key) {
            bool any = false;
            for (int q = 0; q < QUERIES; q++) any |= is_visible(q, key);
            return any;
        };

        float queries[QUERIES * DIM], row_sums[QUERIES];
        for (int q = 0; q < QUERIES; q++) {
            inputs().load_query(token_of(q), head_of(q), queries + q * DIM);
            hadamard_head<typename Kv::Key, DIM>(queries + q * DIM);
        }
        for (int key = begin; key < length; key += Head::IS_LATENT ? PAGE_TOKENS : KEY_VECTORS * LANES) {
            int next = (key / PAGE_TOKENS + 1) * PAGE_TOKENS;
            const uint8_t* next_tile = next < length ? head.keys(next).bytes : head.values(begin).bytes;
            if constexpr (Head::IS_LATENT) {
                score_rows<QUERIES, VALUE_VECTORS, DIM>(scores + key, stride, queries, head.keys(key),
                                                        std::min(next, length) - key, Spec::SCALE, next_tile);
            } else {
                Floats acc[QUERIES][KEY_VECTORS] = {};
                if (is_visible_to_any(key))
                    accumulate_rows(acc, queries, DIM, head.keys(key), key % PAGE_TOKENS, DIM, next_tile);
                UNROLL for (int q = 0; q < QUERIES; q++)
                    UNROLL for (int v = 0; v < KEY_VECTORS; v++)
                        store(scores + q * stride + key + v * LANES,
                              is_visible(q, key) ? acc[q][v] * Spec::SCALE : splat(-INFINITY));
            }
        }
        for (int q = 0; q < QUERIES; q++)
            row_sums[q] = softmax(scores + q * stride, begin, window_start_of(q), end_of(q), round_up(length, LANES),
                                  pass.batch.tokens[token_of(q)], sequence, sinks ? sinks[head_of(q)] : -INFINITY);

        Floats results[QUERIES][DIM / LANES] = {};
        for (int key = begin; key < length; key += PAGE_TOKENS)
            for (int first = 0; first < VALUE_DIM / LANES && is_visible_to_any(key); first += VALUE_VECTORS) {
                Floats acc[QUERIES][VALUE_VECTORS];
                UNROLL for (int q = 0; q < QUERIES; q++)
                    UNROLL for (int v = 0; v < VALUE_VECTORS; v++) acc[q][v] = results[q][first + v];
                const uint8_t* next_tile = head.values(key + PAGE_TOKENS < length ? key + PAGE_TOKENS : key).bytes;
                accumulate_rows(acc, scores + key, stride, head.values(key), first * LANES,
                                std::min(PAGE_TOKENS, length - key), next_tile);
                UNROLL for (int q = 0; q < QUERIES; q++)
                    UNROLL for (int v = 0; v < VALUE_VECTORS; v++) results[q][first + v] = acc[q][v];
            }
        for (int q = 0; q < QUERIES; q++) finish(results[q], 1 / row_sums[q], token_of(q), head_of(q));
    }

    __attribute__((noinline)) void finish(Floats* result, float factor, size_t token, int head) const {
        hadamard_head<typename Kv::Value, DIM, true>(reinterpret_cast<float*>(result));
        inputs().store_output(result, factor, token, head, out + (token * HEADS + head) * VALUE_DIM);
    }
};
