// A launched kernel, with its blocks and their threads.
#pragma once
#include <memory>
#include <string>
#include <vector>

#include "../host.h"
#include "fiber.h"

namespace simt {

class Grid;
struct Block;

enum class State { ready, at_collective, at_barrier, sleeping, awaiting, returned };

struct Thread {
    struct Copy {
        void* to;
        uint4 bytes;
        int group;
    };

    // A wgmma in flight: this thread's share of the product, which reaches the accumulators at the wait.
    struct Product {
        WarpgroupMma instruction;
        std::vector<uint32_t> sums;
        int group;
        // The first lane keeps the operands that were in shared memory, to check at the wait that they are unchanged.
        std::vector<uint8_t> operands;
    };

    Thread();

    Context context;
    State state;
    unsigned index;
    Block* block;
    const Collective* collective;
    void* operands;
    std::vector<Copy> copies;
    int copy_groups;
    std::vector<Product> products;
    int product_groups, products_started;
    bool may_start_product;
    Fiber fiber;
};

struct Block {
    struct BulkCopy {
        void* to;
        std::vector<uint8_t> bytes;
        const uint64_t* barrier;
    };

    Grid* grid;
    unsigned index;
    bool admitted_dependents;
    std::vector<BulkCopy> bulk_copies;
    Guarded shared{size_t(target.shared_bytes)};
    std::vector<std::unique_ptr<Thread>> threads;  // kept from one use to the next, so there may be too many
};

class Grid {
public:
    explicit Grid(const Launch& launch);
    ~Grid();

    // Runs a few blocks as far as they get while earlier kernels have not ended.
    void start_early();
    // Returns whether all those blocks have called launch_dependents.
    bool admitted_dependents() const;
    void finish();

    const Launch& launch;
    bool prerequisites_done = false, awaited = false;

private:
    void start_block();
    void advance(size_t resident);

    std::vector<unsigned> unstarted_;
    std::vector<std::unique_ptr<Block>> resident_;
};

// These locate a fault. `running` is null while no thread runs.
extern Thread* running;
extern Grid* running_grid;

// Faults unless the warps of each warpgroup have started the same number of wgmmas, and waited for them.
void check_warpgroups(const Block& block);

void reseed();
// Frees cached stacks. Each takes two of a process's 65,000 or so mappings, and a library is never unloaded.
void free_spare_blocks();

// Returns the message of the fault or trap that ended `work`, or an empty string. A fault skips destructors.
std::string catching_faults(const std::function<void()>& work);
// Returns the allocation that an address is in or near, or null.
const Guarded* allocation_near(const void* address);

}  // namespace simt
