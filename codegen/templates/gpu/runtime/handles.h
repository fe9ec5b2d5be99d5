// RAII handles for the GPU runtime's resources, and exceptions for its errors.
#pragma once
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "gpu/target.h"

inline void check(GPU(Error_t) status, const char* doing) {
    if (status == GPU(Success)) return;
    (void)GPU(GetLastError)();  // clears the error, which a later call would otherwise report again
    throw std::runtime_error(std::string("the GPU failed while ") + doing + ": " + GPU(GetErrorString)(status));
}

template <auto release>
struct Release {
    template <class Handle>
    void operator()(Handle handle) const {
        (void)release(handle);
    }
};

template <class Handle, auto release>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Release<release>>;

using DeviceMemory = Owned<uint8_t*, GPU(Free)>;
using PinnedMemory = Owned<uint8_t*, free_pinned>;
using RegisteredMemory = Owned<uint8_t*, GPU(HostUnregister)>;
using Stream = Owned<GPU(Stream_t), GPU(StreamDestroy)>;
using Event = Owned<GPU(Event_t), GPU(EventDestroy)>;
using Graph = Owned<GPU(GraphExec_t), GPU(GraphExecDestroy)>;

inline DeviceMemory device_memory(size_t bytes) {
    void* memory = nullptr;
    if (bytes)
        check(GPU(Malloc)(&memory, bytes), "allocating memory (close other programs that use it, or lower kv.context)");
    return DeviceMemory(static_cast<uint8_t*>(memory));
}

inline PinnedMemory pinned_memory(size_t bytes) {
    void* memory;
    check(allocate_pinned(&memory, bytes), "pinning host memory");
    return PinnedMemory(static_cast<uint8_t*>(memory));
}

// Pins host memory that the caller owns.
inline RegisteredMemory register_memory(uint8_t* memory, size_t bytes) {
    check(GPU(HostRegister)(memory, bytes, GPU(HostRegisterDefault)), "pinning host memory");
    return RegisteredMemory(memory);
}

inline Stream stream_on(int device) {
    GPU(Stream_t) stream;
    check(GPU(SetDevice)(device), "starting");
    check(GPU(StreamCreateWithFlags)(&stream, GPU(StreamNonBlocking)), "starting");
    return Stream(stream);
}

inline Event new_event() {
    GPU(Event_t) event;
    check(GPU(EventCreateWithFlags)(&event, GPU(EventDisableTiming)), "starting");
    return Event(event);
}

// Returns once the bytes are on the device, so the caller may free them.
inline void copy_to_device(void* to, const void* from, size_t bytes, const Stream& stream, const char* doing) {
    check(GPU(MemcpyAsync)(to, from, bytes, GPU(MemcpyHostToDevice), stream.get()), doing);
    check(GPU(StreamSynchronize)(stream.get()), doing);
}

template <class T>
DeviceMemory to_device(const std::vector<T>& values, const Stream& stream, const char* doing) {
    DeviceMemory memory = device_memory(values.size() * sizeof(T));
    if (memory) copy_to_device(memory.get(), values.data(), values.size() * sizeof(T), stream, doing);
    return memory;
}

// Captures the launches that `enqueue` makes on the stream, and instantiates them as a graph.
template <class Enqueue>
Graph capture(const Stream& stream, Enqueue enqueue) {
    GPU(Graph_t) recorded = nullptr;
    check(GPU(StreamBeginCapture)(stream.get(), GPU(StreamCaptureModeThreadLocal)), "recording a graph");
    try {
        enqueue();
    } catch (...) {
        if (GPU(StreamEndCapture)(stream.get(), &recorded) == GPU(Success)) (void)GPU(GraphDestroy)(recorded);
        throw;
    }
    check(GPU(StreamEndCapture)(stream.get(), &recorded), "recording a graph");
    Owned<GPU(Graph_t), GPU(GraphDestroy)> owned(recorded);
    GPU(GraphExec_t) graph;
    check(GPU(GraphInstantiateWithFlags)(&graph, recorded, 0), "preparing a graph");
    return Graph(graph);
}
