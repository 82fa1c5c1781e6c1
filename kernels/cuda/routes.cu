/* Choosing each token's experts, sorting the routes by expert, and summing what comes back. */
#include "kernels/cuda/primitives.cuh"
#include "kernels/cuda/products.h"

constexpr int ROUTE_WARPS = 4;

/* A warp for each token, with PER_LANE logits in each lane. */
template <int PER_LANE>
static __global__ void __launch_bounds__(ROUTE_WARPS *WARP) route(lks_route_args args) {
    admit_successor();
    const int lane = threadIdx.x % WARP;
    const int token = blockIdx.x * ROUTE_WARPS + threadIdx.x / WARP;
    const bool padding = token >= args.tokens || args.slots[token] == args.padding_slot;
    float biases[PER_LANE];
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) {
        int expert = i * WARP + lane;
        biases[i] = args.bias && expert < args.experts ? lks_from_bf16(args.bias[expert]) : 0;
    }
    await_predecessor();
    lks_expert_route *routes = args.routes + (size_t)token * args.top_k;
    if (padding) {
        if (token < args.tokens && lane < args.top_k) {
            routes[lane] = {LKS_NO_EXPERT, 0};
        }
        return;
    }

    constexpr uint32_t TAKEN = 0; /* below every logit, since NaN is made -INFINITY */
    uint32_t orders[PER_LANE];
#pragma unroll
    for (int i = 0; i < PER_LANE; i++) { /* without branches, so that the loads overlap */
        int expert = min(i * WARP + lane, args.experts - 1);
        float logit = args.logits[(size_t)token * args.stride + expert] + biases[i];
        orders[i] = expert == i * WARP + lane ? order_of(fmaxf(logit, -INFINITY)) : TAKEN;
    }
    uint32_t own_expert = 0, own_order = TAKEN; /* lane k keeps route k */
    for (int k = 0; k < args.top_k; k++) {
        uint32_t best = TAKEN;
        uint32_t expert = 0;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            expert = orders[i] > best ? i * WARP + lane : expert;
            best = max(best, orders[i]);
        }
        uint32_t best_of_all = __reduce_max_sync(ALL_LANES, best);
        expert = __reduce_min_sync(ALL_LANES, best == best_of_all ? expert : UINT32_MAX);
        own_expert = lane == k ? expert : own_expert;
        own_order = lane == k ? best_of_all : own_order;
#pragma unroll
        for (int i = 0; i < PER_LANE; i++) {
            orders[i] = i * WARP + lane == expert ? TAKEN : orders[i];
        }
    }
    const float sharpness = args.temperature > 0 ? 1 / args.temperature : 1;
    const float top = value_of(__shfl_sync(ALL_LANES, own_order, 0));
    auto weight_of = [&](uint32_t order) {
        return order == TAKEN ? 0 : expf((value_of(order) - top) * sharpness);
    };
    const float weight = weight_of(own_order);
    float total = weight;
    if (!args.renormalise) {
#pragma unroll
        for (uint32_t order : orders) {
            total += weight_of(order);
        }
    }
    total = reduce_lanes(total, plus());
    if (lane < args.top_k) {
        float scale = args.expert_scales ? lks_from_bf16(args.expert_scales[own_expert]) : 1;
        routes[lane] = {(int)own_expert, weight / total * scale};
    }
}

void lks_cuda_route(lks_device *device, const lks_route_args *args) {
    static_assert(LKS_MAX_TOP_K <= WARP);
    launch(device, "route", args->experts <= 4 * WARP ? route<4> : route<LKS_MAX_EXPERTS / WARP>,
           {blocks_for(args->tokens, ROUTE_WARPS), ROUTE_WARPS * WARP}, *args);
}

/* The index among this rank's experts, or -1. */
static __device__ int held_expert(const lks_experts_args &args, int expert) {
    int index = expert - args.first_expert;
    return expert != LKS_NO_EXPERT && index >= 0 && index < args.shape.experts ? index : -1;
}

/* Thread e cuts expert e's `count` routes into tiles. */
static __device__ void write_tiles(const lks_experts_args &args, const lks_experts_scratch &scratch,
                                   int count, int tile_routes) {
    __shared__ int tiles;
    if (threadIdx.x == 0) {
        tiles = 0;
    }
    int touched = __syncthreads_count(count > 0);
    auto *tally = reinterpret_cast<unsigned long long *>(args.tally);
    if (count > 0) {
        int place = atomicAdd(&tiles, (count + tile_routes - 1) / tile_routes);
        for (int first = 0; first < count; first += tile_routes) {
            scratch.tiles[place++] = {(int)threadIdx.x, first, min(tile_routes, count - first)};
        }
        atomicAdd(tally + threadIdx.x, count);
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        *scratch.tile_count = tiles;
        atomicAdd(tally + args.shape.experts, touched);
    }
}

/* A thread for each route. The order within a list varies from run to run, which changes no result:
 * a route's values go by its own index, and its sums do not depend on its row in a tile. */
static __global__ void __launch_bounds__(LKS_MAX_EXPERTS)
    sort_routes(lks_experts_args args, lks_experts_scratch scratch, int tile_routes) {
    __shared__ int counts[LKS_MAX_EXPERTS];
    admit_successor();
    counts[threadIdx.x] = 0;
    __syncthreads();
    await_predecessor();
    int route = blockIdx.x * blockDim.x + threadIdx.x;
    int expert = route < args.shape.tokens * args.shape.top_k
                     ? held_expert(args, args.routes[route].expert)
                     : -1;
    int place = expert >= 0 ? atomicAdd(&counts[expert], 1) : 0;
    __syncthreads();

    bool alone = gridDim.x == 1;
    int count = counts[threadIdx.x];
    counts[threadIdx.x] = count && !alone ? atomicAdd(args.counters + threadIdx.x, count) : 0;
    __syncthreads();
    if (expert >= 0) {
        scratch.lists[(size_t)expert * args.shape.tokens + counts[expert] + place] = route;
    }
    if (!alone) {
        if (!arrives_last(args.counters + args.shape.experts, gridDim.x)) {
            return;
        }
        count = threadIdx.x < args.shape.experts ? atomicExch(args.counters + threadIdx.x, 0) : 0;
    }
    write_tiles(args, scratch, count, tile_routes);
}

void lks_cuda_sort_routes(lks_device *device, const lks_experts_args *args,
                          const lks_experts_scratch *scratch, int tile_routes) {
    unsigned blocks = blocks_for((int64_t)args->shape.tokens * args->shape.top_k, LKS_MAX_EXPERTS);
    launch(device, "sort_routes", sort_routes, {blocks, LKS_MAX_EXPERTS}, *args, *scratch,
           tile_routes);
}

constexpr int SUM_THREADS = 128;

/* A thread for each vector of the output; the grid is (tokens, columns). */
static __global__ void __launch_bounds__(SUM_THREADS, 8)
    sum_routes(lks_experts_args args, const lks_bf16 *results) {
    constexpr int IN_FLIGHT = 8;
    admit_successor();
    await_predecessor();
    const int hidden = args.shape.hidden;
    const int column = (blockIdx.y * SUM_THREADS + threadIdx.x) * VECTOR;
    if (column >= hidden) {
        return;
    }
    const size_t first = (size_t)blockIdx.x * args.shape.top_k;
    floats sum = {};
    for (int done = 0; done < args.shape.top_k; done += IN_FLIGHT) {
        uint4 terms[IN_FLIGHT];
        float weights[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            const size_t index = first + min(done + i, args.shape.top_k - 1);
            lks_expert_route route = args.routes[index];
            bool held = done + i < args.shape.top_k && held_expert(args, route.expert) >= 0;
            terms[i] = stream_vector(results + index * hidden + column, held);
            weights[i] = held ? route.weight : 0;
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            floats term = unpack(terms[i]);
#pragma unroll
            for (int j = 0; j < VECTOR; j++) {
                sum.at[j] += weights[i] * term.at[j];
            }
        }
    }
    store_vector(args.output + (size_t)blockIdx.x * hidden + column, pack(sum));
}

/* A lone token's time is all latency, so a thread has only two columns, and lane k holds route k.
 * The first product waited for the routes before it admitted the second, so they can be read early.
 * The first warp tallies what the sort would have. */
static __global__ void __launch_bounds__(SUM_THREADS)
    sum_lone_routes(lks_experts_args args, const lks_bf16 *results) {
    constexpr int IN_FLIGHT = 8;
    admit_successor();
    const int lane = threadIdx.x % WARP, pairs = args.shape.hidden / 2;
    const int pair = blockIdx.x * SUM_THREADS + threadIdx.x;
    const lks_expert_route *route = args.routes + min(lane, args.shape.top_k - 1);
    const int expert = lane < args.shape.top_k ? held_expert(args, __ldcg(&route->expert)) : -1;
    const float weight = expert >= 0 ? __ldcg(&route->weight) : 0;
    const uint32_t held = __ballot_sync(ALL_LANES, expert >= 0);
    auto *tally = reinterpret_cast<unsigned long long *>(args.tally);
    const bool tallies = pair < WARP && expert >= 0;
    if (tallies) {
        prefetch_to_l2(tally + expert);
        prefetch_to_l2(tally + args.shape.experts);
    }
    await_predecessor();
    if (tallies) {
        atomicAdd(tally + expert, 1);
        atomicAdd(tally + args.shape.experts, 1);
    }
    const uint32_t *own = reinterpret_cast<const uint32_t *>(results) + pair;
    float2 sum = {};
#pragma unroll 1
    for (int done = 0; done < args.shape.top_k; done += IN_FLIGHT) {
        uint32_t terms[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            terms[i] = held >> (done + i) & 1 && pair < pairs ? own[(done + i) * pairs] : 0;
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            const float factor = __shfl_sync(ALL_LANES, weight, done + i);
            sum = {fmaf(factor, low_of(terms[i]), sum.x), fmaf(factor, high_of(terms[i]), sum.y)};
        }
    }
    if (pair < pairs) {
        reinterpret_cast<uint32_t *>(args.output)[pair] = pack_pair(sum.x, sum.y);
    }
}

void lks_cuda_sum_routes(lks_device *device, const lks_experts_args *args,
                         const lks_bf16 *results) {
    const lks_experts_shape &shape = args->shape;
    if (shape.tokens == 1) {
        launch(device, "sum_lone_routes", sum_lone_routes,
               {blocks_for(shape.hidden, 2 * SUM_THREADS), SUM_THREADS}, *args, results);
    } else {
        dim3 blocks(shape.tokens, blocks_for(shape.hidden, SUM_THREADS * VECTOR));
        launch(device, "sum_routes", sum_routes, {blocks, SUM_THREADS}, *args, results);
    }
}
