// The batched GEMM: each of BATCH matrices multiplies its own group of a token's x, as in a projection for each head.
//
// Layout: x is a view, and out is [token][BATCH][N] fp32. The panels of one group's activations lie together.
// Work: a task is one weight tile times one panel of its group, and runs the dense GEMM's microkernel (gemm.h).
#pragma once
#include "common/work.h"
#include "cpu/kernels/gemm.h"

template <int BATCH, class Source>
struct BatchedTasks {
    DenseTasks gemm;

    int panel_count() const { return ceil_div(gemm.pass.token_count, PANEL_M); }

    template <class F>
    Activations<F>* panels_of(int group, Activations<F>* panels) const {
        return gemm.panel_at<F>(panels, size_t(group) * gemm.pass.token_count);
    }

    template <class Body>
    void for_each_input(const Body& body) const {
        gemm.pass.for_each_token(BATCH * gemm.k, body);
    }

    // The panels are numbered through, group after group.
    template <class Body>
    void for_each_task(int tiles, const Body& body) const {
        gemm.for_each_task(BATCH * tiles,
                           [&](int tile, int panel) { body(tile % tiles, tile / tiles * panel_count() + panel); });
    }

    template <class F>
    void quantize_inputs(int token, Activations<F>* panels) const {
        for (int group = 0; group < BATCH; group++) {
            DenseTasks row = gemm;
            row.x += size_t(token) * Source::STRIDE + buffer_column<Source>(group * gemm.k);
            Activations<F>* panel = gemm.panel_at<F>(panels_of(group, panels), token - token % PANEL_M);
            row.quantize_row<F>(0, panel + token % PANEL_M, gemm.rows_of(token / PANEL_M));
        }
    }

    template <class F>
    void multiply(Matrix matrix, int tile, Activations<F>* panels, int panel) const {
        const int group = panel / panel_count();
        matrix.tiles += group * (matrix.n / TILE) * tile_bytes<F>(gemm.k);
        matrix.first_column = group * matrix.n;
        gemm.multiply<F>(matrix, tile, panels_of(group, panels), panel % panel_count());
    }
};

template <class Spec>
struct BatchedGemm : Spec::Operands {
    const Pass& pass;

    void run() const {
        DenseTasks gemm = {pass, Spec::INPUTS, Spec::OUTPUTS, this->x, this->out};
        run_gemm<Spec>(BatchedTasks<Spec::BATCH, typename Spec::Source>{gemm}, *this);
    }
};
