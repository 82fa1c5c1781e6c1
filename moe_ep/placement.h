/* Which experts a rank holds, and which part of each. */
#pragma once

#include "collectives/peers.h"

typedef struct {
    lks_expert_spread spread; /* over the ranks that hold one copy of the experts between them */
    int rank;                 /* among those */
    bool dispatches;          /* tokens travel to the experts; otherwise every rank has them all */
    bool in_tree;             /* their results are added as kernels/tree.h says */
    lks_range held;
    int part; /* of spread.split, which cut each held expert's width */
} lks_expert_placement;

/* For `rank` of a job of `ranks`, in replicas of `tp`. With `groups` of 0 each replica splits every
 * expert over its own ranks or, `in_tree`, deals them out whole. Otherwise the job has one copy,
 * dealt to that many groups. */
lks_expert_placement lks_place_experts(int experts, int groups, int tp, int rank, int ranks,
                                       bool in_tree);
