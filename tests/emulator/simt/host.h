// The part of the runtime that CUDA and HIP have in common, without its prefix.
#pragma once
#include <functional>

#include "simt.h"

namespace simt {

enum Error { Success, Failure };
enum MemcpyKind { MemcpyHostToDevice = 1, MemcpyDeviceToHost, MemcpyDeviceToDevice, MemcpyDefault };
enum StreamCaptureMode { StreamCaptureModeGlobal, StreamCaptureModeThreadLocal, StreamCaptureModeRelaxed };
constexpr unsigned StreamNonBlocking = 1, EventDisableTiming = 2, HostRegisterDefault = 0;
constexpr int MULTIPROCESSORS = 3;

using Error_t = Error;
using Stream_t = struct Stream*;
using Event_t = struct Event*;
using Graph_t = struct Graph*;
using GraphExec_t = struct GraphExec*;

struct Launch {
    const void* kernel;
    dim3 grid, block;
    size_t shared_bytes;
    bool dependent;
    std::function<void()> thread;
};

Error launch(const Launch& launch, Stream_t stream);
Error allow_shared_bytes(const void* kernel, int bytes);
Error allocate_pinned(void** memory, size_t bytes);
Error free_pinned(void* memory);
int blocks_per_multiprocessor(int threads, size_t shared_bytes);

Error SetDevice(int device);
Error GetLastError();
const char* GetErrorString(Error error);
Error Malloc(void** memory, size_t bytes);
Error Free(void* memory);
// Registered memory still counts as pageable, so a copy from it ends before its call returns.
inline Error HostRegister(void*, size_t, unsigned) { return Success; }
inline Error HostUnregister(void*) { return Success; }
Error MemsetAsync(void* to, int value, size_t bytes, Stream_t stream);
Error MemcpyAsync(void* to, const void* from, size_t bytes, MemcpyKind kind, Stream_t stream);
Error Memcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t height,
                    MemcpyKind kind, Stream_t stream);
Error StreamCreateWithFlags(Stream_t* stream, unsigned flags);
Error StreamDestroy(Stream_t stream);
Error StreamSynchronize(Stream_t stream);
Error EventCreateWithFlags(Event_t* event, unsigned flags);
Error EventDestroy(Event_t event);
Error EventRecord(Event_t event, Stream_t stream);
Error EventSynchronize(Event_t event);
// The event's own stream runs up to it at once. Without this call, that stream would not have run at all.
inline Error StreamWaitEvent(Stream_t, Event_t event, unsigned) { return EventSynchronize(event); }
Error StreamBeginCapture(Stream_t stream, StreamCaptureMode mode);
Error StreamEndCapture(Stream_t stream, Graph_t* graph);
Error GraphInstantiateWithFlags(GraphExec_t* executable, Graph_t graph, unsigned long long flags);
Error GraphLaunch(GraphExec_t executable, Stream_t stream);
Error GraphDestroy(Graph_t graph);
Error GraphExecDestroy(GraphExec_t executable);

enum DeviceAttribute { MultiprocessorCount };

inline Error DeviceGetAttribute(int* value, DeviceAttribute, int device) {
    *value = MULTIPROCESSORS;
    return SetDevice(device);
}

}  // namespace simt
