#include "cpu/pool.h"

#include <chrono>

namespace {

// Spins until ready(), and yields the core now and then. It returns false if `microseconds` pass first.
template <class Ready>
bool spin_until(int microseconds, Ready ready) {
    auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(microseconds);
    do {
        for (int i = 0; i < 256; i++) {
            if (ready()) return true;
#if defined(__x86_64__)
            __builtin_ia32_pause();
#elif defined(__aarch64__)
            asm volatile("isb");
#endif
        }
        std::this_thread::yield();
    } while (std::chrono::steady_clock::now() < deadline);
    return false;
}

}  // namespace

Pool::Pool(int threads, int spin_microseconds) : spin_microseconds(spin_microseconds), ranges(threads) {
    try {
        for (int thread = 1; thread < threads; thread++) workers.emplace_back([this, thread] { worker_loop(thread); });
    } catch (...) {
        stop();
        throw;
    }
}

void Pool::stop() {
    stopping = true;
    wake_workers();
    for (std::thread& worker : workers) worker.join();
}

void Pool::wake_workers() {
    round++;
    if (sleepers == 0) return;
    std::lock_guard<std::mutex> lock(mutex);
    wake.notify_all();
}

void Pool::distribute(int tasks, const void* new_body, Invoke new_invoke) {
    if (tasks <= 1 || workers.empty()) {
        for (int task = 0; task < tasks; task++) new_invoke(new_body, task, 0);
        return;
    }
    body = new_body;
    invoke = new_invoke;
    unfinished.store(tasks, std::memory_order_relaxed);
    auto start = [&](int thread) { return (uint64_t(tasks) * thread + threads() - 1) / threads(); };
    for (int thread = 0; thread < threads(); thread++)
        ranges[thread].bounds.store(start(thread + 1) << 32 | start(thread), std::memory_order_release);
    wake_workers();
    drain(0);
    while (!spin_until(spin_microseconds, [&] { return unfinished.load(std::memory_order_acquire) == 0; })) {
    }
}

void Pool::drain(int thread) {
    int finished = 0;
    for (int i = 0; i < threads(); i++) {
        std::atomic<uint64_t>& range = ranges[(thread + i) % threads()].bounds;
        for (uint64_t bounds = range.load(std::memory_order_relaxed); uint32_t(bounds) < bounds >> 32;) {
            // Thieves take from the end of a range, so its owner keeps reading sequential memory.
            uint64_t remaining = i == 0 ? bounds + 1 : bounds - (uint64_t(1) << 32);
            if (!range.compare_exchange_weak(bounds, remaining, std::memory_order_acquire)) continue;
            invoke(body, i == 0 ? uint32_t(bounds) : remaining >> 32, thread);
            finished++;
            bounds = remaining;
        }
    }
    if (finished) unfinished.fetch_sub(finished, std::memory_order_release);
}

void Pool::worker_loop(int thread) {
    for (uint32_t seen = 0;;) {
        auto has_new_round = [&] { return round != seen; };
        if (!spin_until(spin_microseconds, has_new_round)) {
            std::unique_lock<std::mutex> lock(mutex);
            sleepers++;
            wake.wait(lock, has_new_round);
            sleepers--;
        }
        seen = round;
        if (stopping) return;
        drain(thread);
    }
}
