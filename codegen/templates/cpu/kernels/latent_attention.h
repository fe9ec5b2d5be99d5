// Multi-head latent attention (MLA) in the absorbed form: the latent's RMSNorm, RoPE, and then paged_attention.h.
//
// Layout: each of the four inputs is a view into a GEMM's result. A token's row [latent | k_rope] is cached once.
#pragma once
#include "common/work.h"
#include "cpu/kernels/paged_attention.h"

template <class Spec>
struct LatentInputs {
    static constexpr int DIM = Spec::Kv::DIM, RANK = Spec::Latent::WIDTH;
    static constexpr bool WRITES_KV = true;
    const typename Spec::Operands& operands;
    const Pass& pass;

    const float* frequency_factors() const { return nullptr; }

    void store_kv(const PagedHead<typename Spec::Kv>& head, size_t token, int key, int) const {
        float row[DIM];
        gather<typename Spec::Latent, RANK>(operands.latent, token, 0, row);
        gather<typename Spec::KRope, DIM - RANK>(operands.k_rope, token, 0, row + RANK);
        if constexpr (Spec::NORM_EPS > 0) rms_norm<RANK>(row, operands.norm, Spec::NORM_EPS, row);
        apply_rope<typename Spec::Rotary>(pass, token, row + RANK);
        head.keys(key).write(key % PAGE_TOKENS, row);
    }

    void load_query(size_t token, int head, float* to) const {
        gather<typename Spec::Q, RANK>(operands.q, token, head, to);
        gather<typename Spec::QRope, DIM - RANK>(operands.q_rope, token, head, to + RANK);
        apply_rope<typename Spec::Rotary>(pass, token, to + RANK);
    }

    void store_output(const Floats* result, float factor, size_t, int, float* to) const {
        for (int d = 0; d < Spec::Kv::LATENT_VALUE_DIM; d += LANES) store(to + d, result[d / LANES] * factor);
    }

private:
    template <class View, int SIZE>
    static void gather(const float* x, size_t token, int head, float* to) {
        for (int d = 0; d < SIZE; d++) to[d] = x[token * View::STRIDE + buffer_column<View>(head * SIZE + d)];
    }
};

template <class Spec>
using LatentAttention = PagedAttention<Spec, LatentInputs<Spec>>;
