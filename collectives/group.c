#include "collectives/group.h"

#include <limits.h>

#include "base/buffer.h"
#include "base/log.h"
#include "base/memory.h"
#include "collectives/self_test.h"
#include "kernels/profile.h"
#include "kernels/trace/tracer.h"

struct lks_group {
    lks_channel channel;
    lks_collective_counts *counts;
    bool fuse, fuse_quantisation, in_tree;
    int hidden;
    long long largest_message;
    long long one_shot_limit, two_shot_limit; /* bytes; 0 where the path is not used */
    lks_bf16 *inbox;
    lks_bf16 *tree_scratch; /* [ranks, this rank's share of the tokens, hidden] */
};

static size_t inbox_bytes(lks_device_kind kind, int ranks, int hidden) {
    if (ranks == 1 || ranks > LKS_MAX_PEERS) {
        return 0;
    }
    size_t bytes = sizeof(lks_bf16) * 2 * ranks * lks_inbox_tokens(kind) * hidden;
    return lks_round_up((int64_t)bytes, LKS_ARENA_ALIGNMENT);
}

static size_t channel_bytes(lks_device_kind kind, int ranks, int hidden, size_t shared) {
    return inbox_bytes(kind, ranks, hidden) +
           lks_max((int64_t)shared, (int64_t)lks_self_test_bytes(ranks, hidden));
}

size_t lks_group_bytes(lks_device_kind kind, int ranks, int hidden, size_t shared_bytes) {
    return sizeof(lks_peer_header) + channel_bytes(kind, ranks, hidden, shared_bytes);
}

size_t lks_tree_scratch_bytes(int ranks, int hidden, int max_tokens) {
    int64_t values = ranks == 1 ? 0 : lks_round_up(max_tokens, ranks) * hidden;
    return lks_round_up((int64_t)sizeof(lks_bf16) * values, LKS_ARENA_ALIGNMENT);
}

static void choose_limits(lks_group *group, const lks_collective_settings *settings) {
    const lks_channel *channel = &group->channel;
    if (!channel->mapping) {
        return;
    }
    if (settings->allreduce == LKS_ALLREDUCE_ONE_SHOT) {
        group->one_shot_limit = LLONG_MAX;
    } else if (settings->allreduce == LKS_ALLREDUCE_TWO_SHOT) {
        group->two_shot_limit = LLONG_MAX;
    } else {
        group->one_shot_limit = settings->one_shot_limit
                                    ? settings->one_shot_limit
                                    : channel->carrier->one_shot_limit(&channel->team);
        group->two_shot_limit = settings->two_shot_limit
                                    ? settings->two_shot_limit
                                    : channel->carrier->two_shot_limit(&channel->team);
    }
}

static long long peer_limit(const lks_group *group) {
    return lks_max(group->one_shot_limit, group->two_shot_limit);
}

/* Makes peer memory ready and tests it, or gives it up. */
static bool prove_peers(lks_group *group, lks_error *error) {
    lks_channel *channel = &group->channel;
    size_t bytes = inbox_bytes(channel->team.device->kind, channel->team.ranks, group->hidden);
    group->inbox = lks_channel_take_inbox(channel, bytes);
    lks_error fault;
    return lks_self_test(channel, group->inbox, group->hidden, &fault) ||
           lks_channel_drop_peers(channel, &fault, error);
}

lks_group *lks_group_create(const lks_group_setup *setup, lks_error *error) {
    lks_group *group = LKS_NEW(lks_group, 1);
    group->counts = setup->counts;
    group->fuse = setup->settings->fuse_allreduce;
    group->fuse_quantisation = setup->settings->fuse_quantisation;
    group->in_tree = setup->settings->in_tree;
    group->hidden = setup->hidden;
    group->largest_message = (long long)sizeof(lks_bf16) * setup->max_tokens * setup->hidden;

    bool library_only = setup->settings->allreduce == LKS_ALLREDUCE_LIBRARY;
    lks_channel_setup channel = {
        .world = setup->world,
        .placement = setup->placement,
        .team = setup->world->rank / setup->ranks,
        .carrier = setup->carrier,
        .bytes = channel_bytes(setup->placement->device->kind, setup->ranks, setup->hidden,
                               setup->shared_bytes),
        .refuse_peers = library_only ? "--allreduce library asks for it" : NULL,
        .stall_timeout = setup->settings->stall_timeout,
    };
    bool ok = lks_channel_open(&group->channel, &channel, error) &&
              (!group->channel.mapping || prove_peers(group, error));
    choose_limits(group, setup->settings);
    if (ok && setup->ranks > 1 && group->largest_message > peer_limit(group)) {
        ok = lks_channel_open_library(&group->channel, error);
    }
    if (!lks_world_agree(setup->world, ok, error)) {
        lks_group_destroy(group);
        return NULL;
    }
    if (group->in_tree) {
        size_t bytes = lks_tree_scratch_bytes(setup->ranks, setup->hidden, setup->max_tokens);
        group->tree_scratch = lks_arena_take(&group->channel.memory, bytes);
    }
    return group;
}

void lks_group_destroy(lks_group *group) {
    if (group) {
        lks_channel_close(&group->channel);
        free(group);
    }
}

void lks_group_explain(const lks_group *group) {
    const lks_channel *channel = &group->channel;
    const char *library = channel->carrier->library_name;
    if (channel->team.ranks == 1) {
        return;
    }
    if (!channel->mapping) {
        lks_log("allreduce: %s, because %s", library, channel->why_no_peers.message);
        return;
    }
    lks_buffer paths = {0};
    if (group->one_shot_limit >= group->largest_message) {
        lks_buffer_format(&paths, "one-shot for all sizes");
    } else if (group->one_shot_limit > 0) {
        lks_buffer_format(&paths, "one-shot up to %s, ", lks_bytes(group->one_shot_limit).text);
    }
    if (peer_limit(group) < group->largest_message) {
        if (group->two_shot_limit > group->one_shot_limit) {
            lks_buffer_format(&paths, "two-shot up to %s, ", lks_bytes(group->two_shot_limit).text);
        }
        lks_buffer_format(&paths, "%s above", library);
    } else if (group->one_shot_limit < group->largest_message) {
        lks_buffer_format(&paths, "two-shot %s", paths.length ? "above" : "for all sizes");
    }
    lks_log("allreduce: %s, %s, because the ranks map each other's memory (%s)", paths.data,
            group->fuse ? "fused with the norm" : "not fused", channel->carrier->peer_name);
    lks_buffer_free(&paths);
}

lks_arena lks_group_memory(const lks_group *group) {
    const lks_arena *memory = &group->channel.memory;
    return (lks_arena){.base = memory->base + memory->used,
                       .capacity = memory->capacity - memory->used};
}

bool lks_group_healthy(const lks_group *group, lks_error *error) {
    return lks_channel_healthy(&group->channel, error);
}

static bool goes_over_peers(const lks_group *group, int tokens) {
    return (long long)sizeof(lks_bf16) * tokens * group->hidden <= peer_limit(group);
}

static void reduce_over_peers(lks_group *group, const lks_add_norm_args *norm) {
    const lks_channel *channel = &group->channel;
    long long bytes = (long long)sizeof(lks_bf16) * norm->tokens * norm->hidden;
    lks_peer_allreduce_args args = {*norm, group->inbox,
                                    lks_inbox_tokens(channel->team.device->kind), group->in_tree};
    if (bytes <= group->one_shot_limit) {
        channel->carrier->one_shot(channel->team.device, &channel->peers, &args);
        group->counts->one_shot++;
    } else {
        channel->carrier->two_shot(channel->team.device, &channel->peers, &args);
        group->counts->two_shot++;
    }
}

/* A library adds in an order of its own, so here it only brings each rank every term of its share
 * of the tokens. */
static void sum_in_tree(lks_group *group, lks_bf16 *values, int tokens) {
    const lks_channel *channel = &group->channel;
    const lks_team *team = &channel->team;
    size_t hidden = group->hidden;
    lks_range own = lks_share(tokens, team->rank, team->ranks);
    lks_sum_tree_args sum = {.terms = group->tree_scratch,
                             .output = values + own.first * hidden,
                             .count = team->ranks,
                             .length = own.count * hidden};
    lks_parcel sent[LKS_LEAVES], received[LKS_LEAVES];
    for (int peer = 0; peer < team->ranks; peer++) {
        lks_range theirs = lks_share(tokens, peer, team->ranks);
        sent[peer] =
            (lks_parcel){values + theirs.first * hidden, sizeof *values * theirs.count * hidden};
        received[peer] =
            (lks_parcel){group->tree_scratch + peer * sum.length, sizeof *values * sum.length};
    }
    channel->carrier->library_exchange(channel->library, sent, received);
    team->device->ops->sum_tree(team->device, &sum);
    lks_all_gather(group, values, tokens, sizeof *values * hidden);
}

void lks_allreduce(lks_group *group, lks_bf16 *values, int tokens) {
    if (!group || group->channel.team.ranks == 1 || tokens == 0) {
        return;
    }
    LKS_SPAN(group->channel.team.device, LKS_SPAN_COLLECTIVE, "allreduce");
    lks_add_norm_args sum_alone = {
        .input = values, .output = values, .tokens = tokens, .hidden = group->hidden};
    if (goes_over_peers(group, tokens)) {
        reduce_over_peers(group, &sum_alone);
        return;
    }
    if (group->in_tree) {
        sum_in_tree(group, values, tokens);
    } else {
        group->channel.carrier->library_sum(group->channel.library, values,
                                            (size_t)tokens * group->hidden);
    }
    group->counts->library++;
}

void lks_allreduce_values(lks_group *group, lks_bf16 *values, size_t count) {
    if (!group) {
        return;
    }
    size_t most = group->largest_message / sizeof *values;
    for (size_t done = 0; done < count; done += most) {
        int64_t part = lks_min((int64_t)most, (int64_t)(count - done));
        lks_allreduce(group, values + done, (int)lks_divide_up(part, group->hidden));
    }
}

void lks_group_note_progress(const lks_group *group) {
    if (group) {
        lks_watchdog_note_progress(group->channel.team.watchdog);
    }
}

/* The normed values take the place of the input until they are quantised. */
static void reduce_and_then_quantise(lks_group *group, const lks_add_norm_args *args) {
    lks_add_norm_args norm = *args;
    norm.output = (lks_bf16 *)args->input;
    norm.quantisation = LKS_QUANTISE_NONE;
    norm.scales = NULL;
    lks_allreduce_norm(group, &norm);
    lks_quantise_args quantise = {.input = args->input,
                                  .output = args->output,
                                  .scaling = {args->quantisation, args->scales},
                                  .tokens = args->tokens,
                                  .width = args->hidden};
    lks_device *device = group->channel.team.device;
    device->ops->quantise(device, &quantise);
}

void lks_allreduce_norm(lks_group *group, const lks_add_norm_args *args) {
    if (!group || args->tokens == 0) {
        return;
    }
    lks_group_note_progress(group);
    lks_device *device = group->channel.team.device;
    if (args->quantisation && !group->fuse_quantisation) {
        reduce_and_then_quantise(group, args);
    } else if (group->fuse && goes_over_peers(group, args->tokens)) {
        lks_tracer_note_norm(device, args);
        LKS_SPAN(device, LKS_SPAN_COLLECTIVE, "allreduce_norm");
        reduce_over_peers(group, args);
    } else {
        lks_allreduce(group, (lks_bf16 *)args->input, args->tokens);
        device->ops->add_norm(device, args);
    }
}

void lks_all_gather(lks_group *group, void *rows, int count, size_t row_bytes) {
    if (!group || group->channel.team.ranks == 1 || count == 0) {
        return;
    }
    const lks_channel *channel = &group->channel;
    const lks_team *team = &channel->team;
    LKS_SPAN(team->device, LKS_SPAN_COLLECTIVE, "all_gather");
    lks_range own = lks_share(count, team->rank, team->ranks);
    char *own_rows = (char *)rows + own.first * row_bytes;
    if (channel->mapping) {
        lks_push_args push = {.bytes = row_bytes,
                              .source_stride = row_bytes,
                              .target_stride = row_bytes,
                              .total_bytes = count * row_bytes};
        for (int peer = 0; peer < team->ranks; peer++) {
            push.to[peer].source = push.to[peer].target = own_rows;
            push.to[peer].rows = peer == team->rank ? 0 : own.count;
        }
        channel->carrier->push(team->device, &channel->peers, &push);
        return;
    }
    lks_parcel *parcels = LKS_NEW(lks_parcel, 2 * (size_t)team->ranks);
    for (int peer = 0; peer < team->ranks; peer++) {
        lks_range theirs = lks_share(count, peer, team->ranks);
        if (peer != team->rank) {
            parcels[peer] = (lks_parcel){own_rows, own.count * row_bytes};
            parcels[team->ranks + peer] =
                (lks_parcel){(char *)rows + theirs.first * row_bytes, theirs.count * row_bytes};
        }
    }
    channel->carrier->library_exchange(channel->library, parcels, parcels + team->ranks);
    free(parcels);
}

static void deal_through_library(const lks_channel *channel, const lks_deal_args *args) {
    const lks_team *team = &channel->team;
    size_t own_rows = lks_share(args->count, team->rank, team->ranks).count;
    lks_parcel *sent = LKS_NEW(lks_parcel, 2 * (size_t)team->ranks);
    lks_parcel *received = sent + team->ranks;
    for (int peer = 0; peer < team->ranks; peer++) {
        lks_range theirs = lks_share(args->count, peer, team->ranks);
        sent[peer] = (lks_parcel){(char *)args->columns + theirs.first * args->bytes,
                                  theirs.count * args->bytes};
        received[peer] = (lks_parcel){(char *)args->scratch + peer * own_rows * args->bytes,
                                      own_rows * args->bytes};
    }
    channel->carrier->library_exchange(channel->library, sent, received);
    for (int peer = 0; peer < team->ranks; peer++) {
        lks_copy_args copy = {.target = (char *)args->rows + peer * args->bytes,
                              .source = received[peer].data,
                              .bytes = args->bytes,
                              .rows = own_rows,
                              .target_stride = team->ranks * args->bytes,
                              .source_stride = args->bytes};
        team->device->runtime->copy(team->device, &copy);
    }
    free(sent);
}

void lks_deal_rows(lks_group *group, const lks_deal_args *args) {
    if (!group || args->count == 0) {
        return;
    }
    const lks_channel *channel = &group->channel;
    const lks_team *team = &channel->team;
    LKS_SPAN(team->device, LKS_SPAN_COLLECTIVE, "deal_rows");
    if (!channel->mapping) {
        deal_through_library(channel, args);
        return;
    }
    lks_push_args push = {.bytes = args->bytes,
                          .source_stride = args->bytes,
                          .target_stride = team->ranks * args->bytes,
                          .total_bytes = args->count * args->bytes};
    for (int peer = 0; peer < team->ranks; peer++) {
        lks_range theirs = lks_share(args->count, peer, team->ranks);
        push.to[peer].source = (const char *)args->columns + theirs.first * args->bytes;
        push.to[peer].target = (char *)args->rows + team->rank * args->bytes;
        push.to[peer].rows = theirs.count;
    }
    channel->carrier->push(team->device, &channel->peers, &push);
}
