// The memory of offloaded experts: their slots, and the expert cache.
// The slots' offsets (luce_expert_move) cover device memory, and then pinned host memory.
#pragma once
#include "gpu/runtime/executor.h"
#include "gpu/runtime/loader.h"

class ExpertMemory {
public:
    ExpertMemory(uint64_t device_bytes, uint64_t host_bytes, uint64_t cache_bytes)
        : device_bytes_(device_bytes), on_device_(device_memory(device_bytes + cache_bytes)) {
        if (host_bytes == 0) return;
        on_host_ = pinned_memory(host_bytes);
        uint64_t largest = 0;
        for (const TensorInfo& tensor : TENSORS) largest = std::max(largest, tensor.expert_bytes);
        staging_ = device_memory(largest);
    }

    uint8_t* cache() const { return on_device_.get() + device_bytes_; }

    // Returns the matrix's new address.
    uint8_t* move(const TensorInfo& tensor, const luce_expert_move& move, Loader& loader, const Device& device) {
        uint8_t* to = at(move.to);
        uint8_t* from = move.data ? nullptr : at(move.from);
        if (move.data) {
            // Repacking writes a few bytes at a time, which is slow over PCIe, so it always targets device memory.
            from = move.to < device_bytes_ ? to : staging_.get();
            loader.load(tensor.one_expert(), static_cast<const uint8_t*>(move.data), from, device.stream);
        }
        if (from != to)
            check(GPU(MemcpyAsync)(to, from, tensor.expert_bytes, GPU(MemcpyDefault), device.stream.get()),
                  "moving an expert");
        return to;
    }

private:
    uint8_t* at(uint64_t offset) const {
        return offset < device_bytes_ ? on_device_.get() + offset : on_host_.get() + (offset - device_bytes_);
    }

    uint64_t device_bytes_;
    DeviceMemory on_device_, staging_;
    PinnedMemory on_host_;
};
