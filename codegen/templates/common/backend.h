// The interface that a back end implements. api.cpp has validated the arguments, and failures are exceptions.
#pragma once
#include <memory>
#include <stdexcept>

#include "common/program.h"

// Calls the host after each MoE router of one pass, and counts the layers for it.
struct RoutingCallbacks {
    luce_routing_callback callback = nullptr;
    int layer = 0;

    void after(const Call& call) {
        if (call.calls_host && callback && callback(layer++))
            throw std::runtime_error("the routing callback aborted the pass");
    }
};

struct Backend {
    luce_routing_callback routing_callback = nullptr;

    virtual ~Backend() = default;
    virtual void load_tensor(const TensorInfo& tensor, const uint8_t* data) = 0;
    virtual void forward(const luce_batch& batch, int32_t* sampled) = 0;
    // Restores the buffers that are live at `from`, runs the body up to `to`, and saves those that are live there.
    // At the body's end it runs the head too.
    virtual void forward_layers(const luce_batch& batch, const LayerCut& from, const LayerCut& to, int32_t* sampled) = 0;
    virtual void commit(const luce_batch& paths) = 0;
    virtual void speculate(const luce_step& step) = 0;
    virtual void run_stage(const Stage& stage, const luce_batch& batch) = 0;
    virtual void set_resident(Region region, bool resident) = 0;
    virtual void allocate_experts(uint64_t device_bytes, uint64_t host_bytes) = 0;
    virtual void move_expert(const TensorInfo& tensor, const luce_expert_move& move) = 0;
    virtual void copy(Region region, const luce_cache_location& to, const luce_cache_location& from) = 0;
    virtual void clear_slot(int slot) = 0;
    virtual void read(const Export& from, int rows, float* to) = 0;
    virtual void write(const Export& to, int rows, const float* from) = 0;
    virtual void* resolve(Address address) const = 0;
    // Adds each kernel's time to its entry of `milliseconds`.
    virtual void time_kernels(const luce_batch& batch, float* milliseconds) = 0;
};

std::unique_ptr<Backend> open_backend(const luce_options& options);
