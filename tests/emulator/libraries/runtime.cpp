/* The CUDA runtime's devices, memory, events and graphs, as far as lockstep uses them. */
#include <chrono>

#include "tests/emulator/device_memory.hpp"
#include "tests/emulator/grid.hpp"
#include "tests/emulator/libraries/status.hpp"

using namespace emulator;

static constexpr size_t CARD_BYTES = size_t{2} << 30;

static uint64_t address_of(const void *pointer) {
    return reinterpret_cast<uint64_t>(pointer);
}

static void *pointer_to(uint64_t address) {
    return std::bit_cast<void *>(address);
}

cudaError_t cudaGetLastError() {
    return status_of([] {});
}

const char *cudaGetErrorString(cudaError_t error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : "the emulator has printed why";
}

cudaError_t cudaDriverGetVersion(int *driverVersion) {
    *driverVersion = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    const char *given = getenv("LOCKSTEP_EMULATED_GPUS");
    *count = given ? (int)strtol(given, nullptr, 10) : 8;
    return cudaSuccess;
}

static int current_device;

cudaError_t cudaSetDevice(int device) {
    current_device = device;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    *device = current_device;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *prop, int device) {
    *prop = {};
    snprintf(prop->name, sizeof prop->name, "emulated Hopper GPU");
    prop->uuid.bytes[0] = (char)(1 + device);
    prop->pciDomainID = 0xFFFF;
    prop->major = 9;
    prop->multiProcessorCount = PROCESSORS;
    prop->sharedMemPerBlockOptin = MOST_SHARED_BYTES;
    return cudaSuccess;
}

// ---- Memory

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    *total = CARD_BYTES;
    *free = CARD_BYTES - device_bytes_in_use();
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **devPtr, size_t size) {
    if (size > CARD_BYTES - device_bytes_in_use()) {
        return cudaErrorMemoryAllocation;
    }
    return status_of([&] { *devPtr = pointer_to(allocate_on_device(size)); });
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned) {
    return status_of([&] { *pHost = allocate_pinned(size); });
}

cudaError_t cudaFree(void *devPtr) {
    return status_of([&] {
        await_queue();
        if (devPtr && !release(address_of(devPtr))) {
            throw fault("what is freed was not allocated");
        }
    });
}

cudaError_t cudaFreeHost(void *ptr) {
    return cudaFree(ptr);
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *devPtr) {
    return status_of([&] {
        await_queue();
        shared_handle shared = share(address_of(devPtr));
        memcpy(handle, &shared, sizeof shared);
    });
}

cudaError_t cudaIpcOpenMemHandle(void **devPtr, cudaIpcMemHandle_t handle, unsigned) {
    shared_handle shared{};
    memcpy(&shared, &handle, sizeof shared);
    return status_of([&] { *devPtr = pointer_to(map_shared(shared)); });
}

cudaError_t cudaIpcCloseMemHandle(void *devPtr) {
    return cudaFree(devPtr);
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t) {
    return status_of([&] {
        if (count) {
            enqueue([=] { fill(address_of(devPtr), value, count); });
        }
    });
}

static bool is_pageable(const void *pointer) {
    return !is_device_address(address_of(pointer)) && !find_allocation(address_of(pointer), 1);
}

/* A copy to or from pageable memory has ended when the call returns. */
cudaError_t cudaMemcpy2DAsync(void *dst, size_t dpitch, const void *src, size_t spitch,
                              size_t width, size_t height, cudaMemcpyKind, cudaStream_t) {
    return status_of([&] {
        if (width > dpitch || width > spitch) {
            throw fault("a copy's rows are wider than their pitch");
        }
        auto find = [&](const void *pointer, size_t pitch) {
            return is_pageable(pointer) ? static_cast<char *>(const_cast<void *>(pointer))
                                        : reach<char>(pointer, (height - 1) * pitch + width);
        };
        enqueue([=, target = find(dst, dpitch), source = find(src, spitch)] {
            for (size_t row = 0; row < height; row++) {
                memmove(target + row * dpitch, source + row * spitch, width);
            }
        });
        if (is_pageable(dst) || is_pageable(src)) {
            forbid_in_capture("a copy of pageable memory");
            await_queue();
        }
    });
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    return cudaMemcpy2DAsync(dst, count, src, count, count, 1, kind, stream);
}

// ---- Streams, events and graphs

struct CUstream_st {};

struct CUevent_st {
    using time = std::chrono::steady_clock::time_point;
    uint64_t task_number = 0;
    std::shared_ptr<time> reached = std::make_shared<time>();
};

struct CUgraph_st {
    task work;
};

struct CUgraphExec_st : CUgraph_st {};

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *pStream, unsigned) {
    *pStream = new CUstream_st;
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    delete stream;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t) {
    return status_of([] {
        forbid_in_capture("waiting for the stream");
        await_queue();
    });
}

cudaError_t cudaDeviceSynchronize() {
    return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    *event = new CUevent_st;
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
    return status_of([&] {
        forbid_in_capture("an event that the host reads");
        enqueue([reached = event->reached] { *reached = std::chrono::steady_clock::now(); });
        event->task_number = tasks_queued();
    });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    return has_ended(event->task_number) ? cudaGetLastError() : cudaErrorNotReady;
}

cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
    if (!has_ended(start->task_number) || !has_ended(end->task_number)) {
        return cudaErrorNotReady;
    }
    *ms = std::chrono::duration<float, std::milli>(*end->reached - *start->reached).count();
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) {
    return status_of([] {
        forbid_in_capture("another capture");
        begin_capture();
    });
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t *pGraph) {
    if (!is_capturing()) {
        return cudaErrorIllegalState;
    }
    *pGraph = new CUgraph_st{end_capture()};
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *pGraphExec, cudaGraph_t graph,
                                 unsigned long long) {
    *pGraphExec = new CUgraphExec_st{*graph};
    return cudaSuccess;
}

cudaError_t cudaGraphUpload(cudaGraphExec_t, cudaStream_t) {
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t) {
    return status_of([&] { enqueue(graphExec->work); });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) {
    delete graphExec;
    return cudaSuccess;
}
