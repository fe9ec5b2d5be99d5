// Gives host.h's names the vendor's prefix. The includer defines PREFIXED(name).
#pragma once
#include "host.h"

#define SIMT_TYPE(name) using PREFIXED(name) = simt::name;
#define SIMT_CONSTANT(name) constexpr auto PREFIXED(name) = simt::name;
#define SIMT_FUNCTION(name) constexpr auto& PREFIXED(name) = simt::name;

SIMT_TYPE(Error_t)
SIMT_TYPE(Stream_t)
SIMT_TYPE(Event_t)
SIMT_TYPE(Graph_t)
SIMT_TYPE(GraphExec_t)
SIMT_TYPE(MemcpyKind)

SIMT_CONSTANT(Success)
SIMT_CONSTANT(MemcpyHostToDevice)
SIMT_CONSTANT(MemcpyDeviceToHost)
SIMT_CONSTANT(MemcpyDeviceToDevice)
SIMT_CONSTANT(MemcpyDefault)
SIMT_CONSTANT(StreamNonBlocking)
SIMT_CONSTANT(EventDisableTiming)
SIMT_CONSTANT(HostRegisterDefault)
SIMT_CONSTANT(StreamCaptureModeGlobal)
SIMT_CONSTANT(StreamCaptureModeThreadLocal)
SIMT_CONSTANT(StreamCaptureModeRelaxed)

SIMT_FUNCTION(SetDevice)
SIMT_FUNCTION(DeviceGetAttribute)
SIMT_FUNCTION(GetLastError)
SIMT_FUNCTION(GetErrorString)
SIMT_FUNCTION(Free)
SIMT_FUNCTION(HostRegister)
SIMT_FUNCTION(HostUnregister)
SIMT_FUNCTION(MemsetAsync)
SIMT_FUNCTION(MemcpyAsync)
SIMT_FUNCTION(Memcpy2DAsync)
SIMT_FUNCTION(StreamCreateWithFlags)
SIMT_FUNCTION(StreamDestroy)
SIMT_FUNCTION(StreamSynchronize)
SIMT_FUNCTION(EventCreateWithFlags)
SIMT_FUNCTION(EventDestroy)
SIMT_FUNCTION(EventRecord)
SIMT_FUNCTION(EventSynchronize)
SIMT_FUNCTION(StreamWaitEvent)
SIMT_FUNCTION(StreamBeginCapture)
SIMT_FUNCTION(StreamEndCapture)
SIMT_FUNCTION(GraphInstantiateWithFlags)
SIMT_FUNCTION(GraphLaunch)
SIMT_FUNCTION(GraphDestroy)
SIMT_FUNCTION(GraphExecDestroy)

template <class T>
simt::Error PREFIXED(Malloc)(T** memory, size_t bytes) {
    return simt::Malloc(reinterpret_cast<void**>(memory), bytes);
}

template <class Kernel>
simt::Error PREFIXED(OccupancyMaxActiveBlocksPerMultiprocessor)(int* blocks, Kernel, int threads, size_t shared_bytes) {
    *blocks = simt::blocks_per_multiprocessor(threads, shared_bytes);
    return simt::Success;
}
