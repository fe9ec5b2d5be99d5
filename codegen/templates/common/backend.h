// The interface that a back end implements. api.cpp has validated the arguments, and failures are exceptions.
#pragma once
#include <memory>

#include "common/expert_offload.h"
#include "common/program.h"

struct Backend : ExpertDevice {
    ExpertOffload experts{*this};

    virtual ~Backend() = default;
    virtual void load_tensor(const TensorInfo& tensor, const uint8_t* data) = 0;
    virtual void forward(const luce_batch& batch, int32_t* sampled) = 0;
    // The defaults of these two are for a device whose work has ended when a call returns.
    virtual void start_forward(const luce_batch& batch) { forward(batch, nullptr); }
    virtual void wait() {}
    // Restores the buffers that are live at `from`, runs the body up to `to`, and saves those that are live there.
    // At the body's end it runs the head too.
    virtual void forward_layers(const luce_batch& batch, const LayerCut& from, const LayerCut& to, int32_t* sampled) = 0;
    virtual void commit(const luce_batch& paths) = 0;
    virtual void speculate(const luce_step& step) = 0;
    virtual void run_stage(const Stage& stage, const luce_batch& batch) = 0;
    virtual void set_resident(Region region, bool resident) = 0;
    // These two return the address of the expert cache, and the matrix's new address.
    virtual uint8_t* allocate_experts(uint64_t device_bytes, uint64_t host_bytes, uint64_t cache_bytes) = 0;
    virtual uint8_t* move_expert(const TensorInfo& tensor, const luce_expert_move& move) = 0;
    virtual void run_as_peer(int layer, const luce_batch& batch, uint8_t* link) = 0;
    // A CPU tells where and how its experts lie, and a GPU pins that memory in order to stream them.
    virtual void describe_memory(luce_peer&) const {}
    virtual void pin_peer_memory() {}
    virtual void copy(Region region, const luce_cache_location& to, const luce_cache_location& from) = 0;
    virtual void clear_slot(int slot) = 0;
    virtual void read(const Export& from, int rows, float* to) = 0;
    virtual void write(const Export& to, int rows, const float* from) = 0;
    virtual void pin_memory(uint8_t*, uint64_t) {}
    virtual luce_link describe_link(const Export& from) const = 0;
    virtual void receive(const Export& to, int rows, const luce_link& from) = 0;
    // Adds each kernel's time to its entry of `milliseconds`.
    virtual void time_kernels(const luce_batch& batch, float* milliseconds) = 0;
};

std::unique_ptr<Backend> open_backend(const luce_options& options);
