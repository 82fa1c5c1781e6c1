/* What the user may choose about collectives. */
#pragma once

#include <stdbool.h>

typedef enum {
    LKS_ALLREDUCE_AUTO,
    LKS_ALLREDUCE_ONE_SHOT,
    LKS_ALLREDUCE_TWO_SHOT,
    LKS_ALLREDUCE_LIBRARY,
} lks_allreduce_path;

typedef enum {
    LKS_ALL2ALL_AUTO,
    LKS_ALL2ALL_PEER,
    LKS_ALL2ALL_LIBRARY,
} lks_all2all_path;

typedef struct {
    lks_allreduce_path allreduce;
    lks_all2all_path all2all;
    bool fuse_allreduce, fuse_quantisation;
    bool in_tree; /* every path adds the ranks' terms as kernels/tree.h does, for --deterministic */
    /* The largest messages, in bytes, for each peer path; 0 takes the measured default. */
    long long one_shot_limit, two_shot_limit;
    double stall_timeout; /* seconds that any wait on another rank may last */
} lks_collective_settings;

/* Calls made by one rank. A replayed graph counts the calls that it holds. */
typedef struct {
    long long one_shot, two_shot, library, all2all;
} lks_collective_counts;
