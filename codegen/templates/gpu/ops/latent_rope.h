// Prepares the inputs of latent attention: the latent's RMSNorm, RoPE, and the cache write.
//
// Layout: each query is written as [q | q_rope], in [token][head][HEAD_DIM] fp16. The row [latent | k_rope] is appended
// to the paged cache (kv_cache.h). Each of the four inputs is a view into a GEMM's result.
// Work: a warp takes one query or the row of one token, and a lane takes every 32nd value.
#pragma once
#include "gpu/rotary.h"
#include "gpu/tiles/kv_cache.h"
#include "gpu/tiles/split_k.h"

template <class Spec>
struct LatentRope {
    using Heads = typename Spec::Heads;
    using Rotary = typename Spec::Rotary;
    using Cache = KvCache<Heads>;
    using Task = WarpTask<Spec::WARPS, Heads::HEADS + 1>;
    static constexpr int THREADS = 32 * Spec::WARPS, SHARED_BYTES = 0;
    static constexpr int DIM = Heads::HEAD_DIM, RANK = Spec::Latent::WIDTH, ROPE_DIM = DIM - RANK;
    // How many values of each part a lane has.
    static constexpr int PLAIN = RANK / 32, ROTATED = ROPE_DIM / 32;

    using Operands = typename Spec::Operands;

    static LUCE_INLINE int items(const Counts& bound) { return Task::items(bound.tokens); }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        const Task task(item);
        const bool has_work = task.token < pass.counts().tokens, is_row = task.index == Heads::HEADS;
        const luce_token& token = pass.tokens[has_work ? task.token : 0];
        const luce_sequence& sequence = pass.sequences[token.sequence];
        const int index = sequence.cached + token.node, lane = lane_index();
        uint8_t* tile = is_row ? operands.cache.tile(pass, sequence, false, 0, index) : nullptr;
        float weights[PLAIN];
        UNROLL for (int i = 0; i < PLAIN; i++)
            weights[i] = Spec::NORM_EPS > 0 && is_row ? operands.norm[32 * i + lane] : 1.f;
        RopeMixing<Rotary> mixings[ROTATED];
        UNROLL for (int i = 0; i < ROTATED; i++)
            mixings[i] = RopeMixing<Rotary>::of(32 * i + lane, token.position, nullptr);
        wait();
        if (!has_work) return;

        float values[PLAIN + ROTATED];
        auto load = [&](const auto& plain, const auto& rotated, int head) {
            UNROLL for (int i = 0; i < PLAIN; i++) values[i] = at(pass, plain, task.token, head * RANK + 32 * i + lane);
            UNROLL for (int i = 0; i < ROTATED; i++) {
                const float own = at(pass, rotated, task.token, head * ROPE_DIM + 32 * i + lane);
                const float partner = at(pass, rotated, task.token, head * ROPE_DIM + mixings[i].partner);
                values[PLAIN + i] = fmaf(partner, mixings[i].sine, own * mixings[i].cosine);
            }
        };
        if (is_row) {
            load(operands.latent, operands.k_rope, 0);
            if constexpr (Spec::NORM_EPS > 0) {
                float squares = 0;
                UNROLL for (int i = 0; i < PLAIN; i++) squares = fmaf(values[i], values[i], squares);
                const float scale = rsqrtf(fmaf(warp_sum(squares), 1.f / RANK, Spec::NORM_EPS));
                UNROLL for (int i = 0; i < PLAIN; i++) values[i] *= scale * weights[i];
            }
            return Cache::Keys::write(tile, index % Cache::TILE_TOKENS, values);
        }
        load(operands.q, operands.q_rope, task.index);
        // Queries are rotated into the basis of the quantized rows.
        Cache::Keys::hadamard(values);
        uint16_t* query = operands.queries + (task.token * Heads::HEADS + task.index) * DIM;
        UNROLL for (int i = 0; i < PLAIN + ROTATED; i++) query[32 * i + lane] = to_fp16(clamp_to_fp16(values[i]));
    }

private:
    template <class View>
    static DEVICE float at(const Pass& pass, const Partials<View>& x, int token, int column) {
        return x.template load<1>(pass, token, buffer_column<View>(column))[0];
    }
};
