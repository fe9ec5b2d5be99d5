// out = W[expert] x for each pair of a row and an expert that it chose, as [row][USED][outputs] floats.
//
// The inputs of each job (common/routing.h) are gathered into a panel, and a task is one tile times one such panel.
#pragma once
#include "common/routing.h"
#include "cpu/kernels/product.h"

template <class Shape, bool BY_ADDRESS>
struct Experts {
    using Lists = Routing<Shape>;
    static_assert(Lists::height(false) == PANEL_ROWS);

    Product product;
    const Lists& lists;
    bool own_inputs;
    // For each job, the rows of those before it.
    std::vector<int> starts;

    Experts(Product product, const Lists* routed, bool own_inputs) : product(product), lists(*routed), own_inputs(own_inputs), starts{0} {
        for (int job = 0; job < lists.job_count(false); job++) starts.push_back(starts.back() + lists.rows_of(lists.jobs[false][job], false));
    }

    const int32_t* pairs_of(int job) const { return lists.pairs[lists.jobs[false][job].expert] + lists.jobs[false][job].first; }
    int height_of(int job) const { return starts[job + 1] - starts[job]; }

    template <class Work>
    void each_input(const Work& work) const {
        product.pass.pool.run(lists.job_count(false), [&](int job, int) { work(job); });
    }

    template <class Work>
    void each_task(int tiles, const Work& work) const {
        product.pass.pool.run(tiles * lists.job_count(false), [&](int task, int) { work(task % tiles, task / tiles); });
    }

    template <class F>
    void set_inputs(int job, Inputs<F>* panels) const {
        for (int row = 0; row < height_of(job); row++)
            product.set_row<F>(pairs_of(job)[row] / (own_inputs ? 1 : Shape::USED), product.panel_at<F>(panels, starts[job]) + row, height_of(job));
    }

    template <class F>
    void multiply(Matrix matrix, int tile, Inputs<F>* panels, int job) const {
        matrix.tiles = matrix_of<BY_ADDRESS>(lists.jobs[false][job].expert, matrix.tiles, matrix.outputs / TILE * tile_bytes<F>(product.inputs));
        product.multiply_panel<F>(matrix, tile, product.panel_at<F>(panels, starts[job]), height_of(job), pairs_of(job));
    }
};
