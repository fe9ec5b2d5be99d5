// Attention over the paged cache of kv.h.
//
// Lanes are tokens for the scores and dims for the result, so each sum runs in one lane, in order. A row gives a weight
// of exactly zero to what it may not see, which leaves its ancestors in the order that a chain would have them.
//
// First the batch's keys and values are stored. Then a task is a few queries, of one sequence, that share a KV head.
#pragma once
#include "cpu/kernels/kv.h"

// sums[q] += factors[q][i] * (row i of the sheet, from column `first`) for each i below `count`: the inner loop of both
// the scores and the result. `ahead` is the sheet that will be read next.
template <int QUERIES, int VECTORS, class Sheet>
LUCE_INLINE void add_weighted(Floats (&sums)[QUERIES][VECTORS], const float* factors, size_t factor_stride,
                              Sheet sheet, int first, int count, const uint8_t* ahead) {
    sheet.template each_row<VECTORS>(first, count, ahead, [&](int i, const Floats* vectors) __attribute__((always_inline)) {
        UNROLL for (int q = 0; q < QUERIES; q++)
            UNROLL for (int v = 0; v < VECTORS; v++)
                sums[q][v] = mul_add(vectors[v], splat(factors[q * factor_stride + i]), sums[q][v]);
    });
}

// Turns a row's scores from `first` to `length` into weights, and returns their sum. Those from `oldest` to `end` count.
inline float softmax(float* scores, int first, int oldest, int end, int length, const luce_row& row,
                     const luce_sequence& sequence) {
    int unbroken = sequence.log_row < 0 ? end : sequence.cached;
    std::fill(scores + first, scores + oldest, -INFINITY);
    auto sees = [&](int token) {
        return token < unbroken || row.lineage[(token - unbroken) / 32] >> (token - unbroken) % 32 & 1;
    };
    for (int token = unbroken; token < length; token++)
        if (token >= end || !sees(token)) scores[token] = -INFINITY;
    Floats best = splat(-INFINITY), sum = {};
    for (int token = first; token < length; token += LANES) best = max(best, load<Floats>(scores + token));
    best = splat(max_of(best));
    int whole = unbroken / LANES * LANES;
    for (int token = first; token < length; token += LANES) {
        Floats weights = exp(load<Floats>(scores + token) - best);
        store(scores + token, weights);
        if (token < whole) sum += weights;
    }
    // An ancestor joins the sum in the lane that its position would give it in a chain.
    float lanes[LANES];
    store(lanes, sum);
    for (int token = std::max(whole, first), position = 0; token < end; token++)
        if (sees(token)) lanes[position++ % LANES] += scores[token];
    return sum_of(load<Floats>(lanes));
}

template <class Shape>
struct Attention {
    static constexpr int HEADS = Shape::HEADS, KV_HEADS = Shape::KV_HEADS, DIM = Shape::DIM, GROUP = HEADS / KV_HEADS;
    static constexpr int QUERY_STRIDE = Shape::GATED ? 2 * DIM : DIM, KEYS_AT = HEADS * QUERY_STRIDE;
    static constexpr int VALUES_AT = Shape::VALUES_AT, WIDTH = Shape::WIDTH, TURNS = Shape::ROPE_DIMS / 2;
    static constexpr int KEY_VECTORS = VECTOR_REGISTERS / 8,
                         VALUE_VECTORS = DIM % (KEY_VECTORS * LANES) ? 2 : KEY_VECTORS;
    using Head = PagedHead<Shape>;

    const Pass& pass;
    const float *x, *q_norm, *k_norm, *divisors;
    uint8_t* cache;
    float* out;
    // With Shape::BLOCK, the runs of so many keys that each [row][KV head] sees.
    const uint64_t* seen;

    // A sequence's queries for one KV head are numbered by row, then by head.
    struct Task {
        int sequence, first, count;
    };

    void run() const {
        tabulate_rotations();
        // A sequence's rows go to its page p in task p mod panels, so no two threads write to one sheet.
        int panels = std::min(ceil_div(pass.rows, PAGE_TOKENS), 2 * pass.pool.threads());
        pass.pool.run(KV_HEADS * panels, [&](int task, int) {
            for (int row = 0; row < pass.rows; row++) {
                int token = pass.sequence_of(row).cached + pass.batch.rows[row].node;
                if ((token / PAGE_TOKENS + pass.batch.rows[row].sequence) % panels == task % panels) store_row(row, token, task / panels);
            }
        });
        if constexpr (HEADS > 0) attend_all();
    }

    void attend_all() const {
        int share = std::clamp(pass.rows * HEADS / pass.pool.threads(), 1, ATTENTION_QUERIES);
        std::vector<Task> tasks;
        size_t longest = 0;
        for (int s = 0; s < pass.batch.sequence_count; s++) {
            const luce_sequence& sequence = pass.batch.sequences[s];
            for (int first = 0, all = sequence.rows * GROUP; first < all; first += share)
                tasks.push_back({s, first, std::min(share, all - first)});
            longest = std::max<size_t>(longest, sequence.cached + sequence.rows);
        }
        size_t room = ATTENTION_QUERIES * score_stride(longest);
        float* scores = pass.workspace.reserve<float>(room * pass.pool.threads());
        pass.pool.run(KV_HEADS * tasks.size(), [&](int task, int thread) {
            attend<ATTENTION_QUERIES>(tasks[task % tasks.size()], task / tasks.size(), scores + thread * room);
        });
    }

    // Off a power of two, so that the queries' scores do not fall in one cache set.
    static size_t score_stride(int length) { return round_up(length, PAGE_TOKENS) + 16; }

    void tabulate_rotations() const {
        Rotations& rotations = pass.rotations;
        using Yarn = typename Shape::Yarn;
        if (rotations.kind == &Shape::ROPE_BASE) return;
        rotations.table.resize(size_t(pass.rows) * 2 * TURNS);
        rotations.kind = &Shape::ROPE_BASE;
        double rates[DIM / 2];
        for (int j = 0; j < TURNS; j++) {
            double slowed = std::clamp(double(j - Yarn::FIRST) / (Yarn::LAST - Yarn::FIRST), 0., 1.) * (1 - 1. / Yarn::FACTOR);
            rates[j] = pow(Shape::ROPE_BASE, -double(j) / TURNS) * (1 - slowed) / (divisors ? divisors[j] : 1);
        }
        pass.each_row(32 * DIM, [&](size_t row) {
            for (int j = 0; j < TURNS; j++) {
                double angle = pass.batch.rows[row].position * rates[j];
                rotations.table[2 * row * TURNS + j] = Yarn::MAGNITUDE * cos(angle);
                rotations.table[(2 * row + 1) * TURNS + j] = Yarn::MAGNITUDE * sin(angle);
            }
        });
    }

    void normalise_and_rotate(const float* head, const float* weight, size_t row, float* __restrict to) const {
        if (weight) rms_norm<DIM>(head, weight, Shape::EPS, to);
        else memcpy(to, head, DIM * sizeof(float));
        const float *cosines = pass.rotations.table.data() + 2 * row * TURNS, *sines = cosines + TURNS;
        for (int j = 0; j < TURNS; j++) {
            int first = Shape::ROPE_ADJACENT ? 2 * j : j, second = first + (Shape::ROPE_ADJACENT ? 1 : TURNS);
            float a = to[first], b = to[second];
            to[first] = a * cosines[j] - b * sines[j];
            to[second] = a * sines[j] + b * cosines[j];
        }
    }

    void store_row(size_t row, int token, int kv_head) const {
        Head head(cache, pass.batch, pass.sequence_of(row), kv_head);
        float numbers[DIM];
        normalise_and_rotate(x + row * WIDTH + KEYS_AT + kv_head * DIM, k_norm, row, numbers);
        head.keys(token).write(token % PAGE_TOKENS, numbers);
        memcpy(numbers, x + row * WIDTH + VALUES_AT + kv_head * DIM, sizeof numbers);
        if constexpr (Shape::VALUE_NORM) rms_norm<DIM>(numbers, nullptr, Shape::EPS, numbers);
        head.values(token).write(token % PAGE_TOKENS, numbers);
    }

    template <int QUERIES>
    __attribute__((noinline)) void attend(const Task& task, int kv_head, float* scores) const {
        if constexpr (QUERIES > 1)
            if (task.count < QUERIES) return attend<QUERIES - 1>(task, kv_head, scores);
        const luce_sequence& sequence = pass.batch.sequences[task.sequence];
        auto row_of = [&](int q) { return size_t(sequence.first_row + (task.first + q) / GROUP); };
        auto head_of = [&](int q) { return kv_head * GROUP + (task.first + q) % GROUP; };
        auto query_of = [&](int q) { return x + row_of(q) * WIDTH + head_of(q) * QUERY_STRIDE; };
        Head head(cache, pass.batch, sequence, kv_head);
        auto end_of = [&](int q) { return sequence.cached + (Shape::CAUSAL ? pass.batch.rows[row_of(q)].node + 1 : sequence.rows); };
        auto oldest_of = [&](int q) { return Shape::WINDOW ? std::max(0, pass.batch.rows[row_of(q)].position - sequence.skipped + 1 - Shape::WINDOW) : 0; };
        int length = end_of(QUERIES - 1), begin = length;
        for (int q = 0; q < QUERIES; q++) begin = std::min(begin, oldest_of(q) / PAGE_TOKENS * PAGE_TOKENS);
        size_t stride = score_stride(length);
        auto sees = [&](int q, int token) {
            if constexpr (Shape::BLOCK > 0) return bool(seen[row_of(q) * KV_HEADS + kv_head] >> std::min(token / Shape::BLOCK, 63) & 1);
            return true;
        };
        auto any_sees = [&](int token) {
            bool any = false;
            for (int q = 0; q < QUERIES; q++) any |= sees(q, token);
            return any;
        };

        float queries[QUERIES * DIM], totals[QUERIES];
        for (int q = 0; q < QUERIES; q++) {
            normalise_and_rotate(query_of(q), q_norm, row_of(q), queries + q * DIM);
            turn_head<typename Shape::Key, DIM>(queries + q * DIM);
        }
        for (int token = begin; token < length; token += KEY_VECTORS * LANES) {
            Floats sums[QUERIES][KEY_VECTORS] = {};
            int next = (token / PAGE_TOKENS + 1) * PAGE_TOKENS;
            const uint8_t* ahead = next < length ? head.keys(next).bytes : head.values(begin).bytes;
            if (any_sees(token)) add_weighted(sums, queries, DIM, head.keys(token), token % PAGE_TOKENS, DIM, ahead);
            UNROLL for (int q = 0; q < QUERIES; q++)
                UNROLL for (int v = 0; v < KEY_VECTORS; v++)
                    store(scores + q * stride + token + v * LANES, sees(q, token) ? sums[q][v] * Shape::SCALE : splat(-INFINITY));
        }
        for (int q = 0; q < QUERIES; q++)
            totals[q] = softmax(scores + q * stride, begin, oldest_of(q), end_of(q), round_up(length, LANES),
                                pass.batch.rows[row_of(q)], sequence);

        Floats results[QUERIES][DIM / LANES] = {};
        for (int token = begin; token < length; token += PAGE_TOKENS)
            for (int first = 0; first < DIM / LANES && any_sees(token); first += VALUE_VECTORS) {
                Floats sums[QUERIES][VALUE_VECTORS];
                UNROLL for (int q = 0; q < QUERIES; q++)
                    UNROLL for (int v = 0; v < VALUE_VECTORS; v++) sums[q][v] = results[q][first + v];
                const uint8_t* ahead = head.values(token + PAGE_TOKENS < length ? token + PAGE_TOKENS : token).bytes;
                add_weighted(sums, scores + token, stride, head.values(token), first * LANES,
                             std::min(PAGE_TOKENS, length - token), ahead);
                UNROLL for (int q = 0; q < QUERIES; q++)
                    UNROLL for (int v = 0; v < VALUE_VECTORS; v++) results[q][first + v] = sums[q][v];
            }
        for (int q = 0; q < QUERIES; q++) {
            float factor = 1 / totals[q];
            if constexpr (Shape::HEAD_GATES_AT > 0) factor *= softplus(x[row_of(q) * WIDTH + Shape::HEAD_GATES_AT + head_of(q)]);
            finish(results[q], factor, query_of(q) + DIM, out + (row_of(q) * HEADS + head_of(q)) * DIM);
        }
    }

    __attribute__((noinline)) static void finish(Floats* result, float factor, const float* gate, float* to) {
        turn_head<typename Shape::Value, DIM, true>(reinterpret_cast<float*>(result));
        for (int d = 0; d < DIM; d += LANES) {
            Floats mean = result[d / LANES] * factor;
            store(to + d, Shape::GATED ? mean * sigmoid(load<Floats>(gate + d)) : mean);
        }
    }
};
