// A warp-specialized pipeline on Hopper: a producer thread fills a ring of stages with TMA's bulk copies, and consumer
// warpgroups empty them. Each stage has two mbarriers, so no consumer ever waits for another.
//
// A block is CONSUMERS warpgroups and then the producer's, which gives most of its registers to the consumers.
#pragma once
#include "gpu/matrix/core_matrices.h"

DEVICE void wait_for_phase(uint64_t* mbarrier, int parity) {
    while (!ptx::mbarrier_try_wait_parity(mbarrier, parity)) {}
}

template <class Stage, int STAGES, int CONSUMERS>
struct TmaPipeline {
    static_assert(CONSUMERS == 2 || CONSUMERS == 3);
    static constexpr int THREADS = (CONSUMERS + 1) * warpgroup::THREADS;

    // A stage starts with a swizzled operand.
    union PaddedStage {
        Stage stage;
        uint8_t padded[round_up(int(sizeof(Stage)), 1024)];
    };

    struct Shared {
        PaddedStage stages[STAGES];
        uint64_t full[STAGES], empty[STAGES];
    };

    static DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

    // A position in the ring. The parity is that of the mbarriers' phase.
    struct Cursor {
        int index = 0, parity = 0;

        DEVICE Cursor next() const { return index + 1 < STAGES ? Cursor{index + 1, parity} : Cursor{0, parity ^ 1}; }
        DEVICE Stage& stage() const { return shared().stages[index].stage; }

        // The producer announces how many bytes it will copy. A new mbarrier counts the phase before its first as
        // complete, so every stage starts empty.
        DEVICE void acquire(int bytes) const {
            wait_for_phase(&shared().empty[index], parity ^ 1);
            ptx::mbarrier_arrive_expect_tx(&shared().full[index], bytes);
        }
        DEVICE void copy(void* to, const void* from, int bytes) const {
            ptx::cp_async_bulk(to, from, bytes, &shared().full[index]);
        }

        // Every consumer thread must wait for each stage, and release it.
        // One arrival for each warp would be no faster, and compute-sanitizer's racecheck could not follow it.
        DEVICE void wait_until_full() const { wait_for_phase(&shared().full[index], parity); }
        DEVICE void release() const { ptx::mbarrier_arrive(&shared().empty[index]); }
    };

    // Calls produce() on one thread, and consume(index of the warpgroup) on every consumer thread.
    template <class Produce, class Consume>
    static DEVICE void run(Produce produce, Consume consume) {
        if (threadIdx.x < STAGES) {
            ptx::mbarrier_init(&shared().full[threadIdx.x], 1);
            ptx::mbarrier_init(&shared().empty[threadIdx.x], CONSUMERS * warpgroup::THREADS);
            warpgroup::publish_shared_memory();
        }
        __syncthreads();
        if (const int role = warpgroup::index(); role == CONSUMERS) {
            ptx::setmaxnreg_dec<CONSUMERS == 2 ? 40 : 32>();
            if (threadIdx.x % warpgroup::THREADS == 0) produce();
        } else {
            ptx::setmaxnreg_inc<CONSUMERS == 2 ? 232 : 160>();
            consume(role);
        }
    }
};
