// The quantized GEMM, for all the matrices that read one x: out = [W x for each matrix].
//
// The microkernel unpacks one K step of a weight tile into registers, and multiplies every row of a panel with it, so
// the unpacking is amortized over the panel. The accumulators stay in L1. A row goes through the same operations in the
// same order in any batch, so decode, verification and prefill give bit-identical results.
//
// Layout: weights are repacked into tiles (tiles.h). Activations are quantized once for each weight format, into panels
// of up to PANEL_M rows, as [block][row]. A row is a token.
// Work: a task is one weight tile times one panel.
#pragma once
#include <numeric>

#include "cpu/kernels/activations.h"
#include "cpu/pass.h"

using TileAccumulators = Floats[TILE_VECTORS];

LUCE_INLINE void clear(TileAccumulators& acc) {
    UNROLL for (Floats& vector : acc) vector = Floats{};
}

// Multiplies each row with weights that are in registers. It takes REGISTER_M rows at once, to hide the latency of the
// accumulations.
template <class Weights, class Block>
LUCE_INLINE void sweep(const Weights& weights, const Block* x, int rows, TileAccumulators* acc) {
    int row = 0;
    for (; row + REGISTER_M <= rows; row += REGISTER_M) weights.template accumulate<REGISTER_M>(x + row, acc + row);
    for (; row < rows; row++) weights.template accumulate<1>(x + row, acc + row);
}

// One K step of a tile's quantized weights, in registers.
template <class F>
struct UnpackedStep {
    static constexpr int GROUPS = K_STEP / F::GROUP;
    static constexpr int QUADS = F::GROUP / 4;
    using Block = PackedBlock<F>;

    int k_step;
    Words quads[STEP_QUADS][TILE_VECTORS];
    Floats scales[GROUPS][TILE_VECTORS], mins[GROUPS][TILE_VECTORS];

    LUCE_INLINE UnpackedStep(const Block* blocks, int k_step) : k_step(k_step) {
        // Bit planes are loaded for all the vectors first, in the order of their addresses.
        [[maybe_unused]] Words words[TILE_VECTORS][F::BITS];
        UNROLL for (int word = 0; word < (Block::HAS_PLANES ? F::BITS : 0); word++)
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) words[v][word] = blocks[v].word(k_step, word);
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            if constexpr (!Block::HAS_PLANES) {
                blocks[v].for_each_quad(k_step, [&](int quad, Words levels) { quads[quad][v] = levels; });
            } else {
                UNROLL for (int quad = 0; quad < STEP_QUADS; quad++) quads[quad][v] = Block::quad(words[v], quad);
            }
            UNROLL for (int g = 0; g < GROUPS; g++) {
                scales[g][v] = blocks[v].scale(k_step * GROUPS + g);
                if constexpr (F::MIN_SIGN != 0) mins[g][v] = blocks[v].min(k_step * GROUPS + g);
            }
        }
    }

    // If the activations have a scale for each K step, this applies it. Otherwise the caller applies it.
    template <int ROWS>
    LUCE_INLINE void accumulate(const Activations<F>* x, TileAccumulators* acc) const {
        constexpr bool WHOLE = !Activations<F>::SUPERBLOCK;
        Floats totals[ROWS][TILE_VECTORS];
        UNROLL for (int g = 0; g < GROUPS; g++) {
            int group = k_step * GROUPS + g;
            Dot<Block::LEVEL_BITS, QUADS> dots[ROWS][TILE_VECTORS];
            UNROLL for (int r = 0; r < ROWS; r++)
                UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                    dots[r][v].sum = Block::ZERO_POINT ? splat(x[r].zero_point_offsets[group]) : Ints{};
            UNROLL for (int quad = 0; quad < QUADS; quad++)
                UNROLL for (int r = 0; r < ROWS; r++)
                    UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                        dots[r][v].add(quads[g * QUADS + quad][v], x[r].codes + group * F::GROUP, quad);
            UNROLL for (int r = 0; r < ROWS; r++)
                UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
                    Floats dot = convert<Floats>(dots[r][v].sum);
                    Floats& total = totals[r][v];
                    total = WHOLE && g == 0 ? dot * scales[g][v] : mul_add(dot, scales[g][v], g ? total : acc[r][v]);
                    if constexpr (F::MIN_SIGN != 0) total = mul_add(mins[g][v], splat(x[r].sums[group]), total);
                }
        }
        UNROLL for (int r = 0; r < ROWS; r++)
            UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                acc[r][v] = WHOLE ? mul_add(totals[r][v], splat(x[r].scale(k_step)), acc[r][v]) : totals[r][v];
    }
};

// A few K values of a tile's floating-point weights, in registers.
template <class F>
struct UnpackedFloats {
    static constexpr int WIDTH = Activations<F>::WIDTH;

    Floats weights[WIDTH][TILE_VECTORS];

    LUCE_INLINE explicit UnpackedFloats(const uint8_t* source) {
        UNROLL for (int column = 0; column < WIDTH; column++)
            UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                weights[column][v] = load_floats<F>(source + (column * TILE + v * LANES) * F::BYTES);
    }

    template <int ROWS>
    LUCE_INLINE void accumulate(const Activations<F>* x, TileAccumulators* acc) const {
        Floats totals[ROWS][TILE_VECTORS] = {};
        UNROLL for (int column = 0; column < WIDTH; column++)
            UNROLL for (int r = 0; r < ROWS; r++)
                UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                    totals[r][v] = mul_add(weights[column][v], splat(x[r].values[column]), totals[r][v]);
        UNROLL for (int r = 0; r < ROWS; r++)
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) acc[r][v] += totals[r][v];
    }
};

// Accumulates one block of a weight tile, times the same block of each row.
template <class F>
LUCE_INLINE void accumulate_block(const uint8_t* source, const Activations<F>* x, int rows, TileAccumulators* acc) {
    if constexpr (F::FLOAT) {
        if (rows >= PREFETCH_MIN_TOKENS) prefetch<tile_bytes<F>(Activations<F>::WIDTH)>(source + PREFETCH_BYTES);
        sweep(UnpackedFloats<F>(source), x, rows, acc);
    } else {
        constexpr bool SUPERBLOCK = Activations<F>::SUPERBLOCK;
        constexpr int K_STEPS = F::BLOCK / K_STEP;
        constexpr int STEP_BYTES = tile_bytes<F>(F::BLOCK) / K_STEPS;
        PackedBlock<F> blocks[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) blocks[v].open(source, v);
        TileAccumulators unscaled[PANEL_M];
        if constexpr (SUPERBLOCK)
            for (int row = 0; row < rows; row++) clear(unscaled[row]);
        for (int k_step = 0; k_step < K_STEPS; k_step++) {
            if (rows >= PREFETCH_MIN_TOKENS) prefetch<STEP_BYTES>(source + k_step * STEP_BYTES + PREFETCH_BYTES);
            sweep(UnpackedStep<F>(blocks, k_step), x, rows, SUPERBLOCK ? unscaled : acc);
        }
        if constexpr (SUPERBLOCK)
            for (int row = 0; row < rows; row++)
                UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                    acc[row][v] = mul_add(unscaled[row][v], splat(x[row].scale(0)), acc[row][v]);
    }
}

LUCE_INLINE void add_bias(TileAccumulators& acc, const float* bias, int columns) {
    TileAccumulators padded = {};
    memcpy(padded, bias, columns * sizeof(float));
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) acc[v] += padded[v];
}

struct Matrix {
    const uint8_t* tiles;
    int n, first_column;
    const float *bias, *scale;  // each may be null; the scale multiplies the whole matrix
};

// N and K bound only the outer loops, so they are run-time values, and all GEMMs share one microkernel for each format.
struct DenseTasks {
    const Pass& pass;
    int k, n;
    const float* x;
    float* out;
    float softcap = 0, scale = 1;

    int rows_of(int panel) const { return std::min(PANEL_M, pass.token_count - panel * PANEL_M); }

    template <class Body>
    void for_each_input(const Body& body) const {
        pass.for_each_token(k, body);
    }

    // The tasks of one weight tile are consecutive, so a thread usually finds the weights in its cache.
    template <class Body>
    void for_each_task(int tiles, const Body& body) const {
        int panels = ceil_div(pass.token_count, PANEL_M);
        pass.pool.run(tiles * panels, [&](int task, int) { body(task / panels, task % panels); });
    }

    template <class F>
    Activations<F>* panel_at(Activations<F>* panels, size_t rows_before) const {
        return panels + rows_before * (k / Activations<F>::WIDTH);
    }

    template <class F>
    void quantize_inputs(int row, Activations<F>* panels) const {
        quantize_row<F>(row, panel_at<F>(panels, row - row % PANEL_M) + row % PANEL_M, rows_of(row / PANEL_M));
    }

    template <class F>
    void multiply(Matrix matrix, int tile, Activations<F>* panels, int panel) const {
        int32_t out_rows[PANEL_M];
        std::iota(out_rows, out_rows + rows_of(panel), panel * PANEL_M);
        multiply_panel<F>(matrix, tile, panel_at<F>(panels, panel * PANEL_M), rows_of(panel), out_rows);
    }

    template <class F>
    __attribute__((noinline)) void quantize_row(size_t row, Activations<F>* to, int rows) const {
        constexpr int WIDTH = Activations<F>::WIDTH;
        for (int b = 0; b < k / WIDTH; b++) to[b * rows].set(x + row * k + b * WIDTH);
    }

    // out_rows[i] is the row of the output that receives row i of the panel.
    template <class F>
    __attribute__((noinline)) void multiply_panel(Matrix matrix, int tile, const Activations<F>* panel, int rows,
                                                  const int32_t* out_rows) const {
        constexpr int WIDTH = Activations<F>::WIDTH;
        size_t blocks = k / WIDTH, stride = n;
        int columns = std::min(TILE, matrix.n - tile * TILE);
        int fetched = 0;
        const uint8_t* weights = matrix.tiles + tile * tile_bytes<F>(k);
        float* results = out + matrix.first_column + tile * TILE;

        TileAccumulators acc[PANEL_M];
        for (int row = 0; row < rows; row++) clear(acc[row]);
        for (size_t b = 0; b < blocks; b++) {
            // The output's cache lines are far apart, so they are prefetched too, a few in each iteration.
            for (int stop = std::min(rows, fetched + ceil_div(WIDTH, 16)); fetched < stop; fetched++)
                prefetch<sizeof(TileAccumulators)>(results + out_rows[fetched] * stride);
            accumulate_block<F>(weights + b * tile_bytes<F>(WIDTH), panel + b * rows, rows, acc);
        }
        for (int row = 0; row < rows; row++) {
            if (matrix.scale)
                for (Floats& sum : acc[row]) sum *= *matrix.scale;
            if (matrix.bias) add_bias(acc[row], matrix.bias + tile * TILE, columns);
            if (scale != 1)
                for (Floats& sum : acc[row]) sum *= scale;
            if (softcap > 0)
                for (Floats& sum : acc[row]) sum = softcap * (2.f * sigmoid(sum * (2 / softcap)) - 1.f);
            if (columns == TILE) memcpy(results + out_rows[row] * stride, acc[row], sizeof(TileAccumulators));
            else memcpy(results + out_rows[row] * stride, acc[row], columns * sizeof(float));
        }
    }
};

// Quantizes the activations once for each format, and then multiplies. `Tasks` divides the rows into panels.
template <class Spec, bool IS_ROUTED = false, class Tasks>
void run_gemm(const Tasks& tasks, const typename Spec::Operands& operands) {
    auto panels_of = [&](auto matrix) {
        using Placed = decltype(matrix);
        using Format = std::conditional_t<IS_ROUTED, ExpertFormat<typename Placed::Format>, typename Placed::Format>;
        return static_cast<Activations<Format>*>(operands.panels[Placed::PANELS]);
    };
    tasks.for_each_input([&](int input) {
        Spec::Matrices::for_each([&](auto matrix, int) {
            if constexpr (decltype(matrix)::FILLS_PANELS) tasks.quantize_inputs(input, panels_of(matrix));
        });
    });
    tasks.for_each_task(Spec::TILES, [&](int tile, int panel) {
        Spec::Matrices::for_each([&](auto matrix, int index) {
            using Placed = decltype(matrix);
            if (tile < Placed::FIRST_TILE || tile >= Placed::END_TILE) return;
            Matrix weights = {operands.matrices[index], Placed::OUTPUTS, Placed::FIRST_COLUMN, operands.biases[index],
                              operands.weight_scales[index]};
            tasks.multiply(weights, tile - Placed::FIRST_TILE, panels_of(matrix), panel);
        });
    });
}

template <class Spec>
struct Gemm : Spec::Operands {
    const Pass& pass;

    void run() const {
        DenseTasks tasks = {pass, Spec::INPUTS, Spec::OUTPUTS, this->x, this->out, Spec::SOFTCAP, Spec::SCALE};
        run_gemm<Spec>(tasks, *this);
    }
};
