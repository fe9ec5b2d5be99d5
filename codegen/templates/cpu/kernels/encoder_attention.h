// FlashAttention for a vision encoder, in which every patch sees every other. Only one page's scores exist at a time.
//
// The queries lie along the vector lanes, so S^T = K Q^T and O^T = V^T P^T both broadcast scalars from the cache, for a
// head of any size, and the online softmax needs no horizontal reduction.
//
// Layout: keys and values are fp32 rows, a page at a time (portable/encoder_caches.h).
// Work: a task is one head of QUERIES queries.
#pragma once
#include "cpu/pass.h"
#include "cpu/vector.h"
#include "portable/encoder_caches.h"

template <class Spec>
struct EncoderAttention : Spec::Operands {
    const Pass& pass;

    using Caches = EncoderCaches<Spec>;
    // The microkernel's accumulators are ROWS x VECTORS vectors, which is half of the registers.
    static constexpr int ROWS = 4, VECTORS = VECTOR_REGISTERS / 8, QUERIES = VECTORS * LANES, DIM = Spec::HEAD_DIM;
    // One value for each of the task's queries.
    using Row = Floats[VECTORS];

    // c[m] += the sum over k of a[m * M_STRIDE + k * K_STRIDE] * b[k]
    template <int M, int M_STRIDE, int K_STRIDE>
    static void multiply(Row* c, const float* a, const Row* b, int k_size) {
        static_assert(M % ROWS == 0);
        for (int m = 0; m < M; m += ROWS) {
            Row acc[ROWS];
            UNROLL for (int r = 0; r < ROWS; r++)
                UNROLL for (int v = 0; v < VECTORS; v++) acc[r][v] = c[m + r][v];
            for (int k = 0; k < k_size; k++)
                UNROLL for (int r = 0; r < ROWS; r++) {
                    const Floats factor = splat(a[(m + r) * M_STRIDE + k * K_STRIDE]);
                    UNROLL for (int v = 0; v < VECTORS; v++) acc[r][v] = mul_add(factor, b[k][v], acc[r][v]);
                }
            UNROLL for (int r = 0; r < ROWS; r++)
                UNROLL for (int v = 0; v < VECTORS; v++) c[m + r][v] = acc[r][v];
        }
    }

    void attend(int head, int first_query) const {
        const int keys = this->grid[0] * this->grid[1], count = std::min(QUERIES, pass.token_count - first_query);
        const int first_patch = pass.batch.sequences[0].cached + first_query;
        Row q[DIM] = {}, out[DIM] = {}, row_max, row_sum = {};
        for (int query = 0; query < count; query++) {
            const float* from = this->queries + Caches::query(first_patch + query, head);
            for (int dim = 0; dim < DIM; dim++) q[dim][query / LANES][query % LANES] = from[dim] * Spec::SCALE;
        }
        for (Floats& vector : row_max) vector = splat(-1e30f);

        for (int first_key = 0; first_key < keys; first_key += PAGE_TOKENS) {
            const float* page = this->kv + Caches::page(first_key / PAGE_TOKENS, head);
            const int visible = std::min(PAGE_TOKENS, keys - first_key);
            Row scores[PAGE_TOKENS] = {};
            multiply<PAGE_TOKENS, Caches::ROW, 1>(scores, page, q, DIM);
            for (int v = 0; v < VECTORS; v++) {
                Floats new_max = row_max[v], sum = {};
                for (int key = 0; key < visible; key++) new_max = max(new_max, scores[key][v]);
                for (int key = 0; key < visible; key++) sum += scores[key][v] = exp(scores[key][v] - new_max);
                const Floats rescale = exp(row_max[v] - new_max);
                for (Row& dim : out) dim[v] *= rescale;
                row_max[v] = new_max;
                row_sum[v] = mul_add(row_sum[v], rescale, sum);
            }
            multiply<DIM, 1, Caches::ROW>(out, page + PAGE_TOKENS * Caches::ROW, scores, visible);
        }

        for (int query = 0; query < count; query++) {
            float* to = this->out + (size_t(first_query + query) * Spec::HEADS + head) * DIM;
            const int v = query / LANES, lane = query % LANES;
            for (int dim = 0; dim < DIM; dim++) to[dim] = out[dim][v][lane] / row_sum[v][lane];
        }
    }

    void run() const {
        const int blocks = ceil_div(pass.token_count, QUERIES);
        pass.pool.run(blocks * Spec::HEADS, [&](int task, int) { attend(task / blocks, task % blocks * QUERIES); });
    }
};
