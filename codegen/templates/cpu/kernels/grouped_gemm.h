// The MoE grouped GEMM: out = W[expert] x + bias[expert] for each (token, expert) pair, as [token][TOP_K][N] fp32.
//
// The activations of each M tile (common/routing.h) are gathered into a panel, as they are quantized.
// A task is one weight tile times one such panel, and runs the dense GEMM's microkernel (gemm.h).
#pragma once
#include "common/routing.h"
#include "cpu/kernels/gemm.h"

template <class Shape, bool INDIRECT>
struct ExpertTasks {
    using Dispatch = DispatchTable<Shape>;
    static_assert(Dispatch::block_m(false) == PANEL_M);

    DenseTasks gemm;
    const Dispatch& dispatch;
    bool per_expert_inputs;
    // The M tiles to compute, and the first row of each among all the panels.
    std::vector<typename Dispatch::MTile> m_tiles;
    std::vector<int> starts;

    // An offloaded expert with a null pointer in `matrices` is computed by another device.
    ExpertTasks(DenseTasks gemm, const Dispatch* table, bool per_expert_inputs, const uint8_t* matrices)
        : gemm(gemm), dispatch(*table), per_expert_inputs(per_expert_inputs), starts{0} {
        m_tiles.reserve(dispatch.m_tile_count(false));
        for (int index = 0; index < dispatch.m_tile_count(false); index++) {
            const auto& m_tile = dispatch.m_tiles[false][index];
            if (INDIRECT && !expert_matrix<INDIRECT>(m_tile.expert, matrices, 0)) continue;
            m_tiles.push_back(m_tile);
            starts.push_back(starts.back() + dispatch.rows_of(m_tile, false));
        }
    }

    const int32_t* pairs_of(int m_tile) const {
        return dispatch.pairs[m_tiles[m_tile].expert] + m_tiles[m_tile].first_pair;
    }
    int rows_of(int m_tile) const { return starts[m_tile + 1] - starts[m_tile]; }

    template <class Body>
    void for_each_input(const Body& body) const {
        gemm.pass.pool.run(int(m_tiles.size()), [&](int m_tile, int) { body(m_tile); });
    }

    template <class Body>
    void for_each_task(int tiles, const Body& body) const {
        gemm.pass.pool.run(tiles * int(m_tiles.size()), [&](int task, int) { body(task % tiles, task / tiles); });
    }

    template <class F>
    void quantize_inputs(int m_tile, Activations<F>* panels) const {
        for (int row = 0; row < rows_of(m_tile); row++)
            gemm.quantize_row<F>(pairs_of(m_tile)[row] / (per_expert_inputs ? 1 : Shape::TOP_K),
                                 gemm.panel_at<F>(panels, starts[m_tile]) + row, rows_of(m_tile));
    }

    template <class F>
    void multiply(Matrix matrix, int tile, Activations<F>* panels, int m_tile) const {
        const int expert = m_tiles[m_tile].expert;
        matrix.tiles = expert_matrix<INDIRECT>(expert, matrix.tiles, matrix.n / TILE * tile_bytes<F>(gemm.k));
        if (matrix.bias) matrix.bias += expert * matrix.n;
        if (matrix.scale) matrix.scale += expert;
        gemm.multiply_panel<F>(matrix, tile, gemm.panel_at<F>(panels, starts[m_tile]), rows_of(m_tile),
                               pairs_of(m_tile));
    }
};

template <class Spec>
struct GroupedGemm : Spec::Operands {
    const Pass& pass;

    void run() const {
        DenseTasks gemm = {pass, Spec::INPUTS, Spec::OUTPUTS, this->x, this->out};
        ExpertTasks<typename Spec::Dispatch, Spec::INDIRECT> tasks(gemm, this->dispatch, Spec::PER_EXPERT_INPUTS,
                                                                   this->matrices[0]);
        run_gemm<Spec, true>(tasks, *this);
    }
};
