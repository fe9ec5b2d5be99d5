// out = W[expert] x for each pair of a row and an expert that it chose, as [row][USED][OUTPUTS] floats.
//
// A block takes one job (common/routing.h) and a run of its expert's tiles, and gathers the job's rows as it goes.
// Each expert's matrix is in tiles of its own, which may lie in host memory. Where every choice has its own input, a row has
// those one after another, each in whole steps.
#pragma once
#include "common/routing.h"
#include "gpu/tiles/ring.h"

template <class Shape>
struct Experts {
    using Lists = Routing<typename Shape::Lists>;
    static constexpr int THREADS = 32 * Shape::WARPS, SHARED_BYTES = Shape::SHARED_BYTES;
    static constexpr int USED = Lists::USED, ROWS = Lists::height(Shape::TALL), OUTPUTS = Shape::Result::STRIDE / USED;
    static_assert(ROWS == Shape::ROW_WARPS * Shape::WARP_GROUPS * Layout::GROUP);

    struct Operands {
        float* out;
        Encoded in;
        const Lists* lists;
        const uint8_t* matrices[Shape::MATRICES];
    };

    static LUCE_INLINE int items(const Counts& bound) { return Lists::most_jobs(bound.rows, Shape::TALL) * Shape::BLOCKS; }

    struct Item {
        int job, block;

        DEVICE Item(const Counts&, int item) : job(item / Shape::BLOCKS), block(item % Shape::BLOCKS) {}
    };

    // A thread copies the same 16-byte pieces of every step.
    template <class Encoding, int STEPS>
    struct Gatherer {
        static constexpr int ROW_PIECES = Encoding::STRIDE / 16, TURNS = ceil_div(ROWS * ROW_PIECES, THREADS);
        const uint8_t* step;
        int offsets[TURNS], pieces;

        DEVICE Gatherer(const uint8_t* inputs, const int32_t* pairs, int rows) : step(inputs), pieces(rows * ROW_PIECES) {
            UNROLL for (int turn = 0; turn < TURNS; turn++) {
                int piece = turn * THREADS + threadIdx.x, pair = pairs[min(piece / ROW_PIECES, rows - 1)];
                offsets[turn] = input_offset<Encoding>(Shape::OWN_INPUTS ? pair % USED * STEPS : 0, pair / USED) + piece % ROW_PIECES * 16;
            }
        }

        DEVICE void copy_next(uint8_t* shared) {
            UNROLL for (int turn = 0; turn < TURNS; turn++)
                if (int piece = turn * THREADS + threadIdx.x; piece < pieces) copy_16(shared + 16 * piece, step + offsets[turn]);
            step += input_offset<Encoding>(1, 0);
        }
    };

    template <class Format, int BLOCK_TILES, int WARP_TILES, int STAGES, int BOOK_COPIES, class Wait>
    static DEVICE void multiply(const Pass&, const Operands& operands, const Item& item, Matrix matrix, Wait wait) {
        using Block = BlockProduct<Shape, Format, BLOCK_TILES, WARP_TILES, STAGES, BOOK_COPIES>;
        using Encoding = typename Block::Encoding;
        wait();
        const Lists& lists = *operands.lists;
        const auto job = lists.jobs[Shape::TALL][item.job];
        if (item.job >= lists.job_count(Shape::TALL)) return;
        const int32_t* pairs = lists.pairs[job.expert] + job.first;
        const int rows = lists.rows_of(job, Shape::TALL);
        matrix.tiles = matrix_of<Shape::BY_ADDRESS>(job.expert, matrix.tiles, Block::STEPS * (matrix.outputs / 16) * Block::Weights::BYTES);

        Block block(matrix, item.block);
        Gatherer<Encoding, Block::STEPS> inputs(operands.in.template of<Encoding>(), pairs, rows);
        if (!block.run(block.weights_from(matrix, 0), inputs, Block::STEPS, rows, [] {})) return;
        float* out = operands.out + matrix.first_column;
        block.each_sum(matrix, rows, [&](int row, int output, float sum) { out[size_t(pairs[row]) * OUTPUTS + output] = sum; });
    }
};
