// The interface between emulated source and the emulator's core.
#pragma once
#include <stddef.h>
#include <stdint.h>

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

// The scheduler sets these whenever it resumes a thread.
extern dim3 threadIdx, blockIdx, blockDim, gridDim;
extern uint4 (*emulated_shared)[] __attribute__((visibility("hidden")));

namespace simt {

constexpr int LANES = 32;

struct Target {
    const char* arch;
    int sm, gfx;  // 86 for sm_86, 11 for gfx1100; 0 for the other vendor
    int shared_bytes;
    unsigned seed;
};
extern const Target target;

// Abandons the stream's work. The call that waits for the stream returns an error with this message.
[[noreturn]] void fault(const char* format, ...) __attribute__((format(printf, 1, 2)));

inline void require_instruction(bool present, const char* name) {
    if (!present) fault("%s has no %s", target.arch, name);
}

// An instruction that a warp executes together. `execute` gets each lane's operands, or null if the lane has returned.
struct Collective {
    const char* name;
    bool needs_every_lane;
    void (*execute)(void* const* lanes);
};

void meet(const Collective& collective, void* operands);
void barrier();
void sleep();
// Tells deadlock detection that memory has changed, so a sleeping thread may be able to continue.
void note_progress();

void admit_dependents();
void await_prerequisites();

void start_copy(void* shared, const void* global);
void commit_copies();
void land_copies(int pending_groups);

uint32_t shuffle(uint32_t value, int source_lane);
void sync_warp();
void load_matrices(uint32_t* registers, int count, bool transposed, const void* row);

// Hopper's mbarriers, and the bulk copies that complete on them.
void init_mbarrier(uint64_t* barrier, int count);
int arrive_at_mbarrier(uint64_t* barrier, int expected_bytes);
bool has_phase_ended(uint64_t* barrier, int parity);
void start_bulk_copy(void* shared, const void* global, int bytes, uint64_t* barrier);

// One wgmma, as one thread issues it. A is in `a_registers`, or else in shared memory.
struct WarpgroupMma {
    enum Type { f16, s8, u8 } a_type;
    int n;
    void* d;
    const uint32_t* a_registers;
    uint64_t a, b;
    bool transposed_b, accumulate;
};
void fence_warpgroup_mmas();
void start_warpgroup_mma(const WarpgroupMma& instruction);
void commit_warpgroup_mmas();
void finish_warpgroup_mmas(int pending_groups);

// c += a b, where each pointer is to this lane's registers.
struct Fragments {
    const void *a, *b;
    void* c;
};
extern const Collective MMA_M8N8K16_S8, MMA_M16N8K16_S8, MMA_M16N8K32_S8, MMA_M16N8K8_F16, MMA_M16N8K16_F16;
extern const Collective WMMA_RDNA3_I8, WMMA_RDNA3_F16, WMMA_RDNA4_I8, WMMA_RDNA4_F16;

inline void multiply(bool present, const Collective& instruction, const void* a, const void* b, void* c) {
    require_instruction(present, instruction.name);
    Fragments fragments = {a, b, c};
    meet(instruction, &fragments);
}

}  // namespace simt
