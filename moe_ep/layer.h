/* A mixture-of-experts block: route, dispatch, experts, combine. It only queues work, so it can be
 * captured in a graph. */
#pragma once

#include "collectives/all2all.h"
#include "moe_ep/placement.h"

/* One rank's part of a layer. */
typedef struct {
    lks_expert_placement placement;
    lks_matrix router;        /* [experts, hidden], with rows of zeros up to a multiple of 8 */
    lks_matrix gate_up, down; /* of the first expert held, as lks_experts_args has them */
    /* Each may be NULL. An expert's parts are summed, so only the first has its down bias. */
    const lks_bf16 *router_bias, *gate_up_bias, *down_bias;
    lks_scaling input;        /* how the experts want it; it has scales only if they are static */
    const float *gated_scale; /* if they are */
    const lks_bf16 *expert_scales; /* as in lks_route_args, like the temperature */
    float temperature;
    lks_gate_kind gate;
    int top_k;
    bool renormalise;
} lks_expert_layer;

typedef struct {
    lks_device *device;           /* NULL for a dry run, which only takes from the workspace */
    lks_all2all *all2all;         /* if the placement dispatches */
    lks_arena *workspace;         /* what is taken is free again once the block has run */
    const lks_bf16 *input;        /* [tokens, hidden], the same on all ranks of a replica */
    const lks_bf16 *router_input; /* likewise; NULL if the router reads `input` */
    lks_bf16 *partial;    /* [tokens, hidden]: those ranks' terms sum to the block's output */
    const int32_t *slots; /* [tokens] */
    int padding_slot;     /* its tokens go to no expert, and get zeros */
    int tokens;
    /* If the placement dispatches: this rank's lks_share of the tokens, and the most that any rank
     * of the job has. */
    lks_range own;
    int capacity;
    uint32_t *counters; /* as in lks_experts_args, like the tally */
    uint64_t *tally;
} lks_expert_step;

void lks_run_expert_layer(const lks_expert_layer *layer, const lks_expert_step *step);
