// The live buffers of a pass that is suspended between two layers, while other passes use the scratch memory.
//
// The copy has memory only as long as the pass lasts, so it costs the KV cache nothing. It is on the device if there is
// room, and otherwise on the host.
#pragma once
#include "gpu/runtime/executor.h"

class SuspendedPass {
public:
    void save(const LayerCut& cut, const Device& device) {
        if (!cut.live.empty() && !memory()) allocate();
        auto kind = on_device_ ? GPU(MemcpyDeviceToDevice) : GPU(MemcpyDeviceToHost);
        device.regions.for_each_live_buffer(cut, memory(), [&](void* buffer, void* saved, size_t bytes) {
            check(GPU(MemcpyAsync)(saved, buffer, bytes, kind, device.stream.get()), "suspending a pass");
        });
    }

    void restore(const LayerCut& cut, const Device& device) {
        auto kind = on_device_ ? GPU(MemcpyDeviceToDevice) : GPU(MemcpyHostToDevice);
        device.regions.for_each_live_buffer(cut, memory(), [&](void* buffer, void* saved, size_t bytes) {
            check(GPU(MemcpyAsync)(buffer, saved, bytes, kind, device.stream.get()), "resuming a pass");
        });
    }

private:
    uint8_t* memory() const { return on_device_ ? on_device_.get() : on_host_.get(); }

    void allocate() {
        uint64_t bytes = 0;
        for (const LayerCut& cut : LAYER_CUTS)
            if (cut.live_bytes() > bytes) bytes = cut.live_bytes();
        try {
            on_device_ = device_memory(bytes);
        } catch (const std::runtime_error&) {
            on_host_.reset(new uint8_t[bytes]);
        }
    }

    DeviceMemory on_device_;
    std::unique_ptr<uint8_t[]> on_host_;
};
