/* How the tokens of a job fell on its experts and ranks. Host memory only. */
#pragma once

#include "moe_ep/placement.h"

/* A route is one token's visit to one expert. */
typedef struct {
    int layers, experts, top_k, ranks;
    int64_t steps;          /* of one copy of the experts, summed over the copies */
    double uniform_touched; /* lks_uniformly_touched, summed over those steps */

    /* From the ranks' tallies. */
    int64_t *tokens;      /* [layers, experts] */
    int64_t *rank_routes; /* [ranks] */
    int64_t touched;      /* experts that had any token, summed over layers and steps */
} lks_expert_load;

/* How many distinct experts `tokens` tokens are expected to reach if each picks top_k at random. */
double lks_uniformly_touched(int experts, int top_k, double tokens);

/* `layers` counts those with experts. */
lks_expert_load lks_expert_load_create(int layers, int experts, int top_k, int ranks);
void lks_expert_load_free(lks_expert_load *load);

/* Counts a step that brings `tokens` to one copy of the experts. */
void lks_expert_load_note_step(lks_expert_load *load, int64_t tokens);

/* Forgets the tallies, and keeps the steps. */
void lks_expert_load_clear(lks_expert_load *load);

/* Adds a rank's tallies, [layers, placement->held.count + 1], each as in lks_experts_args. */
void lks_expert_load_add(lks_expert_load *load, int rank, const lks_expert_placement *placement,
                         const uint64_t *tallies);

typedef struct {
    double rank_imbalance;              /* the busiest rank's routes over the mean */
    double touched, touched_if_uniform; /* distinct experts in a layer and step, on average */
} lks_expert_balance;

/* All NaN until there has been a step. */
lks_expert_balance lks_expert_load_balance(const lks_expert_load *load);
