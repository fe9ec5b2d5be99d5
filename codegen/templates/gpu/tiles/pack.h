// Turns rows of a matrix, as the file has them, into the tiles of weights.h. One warp makes one tile.
// Outputs beyond the last row, and inputs beyond the last column, become zeros.
#pragma once
#include "gpu/tiles/weights.h"

struct PackJob {
    const uint8_t* rows;
    uint8_t* matrix;
    int first_row, row_count;  // of those in `rows`; the first is a multiple of 16
    int inputs, tiles, steps;  // of the whole matrix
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

    // Word `word` of this lane's 16 bytes of one plane.
    DEVICE uint32_t plane_word(int plane, int word) const {
        int row = Layout::row(Layout::own_of_word(word)), byte = Layout::byte_of_word(word);
        uint32_t packed = 0;
        if constexpr (Format::FLOAT) {
            for (int i = 0; i < 2; i++)
                if (const uint8_t* at = block(row, plane * 16 + byte / 2 + i)) packed |= uint32_t(to_half(within_half(Format::value(at)))) << 16 * i;
        } else {
            int width = 8;
            while (!(Format::BITS & width) || plane >= Packed::low_bit(width) + width) width /= 2;
            int low_bit = Packed::low_bit(width);
            for (int bit = 0; bit < 32; bit += width) {
                int k = ((plane - low_bit) * 8 + bit % 8) / width * 32 + byte + bit / 8;
                if (const uint8_t* at = block(row, k))
                    packed |= uint32_t((Format::code(at, k % Format::BLOCK) ^ Format::ZERO) >> low_bit & ((1 << width) - 1)) << bit;
            }
        }
        return packed;
    }

    DEVICE void write(uint8_t* out) const {
        int planes = PARTS;
        if constexpr (!Format::FLOAT) {
            planes = Format::BITS;
            for (int i = lane_index(); i < 16 * Packed::HEADER_BYTES; i += 32) {
                int row = i / Packed::HEADER_BYTES, byte = i % Packed::HEADER_BYTES;
                const uint8_t* at = block(row, byte / Format::HEADER_BYTES * Format::BLOCK);
                out[Packed::header_offset(row, byte)] = at ? at[Format::HEADER_AT + byte % Format::HEADER_BYTES] : 0;
            }
        }
        for (int i = 0; i < 4 * planes; i++)
            reinterpret_cast<uint32_t*>(out + i / 4 * PLANE_BYTES + lane_index() * 16)[i % 4] = plane_word(i / 4, i % 4);
    }
};

template <class Format>
__global__ void __launch_bounds__(32) pack_tiles(PackJob job) {
    Packer<Format> packer = {job, int(blockIdx.x) / job.steps, int(blockIdx.x) % job.steps};
    packer.write(job.matrix + (size_t(packer.step) * job.tiles + job.first_row / 16 + packer.tile) * Tile<Format>::BYTES);
}
