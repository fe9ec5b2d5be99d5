// Prepares the q, k and v in x for attention: QK-norm, RoPE and the KV cache write, fused so that x is read once.
//
// Layout: q is written as [token][head][HEAD_DIM] fp16. k and v are appended to the paged cache (kv_cache.h).
// Without WRITES_KV there is only q, since the layer attends to another's cache.
// Work: a warp takes one head of one token, and a lane takes every 32nd value of the head.
#pragma once
#include "gpu/rotary.h"
#include "gpu/tiles/kv_cache.h"
#include "gpu/tiles/split_k.h"

template <class Spec>
struct QkNormRope {
    using Heads = typename Spec::Heads;
    using Columns = typename Spec::Columns;
    using Rotary = typename Spec::Rotary;
    using Mixing = RopeMixing<Rotary>;
    using Cache = KvCache<Heads>;
    using Task = WarpTask<Spec::WARPS, Heads::HEADS + (Spec::WRITES_KV ? Cache::PLANES : 0)>;
    static constexpr int THREADS = 32 * Spec::WARPS, SHARED_BYTES = 0;
    static constexpr int DIM = Heads::HEAD_DIM;
    static constexpr int PER_LANE = DIM / 32;
    // How many of a lane's values RoPE may rotate. A layer with no position embedding has none.
    static constexpr int ROTATED = ceil_div(Rotary::DIMS, 32);

    using Operands = typename Spec::Operands;

    static LUCE_INLINE int items(const Counts& bound) { return Task::items(bound.tokens); }

    template <class Wait>
    static DEVICE void run(const Pass& pass, const Operands& operands, int item, Wait wait) {
        Task task(item);
        bool has_work = task.token < pass.counts().tokens;
        int plane = task.index - Heads::HEADS, lane = lane_index();
        bool is_query = !Spec::WRITES_KV || plane < 0, is_value = !is_query && plane >= Heads::KV_HEADS;
        const float* norm = is_value ? nullptr : is_query ? operands.q_norm : operands.k_norm;
        const luce_token& token = pass.tokens[has_work ? task.token : 0];
        const luce_sequence& sequence = pass.sequences[token.sequence];
        int index = sequence.cached + token.node;
        uint8_t* tile =
            is_query ? nullptr : operands.cache.tile(pass, sequence, is_value, plane % Heads::KV_HEADS, index);
        // The norm's weights are folded into the rotation before wait(), while the previous op is still running.
        float weight[PER_LANE];
        [[maybe_unused]] Mixing mixings[ROTATED ? ROTATED : 1];
        UNROLL for (int i = 0; i < PER_LANE; i++) weight[i] = norm ? norm[32 * i + lane] : 1.f;
        if constexpr (ROTATED > 0) {
            // Values pass through the same code, with a rotation that changes nothing.
            float magnitude = is_value ? 1.f : Rotary::Yarn::MAGNITUDE;
            UNROLL for (int i = 0; i < ROTATED; i++) {
                const int dim = 32 * i + lane, position = Mixing::position(token, sequence, dim);
                mixings[i] = Mixing::of(dim, is_value ? 0 : position, operands.frequency_factors, magnitude);
                weight[i] *= mixings[i].cosine;
                mixings[i].sine *= norm ? norm[mixings[i].partner] : 1.f;
            }
        }
        const float factor = is_query ? query_factor<typename Spec::Temperature>(token.position) : 1.f;
        wait();
        if (!has_work) return;

        int kv_offset = is_value ? Columns::V_OFFSET - Heads::KV_HEADS * DIM : Columns::K_OFFSET;
        int column = is_query ? Columns::Q_OFFSET + task.index * Columns::Q_STRIDE : kv_offset + plane * DIM;
        auto input = [&](int dim) { return operands.x.template load<1>(pass, task.token, column + dim)[0]; };
        float values[PER_LANE], squares = 0;
        UNROLL for (int i = 0; i < PER_LANE; i++) {
            float value = input(32 * i + lane);
            squares = fmaf(value, value, squares);
            values[i] = value * weight[i];
        }
        UNROLL for (int i = 0; i < ROTATED; i++)
            values[i] = fmaf(input(mixings[i].partner), mixings[i].sine, values[i]);
        float scale =
            norm || (Spec::VALUE_NORM && is_value) ? rsqrtf(fmaf(warp_sum(squares), 1.f / DIM, Spec::EPS)) : 1.f;
        UNROLL for (int i = 0; i < PER_LANE; i++) values[i] *= scale * factor;
        if (is_value) return Cache::Values::write(tile, index % Cache::TILE_TOKENS, values);
        if (!is_query) return Cache::Keys::write(tile, index % Cache::TILE_TOKENS, values);
        // Queries are rotated into the basis of the quantized keys.
        Cache::Keys::hadamard(values);
        uint16_t* query = operands.queries + (task.token * Heads::HEADS + task.index) * DIM;
        UNROLL for (int i = 0; i < PER_LANE; i++) query[32 * i + lane] = to_fp16(clamp_to_fp16(values[i]));
    }
};
