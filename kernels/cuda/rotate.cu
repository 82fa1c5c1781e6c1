#include "kernels/cuda/pages.cuh"

constexpr int QUAD = 4; /* values that a lane takes from each half of a head */

/* Where in a head the two members of a pair are. What does not turn is paired up in the same way,
 * after what does. */
static __device__ int2 members_of(const lks_rotate_args &args, int pair) {
    int turning = lks_rotary_pairs(&args);
    return pair < turning ? int2{pair, turning + pair}
                          : int2{turning + pair, args.shape.head_dim / 2 + pair};
}

static __device__ floats load_halves(const lks_bf16 *head, int2 members) {
    uint2 first = *reinterpret_cast<const uint2 *>(head + members.x);
    uint2 second = *reinterpret_cast<const uint2 *>(head + members.y);
    return unpack({first.x, first.y, second.x, second.y});
}

/* The whole warp calls it. Heads count from the first key head, as a page's blocks do. */
template <typename Format>
static __device__ void store_in_cache(const lks_rotate_args &args, char *block, int head, int first,
                                      int2 members, uint4 halves, bool wanted) {
    int head_dim = args.shape.head_dim;
    float scale = head < args.shape.kv_heads ? args.cache.key_scale : args.cache.value_scale;
    Format::store(block, head_dim, first + members.x, {halves.x, halves.y}, scale, wanted);
    Format::store(block, head_dim, first + members.y, {halves.z, halves.w}, scale, wanted);
}

/* The whole warp calls it. */
template <int RUNS>
static __device__ float inverse_rms(const floats (&runs)[RUNS], int lanes,
                                    const lks_rotate_args &args) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < RUNS * VECTOR; i++) {
        squares += runs[i / VECTOR].at[i % VECTOR] * runs[i / VECTOR].at[i % VECTOR];
    }
    return rsqrtf(reduce_lanes(squares, plus(), 1, lanes) / args.shape.head_dim + args.epsilon);
}

/* Norms a lane's values of a head by `factor`, and turns them, as that kind of head wants. */
static __device__ void transform(const lks_rotate_args &args, int head, int column, float factor,
                                 const float2 *turns, floats &values) {
    if (head >= args.shape.heads + args.shape.kv_heads) {
#pragma unroll
        for (float &value : values.at) {
            value *= args.norms_values ? factor : 1;
        }
        return;
    }
    if (args.query_norm) {
        const lks_bf16 *norm = head < args.shape.heads ? args.query_norm : args.key_norm;
        floats weight = load_halves(norm, members_of(args, column));
#pragma unroll
        for (int i = 0; i < VECTOR; i++) {
            values.at[i] *= factor * (weight.at[i] + args.norm_offset);
        }
    }
#pragma unroll
    for (int i = 0; i < QUAD && column < lks_rotary_pairs(&args); i++) {
        float2 turn = turns[column + i];
        float x = values.at[i];
        float y = values.at[QUAD + i];
        values.at[i] = x * turn.x - y * turn.y;
        values.at[QUAD + i] = y * turn.x + x * turn.y;
    }
}

/* The grid is (tokens, shares of the heads). A head has `lanes` lanes, which take it in RUNS runs.
 */
template <typename Format, int RUNS>
static __global__ void __launch_bounds__(1024) rotate(lks_rotate_args args, int lanes) {
    admit_successor();
    __shared__ float2 turns[LKS_CUDA_MAX_HEAD_DIM / 2];
    const int head_dim = args.shape.head_dim;
    const int half = head_dim / 2;
    const int position = args.positions[blockIdx.x];
    const sequence_pages cache(args.cache, args.shape, args.slots[blockIdx.x]);
    const int page = cache.table[position / LKS_PAGE_TOKENS];
    for (int i = threadIdx.x; i < lks_rotary_pairs(&args); i += blockDim.x) {
        float sine;
        float cosine;
        sincosf(lks_rotary_angle(&args, blockIdx.x, i), &sine, &cosine);
        turns[i] = {cosine * args.magnitude, sine * args.magnitude};
    }
    if (args.query_norm && threadIdx.x * 16 < head_dim) {
        prefetch_to_l2(args.query_norm + threadIdx.x * 16);
        prefetch_to_l2(args.key_norm + threadIdx.x * 16);
    }
    __syncthreads();
    await_predecessor();

    const int all_heads = lks_row_heads(args.shape, args.queries_only);
    auto column_of = [&](int run) { return (int)(run * lanes + threadIdx.x % lanes) * QUAD; };
    const int at_once = blockDim.x / lanes;
    for (int first = blockIdx.y * at_once; first < all_heads; first += gridDim.y * at_once) {
        int head = first + threadIdx.x / lanes;
        bool is_query = head < args.shape.heads;
        lks_bf16 *source = args.qkv + ((size_t)blockIdx.x * all_heads + head) * head_dim;
        floats values[RUNS];
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            bool active = head < all_heads && column_of(run) < half;
            values[run] = active ? load_halves(source, members_of(args, column_of(run))) : floats{};
        }
        float factor = args.query_norm || args.norms_values ? inverse_rms(values, lanes, args) : 1;
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            int column = column_of(run);
            bool active = head < all_heads && column < half;
            if (active) {
                transform(args, head, column, factor, turns, values[run]);
            }
            int2 members = members_of(args, column);
            uint4 halves = pack(values[run]);
            if (active && is_query) {
                *reinterpret_cast<uint2 *>(source + members.x) = {halves.x, halves.y};
                *reinterpret_cast<uint2 *>(source + members.y) = {halves.z, halves.w};
            }
            int cached = head - args.shape.heads;
            store_in_cache<Format>(args, cache.keys(page, cached), cached,
                                   position % LKS_PAGE_TOKENS * head_dim, members, halves,
                                   active && !is_query);
        }
    }
}

void lks_cuda_rotate(lks_device *device, const lks_rotate_args *args) {
    int lanes = 1;
    while (lanes < WARP && lanes * 2 * QUAD < args->shape.head_dim) {
        lanes *= 2;
    }
    /* Few tokens finish soonest in one round; many work out their angles only once. */
    constexpr int THREADS = 128;
    const int work = lks_row_heads(args->shape, args->queries_only) * lanes;
    const bool few = args->tokens <= lks_cuda(device)->processors;
    const int threads = (int)lks_min(lks_round_up(work, WARP), few ? THREADS : 256);
    const dim3 blocks(work ? args->tokens : 0, few ? blocks_for(work, THREADS) : 1);
    with_cache_format(args->cache, [&](auto format) {
        using Format = decltype(format);
        auto kernel =
            args->shape.head_dim <= 2 * QUAD * WARP ? rotate<Format, 1> : rotate<Format, 2>;
        launch(device, "rotate", kernel, {blocks, threads}, *args, lanes);
    });
}
