/* Peer memory: a block of the same size on each rank of one node, which every rank can address.
 * What kernels need to know of it, so this header knows no MPI. */
#pragma once

#include "kernels/device.h"

enum {
    LKS_MAX_PEERS = 8,
    LKS_MAX_LANES = 512,
    LKS_MOST_TRADED_TOKENS = 8,
};

/* A lane is a line of talk between the ranks that is independent of the others: on a GPU, the
 * thread blocks with one index; the CPU has one lane. Each counts its own barriers and one-shot
 * turns in device memory, so graphs replay, and calls of different sizes cannot disturb each other
 * as long as all ranks make the same calls. */
typedef struct {
    uint32_t arrivals[LKS_MAX_PEERS]; /* the last barrier that each rank has reached */
    uint32_t barriers, turns;         /* this rank's counts */
    uint32_t asleep;                  /* CPU: this rank must be woken */
    uint32_t padding[21];             /* to a cache line */
} lks_lane;

/* Each rank's block starts with this. */
typedef struct {
    lks_lane lanes[LKS_MAX_LANES];
    uint32_t gave_up; /* once a wait has timed out, later waits return at once */
    uint32_t padding[63];
} lks_peer_header;

typedef struct {
    int rank, ranks;
    char *blocks[LKS_MAX_PEERS]; /* as this rank addresses them */
    double timeout;              /* seconds */
    volatile uint32_t *missing;  /* host memory: 1 + a rank that never arrived, or 0 */
    int processors;              /* GPU: multiprocessors that every rank can hold at once */
    bool shares_device;
} lks_peers;

/* Where `peer` keeps what this rank keeps at `own`. */
LKS_INLINE void *lks_on_peer(const lks_peers *peers, int peer, const void *own) {
    return peers->blocks[peer] + ((const char *)own - peers->blocks[peers->rank]);
}

LKS_INLINE lks_peer_header *lks_header_of(const lks_peers *peers, int rank) {
    return (lks_peer_header *)peers->blocks[rank];
}

/* Sums norm.input over the ranks, in FP32 and in rank order starting from +0, rounds to BF16, and
 * applies `norm` to that. Without a norm.weight the sum itself is the output. */
typedef struct {
    lks_add_norm_args norm;
    lks_bf16 *inbox; /* one-shot: [2 turns, ranks, inbox_tokens, hidden], in peer memory */
    int inbox_tokens;
    bool in_tree; /* the sum is that of kernels/tree.h instead */
} lks_peer_allreduce_args;

/* Which ranks hold which experts: `groups` of `split` neighbouring ranks each. A group holds its
 * lks_share of the experts, and each of its ranks a part of every one of them. */
typedef struct {
    int experts, groups, split;
} lks_expert_spread;

LKS_INLINE lks_range lks_experts_of(lks_expert_spread spread, int rank) {
    return lks_share(spread.experts, rank / spread.split, spread.groups);
}

LKS_INLINE bool lks_rank_needs(lks_expert_spread spread, int rank, const lks_expert_route *routes,
                               int top_k) {
    lks_range held = lks_experts_of(spread, rank);
    bool needs = false;
    for (int i = 0; i < top_k; i++) {
        needs |= routes[i].expert >= held.first && routes[i].expert < held.first + held.count;
    }
    return needs;
}

/* All2All. Every rank keeps `capacity` rows for each source rank, and a source's token i always has
 * row i of them, so no counts are exchanged and nothing can overflow. Dispatch sends every rank all
 * `capacity` rows of routes, with LKS_NO_EXPERT past `tokens`, and a token's values only to ranks
 * that need it. Combine sums those ranks' results, in FP32 and in rank order.
 *
 * With peers, the three buffers are this rank's, in peer memory: dispatch writes this rank's rows
 * of each peer's and then meets them, and combine meets them and then reads. Calls alternate, so
 * each one's meeting also tells the next that its buffers are free. With NULL peers, the buffers
 * are local staging for the library, with rows for each destination, and nothing waits.
 *
 * With an inbox, which ranks must have met since emptying, a GPU trades all rows through that
 * instead, as a one-shot allreduce does. */
typedef struct {
    const void *input;              /* [tokens, hidden], BF16 or FP8, which is how it travels */
    lks_scaling scaling;            /* scales that are not static travel too */
    float *sent_scales;             /* [ranks, capacity, lks_scales_for] */
    const lks_expert_route *routes; /* [tokens, top_k] */
    lks_bf16 *output;               /* [tokens, hidden] */
    void *sent_values;              /* [ranks, capacity, hidden] */
    lks_expert_route *sent_routes;  /* [ranks, capacity, top_k] */
    const lks_bf16 *results;        /* [ranks, capacity, hidden] */
    lks_bf16 *inbox;                /* [2, ranks, LKS_MOST_TRADED_TOKENS, row], or NULL */
    lks_expert_spread spread;
    int tokens;   /* of this rank */
    int capacity; /* the same on all ranks, and at least 1 */
    int hidden, top_k;
    bool in_tree; /* combine's sum is that of kernels/tree.h instead */
} lks_all2all_args;

/* A row of that inbox, in BF16 values. It has room for a token with its scales and routes. */
LKS_INLINE size_t lks_traded_row(int hidden) {
    return hidden + (LKS_MAX_TOP_K * sizeof(lks_expert_route) + 128) / sizeof(lks_bf16);
}

/* Sends each peer rows of this rank's source. */
typedef struct {
    struct {
        const char *source;
        char *target; /* in this rank's block; the same place in the peer's is written */
        int rows;
    } to[LKS_MAX_PEERS];
    size_t bytes, source_stride, target_stride; /* of a row; multiples of 4 */
    size_t total_bytes; /* the same on all ranks, so that they choose the same lanes */
} lks_push_args;
