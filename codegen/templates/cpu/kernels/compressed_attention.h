// DeepSeek V4's attention, with the queries' RMSNorm and RoPE before it, and the inverse RoPE after it.
//
// It is an online softmax over tiles of a token's keys (common/attended_keys.h), which starts from the sink.
// The tiles depend on that token alone, so its result does not depend on its batch.
//
// Layout: a tile is converted to floats once, and is then the keys and the values of all the task's heads.
// SIMD lanes are dimensions, and both GEMMs keep a block of QUERIES heads in registers.
// Work: a task takes up to MAX_HEADS heads of one token.
#pragma once
#include "common/attended_keys.h"
#include "cpu/rows.h"
#include "cpu/thread_group.h"

template <class Spec>
struct CompressedAttention : Spec::Operands {
    using Embedding = RotaryEmbedding<typename Spec::Rotary>;
    static constexpr int HEADS = Spec::HEAD_COUNT, DIM = Spec::Window::SIZE, FIRST_ROTATED = DIM - Spec::Rotary::DIMS;
    static constexpr int TILE_KEYS = 16, QUERIES = 4, MAX_HEADS = 16;
    using Tile = float[TILE_KEYS][DIM];
    using Scores = float[QUERIES][TILE_KEYS];
    const Pass& pass;

    struct alignas(64) Head {
        float query[DIM], out[DIM], max_score, total;
    };

    void run() const {
        const int share = pass.token_count * HEADS / pass.pool.threads() / QUERIES * QUERIES;
        const int task_heads = std::clamp(share, QUERIES, MAX_HEADS), parts = ceil_div(HEADS, task_heads);
        pass.pool.run(pass.token_count * parts, [&](int task, int) {
            const int first_head = task % parts * task_heads;
            attend(task / parts, first_head, std::min(task_heads, HEADS - first_head));
        });
    }

    void attend(int token, int first_head, int count) const {
        const TokenPath path(pass.batch, token);
        const AttendedKeys<typename Spec::Keys> keys(path);
        Rotation rotations[Embedding::PAIRS];
        for (int pair = 0; pair < Embedding::PAIRS; pair++)
            rotations[pair] = Embedding::rotation(path.position(), Embedding::frequency(pair, nullptr));
        Head heads[MAX_HEADS];
        for (int i = 0; i < round_up(count, QUERIES); i++)
            start(heads[i], token, std::min(first_head + i, HEADS - 1), rotations);

        for (int first = 0; first < keys.count; first += TILE_KEYS) {
            alignas(64) Tile tile;
            for (int i = 0; i < TILE_KEYS; i++) {
                const int key = std::min(first + i, keys.count - 1), index = keys.index(this->selection, token, key);
                if (keys.is_entry(key)) load_row<typename Spec::Entries>(this->entries.at(path, index), tile[i]);
                else load_row<typename Spec::Window>(this->window.at(path, index), tile[i]);
            }
            for (int i = 0; i < count; i += QUERIES) add_tile(heads + i, tile, std::min(TILE_KEYS, keys.count - first));
        }

        for (int i = 0; i < count; i++) {
            float* result = this->out + (size_t(token) * HEADS + first_head + i) * DIM;
            for (int dim = 0; dim < DIM; dim++) result[dim] = heads[i].out[dim] / heads[i].total;
            for (int pair = 0; pair < Embedding::PAIRS; pair++)
                Embedding::rotate(result + FIRST_ROTATED, pair, {rotations[pair].cosine, -rotations[pair].sine});
        }
    }

    void start(Head& head, int token, int index, const Rotation* rotations) const {
        using Q = typename Spec::Q;
        const float* q = this->q.values + size_t(token) * Q::STRIDE + buffer_column<Q>(index * DIM);
        if constexpr (Spec::Q_NORM_EPS > 0) rms_norm<DIM>(q, nullptr, Spec::Q_NORM_EPS, head.query);
        else std::copy_n(q, DIM, head.query);
        for (int pair = 0; pair < Embedding::PAIRS; pair++)
            Embedding::rotate(head.query + FIRST_ROTATED, pair, rotations[pair]);
        std::fill_n(head.out, DIM, 0.f);
        head.max_score = this->sinks[index];
        head.total = 1;
    }

    static void add_tile(Head* heads, const Tile& tile, int keys) {
        Scores scores;
        score(heads, tile, scores);
        float rescales[QUERIES];
        for (int q = 0; q < QUERIES; q++) rescales[q] = update_softmax(heads[q], scores[q], keys);
        for (int dim = 0; dim < DIM; dim += 2 * LANES) {
            Floats acc[QUERIES][2];
            UNROLL for (int q = 0; q < QUERIES; q++)
                UNROLL for (int v = 0; v < 2; v++)
                    acc[q][v] = load<Floats>(heads[q].out + dim + v * LANES) * rescales[q];
            for (int key = 0; key < keys; key++)
                UNROLL for (int q = 0; q < QUERIES; q++)
                    UNROLL for (int v = 0; v < 2; v++)
                        acc[q][v] =
                            mul_add(load<Floats>(tile[key] + dim + v * LANES), splat(scores[q][key]), acc[q][v]);
            UNROLL for (int q = 0; q < QUERIES; q++)
                UNROLL for (int v = 0; v < 2; v++) store(heads[q].out + dim + v * LANES, acc[q][v]);
        }
    }

    static void score(const Head* heads, const Tile& tile, Scores& scores) {
        for (int key = 0; key < TILE_KEYS; key += 2) {
            Floats acc[QUERIES][2] = {};
            for (int dim = 0; dim < DIM; dim += LANES)
                UNROLL for (int q = 0; q < QUERIES; q++)
                    UNROLL for (int k = 0; k < 2; k++)
                        acc[q][k] = mul_add(load<Floats>(heads[q].query + dim),
                                            load<Floats>(tile[key + k] + dim), acc[q][k]);
            UNROLL for (int q = 0; q < QUERIES; q++)
                UNROLL for (int k = 0; k < 2; k++) scores[q][key + k] = sum_of(acc[q][k]) * (1 / sqrtf(DIM));
        }
    }

    // Turns one head's scores into unnormalized probabilities. Returns the factor for its earlier output.
    static float update_softmax(Head& head, float* scores, int keys) {
        std::fill(scores + keys, scores + TILE_KEYS, -INFINITY);
        const float new_max = std::max(head.max_score, *std::max_element(scores, scores + keys));
        const float rescale = exp(splat(head.max_score - new_max))[0];
        Floats sum = {};
        for (int key = 0; key < TILE_KEYS; key += LANES) {
            const Floats weights = exp(load<Floats>(scores + key) - new_max);
            store(scores + key, weights);
            sum += weights;
        }
        head.max_score = new_max;
        head.total = head.total * rescale + sum_of(sum);
        return rescale;
    }
};
