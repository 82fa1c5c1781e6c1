/* Dispatch and combine between CPU ranks. */
#include "collectives/cpu/cpu_carrier.h"
#include "kernels/cpu/tree.h"

enum {
    SUM_BLOCK = 1024,
};

/* The rows, of `row_bytes` each, that this rank and `peer` have between them in `buffer`. */
static void *rows_with(const lks_peers *peers, int peer, const lks_all2all_args *args,
                       const void *buffer, size_t row_bytes) {
    size_t block = args->capacity * row_bytes;
    return peers ? (char *)lks_on_peer(peers, peer, buffer) + peers->rank * block
                 : (char *)buffer + peer * block;
}

static int count_ranks(const lks_all2all_args *args) {
    return args->spread.groups * args->spread.split;
}

static bool needs(const lks_all2all_args *args, int peer, size_t token) {
    return lks_rank_needs(args->spread, peer, args->routes + token * args->top_k, args->top_k);
}

/* Those of the tokens that the peer needs. */
static void send_rows(const lks_peers *peers, int peer, const lks_all2all_args *args,
                      const void *source, void *buffer, size_t row_bytes) {
    char *target = rows_with(peers, peer, args, buffer, row_bytes);
    for (int token = 0; token < args->tokens; token++) {
        if (needs(args, peer, token)) {
            memcpy(target + token * row_bytes, (const char *)source + token * row_bytes, row_bytes);
        }
    }
}

void lks_cpu_dispatch(lks_device *device, const lks_peers *peers, const lks_all2all_args *args) {
    (void)device;
    size_t top_k = args->top_k;
    size_t value_bytes = args->scaling.kind ? sizeof(lks_fp8) : sizeof(lks_bf16);
    int scales = lks_scales_for(args->scaling.kind, args->hidden);
    for (int peer = 0; peer < count_ranks(args); peer++) {
        lks_expert_route *routes =
            rows_with(peers, peer, args, args->sent_routes, sizeof *routes * top_k);
        for (size_t i = 0; i < args->capacity * top_k; i++) {
            routes[i] = i < args->tokens * top_k ? args->routes[i]
                                                 : (lks_expert_route){.expert = LKS_NO_EXPERT};
        }
        send_rows(peers, peer, args, args->input, args->sent_values, value_bytes * args->hidden);
        if (scales) {
            send_rows(peers, peer, args, args->scaling.scales, args->sent_scales,
                      sizeof(float) * scales);
        }
    }
    if (peers) {
        lks_window_barrier(peers);
    }
}

static void sum_block(const lks_peers *peers, const lks_all2all_args *args, size_t token,
                      int first) {
    int width = (int)lks_min(SUM_BLOCK, args->hidden - first);
    size_t offset = token * args->hidden + first;
    float sums[SUM_BLOCK] = {0};
    for (int peer = 0; peer < count_ranks(args); peer++) {
        if (!needs(args, peer, token)) {
            continue;
        }
        const lks_bf16 *results =
            rows_with(peers, peer, args, args->results, sizeof *results * args->hidden);
#pragma omp simd
        for (int i = 0; i < width; i++) {
            sums[i] += lks_from_bf16(results[offset + i]);
        }
    }
#pragma omp simd
    for (int i = 0; i < width; i++) {
        args->output[offset + i] = lks_to_bf16(sums[i]);
    }
}

static void sum_in_tree(const lks_peers *peers, const lks_all2all_args *args, size_t token) {
    size_t offset = token * args->hidden;
    const lks_bf16 *terms[LKS_LEAVES];
    for (int peer = 0; peer < count_ranks(args); peer++) {
        const lks_bf16 *results =
            rows_with(peers, peer, args, args->results, sizeof *results * args->hidden);
        terms[peer] = needs(args, peer, token) ? results + offset : NULL;
    }
    lks_cpu_add_in_tree(args->output + offset, terms, count_ranks(args), args->hidden);
}

void lks_cpu_combine(lks_device *device, const lks_peers *peers, const lks_all2all_args *args) {
    (void)device;
    if (peers) {
        lks_window_barrier(peers);
    }
    for (int token = 0; token < args->tokens; token++) {
        if (args->in_tree) {
            sum_in_tree(peers, args, token);
            continue;
        }
        for (int first = 0; first < args->hidden; first += SUM_BLOCK) {
            sum_block(peers, args, token, first);
        }
    }
}
