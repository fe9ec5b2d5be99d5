// The host side of the Megakernel. It keeps a schedule on the device for each size of pass and each set of stages.
#pragma once
#include <map>
#include <tuple>

#include "megakernel/schedule.h"

class MegakernelExecutor final : public Executor {
public:
    MegakernelExecutor(const Device& device, std::vector<Variant> variants, int planned_blocks, uint64_t timeout_ns)
        : device_(device),
          variants_(std::move(variants)),
          timeout_ns_(timeout_ns),
          timed_out_(pinned_memory(sizeof(uint32_t))) {
        timed_out() = 0;
        int multiprocessors;
        check(GPU(DeviceGetAttribute)(&multiprocessors, MULTIPROCESSOR_COUNT, device.index), "starting the Megakernel");
        // Blocks wait for each other, so all must be co-resident. There is at most one for each SM, and it must fit.
        blocks_ = std::min(planned_blocks, multiprocessors);
        for (const Variant& variant : variants_) {
            int resident;
            check(reserve_shared_memory(reinterpret_cast<const void*>(variant.entry), variant.shared_bytes),
                  "starting the Megakernel");
            auto status = GPU(OccupancyMaxActiveBlocksPerMultiprocessor)(
                &resident, variant.entry, variant.threads, variant.shared_bytes);
            check(status, "starting the Megakernel");
            if (resident < 1)
                throw std::runtime_error(
                    "a block of the Megakernel does not fit this GPU; set megakernel.enabled=false");
        }
    }

    bool accepts(const Counts& bound) const override { return size_of(bound) <= variants_.back().max_tokens; }

    void enqueue(const Pass& pass, uint64_t* timestamps) override {
        run(1 << BODY | (pass.bound.outputs > 0) << HEAD, size_of(pass.bound), pass, pass, timestamps);
    }

    // The variant for one token has only a forward pass.
    bool verifies(const Counts& bound) const override { return variants_.size() > 1 && accepts(bound); }

    void enqueue_verification(const Pass& pass, const Pass* draft) override {
        const unsigned stages = (draft ? 1 << DRAFT | 1 << BUILD_TREE : 0) | 1 << BODY | 1 << HEAD | 1 << ACCEPT;
        const int tokens = std::max({2, size_of(pass.bound), draft ? size_of(draft->bound) : 0});
        run(stages, tokens, pass, draft ? *draft : pass, nullptr);
    }

    void enqueue_commit(const Pass& pass) override {
        run(1 << COMMIT, std::max(2, size_of(pass.bound)), pass, pass, nullptr);
    }

    void check_errors() override {
        if (!timed_out()) return;
        // The counters of an aborted launch are wrong, so the schedules start again.
        check(GPU(StreamSynchronize)(device_.stream.get()), "running a pass");
        timed_out() = 0;
        invalidate();
        throw std::runtime_error(
            "the Megakernel's blocks waited too long for each other, as when another program holds "
            "part of the GPU; set megakernel.enabled=false, or raise megakernel.timeout_ms");
    }

    void invalidate() override { schedules_.clear(); }

private:
    struct Uploaded {
        DeviceMemory instructions, further_waits, lists, counters;
        int list_length;
        uint32_t launches = 0;
    };

    // The stages, the variant's tokens, and the bounds of the pass and of the draft.
    using Key = std::tuple<unsigned, int, int, int, int, int, int>;
    // A schedule takes up to a megabyte of device memory.
    static constexpr size_t MAX_SCHEDULES = 32;

    static int size_of(const Counts& bound) { return std::max(bound.tokens, bound.outputs); }

    void run(unsigned stages, int tokens, const Pass& pass, const Pass& draft, uint64_t* timestamps) {
        const Variant* variant = variants_.data();
        while (variant->max_tokens < tokens) variant++;
        Uploaded& schedule = schedule_for(*variant, stages, pass.bound, draft.bound);
        uint32_t* counters = reinterpret_cast<uint32_t*>(schedule.counters.get());
        Program program = {pass,
                           draft,
                           reinterpret_cast<const Instruction*>(schedule.instructions.get()),
                           reinterpret_cast<const Dependency*>(schedule.further_waits.get()),
                           reinterpret_cast<const uint16_t*>(schedule.lists.get()),
                           schedule.list_length,
                           ++schedule.launches,
                           counters,
                           counters,  // no call has the number 0
                           &timed_out(),
                           timeout_ns_,
                           timestamps};
        check(launch(variant->entry, blocks_, variant->threads, variant->shared_bytes, device_.stream.get(), false,
                     program),
              "launching the Megakernel");
    }

    uint32_t& timed_out() { return *reinterpret_cast<uint32_t*>(timed_out_.get()); }

    template <class T>
    DeviceMemory upload(const std::vector<T>& values) {
        return to_device(values, device_.stream, "scheduling the Megakernel");
    }

    Uploaded& schedule_for(const Variant& variant, unsigned stages, const Counts& bound, const Counts& draft_bound) {
        const Key key = {stages,          variant.max_tokens, bound.tokens,         bound.outputs,
                         bound.sequences, draft_bound.tokens, draft_bound.sequences};
        if (!schedules_.count(key)) {
            if (schedules_.size() >= MAX_SCHEDULES) {
                check(GPU(StreamSynchronize)(device_.stream.get()), "running a pass");
                invalidate();
            }
            const Schedule schedule(device_, variant, stages, bound, draft_bound, blocks_);
            const std::vector<uint32_t> counters(schedule.instructions.size() * Program::COUNTER_STRIDE);
            schedules_.emplace(key, Uploaded{upload(schedule.instructions), upload(schedule.further_waits),
                                             upload(schedule.lists), upload(counters), schedule.list_length});
        }
        return schedules_.at(key);
    }

    const Device& device_;
    std::vector<Variant> variants_;
    uint64_t timeout_ns_;
    int blocks_;
    PinnedMemory timed_out_;
    std::map<Key, Uploaded> schedules_;
};
