/* A solution for the definitions silu_and_mul_i*: output = silu(input[:, :width]) * input[:,
 * width:]. It takes its output as an argument, and only launches on the stream that it is given, so
 * it can be captured in a graph. */
#include <cuda_bf16.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

constexpr int THREADS = 256;

/* A thread for each two values; the grid is (tokens, columns). */
static __global__ void silu_and_mul(const __nv_bfloat162 *input, __nv_bfloat162 *output,
                                    int pairs) {
    int column = blockIdx.y * THREADS + threadIdx.x;
    size_t row = (size_t)blockIdx.x * pairs;
    if (column < pairs) {
        float2 gate = __bfloat1622float2(input[2 * row + column]);
        float2 up = __bfloat1622float2(input[2 * row + pairs + column]);
        output[row + column] = __floats2bfloat162_rn(gate.x / (1 + __expf(-gate.x)) * up.x,
                                                     gate.y / (1 + __expf(-gate.y)) * up.y);
    }
}

static void run(tvm::ffi::TensorView input, tvm::ffi::TensorView output) {
    int pairs = (int)output.size(1) / 2;
    DLDevice device = input.device();
    auto stream = (cudaStream_t)TVMFFIEnvGetStream(device.device_type, device.device_id);
    dim3 blocks(output.size(0), (pairs + THREADS - 1) / THREADS);
    silu_and_mul<<<blocks, THREADS, 0, stream>>>(static_cast<__nv_bfloat162 *>(input.data_ptr()),
                                                 static_cast<__nv_bfloat162 *>(output.data_ptr()),
                                                 pairs);
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, run);
