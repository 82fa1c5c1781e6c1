#include "kernels/cuda/cuda_device.h"

#include <stdio.h>

#include "base/log.h"
#include "base/memory.h"
#include "kernels/cuda/blas.h"
#include "kernels/cuda/image_attention.h"
#include "kernels/cuda/tensor_map.h"

bool lks_cuda_fail(lks_device *device, const char *what, const char *cause) {
    lks_cuda_device *cuda = lks_cuda(device);
    if (!cuda->failed) {
        lks_error_set(&cuda->failure, "the GPU failed in %s: %s", what, cause);
    }
    cuda->failed = true;
    return false;
}

bool lks_cuda_check(lks_device *device, cudaError_t status, const char *what) {
    return status == cudaSuccess || lks_cuda_fail(device, what, cudaGetErrorString(status));
}

static bool healthy(lks_device *device, lks_error *error) {
    return !lks_cuda(device)->failed || LKS_FAIL(error, "%s", lks_cuda(device)->failure.message);
}

static bool finish(lks_device *device, lks_error *error) {
    lks_cuda_check(device, cudaStreamSynchronize(lks_cuda(device)->stream), "queued work");
    return healthy(device, error);
}

static void zero(lks_device *device, void *target, size_t bytes) {
    lks_cuda_check(device, cudaMemsetAsync(target, 0, bytes, lks_cuda(device)->stream), "a memset");
}

static void copy(lks_device *device, const lks_copy_args *args) {
    cudaStream_t stream = lks_cuda(device)->stream;
    bool dense = args->target_stride == args->bytes && args->source_stride == args->bytes;
    if (args->bytes == 0 || args->rows == 0) {
        return;
    }
    if (!dense && args->rows > 1 && (args->target_stride | args->source_stride) > INT32_MAX) {
        for (size_t row = 0; row < args->rows; row++) { /* too far apart for a pitched copy */
            lks_device_copy(device, (char *)args->target + row * args->target_stride,
                            (const char *)args->source + row * args->source_stride, args->bytes);
        }
        return;
    }
    cudaError_t status = dense || args->rows == 1
                             ? cudaMemcpyAsync(args->target, args->source, args->bytes * args->rows,
                                               cudaMemcpyDefault, stream)
                             : cudaMemcpy2DAsync(args->target, args->target_stride, args->source,
                                                 args->source_stride, args->bytes, args->rows,
                                                 cudaMemcpyDefault, stream);
    lks_cuda_check(device, status, "a copy");
}

static bool allocated(cudaError_t status, size_t bytes, const char *where, lks_error *error) {
    cudaGetLastError(); /* the caller hears of it; it is no fault of the queue */
    return status == cudaSuccess ||
           LKS_FAIL(error, "cannot allocate %s %s: %s", lks_bytes((int64_t)bytes).text, where,
                    cudaGetErrorString(status));
}

static void *allocate(lks_device *device, size_t bytes, lks_error *error) {
    void *memory = NULL;
    if (!allocated(cudaMalloc(&memory, bytes ? bytes : 1), bytes, "on the GPU", error)) {
        return NULL;
    }
    zero(device, memory, bytes);
    return memory;
}

static void release(lks_device *device, void *memory) {
    lks_cuda_check(device, cudaFree(memory), "releasing memory");
}

static void *allocate_staging(lks_device *device, size_t bytes, lks_error *error) {
    (void)device;
    void *memory = NULL;
    cudaError_t status = cudaHostAlloc(&memory, bytes ? bytes : 1, cudaHostAllocMapped);
    return allocated(status, bytes, "of pinned host memory", error) ? memset(memory, 0, bytes)
                                                                    : NULL;
}

static void release_staging(lks_device *device, void *memory) {
    lks_cuda_check(device, cudaFreeHost(memory), "releasing pinned memory");
}

static lks_device_memory memory_of(lks_device *device) {
    lks_device_memory memory = {0};
    lks_cuda_check(device, cudaMemGetInfo(&memory.free, &memory.total), "measuring memory");
    return memory;
}

static lks_marker *create_marker(lks_device *device) {
    cudaEvent_t event = NULL;
    lks_cuda_check(device, cudaEventCreate(&event), "creating an event");
    return (lks_marker *)event;
}

static void destroy_marker(lks_device *device, lks_marker *marker) {
    lks_cuda_check(device, cudaEventDestroy((cudaEvent_t)marker), "destroying an event");
}

static void mark(lks_device *device, lks_marker *marker) {
    lks_cuda_check(device, cudaEventRecord((cudaEvent_t)marker, lks_cuda(device)->stream),
                   "recording an event");
}

static bool reached(lks_device *device, lks_marker *marker) {
    cudaError_t status = cudaEventQuery((cudaEvent_t)marker);
    if (status == cudaErrorNotReady) {
        return lks_cuda(device)->failed;
    }
    lks_cuda_check(device, status, "queued work");
    return true;
}

static double seconds_between(lks_device *device, lks_marker *start, lks_marker *end) {
    float milliseconds = 0;
    lks_cuda_check(device,
                   cudaEventElapsedTime(&milliseconds, (cudaEvent_t)start, (cudaEvent_t)end),
                   "timing");
    return milliseconds * 1e-3;
}

static void begin_graph(lks_device *device) {
    /* Relaxed, since libraries make calls of their own that a stricter mode forbids. */
    lks_cuda_check(device,
                   cudaStreamBeginCapture(lks_cuda(device)->stream, cudaStreamCaptureModeRelaxed),
                   "starting a capture");
}

static lks_graph *end_graph(lks_device *device, lks_error *error) {
    cudaStream_t stream = lks_cuda(device)->stream;
    cudaGraph_t graph = NULL;
    cudaGraphExec_t executable = NULL;
    if (lks_cuda_check(device, cudaStreamEndCapture(stream, &graph), "a capture")) {
        if (lks_cuda_check(device, cudaGraphInstantiate(&executable, graph, 0), "making a graph")) {
            /* Otherwise its first replay would allocate. */
            lks_cuda_check(device, cudaGraphUpload(executable, stream), "uploading a graph");
        }
        cudaGraphDestroy(graph);
    }
    return healthy(device, error) ? (lks_graph *)executable : NULL;
}

static void replay(lks_device *device, lks_graph *graph) {
    lks_cuda_check(device, cudaGraphLaunch((cudaGraphExec_t)graph, lks_cuda(device)->stream),
                   "replaying a graph");
}

static void destroy_graph(lks_device *device, lks_graph *graph) {
    if (graph) {
        lks_cuda_check(device, cudaGraphExecDestroy((cudaGraphExec_t)graph), "destroying a graph");
    }
}

static void *lend_queue(lks_device *device, int *ordinal) {
    lks_cuda_check(device, cudaGetDevice(ordinal), "asking for the device");
    return lks_cuda(device)->stream;
}

static bool recover(lks_device *device, lks_error *error) {
    cudaGetLastError();
    lks_cuda(device)->failed = false;
    lks_cuda_check(device, cudaDeviceSynchronize(), "queued work");
    return healthy(device, error);
}

static void close_device(lks_device *device) {
    lks_cuda_device *cuda = lks_cuda(device);
    lks_cudnn_close(cuda->cudnn);
    lks_blas_close(cuda->blas);
    if (cuda->stream) {
        cudaStreamDestroy(cuda->stream);
    }
    free(cuda);
}

static const lks_runtime runtime = {
    .close = close_device,
    .allocate = allocate,
    .release = release,
    .allocate_staging = allocate_staging,
    .release_staging = release_staging,
    .memory = memory_of,
    .copy = copy,
    .zero = zero,
    .read_through = lks_cuda_read_through,
    .finish = finish,
    .create_marker = create_marker,
    .destroy_marker = destroy_marker,
    .mark = mark,
    .reached = reached,
    .healthy = healthy,
    .seconds_between = seconds_between,
    .begin_graph = begin_graph,
    .end_graph = end_graph,
    .replay = replay,
    .destroy_graph = destroy_graph,
    .lend_queue = lend_queue,
    .recover = recover,
};

int lks_cuda_count(lks_error *why_none) {
    int count = 0;
    int driver = 0;
    cudaError_t status = cudaGetDeviceCount(&count);
    cudaDriverGetVersion(&driver);
    if (status == cudaSuccess && count > 0) {
        return count;
    }
    if (driver == 0) {
        lks_error_set(why_none, "there is no NVIDIA driver");
    } else if (status == cudaErrorInsufficientDriver) {
        lks_error_set(why_none, "the driver is for CUDA %d.%d but this build needs CUDA %d",
                      driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    } else {
        lks_error_set(why_none, "%s", cudaGetErrorString(status));
    }
    return 0;
}

static bool start(lks_cuda_device *cuda, int ordinal, bool portable, lks_error *error) {
    lks_device *device = &cuda->base;
    struct cudaDeviceProp card;
    if (!lks_cuda_check(device, cudaSetDevice(ordinal), "starting") ||
        !lks_cuda_check(device, cudaGetDeviceProperties(&card, ordinal), "starting") ||
        !lks_cuda_check(device, cudaStreamCreateWithFlags(&cuda->stream, cudaStreamNonBlocking),
                        "starting")) {
        return healthy(device, error);
    }
    if (card.major < 8) {
        return LKS_FAIL(error, "%s has no BF16 tensor cores; --device cpu runs without it",
                        card.name);
    }
    snprintf(device->name, sizeof device->name, "%s", card.name);
    snprintf(device->instructions, sizeof device->instructions, "sm_%d%d", card.major, card.minor);
    memcpy(device->address, &card.uuid, sizeof card.uuid);
    snprintf(device->sysfs_folder, sizeof device->sysfs_folder,
             "/sys/bus/pci/devices/%04x:%02x:%02x.0", card.pciDomainID, card.pciBusID,
             card.pciDeviceID);
    device->attention_parallelism = lks_cuda_attention_parallelism(card.multiProcessorCount);
    cuda->processors = card.multiProcessorCount;
    cuda->shared_bytes = (int)card.sharedMemPerBlockOptin;
    cuda->portable = portable;
    cuda->hopper = card.major == 9 && !portable;
    device->multiplies_fp8 = cuda->hopper;
    /* Other new cards run code compiled from sm_80's, which has no instruction to wait with. */
    cuda->overlaps = (card.major == 9 || card.major == 10) && !portable;
    cuda->blas = lks_blas_open(device, error);
    return cuda->blas && lks_tensor_maps_open(device, error);
}

lks_device *lks_cuda_open(int ordinal, bool portable, lks_error *error) {
    lks_cuda_device *cuda = LKS_NEW(lks_cuda_device, 1);
    cuda->base = (lks_device){.ops = lks_cuda_ops(), .runtime = &runtime, .kind = LKS_DEVICE_CUDA};
    if (!start(cuda, ordinal, portable, error)) {
        close_device(&cuda->base);
        return NULL;
    }
    return &cuda->base;
}
