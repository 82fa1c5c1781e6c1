/* Launching kernels so that they overlap (programmatic dependent launch).
 *
 * A kernel may start while earlier ones still run. Until it has called await_predecessor() it may
 * read only what stays constant during a forward pass (weights, page tables and the step's staged
 * lists), and may write nothing. At least one block must make that call, since waiting is
 * transitive only through kernels that wait. */
#pragma once

#include <cuda_runtime.h>

#include "kernels/cuda/cuda_device.h"

/* Lets the next kernel's blocks take free places and start fetching. It orders no memory. */
__device__ inline void admit_successor() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* Returns when all earlier kernels have ended and their writes are visible. */
__device__ inline void await_predecessor() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

struct launch_shape {
    dim3 blocks;
    int threads;
    size_t shared_bytes = 0;
    int cluster_blocks = 1; /* more only on Hopper */
};

/* An empty grid launches nothing. */
template <typename... Parameters, typename... Arguments>
void launch(lks_device *device, const char *name, void (*kernel)(Parameters...), launch_shape shape,
            Arguments... arguments) {
    if (shape.blocks.x == 0 || shape.blocks.y == 0) {
        return;
    }
    if (shape.shared_bytes > 32 << 10) { /* 48 KiB need no asking, with the static share */
        lks_cuda_check(device,
                       cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                            (int)shape.shared_bytes),
                       name);
    }
    lks_cuda_device *cuda = lks_cuda(device);
    cudaLaunchAttribute attributes[2] = {};
    int count = 0;
    if (cuda->overlaps && !cuda->fence_next) {
        attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (shape.cluster_blocks > 1) {
        attributes[count].id = cudaLaunchAttributeClusterDimension;
        attributes[count++].val.clusterDim = {(unsigned)shape.cluster_blocks, 1, 1};
    }
    cudaLaunchConfig_t config = {};
    config.gridDim = shape.blocks;
    config.blockDim = shape.threads;
    config.dynamicSmemBytes = shape.shared_bytes;
    config.stream = cuda->stream;
    config.attrs = attributes;
    config.numAttrs = count;
    cuda->fence_next = false;
    lks_cuda_check(device, cudaLaunchKernelEx(&config, kernel, arguments...), name);
}

/* For after a kernel that writes what others take to be constant. */
inline void fence_next_launch(lks_device *device) {
    lks_cuda(device)->fence_next = true;
}

inline unsigned blocks_for(int64_t count, int per_block) {
    return (unsigned)lks_divide_up(count, per_block);
}
