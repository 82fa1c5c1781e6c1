/* Dispatch and combine for few tokens, where a fence would cost more than all the bytes. Every rank
 * trades every row with every peer through their inboxes, needed or not. A thread takes a vector.
 *
 * The two have half of the inbox each. A peer writes to a half again only after it has heard from
 * this rank in the call between, which began after the half was emptied. */
#include "collectives/cuda/inbox.cuh"
#include "kernels/cuda/tree.cuh"

constexpr int THREADS = 256;
constexpr int VECTOR_WORDS = sizeof(uint4) / sizeof(uint32_t);

using rank_vectors = uint4[LKS_MAX_PEERS];

/* Calls run(token, vector) for this thread's share of rows of so many vectors. */
template <typename Run>
static __device__ void for_each_vector(const lks_all2all_args &args, int vectors, Run run) {
    for (int i = blockIdx.x * THREADS + threadIdx.x; i < args.capacity * vectors;
         i += gridDim.x * THREADS) {
        run(i / vectors, i % vectors);
    }
}

/* Sends each peer its entry of `terms`, and puts what that peer sent in its place. */
static __device__ void trade(const lks_peers &peers, const lks_all2all_args &args, int half,
                             int token, int vector, uint4 own, rank_vectors &terms) {
    const size_t row = lks_traded_row(args.hidden), stride = LKS_MOST_TRADED_TOKENS * row;
    lks_bf16 *slots = args.inbox + half * peers.ranks * stride + token * row + vector * VECTOR;
#pragma unroll
    for (int peer = 0; peer < LKS_MAX_PEERS; peer++) {
        if (peer < peers.ranks && peer != peers.rank) {
            store_relaxed(lks_on_peer(&peers, peer, slots + peers.rank * stride),
                          without_empty_words(terms[peer]));
        }
    }
    collect(peers, terms, 0, without_empty_words(own), slots, stride);
}

/* One of the arrays whose rows make up a dispatched row, each in whole vectors. */
struct row_part {
    const void *source;
    void *target;
    int words;
    uint2 absent; /* what a row past the tokens has */

    __host__ __device__ int vectors() const {
        return (words + VECTOR_WORDS - 1) / VECTOR_WORDS;
    }

    __device__ uint4 load(int token, int vector, bool present) const {
        auto word = [&](int i, uint32_t otherwise) {
            i += vector * VECTOR_WORDS;
            return present && i < words ? static_cast<const uint32_t *>(source)[token * words + i]
                                        : otherwise;
        };
        return {word(0, absent.x), word(1, absent.y), word(2, absent.x), word(3, absent.y)};
    }

    __device__ void store(int row, int vector, uint4 value) const {
        uint32_t *first = static_cast<uint32_t *>(target) + row * words + vector * VECTOR_WORDS;
        if (words % VECTOR_WORDS == 0) {
            store_vector(first, value);
            return;
        }
        const uint32_t each[] = {value.x, value.y, value.z, value.w};
#pragma unroll
        for (int i = 0; i < VECTOR_WORDS; i++) {
            if (vector * VECTOR_WORDS + i < words) {
                first[i] = each[i];
            }
        }
    }
};

struct dispatched_row {
    row_part values, scales, routes;

    __host__ __device__ int vectors() const {
        return values.vectors() + scales.vectors() + routes.vectors();
    }
};

static __global__ void __launch_bounds__(THREADS)
    dispatch_few(const __grid_constant__ lks_peers peers,
                 const __grid_constant__ lks_all2all_args args,
                 const __grid_constant__ dispatched_row row) {
    admit_successor_early(peers);
    await_predecessor();
    for_each_vector(args, row.vectors(), [&](int token, int vector) {
        const int scales = row.values.vectors(), routes = scales + row.scales.vectors();
        const row_part part = vector < scales   ? row.values
                              : vector < routes ? row.scales
                                                : row.routes;
        const int within = vector - (vector < scales ? 0 : vector < routes ? scales : routes);
        const uint4 own = part.load(token, within, token < args.tokens);
        rank_vectors terms;
#pragma unroll
        for (uint4 &term : terms) {
            term = own;
        }
        trade(peers, args, 0, token, vector, own, terms);
#pragma unroll
        for (int rank = 0; rank < LKS_MAX_PEERS; rank++) {
            if (rank < peers.ranks) {
                part.store(rank * args.capacity + token, within, terms[rank]);
            }
        }
    });
}

/* The experts that each rank holds, since kernels have no time to divide. */
struct holdings {
    lks_range of[LKS_MAX_PEERS];
};

/* Bit r says whether rank r needed the token. */
static __device__ uint32_t needing(const lks_all2all_args &args, const holdings &held, int token) {
    uint32_t ranks = 0;
#pragma unroll 8
    for (int k = 0; k < args.top_k; k++) {
        const int expert = args.routes[token * args.top_k + k].expert;
#pragma unroll
        for (int rank = 0; rank < LKS_MAX_PEERS; rank++) {
            ranks |= ((unsigned)(expert - held.of[rank].first) < held.of[rank].count) << rank;
        }
    }
    return ranks;
}

static __global__ void __launch_bounds__(THREADS)
    combine_few(const __grid_constant__ lks_peers peers,
                const __grid_constant__ lks_all2all_args args,
                const __grid_constant__ holdings held) {
    admit_successor_early(peers);
    await_predecessor();
    for_each_vector(args, args.hidden / VECTOR, [&](int token, int vector) {
        const int index = token * args.hidden + vector * VECTOR;
        auto result_for = [&](int rank) {
            return stream_vector(args.results + rank * args.capacity * args.hidden + index,
                                 rank < peers.ranks);
        };
        rank_vectors terms;
#pragma unroll
        for (int rank = 0; rank < LKS_MAX_PEERS; rank++) {
            terms[rank] = result_for(rank);
        }
        const uint4 own = result_for(peers.rank);
        const uint32_t ranks = token < args.tokens ? needing(args, held, token) : 0;
        trade(peers, args, 1, token, vector, own, terms);
        floats sum = {};
#pragma unroll
        for (int rank = 0; rank < LKS_MAX_PEERS; rank++) {
            terms[rank] = ranks >> rank & 1 ? terms[rank] : uint4{};
            accumulate(sum, terms[rank]);
        }
        if (token < args.tokens) {
            store_vector(args.output + index,
                         args.in_tree ? add_in_tree<LKS_MAX_PEERS>(terms) : pack(sum));
        }
    });
}

static launch_shape shape_for(const lks_peers *peers, const lks_all2all_args *args, int vectors) {
    return {lks_min(blocks_for(args->capacity * vectors, THREADS), resident_lanes(peers, THREADS)),
            THREADS};
}

void lks_cuda_dispatch_few(lks_device *device, const lks_peers *peers,
                           const lks_all2all_args *args) {
    const dispatched_row row = {
        {args->input, args->sent_values, args->hidden / (args->scaling.kind ? 4 : 2)},
        {args->scaling.scales, args->sent_scales, lks_scales_for(args->scaling.kind, args->hidden)},
        {args->routes, args->sent_routes, 2 * args->top_k, {(uint32_t)LKS_NO_EXPERT, 0}}};
    launch_with_peers(device, "dispatch_few", dispatch_few, shape_for(peers, args, row.vectors()),
                      peers, *args, row);
}

void lks_cuda_combine_few(lks_device *device, const lks_peers *peers,
                          const lks_all2all_args *args) {
    holdings held = {};
    for (int rank = 0; rank < peers->ranks; rank++) {
        held.of[rank] = lks_experts_of(args->spread, rank);
    }
    launch_with_peers(device, "combine_few", combine_few,
                      shape_for(peers, args, args->hidden / VECTOR), peers, *args, held);
}
