#include "collectives/all2all.h"

#include "base/log.h"
#include "base/memory.h"
#include "collectives/self_test.h"
#include "kernels/profile.h"

typedef struct {
    lks_bf16 *values; /* FP8 ones fill the first half */
    float *scales;
    lks_expert_route *routes;
} row_buffers;

struct lks_all2all {
    lks_channel channel;
    lks_all2all_size size;
    lks_collective_counts *counts;
    bool in_tree;
    row_buffers arrived;
    lks_bf16 *results, *inbox;
    lks_parcel *parcels; /* [2 (sent, received), ranks] */
};

static size_t count_rows(lks_all2all_size size) {
    return (size_t)size.ranks * size.capacity;
}

static row_buffers take_rows(lks_all2all_size size, lks_arena *memory) {
    row_buffers rows;
    rows.values = LKS_TAKE(memory, lks_bf16, count_rows(size) * size.hidden);
    rows.scales = LKS_TAKE(memory, float,
                           count_rows(size) * lks_scales_for(LKS_QUANTISE_PER_GROUP, size.hidden));
    rows.routes = LKS_TAKE(memory, lks_expert_route, count_rows(size) * size.top_k);
    return rows;
}

static void take_buffers(lks_all2all *all2all, lks_arena *memory) {
    all2all->arrived = take_rows(all2all->size, memory);
    all2all->results = LKS_TAKE(memory, lks_bf16, count_rows(all2all->size) * all2all->size.hidden);
}

static size_t inbox_bytes(lks_all2all_size size) {
    size_t rows = (size_t)2 * size.ranks * LKS_MOST_TRADED_TOKENS;
    return lks_round_up((int64_t)(sizeof(lks_bf16) * rows * lks_traded_row(size.hidden)),
                        LKS_ARENA_ALIGNMENT);
}

static size_t channel_bytes(lks_all2all_size size) {
    lks_arena memory = {0};
    take_buffers(&(lks_all2all){.size = size}, &memory);
    return inbox_bytes(size) +
           lks_max((int64_t)memory.peak, (int64_t)lks_round_trip_bytes(size.ranks, size.hidden));
}

size_t lks_all2all_bytes(lks_all2all_size size) {
    return sizeof(lks_peer_header) + channel_bytes(size);
}

size_t lks_all2all_scratch_bytes(lks_all2all_size size) {
    lks_arena memory = {0};
    take_rows(size, &memory);
    return memory.peak;
}

static bool choose_path(lks_all2all *all2all, lks_all2all_path wanted, lks_error *error) {
    lks_channel *channel = &all2all->channel;
    lks_error fault;
    if (channel->mapping) {
        all2all->inbox = lks_channel_take_inbox(channel, inbox_bytes(all2all->size));
        if (lks_test_round_trip(channel, all2all->inbox, all2all->size.hidden, &fault)) {
            return true;
        }
        all2all->inbox = NULL;
        if (!lks_channel_drop_peers(channel, &fault, error)) {
            return false;
        }
    }
    if (wanted == LKS_ALL2ALL_PEER) {
        return LKS_FAIL(error, "--all2all peer cannot be had, because %s; --all2all auto uses %s",
                        channel->why_no_peers.message, channel->carrier->library_name);
    }
    return lks_channel_open_library(channel, error);
}

lks_all2all *lks_all2all_create(const lks_all2all_setup *setup, lks_error *error) {
    lks_all2all *all2all = LKS_NEW(lks_all2all, 1);
    all2all->size = setup->size;
    all2all->counts = setup->counts;
    all2all->in_tree = setup->settings->in_tree;
    all2all->parcels = LKS_NEW(lks_parcel, 2 * (size_t)setup->size.ranks);
    lks_all2all_path wanted = setup->settings->all2all;
    lks_channel_setup channel = {
        .world = setup->world,
        .placement = setup->placement,
        .carrier = setup->carrier,
        .bytes = channel_bytes(setup->size),
        .refuse_peers = wanted == LKS_ALL2ALL_LIBRARY ? "--all2all library asks for it" : NULL,
        .stall_timeout = setup->settings->stall_timeout,
    };
    if (!lks_channel_open(&all2all->channel, &channel, error) ||
        !choose_path(all2all, wanted, error)) {
        lks_all2all_destroy(all2all);
        return NULL;
    }
    take_buffers(all2all, &all2all->channel.memory);
    return all2all;
}

void lks_all2all_destroy(lks_all2all *all2all) {
    if (all2all) {
        lks_channel_close(&all2all->channel);
        free(all2all->parcels);
        free(all2all);
    }
}

bool lks_all2all_uses_peers(const lks_all2all *all2all) {
    return all2all->channel.mapping != NULL;
}

void lks_all2all_explain(const lks_all2all *all2all) {
    const lks_channel *channel = &all2all->channel;
    if (channel->mapping) {
        lks_log("all2all: peer memory, because the ranks map each other's (%s)",
                channel->carrier->peer_name);
    } else {
        lks_log("all2all: %s, because %s", channel->carrier->library_name,
                channel->why_no_peers.message);
    }
}

bool lks_all2all_healthy(const lks_all2all *all2all, lks_error *error) {
    return !all2all || lks_channel_healthy(&all2all->channel, error);
}

/* Trades equal blocks of `bytes` with every rank. How much of a block matters is known only on the
 * device, so all of it goes. */
static void exchange(lks_all2all *all2all, void *sent, void *received, size_t bytes) {
    int ranks = all2all->size.ranks;
    for (int peer = 0; peer < ranks; peer++) {
        all2all->parcels[peer] = (lks_parcel){(char *)sent + peer * bytes, bytes};
        all2all->parcels[ranks + peer] = (lks_parcel){(char *)received + peer * bytes, bytes};
    }
    all2all->channel.carrier->library_exchange(all2all->channel.library, all2all->parcels,
                                               all2all->parcels + ranks);
}

/* Without peers the kernels work on the scratch, where results return in place of the values. */
static lks_all2all_args kernel_args(const lks_all2all *all2all, const lks_journey *journey) {
    lks_all2all_size size = all2all->size;
    size.capacity = journey->capacity;
    lks_arena scratch = {.base = journey->scratch, .capacity = lks_all2all_scratch_bytes(size)};
    row_buffers rows = all2all->channel.mapping ? all2all->arrived : take_rows(size, &scratch);
    return (lks_all2all_args){
        .input = journey->input,
        .scaling = journey->scaling,
        .routes = journey->routes,
        .output = journey->output,
        .sent_values = rows.values,
        .sent_scales = rows.scales,
        .sent_routes = rows.routes,
        .results = all2all->channel.mapping ? all2all->results : rows.values,
        .inbox = journey->capacity <= LKS_MOST_TRADED_TOKENS ? all2all->inbox : NULL,
        .spread = journey->spread,
        .tokens = journey->tokens,
        .capacity = journey->capacity,
        .hidden = size.hidden,
        .top_k = size.top_k,
        .in_tree = all2all->in_tree,
    };
}

lks_routed_rows lks_dispatch(lks_all2all *all2all, const lks_journey *journey) {
    int count = journey->spread.groups * journey->spread.split * journey->capacity;
    if (!all2all) {
        return (lks_routed_rows){.scaling = journey->scaling, .count = count};
    }
    const lks_channel *channel = &all2all->channel;
    LKS_SPAN(channel->team.device, LKS_SPAN_COLLECTIVE, "dispatch");
    lks_all2all_args args = kernel_args(all2all, journey);
    channel->carrier->dispatch(channel->team.device, channel->mapping ? &channel->peers : NULL,
                               &args);
    int scales = lks_scales_for(args.scaling.kind, args.hidden);
    if (!channel->mapping) {
        size_t value_bytes = args.scaling.kind ? sizeof(lks_fp8) : sizeof(lks_bf16);
        exchange(all2all, args.sent_routes, all2all->arrived.routes,
                 sizeof(lks_expert_route) * args.capacity * args.top_k);
        exchange(all2all, args.sent_values, all2all->arrived.values,
                 value_bytes * args.capacity * args.hidden);
        if (scales) {
            exchange(all2all, args.sent_scales, all2all->arrived.scales,
                     sizeof(float) * args.capacity * scales);
        }
    }
    all2all->counts->all2all++;
    return (lks_routed_rows){
        .values = all2all->arrived.values,
        .scaling = {args.scaling.kind, scales ? all2all->arrived.scales : args.scaling.scales},
        .routes = all2all->arrived.routes,
        .results = all2all->results,
        .count = count};
}

void lks_combine(lks_all2all *all2all, const lks_journey *journey) {
    if (!all2all) {
        return;
    }
    const lks_channel *channel = &all2all->channel;
    LKS_SPAN(channel->team.device, LKS_SPAN_COLLECTIVE, "combine");
    lks_all2all_args args = kernel_args(all2all, journey);
    if (!channel->mapping) {
        exchange(all2all, all2all->results, args.sent_values,
                 sizeof(lks_bf16) * args.capacity * args.hidden);
    }
    channel->carrier->combine(channel->team.device, channel->mapping ? &channel->peers : NULL,
                              &args);
}
