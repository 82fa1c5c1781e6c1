/* Dispatch and combine, as lks_all2all_args describes them. A block takes a token at a time. */
#include "collectives/cuda/lanes.cuh"
#include "kernels/cuda/tree.cuh"

constexpr int THREADS = 256;
constexpr int RANKS_AT_ONCE = LKS_LEAVES; /* so that a tree takes one round */

/* Where the rows for each other rank are: on that rank, or staged here if there are no peers. */
struct destinations {
    const lks_peers &peers;
    const lks_all2all_args &args;

    __device__ int ranks() const {
        return args.spread.groups * args.spread.split;
    }

    template <typename T>
    __device__ T *row(T *buffer, int rank, int token, int width) const {
        if (peers.ranks == 0) {
            return buffer + ((size_t)rank * args.capacity + token) * width;
        }
        T *own = buffer + ((size_t)peers.rank * args.capacity + token) * width;
        return static_cast<T *>(lks_on_peer(&peers, rank, own));
    }

    /* Bit i says whether rank first + i needs the token. The whole warp must call it. */
    __device__ uint32_t needing(int token, int first) const {
        int lane = threadIdx.x % WARP;
        return __ballot_sync(ALL_LANES, lane < RANKS_AT_ONCE && first + lane < ranks() &&
                                            lks_rank_needs(args.spread, first + lane,
                                                           args.routes + (size_t)token * args.top_k,
                                                           args.top_k));
    }

    __device__ void meet() const {
        if (peers.ranks > 0) {
            meet_peers(peers);
        }
    }
};

/* A token's row of `input` to its row of `sent` on each rank that needs it. */
template <typename Word>
static __device__ void send_row(const destinations &to, int token, const void *input, void *sent,
                                int words) {
    for (int done = 0; done < words; done += THREADS) {
        int index = done + threadIdx.x;
        Word word = index < words ? static_cast<const Word *>(input)[(size_t)token * words + index]
                                  : Word{};
        for (int first = 0; first < to.ranks(); first += RANKS_AT_ONCE) {
            for (uint32_t ranks = to.needing(token, first); ranks && index < words;
                 ranks &= ranks - 1) {
                to.row(static_cast<Word *>(sent), first + __ffs(ranks) - 1, token, words)[index] =
                    word;
            }
        }
    }
}

static __global__ void __launch_bounds__(THREADS, 4)
    dispatch(const __grid_constant__ lks_peers peers,
             const __grid_constant__ lks_all2all_args args) {
    admit_successor_early(peers);
    await_predecessor();
    const destinations to = {peers, args};
    for (int token = blockIdx.x; token < args.capacity; token += gridDim.x) {
        if (token < args.tokens && args.scaling.kind) {
            send_row<uint2>(to, token, args.input, args.sent_values, args.hidden / VECTOR);
            send_row<float>(to, token, args.scaling.scales, args.sent_scales,
                            lks_scales_for(args.scaling.kind, args.hidden));
        } else if (token < args.tokens) {
            send_row<uint4>(to, token, args.input, args.sent_values, args.hidden / VECTOR);
        }
        for (int i = threadIdx.x; i < to.ranks() * args.top_k; i += THREADS) {
            lks_expert_route route = {LKS_NO_EXPERT, 0};
            if (token < args.tokens) {
                route = args.routes[(size_t)token * args.top_k + i % args.top_k];
            }
            to.row(args.sent_routes, i / args.top_k, token, args.top_k)[i % args.top_k] = route;
        }
    }
    to.meet();
}

static __global__ void __launch_bounds__(THREADS, 4)
    combine(const __grid_constant__ lks_peers peers,
            const __grid_constant__ lks_all2all_args args) {
    admit_successor_early(peers);
    await_predecessor();
    const destinations from = {peers, args};
    from.meet();
    admit_successor();
    for (int token = blockIdx.x; token < args.tokens; token += gridDim.x) {
        for (int done = 0; done < args.hidden; done += THREADS * VECTOR) {
            int column = done + threadIdx.x * VECTOR;
            floats sum = {};
            for (int first = 0; first < from.ranks(); first += RANKS_AT_ONCE) {
                uint32_t ranks = from.needing(token, first);
                uint4 terms[RANKS_AT_ONCE] = {};
#pragma unroll
                for (int i = 0; i < RANKS_AT_ONCE; i++) {
                    if (ranks >> i & 1 && column < args.hidden) {
                        terms[i] = load_relaxed(
                            from.row(args.results, first + i, token, args.hidden) + column);
                    }
                }
                if (args.in_tree) {
                    sum = unpack(add_in_tree<RANKS_AT_ONCE>(terms));
                    break;
                }
#pragma unroll
                for (uint4 term : terms) {
                    accumulate(sum, term);
                }
            }
            if (column < args.hidden) {
                store_vector(args.output + (size_t)token * args.hidden + column, pack(sum));
            }
        }
    }
}

static void launch_over_lanes(lks_device *device, const char *name,
                              void (*kernel)(lks_peers, lks_all2all_args), const lks_peers *peers,
                              const lks_all2all_args *args) {
    int lanes =
        peers ? (int)lks_min(args->capacity, resident_lanes(peers, THREADS)) : args->capacity;
    const lks_peers none = {};
    launch_with_peers(device, name, kernel, {lanes, THREADS}, peers ? peers : &none, *args);
}

void lks_cuda_dispatch(lks_device *device, const lks_peers *peers, const lks_all2all_args *args) {
    if (args->inbox) {
        lks_cuda_dispatch_few(device, peers, args);
    } else {
        launch_over_lanes(device, "dispatch", dispatch, peers, args);
    }
}

void lks_cuda_combine(lks_device *device, const lks_peers *peers, const lks_all2all_args *args) {
    if (args->inbox) {
        lks_cuda_combine_few(device, peers, args);
    } else {
        launch_over_lanes(device, "combine", combine, peers, args);
    }
}
