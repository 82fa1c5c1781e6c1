/* Which part of a model one of `ranks` ranks holds. Any count works: shares are uneven where they
 * must be, and may be empty. No cut falls inside a quantisation group. */
#pragma once

#include "moe_ep/placement.h"
#include "rank/layout.h"
#include "rank/models/architecture.h"

/* Every KV head here serves the same number of these query heads. When the KV heads run out,
 * several ranks keep the same one and divide its query heads. */
typedef struct {
    lks_range heads, kv_heads;
} lks_head_share;

typedef struct {
    int rank, ranks;
    bool in_tree; /* it is made of whole leaves of kernels/tree.h */
    lks_head_share attention[LKS_ATTENTION_KINDS];
    lks_range delta_heads; /* key heads, each with its value heads */
    lks_tower_split tower_split;
    lks_range vocabulary;
    int vocabulary_stride; /* rows of the embedding and the head, padded alike on all ranks */
    lks_expert_placement experts;
} lks_shard;

lks_shard lks_shard_of(const lks_architecture *architecture, lks_layout layout, int world_rank);

/* A leaf of the tree, which is what a rank has when there is one for each. */
lks_shard lks_leaf_shard(const lks_architecture *architecture, int leaf);

/* The rank's part of the delta layers' shape. */
lks_delta_shape lks_shard_delta(const lks_architecture *architecture, const lks_shard *shard);

/* The rank's part of a feed-forward's width, cut between blocks of lks_width_block. */
lks_range lks_shard_width(const lks_feed_forward_description *layer, int rank, int ranks);
