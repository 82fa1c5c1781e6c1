/* One-shot and two-shot between CPU ranks. They move the same data as the CUDA kernels, but
 * one-shot announces its writes with a flag, since a core can sleep on a flag and not on data. */
#include "collectives/cpu/cpu_carrier.h"
#include "kernels/cpu/tree.h"

enum {
    SUM_BLOCK = 256,
    SLICE_TOKENS = 32, /* two-shot finishes this many while they are in the cache */
};

#if defined(__x86_64__)
__attribute__((target_clones("avx2", "default")))
#endif
static void
sum_in_rank_order(lks_bf16 *sums, const lks_bf16 *const *inputs, int ranks, size_t count) {
    for (size_t first = 0; first < count; first += SUM_BLOCK) {
        int width = (int)lks_min(SUM_BLOCK, (int64_t)(count - first));
        float block[SUM_BLOCK] = {0};
        for (int rank = 0; rank < ranks; rank++) {
            const lks_bf16 *input = inputs[rank] + first;
#pragma omp simd
            for (int i = 0; i < width; i++) {
                block[i] += lks_from_bf16(input[i]);
            }
        }
#pragma omp simd
        for (int i = 0; i < width; i++) {
            sums[first + i] = lks_to_bf16(block[i]);
        }
    }
}

static size_t output_row_bytes(const lks_add_norm_args *norm) {
    return norm->hidden * (norm->quantisation ? sizeof(lks_fp8) : sizeof(lks_bf16));
}

/* The same arguments, for some of the tokens. */
static lks_add_norm_args narrow(lks_add_norm_args norm, int first, int tokens) {
    size_t offset = (size_t)first * norm.hidden;
    norm.input += offset;
    norm.output = (char *)norm.output + first * output_row_bytes(&norm);
    norm.residual = norm.residual ? norm.residual + offset : NULL;
    if (lks_scales_per_token(&norm)) {
        norm.scales += (size_t)first * lks_scales_per_token(&norm);
    }
    norm.tokens = tokens;
    return norm;
}

/* The sum replaces this rank's input, which no peer needs any more. */
static void reduce(lks_device *device, const lks_add_norm_args *norm, const lks_bf16 *const *inputs,
                   int ranks, bool in_tree) {
    lks_bf16 *sums = norm->weight ? (lks_bf16 *)norm->input : norm->output;
    size_t count = (size_t)norm->tokens * norm->hidden;
    if (in_tree) {
        lks_cpu_add_in_tree(sums, inputs, ranks, count);
    } else {
        sum_in_rank_order(sums, inputs, ranks, count);
    }
    if (norm->weight) {
        device->ops->add_norm(device, norm);
    }
}

void lks_cpu_one_shot(lks_device *device, const lks_peers *peers,
                      const lks_peer_allreduce_args *args) {
    lks_lane *lane = lks_header_of(peers, peers->rank)->lanes;
    size_t slot = (size_t)args->inbox_tokens * args->norm.hidden;
    for (int first = 0; first < args->norm.tokens; first += args->inbox_tokens) {
        lks_add_norm_args norm =
            narrow(args->norm, first, (int)lks_min(args->inbox_tokens, args->norm.tokens - first));
        /* A peer can be one turn ahead and no more, so two halves are enough. */
        lks_bf16 *inbox = args->inbox + lane->turns++ % 2 * peers->ranks * slot;
        const lks_bf16 *inputs[LKS_MAX_PEERS];
        for (int peer = 0; peer < peers->ranks; peer++) {
            inputs[peer] = peer == peers->rank ? norm.input : inbox + peer * slot;
            if (peer != peers->rank) {
                memcpy(lks_on_peer(peers, peer, inbox + peers->rank * slot), norm.input,
                       sizeof(lks_bf16) * norm.tokens * norm.hidden);
            }
        }
        lks_window_barrier(peers);
        reduce(device, &norm, inputs, peers->ranks, args->in_tree);
    }
}

static void publish(const lks_peers *peers, const void *own, size_t bytes) {
    for (int peer = 0; peer < peers->ranks && bytes; peer++) {
        if (peer != peers->rank) {
            memcpy(lks_on_peer(peers, peer, own), own, bytes);
        }
    }
}

void lks_cpu_two_shot(lks_device *device, const lks_peers *peers,
                      const lks_peer_allreduce_args *args) {
    lks_range own = lks_share(args->norm.tokens, peers->rank, peers->ranks);
    lks_window_barrier(peers);
    for (int done = 0; done < own.count; done += SLICE_TOKENS) {
        lks_add_norm_args norm =
            narrow(args->norm, own.first + done, (int)lks_min(SLICE_TOKENS, own.count - done));
        const lks_bf16 *inputs[LKS_MAX_PEERS];
        for (int peer = 0; peer < peers->ranks; peer++) {
            inputs[peer] = lks_on_peer(peers, peer, norm.input);
        }
        reduce(device, &norm, inputs, peers->ranks, args->in_tree);
        publish(peers, norm.output, norm.tokens * output_row_bytes(&norm));
        publish(peers, norm.scales, sizeof(float) * norm.tokens * lks_scales_per_token(&norm));
    }
    lks_window_barrier(peers);
}
