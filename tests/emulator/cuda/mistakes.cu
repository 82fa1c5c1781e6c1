/* Kernels with one mistake each, to show that the emulator finds it.
 *
 *     mistakes NAME right|wrong
 *
 * Each fills 64 floats with ones when it is right. Prints their sum, or exits with 1 on a fault. */
#include <cstdio>
#include <cstring>

#include "kernels/cuda/primitives.cuh"

constexpr int THREADS = 64;

static __global__ void ones(float *output) {
    admit_successor();
    output[threadIdx.x] = 1;
}

static __global__ void bounds(const float *input, float *output, bool wrong) {
    await_predecessor();
    output[threadIdx.x] = input[threadIdx.x + wrong];
}

static __global__ void alignment(const float *input, float *output, bool wrong) {
    await_predecessor();
    output[threadIdx.x] = __uint_as_float(stream_vector(input + wrong, true).x);
}

static __global__ void barrier(const float *input, float *output, bool wrong) {
    __shared__ float values[THREADS];
    await_predecessor();
    values[threadIdx.x] = input[threadIdx.x];
    if (!wrong) {
        __syncthreads();
    }
    output[threadIdx.x] = values[THREADS - 1 - threadIdx.x];
}

static __global__ void copy(const float *input, float *output, bool wrong) {
    __shared__ float values[THREADS];
    await_predecessor();
    copy_words_async(shared_address(values + threadIdx.x), input + threadIdx.x);
    commit_copies();
    wrong ? await_copies<1>() : await_copies<0>();
    output[threadIdx.x] = values[threadIdx.x];
}

static __global__ void overlap(const float *input, float *output, bool wrong) {
    if (!wrong) {
        await_predecessor();
    }
    float value = *static_cast<const volatile float *>(input + threadIdx.x);
    await_predecessor();
    output[threadIdx.x] = value;
}

static __global__ void deadlock(const float *input, float *output, bool wrong) {
    await_predecessor();
    asm volatile("bar.sync %0, 64;" ::"r"(wrong ? threadIdx.x / WARP : 0));
    output[threadIdx.x] = input[threadIdx.x];
}

int main(int argc, char **argv) {
    const struct {
        const char *name;
        void (*kernel)(const float *, float *, bool);
    } mistakes[] = {{"bounds", bounds}, {"alignment", alignment}, {"barrier", barrier},
                    {"copy", copy},     {"overlap", overlap},     {"deadlock", deadlock}};
    float *input = nullptr;
    float *output = nullptr;
    float result[THREADS] = {};
    cudaMalloc(&input, sizeof result);
    cudaMalloc(&output, sizeof result);

    cudaLaunchAttribute overlapping = {cudaLaunchAttributeProgrammaticStreamSerialization};
    overlapping.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {1, THREADS};
    cudaLaunchKernelEx(&config, ones, input);
    config.attrs = &overlapping;
    config.numAttrs = 1;
    for (const auto &mistake : mistakes) {
        if (argc == 3 && strcmp(argv[1], mistake.name) == 0) {
            cudaLaunchKernelEx(&config, mistake.kernel, input, output,
                               strcmp(argv[2], "wrong") == 0);
        }
    }
    if (cudaMemcpyAsync(result, output, sizeof result, cudaMemcpyDefault) != cudaSuccess) {
        return 1;
    }
    float sum = 0;
    for (float value : result) {
        sum += value;
    }
    printf("%g\n", sum);
    return 0;
}
