/* Filling and packing quantised weights. */
#include "kernels/cuda/weight_formats.cuh"
#include "kernels/dummy_codes.h"

constexpr int THREADS = 256;

/* A block for each row. */
static __global__ void fill_codes(lks_fill_codes_args args) {
    await_predecessor();
    const lks_matrix &matrix = args.target;
    const lks_planes planes = lks_matrix_planes(&matrix);
    const size_t row = args.first_row + blockIdx.x;
    const int source = args.rows.first + blockIdx.x;
    auto *data = static_cast<uint8_t *>(matrix.data);

    int per_byte = 8 / lks_dtype_bits(matrix.dtype);
    for (int i = threadIdx.x; i * per_byte < args.columns.count; i += THREADS) {
        data[row * planes.code_stride + i] =
            lks_dummy_code(args.dummy, matrix.dtype, source, args.columns.first / per_byte + i);
    }
    uint8_t *entries = data + planes.groups_offset + row * planes.group_stride;
    for (int i = threadIdx.x; matrix.group && i * matrix.group < args.columns.count; i += THREADS) {
        uint32_t entry = lks_dummy_group(args.dummy, matrix.dtype, source,
                                         args.columns.first / matrix.group + i);
        if (matrix.dtype == LKS_MXFP4 || matrix.dtype == LKS_NVFP4) {
            entries[i] = (uint8_t)entry;
        } else {
            reinterpret_cast<uint32_t *>(entries)[i] = entry;
        }
    }
    if (threadIdx.x == 0 && planes.row_scales_offset < planes.bytes) {
        reinterpret_cast<float *>(data + planes.row_scales_offset)[row] =
            lks_dummy_row_scale(args.dummy, matrix.dtype, source);
    }
}

void lks_cuda_fill_codes(lks_device *device, const lks_fill_codes_args *args) {
    launch(device, "fill_codes", fill_codes, {args->rows.count, THREADS}, *args);
    fence_next_launch(device);
}

/* A thread for each chunk. As filled, byte t of word p is pair p of the word t that is wanted. */
template <typename Format>
static __global__ void interleave(uint4 *chunks, size_t count) {
    await_predecessor();
    size_t index = (size_t)blockIdx.x * THREADS + threadIdx.x;
    if (index >= count) {
        return;
    }
    uint4 filled = chunks[index];
    auto word = [&](int t) {
        uint32_t packed = 0;
#pragma unroll
        for (int p = 0; p < 4; p++) {
            uint32_t byte = word_of(filled, p) >> 8 * t;
            packed |= Format::place(byte & 15, p) | Format::place(byte >> 4 & 15, p) << 16;
        }
        return packed;
    };
    chunks[index] = {word(0), word(1), word(2), word(3)};
}

void lks_cuda_pack(lks_device *device, const lks_matrix *matrix) {
    if (lks_dtype_bits(matrix->dtype) != 4) {
        return; /* our kernels and cuBLASLt read the others as they are */
    }
    size_t count = lks_matrix_planes(matrix).groups_offset / sizeof(uint4);
    launch(device, "pack",
           matrix->dtype == LKS_INT4 ? interleave<int4_weights> : interleave<fp4_weights>,
           {blocks_for(count, THREADS), THREADS}, static_cast<uint4 *>(matrix->data), count);
    fence_next_launch(device);
}
