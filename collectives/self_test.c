#include "collectives/self_test.h"

#include "base/memory.h"

enum {
    ROUNDS = 4,      /* one-shot and two-shot in turn, which uses both halves of the inbox */
    ROUND_TRIPS = 4, /* without and with the inbox; later ones show what earlier ones left */
    TIMEOUT_SECONDS = 20,
};

static int test_tokens(int ranks) {
    return ranks + 1; /* every rank gets a slice, and the slices are uneven */
}

size_t lks_self_test_bytes(int ranks, int hidden) {
    return lks_round_up((int64_t)sizeof(lks_bf16) * test_tokens(ranks) * hidden,
                        LKS_ARENA_ALIGNMENT);
}

static bool matches(const lks_bf16 *sums, const lks_bf16 *inputs, int ranks, int count) {
    for (int i = 0; i < count; i++) {
        float sum = 0;
        for (int rank = 0; rank < ranks; rank++) {
            sum += lks_from_bf16(inputs[(size_t)rank * count + i]);
        }
        if (sums[i] != lks_to_bf16(sum)) {
            return false;
        }
    }
    return true;
}

static lks_bf16 *new_values(int round, int rank, int count) {
    lks_bf16 *values = LKS_NEW(lks_bf16, count);
    lks_dummy dummy = {.key = lks_random(round, rank), .spread = 1};
    for (int i = 0; i < count; i++) {
        values[i] = lks_dummy_value(dummy, i);
    }
    return values;
}

static bool run_round(const lks_channel *channel, const lks_peer_allreduce_args *args, int round,
                      lks_error *error) {
    const lks_team *team = &channel->team;
    lks_device *device = team->device;
    int count = args->norm.tokens * args->norm.hidden;
    lks_bf16 *own = new_values(round, team->rank, count);
    lks_bf16 *inputs = LKS_NEW(lks_bf16, (size_t)count * team->ranks);
    lks_device_copy(device, args->norm.output, own, count * sizeof *own);
    bool ok = device->runtime->finish(device, error);
    /* This also keeps every rank from writing to a peer whose inbox is not ready. */
    MPI_Allgather(own, count, MPI_UINT16_T, inputs, count, MPI_UINT16_T, team->comm);

    lks_peers peers = channel->peers;
    peers.timeout = TIMEOUT_SECONDS;
    (round % 2 ? channel->carrier->two_shot : channel->carrier->one_shot)(device, &peers, args);
    lks_device_copy(device, own, args->norm.output, count * sizeof *own);
    ok = ok && device->runtime->finish(device, error) &&
         (*peers.missing == 0 || LKS_FAIL(error, "a peer's writes never arrived")) &&
         (matches(own, inputs, team->ranks, count) ||
          LKS_FAIL(error, "a %s sum is wrong", round % 2 ? "two-shot" : "one-shot"));
    free(own);
    free(inputs);
    return lks_ranks_agree(team->comm, ok, error);
}

bool lks_self_test(const lks_channel *channel, lks_bf16 *inbox, int hidden, lks_error *error) {
    lks_arena memory = channel->memory;
    lks_bf16 *values = lks_arena_take(&memory, lks_self_test_bytes(channel->team.ranks, hidden));
    lks_peer_allreduce_args args = {
        .norm = {.input = values,
                 .output = values,
                 .tokens = test_tokens(channel->team.ranks),
                 .hidden = hidden},
        .inbox = inbox,
        .inbox_tokens = lks_inbox_tokens(channel->team.device->kind),
    };
    for (int round = 0; round < ROUNDS; round++) {
        if (!run_round(channel, &args, round, error)) {
            return false;
        }
    }
    return true;
}

static lks_all2all_args take_round_trip(int ranks, int hidden, lks_arena *memory) {
    lks_all2all_args args = {.spread = {.experts = ranks, .groups = ranks, .split = 1},
                             .tokens = ranks,
                             .capacity = ranks,
                             .hidden = hidden,
                             .top_k = 1};
    size_t values = (size_t)ranks * hidden;
    args.input = LKS_TAKE(memory, lks_bf16, values);
    args.routes = LKS_TAKE(memory, lks_expert_route, ranks);
    args.output = LKS_TAKE(memory, lks_bf16, values);
    args.sent_values = LKS_TAKE(memory, lks_bf16, ranks * values);
    args.sent_routes = LKS_TAKE(memory, lks_expert_route, ranks * ranks);
    args.results = LKS_TAKE(memory, lks_bf16, ranks * values);
    return args;
}

size_t lks_round_trip_bytes(int ranks, int hidden) {
    lks_arena memory = {0};
    take_round_trip((int)lks_min(ranks, LKS_MAX_PEERS), hidden, &memory);
    return memory.peak;
}

/* Token i goes to rank i, with a weight that tells its round and its source. */
static lks_expert_route test_route(int round, int source, int token) {
    return (lks_expert_route){.expert = token, .weight = (float)(round * LKS_MAX_PEERS + source)};
}

static bool routes_match(const lks_expert_route *arrived, int round, int ranks) {
    for (int row = 0; row < ranks * ranks; row++) {
        lks_expert_route sent = test_route(round, row / ranks, row % ranks);
        if (arrived[row].expert != sent.expert || arrived[row].weight != sent.weight) {
            return false;
        }
    }
    return true;
}

static bool run_round_trip(const lks_channel *channel, const lks_all2all_args *args, int round,
                           lks_error *error) {
    const lks_team *team = &channel->team;
    lks_device *device = team->device;
    int count = args->tokens * args->hidden;
    lks_bf16 *own = new_values(round, team->rank, count);
    lks_bf16 *returned = LKS_NEW(lks_bf16, count);
    lks_expert_route routes[LKS_MAX_PEERS], arrived[LKS_MAX_PEERS * LKS_MAX_PEERS];
    for (int token = 0; token < args->tokens; token++) {
        routes[token] = test_route(round, team->rank, token);
    }
    lks_device_copy(device, (void *)args->input, own, count * sizeof *own);
    lks_device_copy(device, (void *)args->routes, routes, args->tokens * sizeof *routes);

    lks_peers peers = channel->peers;
    peers.timeout = TIMEOUT_SECONDS;
    channel->carrier->dispatch(device, &peers, args);
    lks_device_copy(device, arrived, args->sent_routes,
                    sizeof *arrived * team->ranks * args->tokens);
    lks_device_copy(device, (void *)args->results, args->sent_values,
                    sizeof *own * team->ranks * count);
    channel->carrier->combine(device, &peers, args);
    lks_device_copy(device, returned, args->output, count * sizeof *own);
    bool ok = device->runtime->finish(device, error) &&
              (*peers.missing == 0 || LKS_FAIL(error, "a peer's writes never arrived")) &&
              ((routes_match(arrived, round, team->ranks) && matches(returned, own, 1, count)) ||
               LKS_FAIL(error, "a dispatched token came back changed"));
    free(own);
    free(returned);
    return lks_ranks_agree(team->comm, ok, error);
}

bool lks_test_round_trip(const lks_channel *channel, lks_bf16 *inbox, int hidden,
                         lks_error *error) {
    lks_arena memory = channel->memory;
    lks_all2all_args args = take_round_trip(channel->team.ranks, hidden, &memory);
    for (int round = 0; round < ROUND_TRIPS; round++) {
        args.inbox = round % 2 ? inbox : NULL;
        if (!run_round_trip(channel, &args, round, error)) {
            return false;
        }
    }
    return true;
}
