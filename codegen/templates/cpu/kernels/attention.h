// Grouped-query attention: QK-norm, RoPE, then paged_attention.h, and the output gate.
//
// Layout: q, k, v and the gates are columns of one buffer, x.
#pragma once
#include "cpu/kernels/paged_attention.h"

template <class Spec>
struct QkvInputs {
    using Columns = typename Spec::Columns;
    using Gate = typename Spec::Gate;
    static constexpr int DIM = Spec::Kv::DIM;
    static constexpr bool WRITES_KV = Spec::WRITES_KV;
    const typename Spec::Operands& operands;
    const Pass& pass;

    const float* frequency_factors() const { return operands.frequency_factors; }

    void store_kv(const PagedHead<typename Spec::Kv>& head, size_t token, int key, int kv_head) const {
        float numbers[DIM];
        normalize_and_rope(row_of(token) + Columns::K_OFFSET + kv_head * DIM, operands.k_norm, token, numbers);
        head.keys(key).write(key % PAGE_TOKENS, numbers);
        memcpy(numbers, row_of(token) + Columns::V_OFFSET + kv_head * DIM, sizeof numbers);
        if constexpr (Spec::VALUE_NORM) rms_norm<DIM>(numbers, nullptr, Spec::EPS, numbers);
        head.values(key).write(key % PAGE_TOKENS, numbers);
    }

    void load_query(size_t token, int head, float* to) const {
        normalize_and_rope(row_of(token) + Columns::Q_OFFSET + head * Columns::Q_STRIDE, operands.q_norm, token, to);
        if constexpr (Spec::Temperature::BETA != 0) {
            float factor = query_factor<typename Spec::Temperature>(pass.batch.tokens[token].position);
            for (int d = 0; d < DIM; d++) to[d] *= factor;
        }
    }

    void store_output(const Floats* result, float factor, size_t token, int head, float* to) const {
        const float* gate = row_of(token) + Gate::OFFSET + head * Gate::STRIDE;
        if constexpr (Gate::PER_HEAD) factor *= softplus(*gate);
        for (int d = 0; d < DIM; d += LANES) {
            Floats mean = result[d / LANES] * factor;
            store(to + d, Gate::ELEMENTWISE ? mean * sigmoid(load<Floats>(gate + d)) : mean);
        }
    }

private:
    const float* row_of(size_t token) const { return operands.x + token * Spec::STRIDE; }

    void normalize_and_rope(const float* head, const float* weight, size_t token, float* __restrict to) const {
        if (weight) rms_norm<DIM>(head, weight, Spec::EPS, to);
        else memcpy(to, head, DIM * sizeof(float));
        apply_rope<typename Spec::Rotary>(pass, token, to);
    }
};

template <class Spec>
using Attention = PagedAttention<Spec, QkvInputs<Spec>>;
