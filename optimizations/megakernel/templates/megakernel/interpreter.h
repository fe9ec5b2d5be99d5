// The device side of the Megakernel: a persistent kernel in which one block on each SM runs its share of every call.
//
// Each block follows its own list of instructions, and so skips the calls in which it has no work item. It enters the
// next op immediately, so a GEMM's weights stream into shared memory while other blocks finish the earlier ops.
//
// There is no grid barrier. Every call has a counter for the buffers that it writes, which a block increments when it
// has done its part. An op's wait() polls only the counters of the calls that it depends on, so independent calls
// overlap. The counters are never reset: in launch n, a call is complete at n times its number of blocks.
#pragma once
#include "gpu/op.h"

// Calls are numbered from 1, so the default is no dependency.
struct Dependency {
    int call;
    uint32_t blocks;
};

struct Instruction {
    static constexpr int INLINE_WAITS = 4;
    int kernel, call;
    int items, first_block;  // item i runs on block (first_block + i) % gridDim.x
    int timestamp;           // its index among the timestamps of a timed pass
    bool is_draft, writes_batch;
    // The last call that changed the batch. It has no blocks if that came before this launch.
    Dependency batch_writer;
    // Any waits beyond the inline ones are in Program::further_waits.
    int wait_count, first_further_wait;
    Dependency waits[INLINE_WAITS];
    OperandPointers operands;

    LUCE_INLINE const Dependency& wait(int i, const Dependency* further_waits) const {
        return i < INLINE_WAITS ? waits[i] : further_waits[first_further_wait + i];
    }
};

struct Program {
    Pass pass, draft_pass;
    const Instruction* instructions;
    const Dependency* further_waits;
    // Indices of instructions, as [block][list_length]. Each list ends with two sentinels, which have no items.
    const uint16_t* lists;
    int list_length;
    uint32_t launch;  // counts from 1
    // Each counter has a cache line of its own. `aborted` says whether any block has timed out.
    static constexpr int COUNTER_STRIDE = 32;
    uint32_t *counters, *aborted;
    uint32_t* timed_out;  // in host memory
    uint64_t timeout_ns;
    uint64_t* timestamps;
};

DEVICE void wait_for(const Program& program, const Dependency& dependency) {
    const uint32_t* counter = program.counters + dependency.call * Program::COUNTER_STRIDE;
    const uint32_t complete = program.launch * dependency.blocks;
    uint64_t since = 0;
    for (uint32_t polls = 1; load_acquire(counter) != complete; polls++) {
        if (polls % 128) continue;
        if (load_acquire(program.aborted)) return;
        uint64_t now = nanoseconds();
        if (since == 0) since = now;
        if (now - since < program.timeout_ns) continue;
        *program.timed_out = 1;
        add_release(program.aborted, 1);
    }
}

// A block's interpreter state, which has STATE_BYTES of shared memory after the OP_BYTES that the ops use.
template <int OP_BYTES, int STATE_BYTES>
struct Interpreter {
    Program program;
    Instruction instructions[2];  // the current instruction, and the prefetched next one
    // The current pass. Its batch is copied to the rest of the shared memory, as far as it fits: every acquire empties
    // the L1 cache, so each op would otherwise begin with a series of dependent loads from L2.
    Pass pass;

    static DEVICE Interpreter& state() { return *reinterpret_cast<Interpreter*>(shared_memory() + OP_BYTES); }

    // This must not be inlined. If it were, every op's loop invariants would be live at once, and would spill.
    template <class Op>
    static __device__ __attribute__((noinline)) void run(int step) {
        const Program& program = state().program;
        const Instruction& instruction = state().instructions[step % 2];
        const int offset = blockIdx.x - instruction.first_block;
        const int first = offset < 0 ? offset + gridDim.x : offset;
        for (int item = first; item < instruction.items; item += gridDim.x) {
            if (item != first) __syncthreads();  // the next item reuses the shared memory
            const Pass pass = state().pass;
            Op::run(pass, instruction.operands.as<typename Op::Operands>(), item, [&] {
                if (item != first) return;
                for (int i = threadIdx.x; i < instruction.wait_count; i += Op::THREADS)
                    wait_for(program, instruction.wait(i, program.further_waits));
                if (program.timestamps && item + threadIdx.x == 0)
                    program.timestamps[instruction.timestamp] = nanoseconds();
                __syncthreads();
            });
        }
    }

    // An op that changes the batch must see the batch itself, and not a copy.
    static DEVICE void switch_batch(const Instruction& instruction) {
        const Program& program = state().program;
        if (threadIdx.x == 0 && instruction.batch_writer.blocks) wait_for(program, instruction.batch_writer);
        __syncthreads();
        Pass pass = instruction.is_draft ? program.draft_pass : program.pass;
        int used = sizeof(Interpreter);
        auto copy = [&](auto*& array, int count) {
            const int bytes = count * sizeof *array;
            if (instruction.writes_batch || used + bytes > STATE_BYTES) return;
            uint32_t* to = reinterpret_cast<uint32_t*>(shared_memory() + OP_BYTES + used);
            const uint32_t* from = reinterpret_cast<const uint32_t*>(array);
            for (int i = threadIdx.x; i < bytes / 4; i += blockDim.x) to[i] = from[i];
            array = reinterpret_cast<decltype(+array)>(to);
            used += bytes;
        };
        copy(pass.header, 1);
        copy(pass.sequences, pass.bound.sequences);
        copy(pass.tokens, pass.bound.tokens);
        if (threadIdx.x == 0) state().pass = pass;
        __syncthreads();
    }

    // dispatch(kernel, step) must call run<that kernel's op>(step).
    template <class Dispatch>
    static DEVICE void interpret(const Program& program, Dispatch dispatch) {
        constexpr int WORDS = sizeof(Instruction) / 4;
        static_assert(WORDS <= 128 && sizeof(Interpreter) <= STATE_BYTES);
        const uint16_t* list = program.lists + blockIdx.x * program.list_length;
        const bool loads_word = threadIdx.x < WORDS;
        auto word_of = [&](int index) {
            return loads_word ? reinterpret_cast<const uint32_t*>(program.instructions + index)[threadIdx.x] : 0;
        };
        auto store_instruction = [&](int step, uint32_t word) {
            if (loads_word) reinterpret_cast<uint32_t*>(&state().instructions[step % 2])[threadIdx.x] = word;
            __syncthreads();
        };
        if (threadIdx.x == 0) state().program = program;
        store_instruction(0, word_of(list[0]));
        int batch = -1;
        for (int step = 0, next = list[1]; state().instructions[step % 2].items > 0; step++) {
            const Instruction& instruction = state().instructions[step % 2];
            const int call = instruction.call;
            uint32_t word = word_of(next);
            next = list[step + 2];
            const int needed = 4 * instruction.batch_writer.call + 2 * instruction.is_draft + instruction.writes_batch;
            if (needed != batch) switch_batch(instruction);
            batch = needed;
            dispatch(instruction.kernel, step);
            store_instruction(step + 1, word);
            // The last warp signals, because the first is about to poll a counter and would stall on its own fence.
            if (threadIdx.x == blockDim.x - 1) add_release(program.counters + call * Program::COUNTER_STRIDE, 1);
        }
    }
};
