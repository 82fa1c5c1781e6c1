#include "launcher/bench/all2all_trial.h"

#include "base/memory.h"
#include "launcher/bench/timing.h"

enum {
    MOST_CALLS = 200,   /* in a run, each on rows of its own */
    CALLED_ROWS = 1024, /* a run stops at about this many tokens, if one call has fewer */
    CHECKED_TOKENS = 6,
    REPEATS = 5,
};

typedef enum {
    INPUTS,
    RESULTS,
    PICKS,
} value_kind;

struct lks_all2all_trial {
    lks_all2all_trial_setup setup;
    const lks_world *world;
    lks_device *device;
    lks_all2all *all2all;
    lks_collective_counts counts;
    void *memory, *scratch;
    lks_bf16 *input, *output;
    lks_expert_route *routes;
    int rows; /* of each of these */

    int tokens, calls;
    lks_routed_rows arrived;
    uint64_t run; /* each has its own values, so stale ones cannot pass */
    int64_t wrong;
};

/* Any rank can work out any other's routes. */
static void draw_routes(const lks_all2all_trial *trial, int rank, int row,
                        lks_expert_route *routes) {
    uint64_t key = lks_random(rank, row);
    for (int drawn = 0, draws = 0; drawn < trial->setup.size.top_k; draws++) {
        int expert = (int)(lks_random(key, draws) % trial->setup.spread.experts);
        int place = 0;
        while (place < drawn && routes[place].expert != expert) {
            place++;
        }
        routes[place] = (lks_expert_route){.expert = expert, .weight = 1};
        drawn += place == drawn;
    }
}

static bool upload_routes(const lks_all2all_trial *trial, lks_error *error) {
    size_t top_k = trial->setup.size.top_k;
    lks_expert_route *routes = LKS_NEW(lks_expert_route, trial->rows * top_k);
    for (int row = 0; row < trial->rows; row++) {
        draw_routes(trial, trial->world->rank, row, routes + row * top_k);
    }
    lks_device_copy(trial->device, trial->routes, routes, sizeof *routes * trial->rows * top_k);
    bool ok = trial->device->runtime->finish(trial->device, error);
    free(routes);
    return ok;
}

static void take_buffers(lks_all2all_trial *trial, lks_arena *memory) {
    lks_all2all_size size = trial->setup.size;
    trial->input = LKS_TAKE(memory, lks_bf16, (size_t)trial->rows * size.hidden);
    trial->output = LKS_TAKE(memory, lks_bf16, (size_t)trial->rows * size.hidden);
    trial->routes = LKS_TAKE(memory, lks_expert_route, (size_t)trial->rows * size.top_k);
    trial->scratch = lks_arena_take(memory, lks_all2all_scratch_bytes(size));
}

static bool allocate_buffers(lks_all2all_trial *trial, lks_error *error) {
    lks_arena needed = {0};
    take_buffers(trial, &needed);
    trial->memory = trial->device->runtime->allocate(trial->device, needed.peak, error);
    take_buffers(trial, &(lks_arena){.base = trial->memory, .capacity = needed.peak});
    return trial->memory && upload_routes(trial, error);
}

lks_all2all_trial *lks_all2all_trial_open(const lks_all2all_trial_setup *setup, lks_error *error) {
    lks_all2all_trial *trial = LKS_NEW(lks_all2all_trial, 1);
    trial->setup = *setup;
    trial->world = setup->bench->world;
    trial->device = setup->placement->device;
    trial->rows = (int)lks_max(setup->size.capacity, CALLED_ROWS);
    lks_all2all_setup all2all = {.world = trial->world,
                                 .placement = setup->placement,
                                 .settings = &setup->bench->options->settings.collectives,
                                 .size = setup->size,
                                 .counts = &trial->counts};
    trial->all2all = lks_all2all_create(&all2all, error);
    if (trial->all2all && lks_world_agree(trial->world, allocate_buffers(trial, error), error)) {
        return trial;
    }
    lks_all2all_trial_close(trial);
    return NULL;
}

void lks_all2all_trial_close(lks_all2all_trial *trial) {
    lks_all2all_destroy(trial->all2all);
    trial->device->runtime->release(trial->device, trial->memory);
    free(trial);
}

bool lks_all2all_trial_uses_peers(const lks_all2all_trial *trial) {
    return lks_all2all_uses_peers(trial->all2all);
}

static lks_dummy values_of(const lks_all2all_trial *trial, value_kind kind, int rank) {
    return (lks_dummy){.key = lks_random(lks_random(kind, trial->run), rank), .spread = 1};
}

static void fill(const lks_all2all_trial *trial, lks_bf16 *target, int rows, value_kind kind) {
    lks_fill_rows(trial->device, target, rows, trial->setup.size.hidden,
                  values_of(trial, kind, trial->world->rank));
}

static lks_journey journey_of(const lks_all2all_trial *trial, int call) {
    size_t row = (size_t)call * trial->tokens;
    return (lks_journey){
        .input = trial->input + row * trial->setup.size.hidden,
        .routes = trial->routes + row * trial->setup.size.top_k,
        .output = trial->output + row * trial->setup.size.hidden,
        .scratch = trial->scratch,
        .spread = trial->setup.spread,
        .tokens = trial->tokens,
        .capacity = trial->tokens,
    };
}

/* An empty journey leaves the results that all calls will return, and starts the clocks together.
 */
static void prepare(void *context) {
    lks_all2all_trial *trial = context;
    trial->run++;
    fill(trial, trial->input, trial->calls * trial->tokens, INPUTS);
    MPI_Barrier(trial->world->all);
    lks_journey empty = journey_of(trial, 0);
    empty.tokens = 0;
    trial->arrived = lks_dispatch(trial->all2all, &empty);
    fill(trial, trial->arrived.results, trial->arrived.count, RESULTS);
    lks_combine(trial->all2all, &empty);
}

static void queue_calls(void *context) {
    lks_all2all_trial *trial = context;
    for (int call = 0; call < trial->calls; call++) {
        lks_journey journey = journey_of(trial, call);
        lks_dispatch(trial->all2all, &journey);
        lks_combine(trial->all2all, &journey);
    }
}

static bool goes_to(const lks_all2all_trial *trial, int source, int row, int target) {
    lks_expert_route routes[LKS_MAX_TOP_K];
    draw_routes(trial, source, row, routes);
    return lks_rank_needs(trial->setup.spread, target, routes, trial->setup.size.top_k);
}

static void add_row(const lks_all2all_trial *trial, lks_dummy values, size_t row, float *sums) {
    int hidden = trial->setup.size.hidden;
    for (int i = 0; i < hidden; i++) {
        sums[i] += lks_from_bf16(lks_dummy_value(values, row * hidden + i));
    }
}

/* Compares a row on the device with `expected`, which it zeroes. */
static void compare(lks_all2all_trial *trial, const lks_bf16 *rows, size_t row, float *expected) {
    int hidden = trial->setup.size.hidden;
    lks_bf16 *found = LKS_NEW(lks_bf16, hidden);
    lks_device_copy(trial->device, found, rows + row * hidden, sizeof *found * hidden);
    trial->device->runtime->finish(trial->device, &(lks_error){{0}});
    for (int i = 0; i < hidden; i++) {
        trial->wrong += lks_from_bf16(found[i]) != lks_from_bf16(lks_to_bf16(expected[i]));
        expected[i] = 0;
    }
    free(found);
}

/* One token that came back, from any call, and one that arrived in the last. */
static void check_tokens(lks_all2all_trial *trial, uint64_t pick) {
    int rank = trial->world->rank, tokens = trial->tokens;
    float *expected = LKS_NEW(float, trial->setup.size.hidden);
    int row = (int)(pick % ((uint64_t)trial->calls * tokens));
    for (int peer = 0; peer < trial->world->size; peer++) {
        if (goes_to(trial, rank, row, peer)) {
            add_row(trial, values_of(trial, RESULTS, peer), rank * tokens + row % tokens, expected);
        }
    }
    compare(trial, trial->output, row, expected);

    int arrival = (int)(pick % trial->arrived.count);
    int source = arrival / tokens, sent = (trial->calls - 1) * tokens + arrival % tokens;
    if (goes_to(trial, source, sent, rank)) {
        add_row(trial, values_of(trial, INPUTS, source), sent, expected);
        compare(trial, trial->arrived.values, arrival, expected);
    }
    free(expected);
}

static void inspect(void *context) {
    lks_all2all_trial *trial = context;
    lks_error error;
    if (!trial->device->runtime->healthy(trial->device, &error) ||
        !lks_all2all_healthy(trial->all2all, &error)) {
        lks_world_abort(trial->world, &error);
    }
    for (int i = 0; i < CHECKED_TOKENS; i++) {
        check_tokens(trial, lks_random(values_of(trial, PICKS, trial->world->rank).key, i));
    }
}

static double mean_copies(const lks_all2all_trial *trial) {
    int rows = trial->calls * trial->tokens;
    double copies = 0;
    for (int row = 0; row < rows; row++) {
        for (int peer = 0; peer < trial->world->size; peer++) {
            copies += goes_to(trial, trial->world->rank, row, peer);
        }
    }
    return copies / rows;
}

lks_all2all_timing lks_all2all_trial_run(lks_all2all_trial *trial, int tokens) {
    trial->tokens = tokens;
    trial->calls = (int)lks_min(MOST_CALLS, lks_max(1, CALLED_ROWS / tokens));
    trial->wrong = 0;
    lks_timed_work work = {.queue = queue_calls,
                           .prepare = prepare,
                           .inspect = inspect,
                           .context = trial,
                           .repeats = REPEATS};
    lks_all2all_timing timing = {.seconds =
                                     lks_time_work(trial->device, &work).median / trial->calls,
                                 .copies = mean_copies(trial)};
    MPI_Allreduce(MPI_IN_PLACE, &timing.seconds, 1, MPI_DOUBLE, MPI_MAX, trial->world->all);
    MPI_Allreduce(&trial->wrong, &timing.wrong, 1, MPI_INT64_T, MPI_SUM, trial->world->all);
    return timing;
}
