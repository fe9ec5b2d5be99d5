// Turns rows of a matrix, as the file has them, into the tiles of weights.h. One warp makes one tile.
// Outputs beyond the last row, and inputs beyond the last column, become zeros.
#pragma once
#include "gpu/tiles/weights.h"

struct PackJob {
    const uint8_t* rows;
    uint8_t* matrix;
    int first_row, row_count;  // of those in `rows`; the first is a multiple of 16
    int inputs, tiles, steps;  // of a whole matrix, which more may follow
};

template <class Format>
struct Packer {
    using Packed = Tile<Format>;
    PackJob job;
    int tile, step;

    // The block that holds this weight of the tile; null beyond the matrix.
    DEVICE const uint8_t* block(int row, int k) const {
        int input = step * Packed::INPUTS + k;
        if (tile * 16 + row >= job.row_count || input >= job.inputs) return nullptr;
        return job.rows + (size_t(tile * 16 + row) * job.inputs + input) / Format::BLOCK * Format::BYTES;
    }

    DEVICE void write(uint8_t* out) const {
        if constexpr (Format::FLOAT) {
            for (int i = 0; i < 8 * PARTS; i++) {
                int part = i / 8, word = i / 2 % 4;
                const uint8_t* at = block(Layout::row(Layout::own_of_word(word)), part * 16 + Layout::byte_of_word(word) / 2 + i % 2);
                reinterpret_cast<uint16_t*>(out + part * PLANE_BYTES + lane_index() * 16)[i % 8] = at ? to_half(within_half(Format::value(at))) : 0;
            }
        } else {
            Packed::Codes::pack(out, [&](int row, int k) { return block(row, k); });
            for (int i = lane_index(); i < 16 * Packed::HEADER_BYTES; i += 32) {
                int row = i / Packed::HEADER_BYTES, byte = i % Packed::HEADER_BYTES;
                const uint8_t* at = block(row, byte / Format::HEADER_BYTES * Format::BLOCK);
                out[Packed::header_offset(row, byte)] = at ? header_byte<Format>(at, byte % Format::HEADER_BYTES) : 0;
            }
        }
    }
};

template <class Format>
__global__ void __launch_bounds__(32) pack_tiles(PackJob job) {
    Packer<Format> packer = {job, int(blockIdx.x) / job.steps, int(blockIdx.x) % job.steps};
    int tile = job.first_row / 16 + packer.tile;
    packer.write(job.matrix + ((size_t(tile / job.tiles) * job.steps + packer.step) * job.tiles + tile % job.tiles) * Tile<Format>::BYTES);
}
