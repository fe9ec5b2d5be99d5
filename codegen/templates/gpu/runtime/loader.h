// Uploads tensors from the file. A matrix is uploaded unchanged, in chunks of rows, and repacked on the device.
#pragma once
#include <algorithm>

#include "common/program.h"
#include "gpu/runtime/handles.h"
#include "gpu/tiles/repack.h"

class Loader {
public:
    // With `to_host`, the tensor is a single matrix and `to` is pinned host memory.
    void load(const TensorInfo& tensor, const uint8_t* data, uint8_t* to, const Stream& stream, bool to_host = false) {
        if (tensor.form == Form::RAW) return copy_to_device(to, data, tensor.file_bytes, stream, "loading weights");
        with_format(tensor.type, [&](auto format) {
            using Format = decltype(format);
            if (tensor.form != Form::FLOATS) repack<Format>(tensor, data, to, stream, to_host);
            else widen<Format>(tensor, data, to, stream);
        });
    }

    // Frees the staging buffer, which is needed only until the first pass.
    void finish() {
        staging_.reset();
        staging_bytes_ = 0;
    }

private:
    static constexpr size_t CHUNK_BYTES = 32 << 20;

    template <class Format>
    void widen(const TensorInfo& tensor, const uint8_t* data, uint8_t* to, const Stream& stream) {
        std::vector<float> floats(tensor.file_bytes / Format::BYTES * Format::BLOCK);
        dequantize_tensor<Format>(data, floats.size(), floats.data());
        copy_to_device(to, floats.data(), floats.size() * sizeof(float), stream, "loading weights");
    }

    template <class Format>
    void repack(const TensorInfo& tensor, const uint8_t* data, uint8_t* to, const Stream& stream, bool to_host) {
        size_t row_bytes = tensor.file_bytes / tensor.out_features;
        int chunk_rows = std::min(round_up(CHUNK_BYTES / row_bytes + 1, 16), tensor.out_features);
        if (chunk_rows * row_bytes > staging_bytes_) {
            finish();
            staging_ = device_memory(chunk_rows * row_bytes);
            staging_bytes_ = chunk_rows * row_bytes;
        }
        int k_tiles = round_up(tensor.in_features, SEGMENT) / WeightTile<Format>::K;
        // Repacking writes a few bytes at a time, which is slow over PCIe, so a chunk for the host is made here first.
        constexpr size_t TILE_BYTES = WeightTile<Format>::BYTES;
        DeviceMemory packed_chunk = device_memory(to_host ? ceil_div(chunk_rows, 16) * k_tiles * TILE_BYTES : 0);
        int n_tiles = ceil_div(tensor.out_features / tensor.matrices, 16);
        for (int first = 0; first < tensor.out_features; first += chunk_rows) {
            int rows = std::min(chunk_rows, tensor.out_features - first);
            copy_to_device(staging_.get(), data + first * row_bytes, rows * row_bytes, stream, "loading weights");
            RepackJob job = {staging_.get(), to, first, rows, tensor.in_features, n_tiles, k_tiles};
            if (to_host) job.matrix = packed_chunk.get(), job.first_row = 0, job.tiles = ceil_div(rows, 16);
            check(launch(repack_tiles<Format>, ceil_div(rows, 16) * k_tiles, 32, 0, stream.get(), false, job),
                  "packing weights");
            if (!to_host) continue;
            size_t width = job.tiles * TILE_BYTES;
            check(GPU(Memcpy2DAsync)(to + first / 16 * TILE_BYTES, n_tiles * TILE_BYTES, job.matrix, width, width,
                                     k_tiles, GPU(MemcpyDeviceToHost), stream.get()),
                  "packing weights");
            check(GPU(StreamSynchronize)(stream.get()), "packing weights");
        }
    }

    DeviceMemory staging_;
    size_t staging_bytes_ = 0;
};
