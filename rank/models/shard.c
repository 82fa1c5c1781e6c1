#include "rank/models/shard.h"

static lks_range clip(int first, int count, int total) {
    int start = (int)lks_min(first, total);
    return (lks_range){start, (int)lks_min(count, total - start)};
}

/* A share of `total` things that are dealt in units. The last unit may be short. */
static lks_range share_units(int total, int unit, int part, int parts) {
    lks_range units = lks_share((int)lks_divide_up(total, unit), part, parts);
    return clip(units.first * unit, units.count * unit, total);
}

/* The fewest runs of `columns` that make whole groups in every mixer's output. Groups are
 * powers of two, so the largest holds all others. */
static int runs_in_whole_groups(const lks_architecture *architecture, int columns) {
    int group = 1;
    for (int i = 0; i < architecture->layer_count; i++) {
        group = (int)lks_max(group, architecture->layers[i].attention.output_format.group);
        group = (int)lks_max(group, architecture->layers[i].delta.output_format.group);
    }
    int runs = 1;
    while (runs * columns % group != 0) {
        runs *= 2;
    }
    return runs;
}

static lks_head_share share_heads(const lks_architecture *architecture, int kind, int rank,
                                  int ranks) {
    lks_attention_description attention = lks_architecture_attention(architecture, kind);
    lks_head_share share = {0};
    if (attention.heads == 0) {
        return share;
    }
    int served = attention.heads / attention.kv_heads;
    int kv_unit = runs_in_whole_groups(architecture, served * attention.head_dim);
    if (ranks <= attention.kv_heads || kv_unit > 1) {
        share.kv_heads = share_units(attention.kv_heads, kv_unit, rank, ranks);
        share.heads = (lks_range){share.kv_heads.first * served, share.kv_heads.count * served};
        return share;
    }
    int kv_head = 0;
    lks_range keepers = lks_share(ranks, 0, attention.kv_heads);
    while (rank >= keepers.first + keepers.count) {
        keepers = lks_share(ranks, ++kv_head, attention.kv_heads);
    }
    int unit = runs_in_whole_groups(architecture, attention.head_dim);
    share.heads = share_units(served, unit, rank - keepers.first, keepers.count);
    share.heads.first += kv_head * served;
    share.kv_heads = (lks_range){kv_head, share.heads.count > 0};
    return share;
}

static lks_range half_of(lks_range whole, int unit, int half) {
    lks_range part = share_units(whole.count, unit, half, 2);
    return (lks_range){whole.first + part.first, part.count};
}

/* A share for one of 1, 2, 4 or 8 ranks that is half of a share for half as many. The cuts of
 * share_heads nest only if the KV heads are a power of two, and then they are these. */
static lks_head_share halve_heads(const lks_architecture *architecture, int kind, int rank,
                                  int ranks) {
    lks_attention_description attention = lks_architecture_attention(architecture, kind);
    if (ranks == 1 || attention.heads == 0) {
        return (lks_head_share){{0, attention.heads}, {0, attention.kv_heads}};
    }
    lks_head_share share = halve_heads(architecture, kind, rank / 2, ranks / 2);
    int served = attention.heads / attention.kv_heads;
    int kv_unit = runs_in_whole_groups(architecture, served * attention.head_dim);
    if (share.kv_heads.count > 1 || kv_unit > 1) {
        share.kv_heads = half_of(share.kv_heads, kv_unit, rank % 2);
        share.heads = (lks_range){share.kv_heads.first * served, share.kv_heads.count * served};
        return share;
    }
    share.heads =
        half_of(share.heads, runs_in_whole_groups(architecture, attention.head_dim), rank % 2);
    share.kv_heads.count = share.heads.count > 0;
    return share;
}

static lks_range share_delta_heads(const lks_architecture *architecture, int rank, int ranks,
                                   bool in_tree) {
    lks_delta_shape delta = lks_architecture_delta(architecture);
    if (delta.key_heads == 0) {
        return (lks_range){0};
    }
    int unit =
        runs_in_whole_groups(architecture, delta.value_heads / delta.key_heads * delta.value_dim);
    if (in_tree && ranks > 1) {
        return half_of(share_delta_heads(architecture, rank / 2, ranks / 2, true), unit, rank % 2);
    }
    return share_units(delta.key_heads, unit, rank, ranks);
}

lks_shard lks_shard_of(const lks_architecture *architecture, lks_layout layout, int world_rank) {
    int rank = world_rank % layout.tp, ranks = layout.tp;
    lks_shard shard = {
        .rank = rank, .ranks = ranks, .in_tree = layout.in_tree, .tower_split = layout.tower_split};
    shard.experts = lks_place_experts(lks_architecture_experts(architecture).experts, layout.ep,
                                      layout.tp, world_rank, layout.tp * layout.dp, layout.in_tree);
    for (int kind = 0; kind < LKS_ATTENTION_KINDS; kind++) {
        shard.attention[kind] =
            (layout.in_tree ? halve_heads : share_heads)(architecture, kind, rank, ranks);
    }
    shard.delta_heads = share_delta_heads(architecture, rank, ranks, layout.in_tree);
    int stride =
        (int)lks_round_up(lks_divide_up(architecture->vocabulary, ranks), LKS_MATRIX_ROW_ALIGNMENT);
    shard.vocabulary_stride = stride;
    shard.vocabulary = clip(rank * stride, stride, architecture->vocabulary);
    return shard;
}

lks_shard lks_leaf_shard(const lks_architecture *architecture, int leaf) {
    return lks_shard_of(architecture, (lks_layout){.tp = LKS_LEAVES, .dp = 1, .in_tree = true},
                        leaf);
}

lks_delta_shape lks_shard_delta(const lks_architecture *architecture, const lks_shard *shard) {
    lks_delta_shape delta = lks_architecture_delta(architecture);
    int served = delta.key_heads ? delta.value_heads / delta.key_heads : 0;
    delta.key_heads = shard->delta_heads.count;
    delta.value_heads = delta.key_heads * served;
    return delta;
}

lks_range lks_shard_width(const lks_feed_forward_description *layer, int rank, int ranks) {
    return share_units(layer->width, lks_width_block(layer), rank, ranks);
}
