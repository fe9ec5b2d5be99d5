// The indexer's scores on tensor cores (portable/scan_entries.h).
//
// The keys are the A fragments, and go from the cache straight to registers. So a lane finds its own rows, wherever
// they lie, and the warps need no barrier.
// The heads are the columns, whose weighted ReLUs are summed mostly within a lane.
//
// Layout: a lane loads whole chunks of eight values, which is not the fragments' order of K. The queries lie in shared
// memory as fp16 rows, with the same permutation of K.
// Work: the warps take turns at runs of 16 * M_TILES keys.
#pragma once
#include "gpu/tiles/row_chunks.h"

template <class Spec>
struct IndexScorer {
    static constexpr int SIZE = Spec::Rows::SIZE, HEADS = Spec::PADDED_HEADS, STRIDE = 2 * SIZE + 16;
    static constexpr int K_STEPS = SIZE / 16, M_TILES = sizeof(FragmentA) == 16 ? 2 : 1;
    static constexpr int LANE_ROWS = Layout::LANE_ROWS, COLUMNS = Layout::COLUMNS, ACC_SIZE = Layout::ACC_SIZE;
    // A lane has ROW_REGS registers of a row in each K step, and SHARING lanes share that row.
    static constexpr int ROW_REGS = 4 / LANE_ROWS, SHARING = 8 / ROW_REGS, CHUNKS = SIZE / 8 / SHARING;

    struct alignas(16) Queries {
        uint8_t rows[HEADS * STRIDE];
        float weights[HEADS];
    };

    // Calls visit(k_step, reg, word) for each of the lane's registers of one row. chunk_at(first) supplies them.
    template <class ChunkAt, class Visit>
    static DEVICE void for_each_register(int lane_row, ChunkAt chunk_at, Visit visit) {
        UNROLL for (int n = 0; n < CHUNKS; n++) {
            const Fp16Chunk chunk = chunk_at(8 * (n * SHARING + Layout::byte_of_a(0) / (2 * ROW_REGS)));
            UNROLL for (int i = 0; i < 4; i++)
                visit((4 * n + i) / ROW_REGS, i % ROW_REGS * LANE_ROWS + lane_row, chunk[i]);
        }
    }

    template <class ThreadGroup>
    static DEVICE void load(const ThreadGroup&, Queries& queries, const float* staged, int first_head) {
        for (int task = warp_index(); task < Spec::STAGED_HEADS / 16 * LANE_ROWS; task += Spec::WARPS) {
            const int lane_row = task % LANE_ROWS, head = task / LANE_ROWS * 16 + Layout::row(lane_row);
            auto chunk_at = [&](int first) {
                const float* values = staged + head * (SIZE + 1) + first;
                Fp16Chunk chunk;
                UNROLL for (int i = 0; i < 4; i++)
                    chunk[i] = pack_fp16x2(clamp_to_fp16(values[2 * i]), clamp_to_fp16(values[2 * i + 1]));
                return chunk;
            };
            uint8_t* row = queries.rows + (first_head + head) * STRIDE;
            for_each_register(lane_row, chunk_at, [&](int k_step, int reg, uint32_t word) {
                *reinterpret_cast<uint32_t*>(row + 32 * k_step + Layout::byte_of_a(reg)) = word;
            });
        }
    }

    template <class ThreadGroup, class RowOf, class Emit>
    static DEVICE void score(const ThreadGroup&, const Queries& queries, int count, RowOf row_of, Emit emit) {
        _Pragma("unroll 1") for (int first = 16 * M_TILES * warp_index(); first < count;
                                 first += 16 * M_TILES * Spec::WARPS) {
            FragmentA keys[M_TILES][K_STEPS];
            load_keys(keys, first, count, row_of);
            float scores[M_TILES][LANE_ROWS] = {};
            // RDNA3's fragments are twice as large, which leaves no registers for a second iteration.
            _Pragma("unroll M_TILES") for (int head = 0; head < HEADS; head += COLUMNS)
                add_heads(scores, keys, queries, head);
            UNROLL for (int m = 0; m < M_TILES; m++)
                UNROLL for (int lane_row = 0; lane_row < LANE_ROWS; lane_row++) {
                    const float score = warp_sum<Layout::ROW_LANES, Layout::ROW_STEP>(scores[m][lane_row]);
                    const int entry = first + 16 * m + Layout::row(lane_row);
                    if (Layout::column_of_acc(0) == 0 && entry < count) emit(entry, score);
                }
        }
    }

private:
    // All the addresses come first, so that the rows' loads are in flight together.
    template <class RowOf>
    static DEVICE void load_keys(FragmentA (&keys)[M_TILES][K_STEPS], int first, int count, RowOf row_of) {
        const uint8_t* rows[M_TILES][LANE_ROWS];
        UNROLL for (int m = 0; m < M_TILES; m++)
            UNROLL for (int lane_row = 0; lane_row < LANE_ROWS; lane_row++)
                rows[m][lane_row] = row_of(min(first + 16 * m + Layout::row(lane_row), count - 1));
        UNROLL for (int m = 0; m < M_TILES; m++) {
            Pack<uint32_t, 4> regs[K_STEPS];
            UNROLL for (int lane_row = 0; lane_row < LANE_ROWS; lane_row++)
                for_each_register(
                    lane_row, [&](int value) { return load_chunk<typename Spec::Rows>(rows[m][lane_row], value); },
                    [&](int k_step, int reg, uint32_t word) { regs[k_step][reg] = word; });
            UNROLL for (int k_step = 0; k_step < K_STEPS; k_step++) keys[m][k_step] = make_fragment_a(regs[k_step]);
        }
    }

    static DEVICE void add_heads(float (&scores)[M_TILES][LANE_ROWS], const FragmentA (&keys)[M_TILES][K_STEPS],
                                 const Queries& queries, int first_head) {
        float dots[M_TILES][ACC_SIZE] = {};
        UNROLL for (int k_step = 0; k_step < K_STEPS; k_step += 2) {
            FragmentB b[2];
            load_fragments_b(b, queries.rows + first_head * STRIDE + 32 * k_step, STRIDE);
            UNROLL for (int n = 0; n < 2; n++)
                UNROLL for (int m = 0; m < M_TILES; m++) mma_fp16(dots[m], keys[m][k_step + n], b[n]);
        }
        UNROLL for (int i = 0; i < ACC_SIZE; i++) {
            const float weight = queries.weights[first_head + Layout::column_of_acc(i)];
            UNROLL for (int m = 0; m < M_TILES; m++) {
                float& score = scores[m][Layout::lane_row_of_acc(i)];
                score = fmaf(fmaxf(dots[m][i], 0.f), weight, score);
            }
        }
    }
};
