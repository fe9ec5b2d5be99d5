// out = [W x for each matrix], for any number of rows.
//
// Weights lie in tiles (tiles.h). Inputs are rounded once for each format, into panels of up to PANEL_ROWS rows laid
// out [block][row]. A task is one tile times one panel. It unpacks a run of weights into registers, takes every row of
// the panel past them, and moves on; the rows' sums stay in the first-level cache. A row meets the same operations in
// the same order whatever its neighbours, so one kernel serves decoding, verification and prefill with equal results.
#pragma once
#include <numeric>

#include "cpu/kernels/inputs.h"
#include "cpu/pass.h"

using TileSums = Floats[TILE_VECTORS];

LUCE_INLINE void clear(TileSums& sums) {
    UNROLL for (Floats& vector : sums) vector = Floats{};
}

// Takes the rows past some weights, ROWS_AT_ONCE together so that their chains of sums overlap.
template <class Weights, class Rows>
LUCE_INLINE void sweep(const Weights& weights, const Rows* x, int rows, TileSums* sums) {
    int row = 0;
    for (; row + ROWS_AT_ONCE <= rows; row += ROWS_AT_ONCE) weights.template add<ROWS_AT_ONCE>(x + row, sums + row);
    for (; row < rows; row++) weights.template add<1>(x + row, sums + row);
}

// A run of a tile's quantized weights, in registers.
template <class F>
struct UnpackedRun {
    static constexpr int GROUPS = RUN / F::GROUP, QUADS = F::GROUP / 4;
    using Block = PackedBlock<F>;

    int run;
    Words quads[RUN_QUADS][TILE_VECTORS];
    Floats scales[GROUPS][TILE_VECTORS], mins[GROUPS][TILE_VECTORS];

    LUCE_INLINE UnpackedRun(const Block* blocks, int run) : run(run) {
        Words words[TILE_VECTORS][F::BITS];
        UNROLL for (int word = 0; word < F::BITS; word++)
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) words[v][word] = blocks[v].word(run, word);
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            UNROLL for (int quad = 0; quad < RUN_QUADS; quad++) quads[quad][v] = Block::quad(words[v], quad);
            UNROLL for (int g = 0; g < GROUPS; g++) {
                scales[g][v] = blocks[v].scale(run * GROUPS + g);
                if constexpr (F::MIN_SIGN != 0) mins[g][v] = blocks[v].min(run * GROUPS + g);
            }
        }
    }

    // The inputs' scale is applied here if the run is the whole block, and otherwise left to the caller.
    template <int ROWS>
    LUCE_INLINE void add(const Inputs<F>* x, TileSums* sums) const {
        constexpr bool WHOLE = F::BLOCK == RUN;
        Floats totals[ROWS][TILE_VECTORS];
        UNROLL for (int g = 0; g < GROUPS; g++) {
            int group = run * GROUPS + g;
            Dot<Block::LEVEL_BITS, QUADS> dots[ROWS][TILE_VECTORS];
            UNROLL for (int r = 0; r < ROWS; r++)
                UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                    dots[r][v].sum = Block::ZERO ? splat(x[r].start[group]) : Ints{};
            UNROLL for (int quad = 0; quad < QUADS; quad++)
                UNROLL for (int r = 0; r < ROWS; r++)
                    UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                        dots[r][v].add(quads[g * QUADS + quad][v], x[r].codes + group * F::GROUP, quad);
            UNROLL for (int r = 0; r < ROWS; r++)
                UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
                    Floats dot = convert<Floats>(dots[r][v].sum), &total = totals[r][v];
                    total = WHOLE && g == 0 ? dot * scales[g][v] : mul_add(dot, scales[g][v], g ? total : sums[r][v]);
                    if constexpr (F::MIN_SIGN != 0) total = mul_add(mins[g][v], splat(x[r].sums[group]), total);
                }
        }
        UNROLL for (int r = 0; r < ROWS; r++)
            UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                sums[r][v] = WHOLE ? mul_add(totals[r][v], splat(x[r].scale), sums[r][v]) : totals[r][v];
    }
};

// A few columns of a tile's float weights, in registers.
template <class F>
struct UnpackedFloats {
    static constexpr int WIDTH = Inputs<F>::WIDTH;

    Floats weights[WIDTH][TILE_VECTORS];

    LUCE_INLINE explicit UnpackedFloats(const uint8_t* at) {
        UNROLL for (int k = 0; k < WIDTH; k++)
            UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                weights[k][v] = load_floats<F>(at + (k * TILE + v * LANES) * F::BYTES);
    }

    template <int ROWS>
    LUCE_INLINE void add(const Inputs<F>* x, TileSums* sums) const {
        Floats totals[ROWS][TILE_VECTORS] = {};
        UNROLL for (int k = 0; k < WIDTH; k++)
            UNROLL for (int r = 0; r < ROWS; r++)
                UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                    totals[r][v] = mul_add(weights[k][v], splat(x[r].values[k]), totals[r][v]);
        UNROLL for (int r = 0; r < ROWS; r++)
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) sums[r][v] += totals[r][v];
    }
};

// Adds one block of a tile, times that block of each row, to the rows' sums.
template <class F>
LUCE_INLINE void add_block(const uint8_t* at, const Inputs<F>* x, int rows, TileSums* sums) {
    if constexpr (F::FLOAT) {
        if (rows >= PREFETCH_ROWS) prefetch<tile_bytes<F>(Inputs<F>::WIDTH)>(at + PREFETCH_BYTES);
        sweep(UnpackedFloats<F>(at), x, rows, sums);
    } else {
        constexpr int RUNS = F::BLOCK / RUN, RUN_BYTES = tile_bytes<F>(F::BLOCK) / RUNS;
        PackedBlock<F> blocks[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) blocks[v].open(at, v);
        TileSums unscaled[PANEL_ROWS];
        if constexpr (RUNS > 1)
            for (int row = 0; row < rows; row++) clear(unscaled[row]);
        for (int run = 0; run < RUNS; run++) {
            if (rows >= PREFETCH_ROWS) prefetch<RUN_BYTES>(at + run * RUN_BYTES + PREFETCH_BYTES);
            sweep(UnpackedRun<F>(blocks, run), x, rows, RUNS > 1 ? unscaled : sums);
        }
        if constexpr (RUNS > 1)
            for (int row = 0; row < rows; row++)
                UNROLL for (int v = 0; v < TILE_VECTORS; v++)
                    sums[row][v] = mul_add(unscaled[row][v], splat(x[row].scale), sums[row][v]);
    }
}

struct Matrix {
    const uint8_t* tiles;
    int outputs, first_output;
};

// A product's shapes only bound its outer loops, so all products share one copy of each format's inner ones.
struct Product {
    const Pass& pass;
    int inputs, outputs;
    const float* x;
    float* out;
    float cap = 0;

    int height_of(int panel) const { return std::min(PANEL_ROWS, pass.rows - panel * PANEL_ROWS); }

    template <class Work>
    void each_input(const Work& work) const {
        pass.each_row(inputs, work);
    }

    // A tile's panels follow one another, so a thread mostly finds the weights in its cache.
    template <class Work>
    void each_task(int tiles, const Work& work) const {
        int panels = ceil_div(pass.rows, PANEL_ROWS);
        pass.pool.run(tiles * panels, [&](int task, int) { work(task / panels, task % panels); });
    }

    template <class F>
    Inputs<F>* panel_at(Inputs<F>* panels, size_t rows_before) const {
        return panels + rows_before * (inputs / Inputs<F>::WIDTH);
    }

    template <class F>
    void set_inputs(int row, Inputs<F>* panels) const {
        set_row<F>(row, panel_at<F>(panels, row - row % PANEL_ROWS) + row % PANEL_ROWS, height_of(row / PANEL_ROWS));
    }

    template <class F>
    void multiply(Matrix matrix, int tile, Inputs<F>* panels, int panel) const {
        int32_t places[PANEL_ROWS];
        std::iota(places, places + height_of(panel), panel * PANEL_ROWS);
        multiply_panel<F>(matrix, tile, panel_at<F>(panels, panel * PANEL_ROWS), height_of(panel), places);
    }

    template <class F>
    __attribute__((noinline)) void set_row(size_t row, Inputs<F>* to, int height) const {
        constexpr int WIDTH = Inputs<F>::WIDTH;
        for (int b = 0; b < inputs / WIDTH; b++) to[b * height].set(x + row * inputs + b * WIDTH);
    }

    // `places` are the rows of the result.
    template <class F>
    __attribute__((noinline)) void multiply_panel(Matrix matrix, int tile, const Inputs<F>* rows, int height, const int32_t* places) const {
        constexpr int WIDTH = Inputs<F>::WIDTH;
        size_t blocks = inputs / WIDTH, stride = outputs;
        int columns = std::min(TILE, matrix.outputs - tile * TILE), fetched = 0;
        const uint8_t* weights = matrix.tiles + tile * tile_bytes<F>(inputs);
        float* results = out + matrix.first_output + tile * TILE;

        TileSums sums[PANEL_ROWS];
        for (int row = 0; row < height; row++) clear(sums[row]);
        for (size_t b = 0; b < blocks; b++) {
            // The results' cache lines are far apart, so they too are asked for early, a few at a time.
            for (int stop = std::min(height, fetched + ceil_div(WIDTH, 16)); fetched < stop; fetched++)
                prefetch<sizeof(TileSums)>(results + places[fetched] * stride);
            add_block<F>(weights + b * tile_bytes<F>(WIDTH), rows + b * height, height, sums);
        }
        for (int row = 0; row < height; row++) {
            if (cap > 0)
                for (Floats& sum : sums[row]) sum = cap * (2.f * sigmoid(sum * (2 / cap)) - 1.f);
            if (columns == TILE) memcpy(results + places[row] * stride, sums[row], sizeof(TileSums));
            else memcpy(results + places[row] * stride, sums[row], columns * sizeof(float));
        }
    }
};
