/* One-shot and two-shot allreduce, with the norm fused in. A crew takes a token at a time. */
#include "collectives/cuda/inbox.cuh"
#include "kernels/cuda/norm.cuh"
#include "kernels/cuda/tree.cuh"

/* A sum in the tree may be -0, which only -0 leaves as it is. */
static __device__ floats empty_sum(bool in_tree) {
    uint32_t zeros = in_tree ? 0x80008000 : 0;
    return unpack({zeros, zeros, zeros, zeros});
}

/* The first `ranks` terms in their order, or all of them in the tree. */
template <int COUNT>
static __device__ void add_terms(floats &sum, const uint4 (&terms)[COUNT], int ranks,
                                 bool in_tree) {
    if (in_tree) {
        accumulate(sum, add_in_tree<COUNT>(terms));
        return;
    }
#pragma unroll
    for (int rank = 0; rank < COUNT; rank++) {
        if (rank < ranks) {
            accumulate(sum, terms[rank]);
        }
    }
}

template <int VECTORS, typename Crew, typename Sum, typename Store>
static __device__ void finish_token(const lks_add_norm_args &norm, Crew &crew, int token, Sum sum,
                                    Store store) {
    if (norm.weight) {
        add_norm_token<VECTORS>(norm, crew, token, sum, store);
        return;
    }
    auto *output = static_cast<lks_bf16 *>(norm.output) + (size_t)token * norm.hidden;
    for (int column = crew.member() * VECTOR; column < norm.hidden;
         column += crew.size() * VECTOR) {
        store(reinterpret_cast<uint4 *>(output + column), sum(column));
    }
}

/* Writes `own` to this rank's slot on every peer, and sums what they write here, AT_ONCE ranks at a
 * time. `slots` points at this thread's vector in the slot of rank 0. */
template <int RANKS, int AT_ONCE>
static __device__ uint4 trade_and_sum(const lks_peers &peers, uint4 own, lks_bf16 *slots,
                                      size_t slot_stride, bool in_tree) {
    own = without_empty_words(own);
#pragma unroll(AT_ONCE == RANKS ? RANKS : 1)
    for (int peer = 0; peer < RANKS; peer++) {
        if (peer < peers.ranks && peer != peers.rank) {
            store_relaxed(lks_on_peer(&peers, peer, slots + peers.rank * slot_stride), own);
        }
    }
    static_assert(RANKS <= 2 * AT_ONCE, "or the sum of the parts would not be the tree's");
    floats sum = empty_sum(in_tree);
#pragma unroll 1
    for (int first = 0; first < RANKS; first += AT_ONCE) {
        uint4 terms[AT_ONCE];
        collect(peers, terms, first, own, slots, slot_stride);
        add_terms(sum, terms, peers.ranks - first, in_tree);
    }
    return pack(sum);
}

/* A sector of what a crew reads first. L2 is coherent, so this is safe at any time. */
static __device__ void prefetch_token(const lks_add_norm_args &norm, size_t token, int column) {
    if (column < norm.hidden) {
        prefetch_to_l2(norm.input + token * norm.hidden + column);
    }
    if (column < norm.hidden && norm.weight) {
        prefetch_to_l2(norm.residual + token * norm.hidden + column);
    }
}

/* A lane alternates between two halves of the inbox. A peer writes to a half again two turns later,
 * after it has received this rank's next turn, which was sent after the half was emptied: the end
 * of the kernel orders those two, or the fence does. */
template <int RANKS, typename Crew, int VECTORS>
static __global__ void __launch_bounds__(Crew::MOST_BLOCK_THREADS)
    one_shot(const __grid_constant__ lks_peers peers, lks_peer_allreduce_args args) {
    /* A whole block's threads have no registers for the vectors of eight ranks. */
    constexpr int AT_ONCE = RANKS > 4 && Crew::MOST_BLOCK_THREADS > 512 ? 4 : RANKS;
    const lks_add_norm_args &norm = args.norm;
    admit_successor_early(peers);
    prefetch_norm_weight(norm);
    Crew crew;
    prefetch_token(norm, crew.number(), crew.member() * 2 * VECTOR);
    await_predecessor();
    lks_lane *lane = lane_of(peers, peers.rank, crew.number());
    uint32_t turn = lane->turns;
    size_t slot_stride = (size_t)args.inbox_tokens * norm.hidden;
    for (int token = crew.number(); token < norm.tokens; token += crew.crews(), turn++) {
        if (token != crew.number()) {
            __threadfence_system();
        }
        const lks_bf16 *input = norm.input + (size_t)token * norm.hidden;
        lks_bf16 *slots =
            args.inbox + turn % 2 * peers.ranks * slot_stride + crew.number() * norm.hidden;
        auto sum = [&](int column) {
            uint4 own = load_vector(input + column);
            uint4 total = trade_and_sum<RANKS, AT_ONCE>(peers, own, slots + column, slot_stride,
                                                        args.in_tree);
            if (token + crew.crews() >= norm.tokens &&
                column + crew.size() * VECTOR >= norm.hidden) {
                admit_successor();
            }
            return total;
        };
        finish_token<VECTORS>(norm, crew, token, sum, store_here());
    }
    if (!norm.weight) { /* otherwise its reduction has shown that every thread has read the turn */
        crew.meet();
    }
    if (crew.member() == 0) {
        lane->turns = turn;
    }
}

template <int RANKS>
struct store_everywhere {
    const lks_peers &peers;

    template <typename T>
    __device__ void operator()(T *address, T value) const {
#pragma unroll
        for (int peer = 0; peer < RANKS; peer++) {
            if (peer < peers.ranks) {
                *static_cast<T *>(lks_on_peer(&peers, peer, address)) = value;
            }
        }
    }
};

/* Each rank reads its share of the tokens from every peer's input, finishes them, and writes them
 * to every peer's output. Nothing is staged. The first meeting says that all inputs are written and
 * all outputs free; the second, over all lanes, that every output is whole. */
template <int RANKS>
static __global__ void __launch_bounds__(NORM_MAX_THREADS)
    two_shot(const __grid_constant__ lks_peers peers, lks_add_norm_args norm, lks_range own,
             bool in_tree) {
    admit_successor_early(peers);
    prefetch_norm_weight(norm);
    await_predecessor();
    meet_peers(peers);
    block_crew crew;
    for (int token = own.first + blockIdx.x; token < own.first + own.count; token += gridDim.x) {
        const lks_bf16 *input = norm.input + (size_t)token * norm.hidden;
        auto sum = [&](int column) {
            uint4 terms[RANKS] = {};
#pragma unroll
            for (int peer = 0; peer < RANKS; peer++) {
                if (peer < peers.ranks) {
                    terms[peer] = load_relaxed(lks_on_peer(&peers, peer, input + column));
                }
            }
            floats total = empty_sum(in_tree);
            add_terms(total, terms, peers.ranks, in_tree);
            return pack(total);
        };
        finish_token<NORM_VECTORS>(norm, crew, token, sum, store_everywhere<RANKS>{peers});
    }
    meet_peers(peers);
}

template <typename Crew, int VECTORS>
static auto one_shot_for(int ranks) {
    return ranks <= 2   ? one_shot<2, Crew, VECTORS>
           : ranks <= 4 ? one_shot<4, Crew, VECTORS>
                        : one_shot<8, Crew, VECTORS>;
}

template <typename Crew>
static auto one_shot_for(int ranks, int hidden) {
    return hidden <= NORM_MAX_THREADS * VECTOR ? one_shot_for<Crew, 1>(ranks)
                                               : one_shot_for<Crew, NORM_VECTORS>(ranks);
}

void lks_cuda_one_shot(lks_device *device, const lks_peers *peers,
                       const lks_peer_allreduce_args *args) {
    /* Below this, a block waits on latency alone, and more blocks gain nothing. Nor do clusters
     * that take over half of the multiprocessors, since they then queue for room. */
    constexpr int LEAST_THREADS = 128;
    int threads = norm_threads(args->norm.hidden);
    int tokens = args->norm.tokens;
    int lanes = (int)lks_min(tokens, lks_min(resident_lanes(peers, threads), args->inbox_tokens));
    int blocks = 1;
    while (lks_cuda(device)->hopper && blocks < NORM_MAX_BLOCKS && lanes == tokens &&
           4 * blocks * lanes <= peers->processors && 2 * blocks * LEAST_THREADS <= threads) {
        blocks *= 2;
    }
    launch_with_peers(device, "one_shot",
                      blocks > 1 ? one_shot_for<cluster_crew>(peers->ranks, args->norm.hidden)
                                 : one_shot_for<block_crew>(peers->ranks, args->norm.hidden),
                      {lanes * blocks, (int)blocks_for(threads, blocks * WARP) * WARP, 0, blocks},
                      peers, *args);
}

void lks_cuda_two_shot(lks_device *device, const lks_peers *peers,
                       const lks_peer_allreduce_args *args) {
    const lks_add_norm_args &norm = args->norm;
    int threads = norm_threads(norm.hidden);
    int lanes =
        (int)lks_min(lks_divide_up(norm.tokens, peers->ranks), resident_lanes(peers, threads));
    auto kernel = peers->ranks <= 2 ? two_shot<2> : peers->ranks <= 4 ? two_shot<4> : two_shot<8>;
    launch_with_peers(device, "two_shot", kernel, {lanes, threads}, peers, norm,
                      lks_share(norm.tokens, peers->rank, peers->ranks), args->in_tree);
}

static __global__ void empty_inbox(uint32_t *words, size_t count) {
    await_predecessor();
    if (size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x; i < count) {
        words[i] = EMPTY;
    }
}

void lks_cuda_empty_inbox(lks_device *device, lks_bf16 *inbox, size_t bytes) {
    size_t count = bytes / sizeof(uint32_t);
    launch(device, "empty_inbox", empty_inbox, {blocks_for(count, 256), 256},
           reinterpret_cast<uint32_t *>(inbox), count);
}
