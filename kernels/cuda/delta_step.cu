/* The gated delta rule, token by token: convolution, recurrence and gated norm in one kernel.
 *
 * A block holds one value head's memory in registers, so a span reads and writes it once. A warp
 * has ROWS of its keys' rows, and a lane QUAD of its columns. */
#include "kernels/cuda/barrier.cuh"
#include "kernels/cuda/delta.cuh"

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;
constexpr int RESIDENT = 2; /* blocks on a multiprocessor */
constexpr int ROWS = HEAD / WARPS;
constexpr int QUAD = HEAD / WARP;
static_assert(QUAD == 4, "a lane's columns are one float4");

struct alignas(16) quad {
    float at[QUAD];
};

struct exchange {
    quad convolved[3][WARP]; /* query, key and value */
    quad gains[WARP];        /* the norm's weights times SiLU(z) */
    float decay, strength;
    quad by_query[WARPS][WARP], by_key[WARPS][WARP]; /* each warp's term of S^T q and S^T k */
};

/* A thread takes two neighbouring channels. The inputs of the span's last token, but for the
 * oldest, are what its target keeps. Nobody else reads those channels, so that may be the source.
 */
static __device__ float2 convolve(const lks_delta_args &args, const lks_delta_span &span, int head,
                                  int token, int index) {
    constexpr int TAPS = LKS_CUDA_MAX_DELTA_TAPS;
    const lks_delta_shape &shape = args.shape;
    const span_channel channel(args, span, head, index);
    const lks_bf16 *taps =
        args.weights.convolution + lks_delta_channel(&shape, head, index) * shape.taps;
    lks_bf16 weights[TAPS][2];
    uint32_t inputs[TAPS];
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++) {
        auto *input =
            reinterpret_cast<const uint32_t *>(channel.find(token + tap + 1 - shape.taps));
        weights[tap][0] = tap < shape.taps ? taps[tap] : 0;
        weights[tap][1] = tap < shape.taps ? taps[shape.taps + tap] : 0;
        inputs[tap] = tap < shape.taps && input ? *input : 0;
    }
    lks_bf16 *kept = kept_inputs(args, span.target, head) + index;
    float2 sums = {};
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++) {
        sums.x += lks_from_bf16(weights[tap][0]) * low_of(inputs[tap]);
        sums.y += lks_from_bf16(weights[tap][1]) * high_of(inputs[tap]);
        if (token == span.tokens - 1 && tap > 0 && tap < shape.taps) {
            *reinterpret_cast<uint32_t *>(kept + (tap - 1) * channel.kept_stride) = inputs[tap];
        }
    }
    return {round_to_bf16(times_sigmoid(sums.x, sums.x)),
            round_to_bf16(times_sigmoid(sums.y, sums.y))};
}

static __device__ quad load_quad(const lks_bf16 *values, bool wanted) {
    uint2 pairs = wanted ? *reinterpret_cast<const uint2 *>(values) : uint2{};
    return {{low_of(pairs.x), high_of(pairs.x), low_of(pairs.y), high_of(pairs.y)}};
}

/* All that a token brings. Beside the states' traffic a trip to memory takes microseconds, so the
 * warps divide this, and make one each. */
static __device__ void read_token(const lks_delta_args &args, const lks_delta_span &span, int head,
                                  int token, exchange &shared) {
    static_assert(3 * HEAD / 2 == (WARPS - 2) * WARP);
    const lks_delta_shape &shape = args.shape;
    const size_t row = span.row + token;
    int thread = threadIdx.x;
    asm volatile("" : "+r"(thread)); /* or what follows from it would hold registers all along */
    const int warp = thread / WARP, lane = thread % WARP;
    if (warp < WARPS - 2) {
        int part = 2 * thread / HEAD, column = 2 * thread % HEAD;
        bool inside = column < (part == 2 ? shape.value_dim : shape.key_dim);
        reinterpret_cast<float2 *>(shared.convolved)[thread] =
            inside ? convolve(args, span, head, token, part * shape.key_dim + column) : float2{};
    } else if (warp == WARPS - 2) {
        bool inside = lane * QUAD < shape.value_dim;
        quad z = load_quad(z_of(args, row, head) + lane * QUAD, inside);
        quad gains = load_quad(args.weights.norm + lane * QUAD, inside);
#pragma unroll
        for (int i = 0; i < QUAD; i++) {
            gains.at[i] *= times_sigmoid(z.at[i], z.at[i]);
        }
        shared.gains[lane] = gains;
    } else if (lane == 0) {
        float strength = lks_delta_strength(&args, row, head);
        shared.decay = expf(lks_delta_log_decay(&args, row, head));
        shared.strength = strength;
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

/* Takes the memory past one token, and returns the lane's columns of o. Both products are made
 * with the old memory, so that the warps meet only once: o = decay S^T q + (k . q) error. */
static __device__ quad recur(const lks_delta_shape &shape, quad (&memory)[ROWS], exchange &shared) {
    const float decay = shared.decay, strength = shared.strength;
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
static __device__ void write_output(const lks_delta_args &args, size_t row, int head, quad read,
                                    quad gains) {
    int column = threadIdx.x * QUAD;
    bool inside = column < args.shape.value_dim;
    float factor = rsqrtf(dot(read, read) / args.shape.value_dim + args.epsilon);
#pragma unroll
    for (int i = 0; i < QUAD; i++) {
        read.at[i] *= factor * gains.at[i];
    }
    if (inside) {
        *reinterpret_cast<uint2 *>(output_of(args, row, head) + column) = {
            pack_pair(read.at[0], read.at[1]), pack_pair(read.at[2], read.at[3])};
    }
}

/* One of a block's heads of a span. */
struct head_job {
    lks_delta_span span = {};
    int head;

    __device__ head_job(const lks_delta_args &args, const lks_delta_span *spans, int count, int job)
        : head(job % args.shape.value_heads) {
        if (job < count * args.shape.value_heads) {
            span = spans[job / args.shape.value_heads];
        }
    }

    /* Null if it has none to read. */
    __device__ const char *record(const lks_delta_args &args) const {
        return span.tokens ? reinterpret_cast<char *>(memory_of(args, span.source, head)) : nullptr;
    }
};

/* By the whole block. */
template <bool BULK>
static __device__ void fetch_memory(const lks_delta_args &args, const char *record, void *target,
                                    shared_barrier landed) {
    const int bytes = (int)lks_delta_memory_bytes(&args.shape);
    if (record && !BULK) {
        for (int at = 16 * threadIdx.x; at < bytes; at += 16 * THREADS) {
            copy_async(shared_address(target) + at, record + at, true);
        }
    } else if (record && threadIdx.x == 0) {
        landed.expect_bytes(bytes);
        copy_bulk(shared_address(target), record, bytes, landed);
    }
    if (record) {
        prefetch_to_l2(record + bytes, (int)lks_delta_record_bytes(&args.shape) - bytes);
    }
    landed.arrive_after_copies();
}

/* The first token has been read. */
static __device__ void take_tokens(const lks_delta_args &args, const lks_delta_span &span, int head,
                                   quad (&memory)[ROWS], exchange &shared) {
    for (int token = 0; token < span.tokens; token++) {
        if (token > 0) {
            read_token(args, span, head, token, shared);
            __syncthreads();
        }
        quad read = recur(args.shape, memory, shared);
        quad gains = shared.gains[threadIdx.x % WARP];
        __syncthreads(); /* all have read this token's values */
        if (threadIdx.x < WARP) {
            write_output(args, span.row + token, head, read, gains);
        }
    }
}

/* While a block works on one job, the next one's memory arrives in shared memory. */
template <bool BULK>
static __global__ void __launch_bounds__(THREADS, RESIDENT)
    delta_step(const __grid_constant__ lks_delta_args args, const lks_delta_span *spans,
               int count) {
    extern __shared__ quad arrived[];
    __shared__ exchange shared;
    __shared__ uint64_t barrier;
    admit_successor();
    const shared_barrier landed = {shared_address(&barrier)};
    if (threadIdx.x == 0) {
        landed.expect(THREADS);
        fence_async_path();
    }
    head_job next(args, spans, count, blockIdx.x);
    if (next.record(args)) {
        prefetch_to_l2(next.record(args), (int)lks_delta_record_bytes(&args.shape));
    }
    __syncthreads();
    await_predecessor();
    fetch_memory<BULK>(args, next.record(args), arrived, landed);

    const int lane = threadIdx.x % WARP, first_row = threadIdx.x / WARP * ROWS;
    const int quads = args.shape.value_dim / QUAD;
    const int rows = lane < quads ? args.shape.key_dim - first_row : 0;
    const int jobs = count * args.shape.value_heads;
    for (int job = blockIdx.x, parity = 0; job < jobs; job += gridDim.x, parity ^= 1) {
        const head_job now = next;
        next = head_job(args, spans, count, job + gridDim.x);
        if (now.span.tokens > 0) {
            read_token(args, now.span, now.head, 0, shared);
        }
        landed.await(parity);
        const int known_rows = now.record(args) ? rows : 0;
        quad memory[ROWS];
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            memory[row] = row < known_rows ? arrived[(first_row + row) * quads + lane] : quad{};
        }
        __syncthreads();
        if (job + gridDim.x < jobs) {
            fetch_memory<BULK>(args, next.record(args), arrived, landed);
        }
        if (now.span.tokens == 0) {
            continue;
        }
        take_tokens(args, now.span, now.head, memory, shared);
        auto *target = reinterpret_cast<quad *>(memory_of(args, now.span.target, now.head));
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            if (row < rows) {
                target[(first_row + row) * quads + lane] = memory[row];
            }
        }
    }
}

void lks_cuda_delta_rule(lks_device *device, const lks_delta_args *args) {
    const lks_cuda_device *cuda = lks_cuda(device);
    for (int index = 0; index < args->work->wave_count; index++) {
        const lks_delta_wave &wave = args->work->waves[index];
        int64_t jobs = (int64_t)wave.short_count * args->shape.value_heads;
        launch(device, "delta_step", cuda->hopper ? delta_step<true> : delta_step<false>,
               {lks_min(jobs, RESIDENT * cuda->processors), THREADS,
                lks_delta_memory_bytes(&args->shape)},
               *args, wave.spans, wave.short_count);
        lks_cuda_delta_tiles(device, args, wave);
    }
}
