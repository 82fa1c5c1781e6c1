/* The gated delta rule, token by token: convolution, recurrence and gated norm in one kernel.
 *
 * A block holds one value head's memory in registers, so a span reads and writes it once. A warp
 * has ROWS of its keys' rows, and a lane QUAD of its columns. */
#include "kernels/cuda/delta.cuh"

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;
constexpr int ROWS = HEAD / WARPS;
constexpr int QUAD = HEAD / WARP;
static_assert(QUAD == 4, "a lane's columns are one float4");

struct alignas(16) quad {
    float at[QUAD];
};

struct exchange {
    quad convolved[3][WARP];                         /* query, key and value */
    quad by_query[WARPS][WARP], by_key[WARPS][WARP]; /* each warp's term of S^T q and S^T k */
};

static __device__ void convolve(const lks_delta_args &args, const lks_delta_span &span, int head,
                                int token, float *convolved) {
    const lks_delta_shape &shape = args.shape;
    for (int i = threadIdx.x; i < 3 * HEAD; i += THREADS) {
        int part = i / HEAD;
        int column = i % HEAD;
        float sum = 0;
        if (column < (part == 2 ? shape.value_dim : shape.key_dim)) {
            int index = part * shape.key_dim + column;
            span_channel channel(args, span, head, index);
            const lks_bf16 *taps =
                args.weights.convolution + lks_delta_channel(&shape, head, index) * shape.taps;
#pragma unroll 4
            for (int tap = 0; tap < shape.taps; tap++) {
                sum += lks_from_bf16(taps[tap]) *
                       lks_from_bf16(channel.at<lks_bf16>(token + tap - (shape.taps - 1)));
            }
        }
        convolved[i] = round_to_bf16(times_sigmoid(sum, sum));
    }
}

/* Over all the warp's columns. */
static __device__ float dot(quad a, quad b) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < QUAD; i++) {
        sum += a.at[i] * b.at[i];
    }
    return reduce_lanes(sum, plus());
}

static __device__ void add_scaled(quad &sum, quad term, float scale) {
#pragma unroll
    for (int i = 0; i < QUAD; i++) {
        sum.at[i] += term.at[i] * scale;
    }
}

static __device__ quad load_quad(const lks_bf16 *values, bool wanted) {
    uint2 pairs = wanted ? *reinterpret_cast<const uint2 *>(values) : uint2{};
    return {{low_of(pairs.x), high_of(pairs.x), low_of(pairs.y), high_of(pairs.y)}};
}

/* Takes the memory past one token, and returns the lane's columns of o. Both products are made
 * with the old memory, so that the warps meet only once: o = decay S^T q + (k . q) error. */
static __device__ quad recur(const lks_delta_shape &shape, quad (&memory)[ROWS], exchange &shared,
                             float decay, float strength) {
    const int warp = threadIdx.x / WARP;
    const int lane = threadIdx.x % WARP;
    const float *query_rows = shared.convolved[0][0].at + warp * ROWS;
    const float *key_rows = shared.convolved[1][0].at + warp * ROWS;
    quad by_query = {};
    quad by_key = {};
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        add_scaled(by_query, memory[row], query_rows[row]);
        add_scaled(by_key, memory[row], key_rows[row]);
    }
    shared.by_query[warp][lane] = by_query;
    shared.by_key[warp][lane] = by_key;
    quad query = shared.convolved[0][lane];
    quad key = shared.convolved[1][lane];
    float query_scale = rsqrtf(shape.key_dim * (dot(query, query) + LKS_DELTA_LENGTH_EPSILON));
    float key_scale = rsqrtf(dot(key, key) + LKS_DELTA_LENGTH_EPSILON);
    __syncthreads();

    quad error = {};
    quad read = {};
    add_scaled(error, shared.convolved[2][lane], strength);
#pragma unroll
    for (int other = 0; other < WARPS; other++) {
        add_scaled(error, shared.by_key[other][lane], -strength * decay * key_scale);
        add_scaled(read, shared.by_query[other][lane], decay * query_scale);
    }
    add_scaled(read, error, dot(query, key) * query_scale * key_scale);
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        quad updated = {};
        add_scaled(updated, memory[row], decay);
        add_scaled(updated, error, key_rows[row] * key_scale);
        memory[row] = updated;
    }
    return read;
}

/* One warp calls it. */
static __device__ void write_output(const lks_delta_args &args, size_t row, int head, quad read) {
    int column = threadIdx.x * QUAD;
    bool inside = column < args.shape.value_dim;
    quad z = load_quad(z_of(args, row, head) + column, inside);
    quad norm = load_quad(args.weights.norm + column, inside);
    float factor = rsqrtf(dot(read, read) / args.shape.value_dim + args.epsilon);
#pragma unroll
    for (int i = 0; i < QUAD; i++) {
        read.at[i] *= factor * norm.at[i] * times_sigmoid(z.at[i], z.at[i]);
    }
    if (inside) {
        *reinterpret_cast<uint2 *>(output_of(args, row, head) + column) = {
            pack_pair(read.at[0], read.at[1]), pack_pair(read.at[2], read.at[3])};
    }
}

/* The grid is (spans, value heads). */
static __global__ void __launch_bounds__(THREADS, 2)
    delta_step(lks_delta_args args, const lks_delta_span *spans) {
    admit_successor();
    __shared__ exchange shared;
    const lks_delta_span span = spans[blockIdx.x];
    const int head = blockIdx.y;
    const int width = args.shape.value_dim;
    const int first_row = threadIdx.x / WARP * ROWS;
    const int column = threadIdx.x % WARP * QUAD;
    const int rows = column < width ? args.shape.key_dim - first_row : 0;
    const float *source = span.tokens ? memory_of(args, span.source, head) : nullptr;
    constexpr int LINE = 128 / sizeof(float);
    for (int i = threadIdx.x * LINE; source && i < args.shape.key_dim * width;
         i += THREADS * LINE) {
        prefetch_to_l2(source + i);
    }
    await_predecessor();
    if (span.tokens == 0) {
        return;
    }

    quad memory[ROWS] = {};
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        if (source && row < rows) {
            memory[row] =
                *reinterpret_cast<const quad *>(source + (first_row + row) * width + column);
        }
    }
    for (int token = 0; token < span.tokens; token++) {
        size_t row = span.row + token;
        float decay = expf(lks_delta_log_decay(&args, row, head));
        float strength = lks_delta_strength(&args, row, head);
        convolve(args, span, head, token, shared.convolved[0][0].at);
        __syncthreads();
        quad read = recur(args.shape, memory, shared, decay, strength);
        __syncthreads(); /* all have read this token's values, and the source's inputs */
        if (threadIdx.x < WARP) {
            write_output(args, row, head, read);
        }
    }
    float *target = memory_of(args, span.target, head);
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        if (row < rows) {
            *reinterpret_cast<quad *>(target + (first_row + row) * width + column) = memory[row];
        }
    }
    keep_inputs(args, span, head);
}

void lks_cuda_delta_rule(lks_device *device, const lks_delta_args *args) {
    for (int index = 0; index < args->work->wave_count; index++) {
        const lks_delta_wave &wave = args->work->waves[index];
        dim3 blocks(wave.short_count, args->shape.value_heads);
        launch(device, "delta_step", delta_step, {blocks, THREADS}, *args, wave.spans);
        lks_cuda_delta_tiles(device, args, wave);
    }
}
