// Brings tensors from the file to the device. Matrices go up as they are, some rows at a time, and are packed there.
#pragma once
#include <algorithm>

#include "common/program.h"
#include "gpu/runtime/handles.h"
#include "gpu/tiles/pack.h"

class Loader {
public:
    void load(const TensorSlot& tensor, const uint8_t* data, uint8_t* to, const Stream& stream) {
        if (tensor.form == Form::AS_FILED) return send(to, data, tensor.file_bytes, stream, "loading weights");
        with_format(tensor.type, [&](auto format) {
            using Format = decltype(format);
            if (tensor.form == Form::PACKED) pack<Format>(tensor, data, to, stream);
            else if constexpr (Format::FLOAT) widen<Format>(tensor, data, to, stream);
        });
    }

    // The staging memory is only needed until the first pass.
    void finish() {
        staging_.reset();
        staging_bytes_ = 0;
    }

private:
    static constexpr size_t CHUNK_BYTES = 32 << 20;

    template <class Format>
    void widen(const TensorSlot& tensor, const uint8_t* data, uint8_t* to, const Stream& stream) {
        std::vector<float> floats(tensor.file_bytes / Format::BYTES);
        for (size_t i = 0; i < floats.size(); i++) floats[i] = Format::value(data + i * Format::BYTES);
        send(to, floats.data(), floats.size() * sizeof(float), stream, "loading weights");
    }

    template <class Format>
    void pack(const TensorSlot& tensor, const uint8_t* data, uint8_t* to, const Stream& stream) {
        size_t row_bytes = tensor.file_bytes / tensor.outputs;
        int chunk_rows = std::min(round_up(CHUNK_BYTES / row_bytes + 1, 16), tensor.outputs);
        if (chunk_rows * row_bytes > staging_bytes_) {
            finish();
            staging_ = device_memory(chunk_rows * row_bytes);
            staging_bytes_ = chunk_rows * row_bytes;
        }
        int steps = round_up(tensor.inputs, SPAN) / Tile<Format>::INPUTS;
        for (int first = 0; first < tensor.outputs; first += chunk_rows) {
            int rows = std::min(chunk_rows, tensor.outputs - first);
            send(staging_.get(), data + first * row_bytes, rows * row_bytes, stream, "loading weights");
            PackJob job = {staging_.get(), to, first, rows, tensor.inputs, ceil_div(tensor.outputs / tensor.matrices, 16), steps};
            check(launch(pack_tiles<Format>, ceil_div(rows, 16) * steps, 32, 0, stream.get(), false, job), "packing weights");
        }
    }

    DeviceMemory staging_;
    size_t staging_bytes_ = 0;
};
