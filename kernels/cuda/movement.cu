/* The ops that only move or make values. */
#include "kernels/cuda/primitives.cuh"

constexpr int THREADS = 256;

/* A block copies `vectors` of 16 bytes, or writes zeros if there is no source. */
static __device__ void copy_row(void *target, const void *source, size_t vectors) {
    for (size_t i = threadIdx.x; i < vectors; i += THREADS) {
        static_cast<uint4 *>(target)[i] = source ? static_cast<const uint4 *>(source)[i] : uint4{};
    }
}

static __global__ void embed(lks_embed_args args) {
    admit_successor();
    await_predecessor();
    int token = args.tokens[blockIdx.x];
    if (token == LKS_NO_TOKEN) {
        token = args.last_tokens[args.slots[blockIdx.x]];
    }
    int row = token - args.first_token;
    size_t width = args.table.columns;
    const auto *table = static_cast<const lks_bf16 *>(args.table.data);
    copy_row(args.output + blockIdx.x * width,
             row >= 0 && row < args.table.rows ? table + row * width : nullptr, width / VECTOR);
}

void lks_cuda_embed(lks_device *device, const lks_embed_args *args) {
    launch(device, "embed", embed, {args->count, THREADS}, *args);
}

static __global__ void gather(lks_gather_args args) {
    admit_successor();
    await_predecessor();
    size_t width = args.width;
    copy_row(args.output + blockIdx.x * width, args.input + args.rows[blockIdx.x] * width,
             width / VECTOR);
}

void lks_cuda_gather(lks_device *device, const lks_gather_args *args) {
    launch(device, "gather", gather, {args->count, THREADS}, *args);
}

/* The grid is (copies, layers). */
static __global__ void copy_pages(lks_copy_pages_args args) {
    await_predecessor();
    char *layer = static_cast<char *>(args.pages) + blockIdx.y * args.layer_bytes;
    lks_page_copy copy = args.copies[blockIdx.x];
    copy_row(layer + copy.target * args.page_bytes, layer + copy.source * args.page_bytes,
             args.page_bytes / sizeof(uint4));
}

void lks_cuda_copy_pages(lks_device *device, const lks_copy_pages_args *args) {
    launch(device, "copy_pages", copy_pages, {dim3(args->count, args->layers), THREADS}, *args);
}

static __global__ void scatter(lks_scatter_args args) {
    await_predecessor();
    int i = blockIdx.x * THREADS + threadIdx.x;
    if (i >= args.count) {
        return;
    }
    lks_patch patch = args.patches[i];
    if (args.element_bytes == 2) {
        static_cast<uint16_t *>(args.target)[patch.index] = (uint16_t)patch.value;
    } else {
        static_cast<uint32_t *>(args.target)[patch.index] = patch.value;
    }
}

void lks_cuda_scatter(lks_device *device, const lks_scatter_args *args) {
    launch(device, "scatter", scatter, {blocks_for(args->count, THREADS), THREADS}, *args);
    fence_next_launch(device);
}

/* A block for each row. */
static __global__ void fill_dummy(lks_fill_dummy_args args) {
    await_predecessor();
    lks_bf16 *target = args.target + (size_t)blockIdx.x * args.target_stride;
    uint64_t first = args.first_index + blockIdx.x * args.index_stride;
    for (int column = threadIdx.x; column < args.columns; column += THREADS) {
        target[column] = lks_dummy_value(args.dummy, first + column);
    }
}

void lks_cuda_fill_dummy(lks_device *device, const lks_fill_dummy_args *args) {
    launch(device, "fill_dummy", fill_dummy, {args->rows, THREADS}, *args);
    fence_next_launch(device);
}

constexpr int READS = 8; /* in flight for each thread */

static __global__ void read_through(const uint4 *source, size_t vectors) {
    admit_successor();
    uint32_t bits = 0;
    uint4 loaded[READS];
#pragma unroll
    for (int i = 0; i < READS; i++) {
        size_t index = ((size_t)blockIdx.x * READS + i) * THREADS + threadIdx.x;
        loaded[i] = stream_vector(source + index, index < vectors);
    }
#pragma unroll
    for (uint4 vector : loaded) {
        bits ^= vector.x ^ vector.y ^ vector.z ^ vector.w;
    }
    if (bits == 0x9E3779B9) { /* a use that the assembler cannot see through, to keep the loads */
        __nanosleep(1);
    }
    await_predecessor();
}

void lks_cuda_read_through(lks_device *device, const void *source, size_t bytes) {
    size_t vectors = bytes / sizeof(uint4);
    launch(device, "read_through", read_through, {blocks_for(vectors, READS * THREADS), THREADS},
           static_cast<const uint4 *>(source), vectors);
}
