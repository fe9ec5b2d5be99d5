// A work-stealing thread pool for numbered tasks.
//
// Each thread starts on its own contiguous range, so that it streams through adjacent weights, and then steals from the
// other ranges. The caller works too, and waits only for tasks that have started. So a thread that is asleep, or that
// has lost its core to another program, delays nobody.
#pragma once
#include <stdint.h>

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

class Pool {
public:
    // An idle thread spins for `spin_microseconds` before it sleeps.
    Pool(int threads, int spin_microseconds);
    ~Pool() { stop(); }

    int threads() const { return int(ranges.size()); }

    // Calls body(task, thread) for each task below `tasks`. The body must not throw.
    template <class Body>
    void run(int tasks, const Body& body) {
        distribute(tasks, &body,
                   [](const void* body, int task, int thread) { (*static_cast<const Body*>(body))(task, thread); });
    }

private:
    using Invoke = void (*)(const void* body, int task, int thread);

    struct alignas(128) Range {
        std::atomic<uint64_t> bounds{0};  // the range's end in the upper 32 bits, and its next task in the lower
    };

    void distribute(int tasks, const void* body, Invoke invoke);
    void drain(int thread);
    void worker_loop(int thread);
    void wake_workers();
    void stop();

    const int spin_microseconds;
    std::vector<Range> ranges;
    std::vector<std::thread> workers;
    std::mutex mutex;
    std::condition_variable wake;
    std::atomic<int> sleepers{0};
    std::atomic<bool> stopping{false};
    alignas(128) std::atomic<uint32_t> round{0};
    // Only a thread that holds a task reads these two, so they are never read while they change.
    const void* body = nullptr;
    Invoke invoke = nullptr;
    alignas(128) std::atomic<int> unfinished{0};
};
