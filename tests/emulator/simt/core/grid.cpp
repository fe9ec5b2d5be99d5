// The scheduler. Blocks, warps and lanes take turns in a shuffled order, and each runs as far ahead as it may.
#include "grid.h"

#include <numeric>
#include <random>

dim3 threadIdx, blockIdx, blockDim, gridDim;
uint4 (*emulated_shared)[];

namespace simt {

Thread* running;
Grid* running_grid;

namespace {

constexpr size_t EARLY_BLOCKS = 3;
// It is a deadlock when every resident block has polled this many times, and no atomic has changed anything.
constexpr int IDLE_ROUNDS = 1000;

std::mt19937 rng;
Context scheduler;
std::vector<std::unique_ptr<Block>> spare_blocks;
bool progressed;

void pause(State state) {
    running->state = state;
    transfer(running->context, scheduler);
}

void thread_body() {
    running_grid->launch.thread();
    running->state = State::returned;
    jump(scheduler);
}

std::vector<unsigned> shuffled(unsigned count) {
    std::vector<unsigned> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), rng);
    return order;
}

constexpr unsigned bit(State state) { return 1u << int(state); }
constexpr unsigned STALLED = bit(State::sleeping) | bit(State::awaiting);

// Executes the instruction that the running thread is at, once no other lane of its warp can move.
void execute_collective() {
    unsigned first = running->index / LANES * LANES, count = blockDim.x - first;
    const std::unique_ptr<Thread>* lanes = &running->block->threads[first];
    const Collective& collective = *running->collective;
    void* operands[LANES] = {};
    for (unsigned i = 0; i < LANES; i++) {
        if (i >= count || lanes[i]->state == State::returned) {
            if (collective.needs_every_lane)
                fault("%s needs the whole warp, but lane %u has returned", collective.name, i);
            continue;
        }
        Thread& lane = *lanes[i];
        if (lane.state == State::at_barrier || lane.collective != &collective)
            fault("lane %u never reaches %s: it is at %s", i, collective.name,
                  lane.state == State::at_barrier ? "a barrier" : lane.collective->name);
        operands[i] = lane.operands;
        lane.state = State::ready;
    }
    collective.execute(operands);
}

void resume(Thread& thread) {
    running = &thread;
    threadIdx.x = thread.index;
    transfer(scheduler, thread.context);
}

// Returns the set of states in which the warp's lanes have stopped.
unsigned run_warp(const std::unique_ptr<Thread>* lanes, unsigned count) {
    for (;;) {
        unsigned states = 0, scramble = rng() % LANES;
        Thread* at_collective = nullptr;
        for (unsigned turn = 0; turn < LANES; turn++) {
            if ((turn ^ scramble) >= count) continue;
            Thread& lane = *lanes[turn ^ scramble];
            if (lane.state == State::ready) resume(lane);
            if (lane.state == State::at_collective) at_collective = &lane;
            states |= bit(lane.state);
        }
        if (states & STALLED || !at_collective) return states;
        resume(*at_collective);
    }
}

void wake(Block& block, unsigned states) {
    for (unsigned i = 0; i < blockDim.x; i++)
        if (bit(block.threads[i]->state) & states) block.threads[i]->state = State::ready;
}

// Returns whether the block has ended.
bool run_block(Block& block) {
    running_grid = block.grid;
    gridDim = block.grid->launch.grid;
    blockDim = block.grid->launch.block;
    blockIdx = {block.index, 0, 0};
    threadIdx = {0, 0, 0};
    emulated_shared = reinterpret_cast<uint4(*)[]>(block.shared.data());
    wake(block, block.grid->prerequisites_done ? STALLED : bit(State::sleeping));
    unsigned states;
    do {
        states = 0;
        for (unsigned warp : shuffled((blockDim.x + LANES - 1) / LANES))
            states |= run_warp(&block.threads[warp * LANES], std::min<unsigned>(LANES, blockDim.x - warp * LANES));
        if (!(states & STALLED)) wake(block, bit(State::at_barrier));
    } while (!(states & STALLED) && states & bit(State::at_barrier));
    running = nullptr;
    if (!block.shared.margins_intact())
        fault("block %u wrote outside its %zu bytes of shared memory", block.index, block.shared.bytes());
    if (!(states & STALLED)) check_warpgroups(block);
    return !(states & STALLED);
}

}  // namespace

Thread::Thread() : fiber(thread_body) {}

Grid::Grid(const Launch& launch) : launch(launch), unstarted_(shuffled(launch.grid.x)) {}

Grid::~Grid() {
    for (auto& block : resident_) spare_blocks.push_back(std::move(block));
}

void Grid::start_block() {
    if (spare_blocks.empty()) spare_blocks.push_back(std::make_unique<Block>());
    Block& block = *resident_.emplace_back(std::move(spare_blocks.back()));
    spare_blocks.pop_back();
    block.grid = this;
    block.index = unstarted_.back();
    block.admitted_dependents = false;
    block.bulk_copies.clear();
    unstarted_.pop_back();
    block.shared.reset(launch.shared_bytes);
    for (unsigned i = 0; i < launch.block.x; i++) {
        if (i == block.threads.size()) block.threads.push_back(std::make_unique<Thread>());
        Thread& thread = *block.threads[i];
        thread.context = thread.fiber.start();
        thread.state = State::ready;
        thread.index = i;
        thread.block = &block;
        thread.copies.clear(), thread.copy_groups = 0;
        thread.products.clear(), thread.product_groups = thread.products_started = 0;
        thread.may_start_product = false;
    }
    note_progress();
    advance(resident_.size() - 1);
}

void Grid::advance(size_t resident) {
    if (!run_block(*resident_[resident])) return;
    spare_blocks.push_back(std::move(resident_[resident]));
    resident_.erase(resident_.begin() + resident);
    note_progress();
}

void Grid::start_early() {
    for (size_t i = 0; i < EARLY_BLOCKS && !unstarted_.empty(); i++) start_block();
}

bool Grid::admitted_dependents() const {
    return !resident_.empty() &&
           std::all_of(resident_.begin(), resident_.end(), [](auto& block) { return block->admitted_dependents; });
}

void Grid::finish() {
    prerequisites_done = true;
    size_t room = MULTIPROCESSORS * blocks_per_multiprocessor(launch.block.x, launch.shared_bytes);
    for (int idle = 0; !resident_.empty() || !unstarted_.empty(); idle = progressed ? 0 : idle + 1) {
        if (idle == IDLE_ROUNDS)
            fault("deadlock: %zu blocks sleep for ever, and %zu more have no room to start", resident_.size(),
                  unstarted_.size());
        progressed = false;
        std::shuffle(resident_.begin(), resident_.end(), rng);
        for (size_t i = resident_.size(); i--;) advance(i);
        if (!unstarted_.empty() && resident_.size() < room) start_block();
    }
    if (launch.dependent && !awaited) fault("it was launched as a dependent, but no block calls griddepcontrol.wait");
}

int blocks_per_multiprocessor(int threads, size_t shared_bytes) {
    return int(std::min<size_t>({2, 1024 / size_t(threads), target.shared_bytes / std::max<size_t>(shared_bytes, 1)}));
}

void reseed() { rng.seed(target.seed); }
void note_progress() { progressed = true; }
void barrier() { pause(State::at_barrier); }
void sleep() { pause(State::sleeping); }
void admit_dependents() { running->block->admitted_dependents = true; }

void await_prerequisites() {
    running_grid->awaited = true;
    if (!running_grid->prerequisites_done) pause(State::awaiting);
}

void meet(const Collective& collective, void* operands) {
    running->collective = &collective;
    running->operands = operands;
    pause(State::at_collective);
    if (running->state == State::ready) return;
    // One lane is resumed early to act for the warp, so that a fault has the kernel's lines on its stack.
    execute_collective();
    pause(State::ready);
}

void free_spare_blocks() { spare_blocks.clear(); }

}  // namespace simt
