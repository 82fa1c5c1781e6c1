/* The image encoder's ops that work on one row at a time. */
#include "kernels/cuda/gate.cuh"
#include "kernels/cuda/products.h"

constexpr int THREADS = 128;

/* A block for each patch. */
static __global__ void prepare_patches(const __grid_constant__ lks_prepare_patches_args args) {
    admit_successor();
    await_predecessor();
    const size_t patch = blockIdx.x;
    const lks_patch_place place = args.places[patch];
    for (int i = threadIdx.x; i < LKS_CHANNELS * args.area; i += THREADS) {
        int channel = i / args.area;
        float mean = args.mean[channel];
        float level = place.rows ? args.pixels[patch * LKS_CHANNELS * args.area + i] : mean;
        lks_bf16 value = lks_to_bf16((level - mean) / args.deviation[channel]);
        size_t plane = (patch * LKS_CHANNELS + channel) * args.frames;
        for (int frame = 0; frame < args.frames; frame++) {
            args.values[(plane + frame) * args.area + i % args.area] = value;
        }
    }
    lks_table_lines down = lks_table_lines_of(place.row, place.rows, args.table_side);
    lks_table_lines across = lks_table_lines_of(place.column, place.columns, args.table_side);
    for (int i = threadIdx.x; i < args.hidden; i += THREADS) {
        args.positions[patch * args.hidden + i] = lks_patch_position(&args, down, across, i);
    }
}

void lks_cuda_prepare_patches(lks_device *device, const lks_prepare_patches_args *args) {
    launch(device, "prepare_patches", prepare_patches, {args->patches, THREADS}, *args);
}

/* Adds the input to a lane's vectors of the residual, and returns the sum of their values. */
static __device__ float join_row(lks_bf16 *residual, const lks_bf16 *input, int first, int width) {
    float sum = 0;
#pragma unroll 4
    for (int i = first; i < width; i += WARP * VECTOR) {
        uint4 vector = load_vector(residual + i);
        if (input) {
            floats x = unpack(vector);
            accumulate(x, load_vector(input + i));
            vector = pack(x);
            store_vector(residual + i, vector);
        }
#pragma unroll
        for (float value : unpack(vector).at) {
            sum += value;
        }
    }
    return sum;
}

/* A warp for each row. A lane reads back only what it wrote, which is then in the cache. */
static __global__ void layer_norm(lks_layer_norm_args args) {
    admit_successor();
    await_predecessor();
    const size_t row = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP;
    if (row >= args.rows) {
        return;
    }
    const int width = args.width;
    const int first = threadIdx.x % WARP * VECTOR;
    lks_bf16 *residual = args.residual + row * width;
    float sum = join_row(residual, args.input ? args.input + row * width : nullptr, first, width);
    const float mean = reduce_lanes(sum, plus()) / width;
    float squares = 0;
    for (int i = first; i < width; i += WARP * VECTOR) {
#pragma unroll
        for (float value : unpack(load_vector(residual + i)).at) {
            squares += (value - mean) * (value - mean);
        }
    }
    const float inverse = rsqrtf(reduce_lanes(squares, plus()) / width + args.epsilon);
    for (int i = first; i < width; i += WARP * VECTOR) {
        floats x = unpack(load_vector(residual + i));
        floats weight = unpack(load_vector(args.weight + i));
        floats bias = unpack(load_vector(args.bias + i));
#pragma unroll
        for (int j = 0; j < VECTOR; j++) {
            x.at[j] = (x.at[j] - mean) * inverse * weight.at[j] + bias.at[j];
        }
        store_vector(args.output + row * width + i, pack(x));
    }
}

void lks_cuda_layer_norm(lks_device *device, const lks_layer_norm_args *args) {
    launch(device, "layer_norm", layer_norm, {blocks_for(args->rows, THREADS / WARP), THREADS},
           *args);
}

/* A block for each row. */
static __global__ void gelu(lks_linear_gelu_args args) {
    admit_successor();
    await_predecessor();
    lks_bf16 *row = args.output + (size_t)blockIdx.x * args.weight.rows;
    for (int i = threadIdx.x * VECTOR; i < args.weight.rows; i += THREADS * VECTOR) {
        floats x = unpack(load_vector(row + i));
#pragma unroll
        for (float &value : x.at) {
            value = apply_gate(args.exact ? LKS_GATE_GELU : LKS_GATE_GELU_TANH, value, 1);
        }
        store_vector(row + i, pack(x));
    }
}

void lks_cuda_gelu(lks_device *device, const lks_linear_gelu_args *args) {
    launch(device, "gelu", gelu, {args->tokens, THREADS}, *args);
}

/* A block for each patch. A thread takes four values at a time from each half of a head. */
static __global__ void rotate_patches(const __grid_constant__ lks_rotate_patches_args args) {
    constexpr int QUAD = 4;
    admit_successor();
    __shared__ float2 turns[LKS_CUDA_MAX_IMAGE_HEAD_DIM / 2];
    const int half = args.shape.head_dim / 2;
    const int quads = half / QUAD;
    if (threadIdx.x < half) {
        float2 &turn = turns[threadIdx.x];
        sincosf(lks_patch_angle(&args, args.places[blockIdx.x], threadIdx.x), &turn.y, &turn.x);
    }
    __syncthreads();
    await_predecessor();
    uint2 *heads =
        reinterpret_cast<uint2 *>(args.qkv) + (size_t)blockIdx.x * 3 * args.shape.heads * 2 * quads;
    for (int i = threadIdx.x; i < 2 * args.shape.heads * quads; i += THREADS) {
        uint2 &first = heads[i / quads * 2 * quads + i % quads];
        uint2 &second = (&first)[quads];
        floats values = unpack({first.x, first.y, second.x, second.y});
#pragma unroll
        for (int j = 0; j < QUAD; j++) {
            float2 turn = turns[i % quads * QUAD + j];
            float x = values.at[j];
            float y = values.at[QUAD + j];
            values.at[j] = x * turn.x - y * turn.y;
            values.at[QUAD + j] = y * turn.x + x * turn.y;
        }
        uint4 halves = pack(values);
        first = {halves.x, halves.y};
        second = {halves.z, halves.w};
    }
}

void lks_cuda_rotate_patches(lks_device *device, const lks_rotate_patches_args *args) {
    static_assert(LKS_CUDA_MAX_IMAGE_HEAD_DIM / 2 <= THREADS, "a thread finds each angle");
    launch(device, "rotate_patches", rotate_patches, {args->patches, THREADS}, *args);
}

/* A block for each move. */
static __global__ void move_rows(lks_move_rows_args args) {
    admit_successor();
    await_predecessor();
    const lks_row_move move = args.moves[blockIdx.x];
    const lks_bf16 *source = args.source + (size_t)move.source * args.width;
    lks_bf16 *target = args.target + (size_t)move.target * args.width;
    for (int i = threadIdx.x * VECTOR; i < args.width; i += THREADS * VECTOR) {
        uint4 vector = load_vector(source + i);
        if (args.adds) {
            floats sum = unpack(vector);
            accumulate(sum, load_vector(target + i));
            vector = pack(sum);
        }
        store_vector(target + i, vector);
    }
}

void lks_cuda_move_rows(lks_device *device, const lks_move_rows_args *args) {
    launch(device, "move_rows", move_rows, {args->count, THREADS}, *args);
}
