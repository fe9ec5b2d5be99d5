// The host's runtime. A stream does nothing until the host waits for it, which exposes a missing synchronization.
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <utility>

#include "grid.h"

namespace simt {

static Error run_up_to(const Event* event);

// Each build has an emulator of its own. Another build may wait for an event, whose work only this emulator can run.
struct Event {
    Error (*synchronize)(const Event*) = run_up_to;
};

// One operation on a stream: a kernel launch, or another action such as a copy.
struct Step {
    std::optional<Launch> launch;
    std::function<void()> action;
    const Event* event = nullptr;
};

struct Graph {
    std::vector<Step> steps;
};

struct GraphExec : Graph {};

struct Stream {
    std::vector<Step> queue;
    std::unique_ptr<Graph> capture;
};

namespace {

// How many kernels may have started behind the one that is running.
constexpr size_t EARLY_KERNELS = 3;

struct Allocation : Guarded {
    Allocation(size_t bytes, bool pinned) : Guarded(bytes), pinned(pinned) {}
    bool pinned;
};

std::recursive_mutex device;
std::list<Allocation> allocations;
std::map<const void*, size_t> shared_allowances;
Stream default_stream;
std::set<Stream*> streams = {&default_stream};
thread_local Error last_error;
thread_local std::string last_message;

Error fail(const std::string& message) {
    last_message = message;
    return last_error = Failure;
}

Stream& resolve(Stream* stream) { return stream ? *stream : default_stream; }

Error enqueue(Stream* stream, Step step) {
    std::lock_guard lock(device);
    Stream& to = resolve(stream);
    (to.capture ? to.capture->steps : to.queue).push_back(std::move(step));
    return Success;
}

// `started` holds the grids of steps `at` and onwards. It outlives a fault, which skips destructors.
void run_steps(const std::vector<Step>& steps, std::deque<Grid>& started) {
    auto dependent = [&](size_t at) { return at < steps.size() && steps[at].launch && steps[at].launch->dependent; };
    for (size_t at = 0; at < steps.size(); at++) {
        if (!steps[at].launch) {
            steps[at].action();
            continue;
        }
        if (started.empty()) started.emplace_back(*steps[at].launch);
        while (started.size() <= EARLY_KERNELS && dependent(at + started.size()) &&
               (started.size() == 1 || started.back().admitted_dependents()))
            started.emplace_back(*steps[at + started.size()].launch).start_early();
        running_grid = &started.front();
        started.front().finish();
        for (const Allocation& allocation : allocations)
            if (!allocation.margins_intact())
                fault("a write outside the %zu bytes of an allocation", allocation.bytes());
        running_grid = nullptr;
        started.pop_front();
    }
}

Error run_until(std::vector<Step>& queue, std::vector<Step>::iterator end) {
    std::vector<Step> steps(std::make_move_iterator(queue.begin()), std::make_move_iterator(end));
    queue.erase(queue.begin(), end);
    std::deque<Grid> started;
    std::string message = catching_faults([&] {
        try {
            run_steps(steps, started);
        } catch (const std::bad_alloc&) {
            fault("the emulator has no memory for more threads");
        }
    });
    return message.empty() ? Success : fail(message);
}

Error allocate(void** memory, size_t bytes, bool pinned) try {
    std::lock_guard lock(device);
    *memory = allocations.emplace_back(bytes, pinned).data();
    return Success;
} catch (const std::bad_alloc&) {
    return fail("out of memory");
}

Error release(void* memory, bool pinned) {
    if (!memory) return Success;
    std::lock_guard lock(device);
    Error status = Success;
    for (Stream* stream : streams)
        if (StreamSynchronize(stream)) status = Failure;
    return allocations.remove_if([&](auto& it) { return it.data() == memory && it.pinned == pinned; })
               ? status
               : fail("no such allocation");
}

bool allocated(const void* address, size_t bytes) {
    const Guarded* allocation = allocation_near(address);
    return allocation && allocation->holds(address, bytes);
}

}  // namespace

const Guarded* allocation_near(const void* address) {
    std::lock_guard lock(device);
    auto found = std::find_if(allocations.begin(), allocations.end(), [&](auto& it) { return it.near(address); });
    return found == allocations.end() ? nullptr : &*found;
}

Error SetDevice(int index) { return index == 0 ? Success : fail("invalid device ordinal"); }
Error GetLastError() { return std::exchange(last_error, Success); }
const char* GetErrorString(Error error) { return error ? last_message.c_str() : "no error"; }

Error Malloc(void** memory, size_t bytes) { return allocate(memory, bytes, false); }
Error Free(void* memory) { return release(memory, false); }
Error allocate_pinned(void** memory, size_t bytes) { return allocate(memory, bytes, true); }
Error free_pinned(void* memory) { return release(memory, true); }

Error MemsetAsync(void* to, int value, size_t bytes, Stream* stream) {
    if (bytes && !allocated(to, bytes)) return fail("a memset goes outside its allocation");
    return enqueue(stream, {{}, [=] { memset(to, value, bytes); }});
}

Error MemcpyAsync(void* to, const void* from, size_t bytes, MemcpyKind kind, Stream* stream) {
    return Memcpy2DAsync(to, bytes, from, bytes, bytes, 1, kind, stream);
}

Error Memcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t height,
                    MemcpyKind kind, Stream* stream) {
    if (!width || !height) return Success;
    if (width > to_pitch || width > from_pitch) return fail("a copy is wider than its pitch");
    bool to_pageable = !allocation_near(to) && (kind == MemcpyDeviceToHost || kind == MemcpyDefault);
    bool from_pageable = !allocation_near(from) && (kind == MemcpyHostToDevice || kind == MemcpyDefault);
    if ((!to_pageable && !allocated(to, (height - 1) * to_pitch + width)) ||
        (!from_pageable && !allocated(from, (height - 1) * from_pitch + width)))
        return fail("a copy goes outside its allocation");
    auto copy = [=] {
        for (size_t row = 0; row < height; row++)
            memcpy((char*)to + row * to_pitch, (const char*)from + row * from_pitch, width);
    };
    enqueue(stream, {{}, copy});
    // The host may use its pageable memory again as soon as the call returns.
    return (to_pageable || from_pageable) && !resolve(stream).capture ? StreamSynchronize(stream) : Success;
}

Error allow_shared_bytes(const void* kernel, int bytes) {
    if (bytes > target.shared_bytes)
        return fail(std::to_string(bytes) + " bytes are more shared memory than " + target.arch + " has");
    std::lock_guard lock(device);
    shared_allowances[kernel] = bytes;
    return Success;
}

Error launch(const Launch& launch, Stream* stream) {
    std::lock_guard lock(device);
    size_t allowed =
        shared_allowances.try_emplace(launch.kernel, target.sm ? 48 << 10 : target.shared_bytes).first->second;
    if (launch.grid.y * launch.grid.z * launch.block.y * launch.block.z != 1)
        return fail("the emulator knows only one-dimensional launches");
    if (launch.grid.x < 1 || launch.grid.x > INT32_MAX)
        return fail("a launch cannot have " + std::to_string(int(launch.grid.x)) + " blocks");
    if (launch.block.x < 1 || launch.block.x > 1024)
        return fail("a block cannot have " + std::to_string(launch.block.x) + " threads");
    if (launch.shared_bytes > allowed)
        return fail("a launch asks for " + std::to_string(launch.shared_bytes) +
                    " bytes of shared memory, but is allowed " + std::to_string(allowed));
    if (launch.dependent && target.sm < 90) return fail(std::string(target.arch) + " has no dependent launch");
    return enqueue(stream, {launch, {}});
}

Error StreamCreateWithFlags(Stream** stream, unsigned) {
    std::lock_guard lock(device);
    reseed();  // so that a model's schedule does not depend on the models opened before it
    streams.insert(*stream = new Stream);
    return Success;
}

Error StreamDestroy(Stream* stream) {
    std::lock_guard lock(device);
    if (!stream || !streams.erase(stream)) return fail("no such stream");
    Error status = StreamSynchronize(std::unique_ptr<Stream>(stream).get());
    free_spare_blocks();
    return status;
}

Error StreamSynchronize(Stream* stream) {
    std::lock_guard lock(device);
    if (resolve(stream).capture) return fail("a stream cannot be waited for while it is being captured");
    return run_until(resolve(stream).queue, resolve(stream).queue.end());
}

Error EventCreateWithFlags(Event** event, unsigned) { return *event = new Event, Success; }
Error EventDestroy(Event* event) { return delete event, Success; }
Error EventRecord(Event* event, Stream* stream) {
    return enqueue(stream, {{}, [] {}, event});
}

Error EventSynchronize(Event* event) { return event->synchronize(event); }

static Error run_up_to(const Event* event) {
    std::lock_guard lock(device);
    for (Stream* stream : streams) {
        auto last = std::find_if(stream->queue.rbegin(), stream->queue.rend(),
                                 [&](const Step& step) { return step.event == event; });
        if (last != stream->queue.rend()) return run_until(stream->queue, last.base());
    }
    return Success;
}

Error StreamBeginCapture(Stream* stream, StreamCaptureMode) {
    if (!stream || stream->capture) return fail("this stream cannot be captured");
    stream->capture = std::make_unique<Graph>();
    return Success;
}

Error StreamEndCapture(Stream* stream, Graph** graph) {
    *graph = resolve(stream).capture.release();
    return *graph ? Success : fail("the stream is not being captured");
}

Error GraphInstantiateWithFlags(GraphExec** executable, Graph* graph, unsigned long long) {
    *executable = new GraphExec{*graph};
    return Success;
}

Error GraphLaunch(GraphExec* executable, Stream* stream) {
    // Kernels do not overlap across either end of a graph.
    enqueue(stream, {{}, [] {}});
    for (const Step& step : executable->steps) enqueue(stream, step);
    return enqueue(stream, {{}, [] {}});
}

Error GraphDestroy(Graph* graph) { return delete graph, Success; }
Error GraphExecDestroy(GraphExec* executable) { return delete executable, Success; }
}  // namespace simt
