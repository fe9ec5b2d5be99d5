// Repacks a matrix at load, from the GGUF's row-major blocks into the tiles of weights.h. One warp makes one tile.
// Both dimensions are padded with zeros to whole tiles.
#pragma once
#include "gpu/tiles/weights.h"

// block(row, column) returns the block that holds that weight of the tile, or null for padding.
template <class Format, class Block>
DEVICE void write_tile(uint8_t* out, Block block) {
    using Packed = WeightTile<Format>;
    if constexpr (Format::FLOAT) {
        for (int i = 0; i < 8 * K_STEPS; i++) {
            int k_step = i / 8, reg = i / 2 % 4;
            const auto source =
                block(Layout::row(Layout::lane_row_of_a(reg)), k_step * 16 + Layout::byte_of_a(reg) / 2 + i % 2);
            reinterpret_cast<uint16_t*>(out + k_step * PLANE_BYTES + lane_index() * 16)[i % 8] =
                source ? to_fp16(clamp_to_fp16(Format::value(source))) : 0;
        }
    } else {
        Packed::Codes::pack(out, block);
        for (int i = lane_index(); i < 16 * Packed::HEADER_BYTES; i += 32) {
            int row = i / Packed::HEADER_BYTES;
            int byte = i % Packed::HEADER_BYTES;
            const auto source = block(row, byte / Format::HEADER_BYTES * Format::BLOCK);
            out[Packed::header_offset(row, byte)] =
                source ? header_byte<Format>(source, byte % Format::HEADER_BYTES) : 0;
        }
    }
}

struct RepackJob {
    const uint8_t* rows;
    uint8_t* matrix;
    int first_row, row_count;  // the range of rows that `rows` holds; first_row is a multiple of 16
    int k, tiles, k_tiles;     // the shape of one matrix; a tensor of experts has several in a row
};

template <class Format>
struct Repacker {
    using Packed = WeightTile<Format>;
    RepackJob job;
    int tile, k_tile;

    // Returns the GGUF block that holds this weight of the tile, or null for padding.
    DEVICE const uint8_t* block(int row, int column) const {
        int k_index = k_tile * Packed::K + column;
        if (tile * 16 + row >= job.row_count || k_index >= job.k) return nullptr;
        return job.rows + (size_t(tile * 16 + row) * job.k + k_index) / Format::BLOCK * Format::BYTES;
    }
};

template <class Format>
__global__ void __launch_bounds__(32) repack_tiles(RepackJob job) {
    Repacker<Format> repacker = {job, int(blockIdx.x) / job.k_tiles, int(blockIdx.x) % job.k_tiles};
    int tile = job.first_row / 16 + repacker.tile;
    size_t index = (size_t(tile / job.tiles) * job.k_tiles + repacker.k_tile) * job.tiles + tile % job.tiles;
    write_tile<Format>(job.matrix + index * WeightTile<Format>::BYTES,
                       [&](int row, int column) { return repacker.block(row, column); });
}
