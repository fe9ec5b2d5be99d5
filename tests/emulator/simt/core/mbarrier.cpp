// Hopper's mbarriers, and the bulk copies that complete on them.
#include <string.h>

#include "grid.h"

namespace simt {
namespace {

struct Mbarrier {
    uint32_t parity : 8, count : 12, pending_arrivals : 12;
    int32_t pending_bytes;

    void end_phase_if_complete() {
        note_progress();
        if (pending_arrivals > 0 || pending_bytes != 0) return;
        parity ^= 1;
        pending_arrivals = count;
    }
};

Mbarrier& mbarrier_at(uint64_t* address) {
    if (!running->block->shared.holds(address, 8)) fault("an mbarrier is outside the block's shared memory");
    Mbarrier& barrier = *reinterpret_cast<Mbarrier*>(address);
    if (barrier.parity > 1) fault("an mbarrier is used before it is initialized");
    return barrier;
}

}  // namespace

void init_mbarrier(uint64_t* barrier, int count) {
    if (count < 1 || count >= 1 << 12) fault("an mbarrier's count is outside the 12 bits that the emulator has for it");
    *reinterpret_cast<Mbarrier*>(barrier) = {0, uint32_t(count), uint32_t(count), 0};
}

// Returns the parity of the phase that it arrived in.
int arrive_at_mbarrier(uint64_t* address, int expected_bytes) {
    Mbarrier& barrier = mbarrier_at(address);
    if (barrier.pending_arrivals-- == 0) fault("an mbarrier has more arrivals than its count");
    const int parity = barrier.parity;
    barrier.pending_bytes += expected_bytes;
    barrier.end_phase_if_complete();
    return parity;
}

// As with cp.async, the destination is poisoned at once, and written only when a thread waits for it.
void start_bulk_copy(void* shared, const void* global, int bytes, uint64_t* barrier) {
    if ((uintptr_t(shared) | uintptr_t(global) | bytes) % 16) fault("cp.async.bulk has a misaligned address or size");
    if (!running->block->shared.holds(shared, bytes))
        fault("cp.async.bulk has an address outside the block's shared memory");
    const uint8_t* source = static_cast<const uint8_t*>(global);
    running->block->bulk_copies.push_back({shared, {source, source + bytes}, barrier});
    poison(shared, bytes);
    note_progress();
}

bool has_phase_ended(uint64_t* address, int parity) {
    Mbarrier& barrier = mbarrier_at(address);
    if (barrier.parity != parity) return true;
    std::erase_if(running->block->bulk_copies, [&](const Block::BulkCopy& copy) {
        if (copy.barrier != address) return false;
        memcpy(copy.to, copy.bytes.data(), copy.bytes.size());
        barrier.pending_bytes -= int(copy.bytes.size());
        barrier.end_phase_if_complete();
        return true;
    });
    return barrier.parity != parity;
}

}  // namespace simt
