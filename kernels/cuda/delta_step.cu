/* The gated delta rule, token by token: convolution, recurrence and gated norm in one kernel.
 *
 * A block takes jobs in turn: one value head of a span. Half of its warps run ahead, and put each
 * token's inputs in a ring, with the head's memory beside the first. The others hold that memory in
 * registers, so a span reads and writes it once. A warp has ROWS of its keys' rows, and a lane QUAD
 * of its columns. */
#include "kernels/cuda/delta.cuh"
#include "kernels/cuda/ring.cuh"

constexpr int WARPS = 8; /* in each half */
constexpr int THREADS = WARPS * WARP;
constexpr int ROWS = HEAD / WARPS;
constexpr int QUAD = HEAD / WARP;
static_assert(QUAD == 4, "a lane's columns are one float4");

struct alignas(16) quad {
    float at[QUAD];
};

/* A stage of the ring starts with this, and the memory follows. */
struct alignas(128) token_inputs {
    quad convolved[3][WARP]; /* query, key and value */
    quad gains[WARP];        /* the norm's weights times SiLU(z) */
    float decay, strength;
};

static __device__ token_inputs &inputs_in(uint32_t stage) {
    return *static_cast<token_inputs *>(__cvta_shared_to_generic(stage));
}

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
                                  int token, token_inputs &shared) {
    static_assert(3 * HEAD / 2 == (WARPS - 2) * WARP);
    const lks_delta_shape &shape = args.shape;
    const size_t row = span.row + token;
    const int thread = threadIdx.x % THREADS;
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

/* Among the warps that hold the memory. */
static __device__ void meet_holders() {
    asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory");
}

/* Takes the memory past one token, and returns the lane's columns of o. Both products are made
 * with the old memory, so that the warps trade only once: o = decay S^T q + (k . q) error. */
static __device__ quad recur(const lks_delta_shape &shape, quad (&memory)[ROWS],
                             const token_inputs &shared) {
    __shared__ quad by_queries[WARPS][WARP], by_keys[WARPS][WARP]; /* the warps' terms */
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
    meet_holders(); /* all have read the last token's terms */
    by_queries[warp][lane] = by_query;
    by_keys[warp][lane] = by_key;
    quad query = shared.convolved[0][lane];
    quad key = shared.convolved[1][lane];
    float query_scale = rsqrtf(shape.key_dim * (dot(query, query) + LKS_DELTA_LENGTH_EPSILON));
    float key_scale = rsqrtf(dot(key, key) + LKS_DELTA_LENGTH_EPSILON);
    meet_holders();

    quad error = {};
    quad read = {};
    add_scaled(error, shared.convolved[2][lane], strength);
#pragma unroll
    for (int other = 0; other < WARPS; other++) {
        add_scaled(error, by_keys[other][lane], -strength * decay * key_scale);
        add_scaled(read, by_queries[other][lane], decay * query_scale);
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

/* Calls run(span, head) for the block's jobs. */
template <typename Run>
static __device__ void for_each_job(const lks_delta_args &args, const lks_delta_span *spans,
                                    int count, Run run) {
    const int heads = args.shape.value_heads;
    lks_delta_span next = spans[blockIdx.x / heads];
    for (int job = blockIdx.x; job < count * heads; job += gridDim.x) {
        const lks_delta_span span = next;
        next = spans[min((int)(job + gridDim.x) / heads, count - 1)];
        if (span.tokens > 0) {
            run(span, job % heads);
        }
    }
}

template <bool BULK>
static __device__ void fetch_memory(const lks_delta_args &args, const float *memory,
                                    const stage_ring &ring) {
    const int bytes = (int)lks_delta_memory_bytes(&args.shape);
    const uint32_t target = ring.stage() + sizeof(token_inputs);
    if (!BULK) {
        for (int at = threadIdx.x % THREADS * 16; at < bytes; at += THREADS * 16) {
            copy_async(target + at, memory + at / sizeof(float), true);
        }
    } else if (threadIdx.x % THREADS == 0) {
        ring.landing().expect_bytes(bytes);
        copy_bulk(target, memory, bytes, ring.landing());
    }
}

template <bool BULK>
static __device__ void read_job(const lks_delta_args &args, const lks_delta_span &span, int head,
                                stage_ring &ring) {
    for (int token = 0; token < span.tokens; token++, ring.advance()) {
        token_inputs &inputs = inputs_in(ring.await_empty());
        if (token == 0 && span.source != LKS_NO_STATE) {
            fetch_memory<BULK>(args, memory_of(args, span.source, head), ring);
        }
        read_token(args, span, head, token, inputs);
        ring.publish_copies();
        ring.landing().arrive();
    }
}

static __device__ void hold_job(const lks_delta_args &args, const lks_delta_span &span, int head,
                                stage_ring &ring) {
    const int lane = threadIdx.x % WARP, first_row = threadIdx.x / WARP * ROWS;
    const int quads = args.shape.value_dim / QUAD, first = first_row * quads + lane;
    const int rows = lane < quads ? args.shape.key_dim - first_row : 0;
    const int known_rows = span.source == LKS_NO_STATE ? 0 : rows;
    const quad *arrived = reinterpret_cast<quad *>(&inputs_in(ring.await_full()) + 1) + first;
    quad memory[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        memory[row] = row < known_rows ? arrived[row * quads] : quad{};
    }
    for (int token = 0; token < span.tokens; token++) {
        const token_inputs &inputs = inputs_in(ring.await_full());
        quad read = recur(args.shape, memory, inputs);
        if (threadIdx.x < WARP) {
            write_output(args, span.row + token, head, read, inputs.gains[lane]);
        }
        ring.release(ring.take_place());
    }
    quad *target = reinterpret_cast<quad *>(memory_of(args, span.target, head)) + first;
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
        if (row < rows) {
            target[row * quads] = memory[row];
        }
    }
}

template <bool BULK>
static __global__ void __launch_bounds__(2 * THREADS, 1)
    delta_step(const __grid_constant__ lks_delta_args args, const lks_delta_span *spans, int count,
               const __grid_constant__ ring_shape shape) {
    admit_successor();
    const int heads = args.shape.value_heads;
    if (const lks_delta_span &first = spans[blockIdx.x / heads];
        first.tokens > 0 && first.source != LKS_NO_STATE) {
        prefetch_to_l2(lks_delta_record(&args, first.source, blockIdx.x % heads),
                       (int)lks_delta_record_bytes(&args.shape));
    }
    stage_ring ring(shape, 2 * THREADS, WARPS, alignof(token_inputs));
    await_predecessor();
    if (threadIdx.x < THREADS) {
        for_each_job(args, spans, count, [&](const lks_delta_span &span, int head) {
            hold_job(args, span, head, ring);
        });
    } else {
        for_each_job(args, spans, count, [&](const lks_delta_span &span, int head) {
            read_job<BULK>(args, span, head, ring);
        });
        finish_gathering();
    }
}

static void take_short_spans(lks_device *device, const lks_delta_args *args,
                             const lks_delta_wave &wave) {
    constexpr int OTHER_BYTES = 2 * THREADS * sizeof(quad) + 1024; /* of shared memory */
    const lks_cuda_device *cuda = lks_cuda(device);
    const int64_t jobs = (int64_t)wave.short_count * args->shape.value_heads;
    const int bytes = (int)lks_round_up(sizeof(token_inputs) + lks_delta_memory_bytes(&args->shape),
                                        alignof(token_inputs));
    const int most = (int)lks_min(MOST_RING_STAGES, (cuda->shared_bytes - OTHER_BYTES) / bytes);
    const ring_shape ring = {(int)lks_min(most, lks_divide_up(jobs, cuda->processors)), bytes};
    launch(
        device, "delta_step", cuda->hopper ? delta_step<true> : delta_step<false>,
        {lks_min(jobs, cuda->processors), 2 * THREADS, ring.stages * bytes + alignof(token_inputs)},
        *args, wave.spans, wave.short_count, ring);
}

void lks_cuda_delta_rule(lks_device *device, const lks_delta_args *args) {
    for (int index = 0; index < args->work->wave_count; index++) {
        take_short_spans(device, args, args->work->waves[index]);
        lks_cuda_delta_tiles(device, args, args->work->waves[index]);
    }
}
