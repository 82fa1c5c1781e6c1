/* mpirun driver_all2all DEVICE SCENARIO...: dispatch and combine between real ranks, with every
 * route and value compared with what the host works out. */
#include <stdio.h>

#include "base/array.h"
#include "base/clock.h"
#include "base/memory.h"
#include "collectives/all2all.h"
#include "tests/collectives/rig.h"

enum {
    HIDDEN = 1040, /* no multiple of a block */
    GROUPS = HIDDEN / LKS_QUANTISATION_GROUP + 1,
    TOP_K = 3,
    CAPACITY = 70,
    REPLAYS = 60,
    POISON = 99,
};

typedef enum {
    SCATTERED, /* with padding among the tokens, and a different count on each rank */
    CROWDED,   /* full ranks, all on the last expert */
} routing;

typedef struct {
    lks_expert_spread spread;
    routing routing;
    lks_quantisation scaling; /* FP8 codes and their scales are the bytes of BF16 dummies */
    int capacity;
    uint64_t key;
} trip;

typedef struct {
    const test_job *job;
    lks_device *device;
    lks_all2all *all2all;
    lks_collective_counts counts;
    lks_error error;
    lks_bf16 *input, *output, *answers, *seen_values;
    lks_expert_route *routes, *seen_routes;
    float *scales, *seen_scales;
    void *scratch;
} station;

static void *on_device(station *self, size_t bytes) {
    void *memory = self->device->runtime->allocate(self->device, bytes, &self->error);
    REQUIRE(memory);
    return memory;
}

/* Its all2all is NULL if that was refused. */
static station *open_station(const test_job *job, lks_all2all_path path, double stall_timeout) {
    station *self = LKS_NEW(station, 1);
    self->job = job;
    self->device = job->placement.device;
    lks_all2all_setup setup = {
        .world = &job->world,
        .placement = &job->placement,
        .settings = &(lks_collective_settings){.all2all = path, .stall_timeout = stall_timeout},
        .carrier = job->carrier,
        .size = {.ranks = job->world.size, .hidden = HIDDEN, .top_k = TOP_K, .capacity = CAPACITY},
        .counts = &self->counts,
    };
    size_t values = sizeof(lks_bf16) * CAPACITY * HIDDEN;
    size_t routes = sizeof(lks_expert_route) * CAPACITY * TOP_K;
    self->input = on_device(self, values);
    self->output = on_device(self, values);
    self->routes = on_device(self, routes);
    self->answers = on_device(self, job->world.size * values);
    self->seen_values = on_device(self, job->world.size * values);
    self->seen_routes = on_device(self, job->world.size * routes);
    self->scales = on_device(self, sizeof(float) * CAPACITY * GROUPS);
    self->seen_scales = on_device(self, sizeof(float) * job->world.size * CAPACITY * GROUPS);
    self->scratch = on_device(self, lks_all2all_scratch_bytes(setup.size));
    self->all2all = lks_all2all_create(&setup, &self->error);
    return self;
}

static void close_station(station *self) {
    void *buffers[] = {self->input,   self->output,      self->routes,
                       self->answers, self->seen_values, self->seen_routes,
                       self->scratch, self->scales,      self->seen_scales};
    for (size_t i = 0; i < LKS_LENGTH(buffers); i++) {
        self->device->runtime->release(self->device, buffers[i]);
    }
    lks_all2all_destroy(self->all2all);
    free(self);
}

static int count_tokens(const trip *what, int rank) {
    if (what->routing == CROWDED) {
        return what->capacity;
    }
    return rank == 1 ? 0 : (int)lks_divide_up(what->capacity, rank + 1);
}

static void routes_of(const trip *what, int rank, int token, lks_expert_route *routes) {
    uint64_t draw = lks_random(lks_random(what->key, rank), token);
    int experts = what->spread.experts;
    bool absent =
        token >= count_tokens(what, rank) || (what->routing == SCATTERED && draw % 7 == 0);
    for (int i = 0; i < TOP_K; i++) {
        int expert =
            what->routing == CROWDED ? experts - 1 : (int)(((draw >> 8) + 2ULL * i) % experts);
        routes[i] = absent || (what->routing == CROWDED && i > 0)
                        ? (lks_expert_route){.expert = LKS_NO_EXPERT}
                        : (lks_expert_route){.expert = expert, .weight = (float)(draw % 1000 + i)};
    }
}

static lks_dummy values_of(const trip *what, int rank, bool answers) {
    return (lks_dummy){.key = lks_random(what->key + 1, 2 * rank + answers), .spread = 1};
}

static lks_dummy scales_of(const trip *what, int rank) {
    return (lks_dummy){.key = lks_random(~what->key, rank), .spread = 1};
}

static void load(station *self, const trip *what) {
    const lks_world *world = &self->job->world;
    lks_expert_route routes[CAPACITY][TOP_K];
    for (int token = 0; token < CAPACITY; token++) {
        routes_of(what, world->rank, token, routes[token]);
    }
    lks_device_copy(self->device, self->routes, routes, sizeof routes);
    lks_fill_rows(self->device, self->input, CAPACITY, HIDDEN, values_of(what, world->rank, false));
    lks_fill_rows(self->device, (lks_bf16 *)self->scales, CAPACITY, 2 * GROUPS,
                  scales_of(what, world->rank));
    lks_fill_rows(self->device, self->output, CAPACITY, HIDDEN, (lks_dummy){.mean = POISON});
    lks_fill_rows(self->device, self->answers, world->size * what->capacity, HIDDEN,
                  values_of(what, world->rank, true));
    REQUIRE(self->device->runtime->finish(self->device, &self->error));
}

/* In place of experts it keeps what arrived, and answers every row. */
static void queue_trip(station *self, const trip *what) {
    lks_journey journey = {.input = self->input,
                           .scaling = {what->scaling, self->scales},
                           .routes = self->routes,
                           .output = self->output,
                           .scratch = self->scratch,
                           .spread = what->spread,
                           .tokens = count_tokens(what, self->job->world.rank),
                           .capacity = what->capacity};
    lks_routed_rows rows = lks_dispatch(self->all2all, &journey);
    size_t bytes = sizeof(lks_bf16) * rows.count * HIDDEN;
    lks_device_copy(self->device, self->seen_values, rows.values, bytes);
    REQUIRE(rows.scaling.kind == what->scaling);
    REQUIRE(what->scaling != LKS_QUANTISE_STATIC || rows.scaling.scales == self->scales);
    lks_device_copy(self->device, self->seen_scales, rows.scaling.scales,
                    sizeof(float) * rows.count * lks_scales_for(what->scaling, HIDDEN));
    lks_device_copy(self->device, self->seen_routes, rows.routes,
                    sizeof *rows.routes * rows.count * TOP_K);
    lks_device_copy(self->device, rows.results, self->answers, bytes);
    lks_combine(self->all2all, &journey);
}

/* The caller frees it. */
static void *fetch(station *self, const void *source, size_t bytes) {
    void *copy = lks_allocate(bytes, 1);
    lks_device_copy(self->device, copy, source, bytes);
    REQUIRE(self->device->runtime->finish(self->device, &self->error));
    REQUIRE(lks_all2all_healthy(self->all2all, &self->error));
    return copy;
}

static void check_row(const lks_bf16 *arrived, int width, int row, int token, lks_dummy sent) {
    for (int i = 0; i < width; i++) {
        REQUIRE(arrived[row * width + i] == lks_dummy_value(sent, token * width + i));
    }
}

static void check_arrivals(station *self, const trip *what) {
    const lks_world *world = &self->job->world;
    int rows = world->size * what->capacity;
    lks_bf16 *values = fetch(self, self->seen_values, sizeof *values * rows * HIDDEN);
    lks_expert_route *routes = fetch(self, self->seen_routes, sizeof *routes * rows * TOP_K);
    lks_bf16 *scales = fetch(self, self->seen_scales, sizeof(float) * rows * GROUPS);
    for (int row = 0; row < rows; row++) {
        int source = row / what->capacity, token = row % what->capacity;
        lks_expert_route sent[TOP_K];
        routes_of(what, source, token, sent);
        for (int i = 0; i < TOP_K; i++) {
            REQUIRE(routes[row * TOP_K + i].expert == sent[i].expert);
            REQUIRE(sent[i].expert == LKS_NO_EXPERT ||
                    routes[row * TOP_K + i].weight == sent[i].weight);
        }
        if (lks_rank_needs(what->spread, world->rank, sent, TOP_K)) {
            check_row(values, what->scaling ? HIDDEN / 2 : HIDDEN, row, token,
                      values_of(what, source, false));
            check_row(scales, 2 * lks_scales_for(what->scaling, HIDDEN), row, token,
                      scales_of(what, source));
        }
    }
    free(values);
    free(scales);
    free(routes);
}

static void check_outputs(station *self, const trip *what) {
    const lks_world *world = &self->job->world;
    lks_bf16 *output = fetch(self, self->output, sizeof *output * CAPACITY * HIDDEN);
    for (int token = 0; token < count_tokens(what, world->rank); token++) {
        lks_expert_route routes[TOP_K];
        routes_of(what, world->rank, token, routes);
        float sums[HIDDEN] = {0};
        size_t first = ((size_t)world->rank * what->capacity + token) * HIDDEN;
        for (int peer = 0; peer < world->size; peer++) {
            lks_dummy answers = values_of(what, peer, true);
            bool needed = lks_rank_needs(what->spread, peer, routes, TOP_K);
            for (int i = 0; needed && i < HIDDEN; i++) {
                sums[i] += lks_from_bf16(lks_dummy_value(answers, first + i));
            }
        }
        for (int i = 0; i < HIDDEN; i++) {
            REQUIRE(output[token * HIDDEN + i] == lks_to_bf16(sums[i]));
        }
    }
    free(output);
}

static void check_trip(station *self, const trip *what) {
    load(self, what);
    queue_trip(self, what);
    check_arrivals(self, what);
    check_outputs(self, what);
    size_t written = (size_t)count_tokens(what, self->job->world.rank) * HIDDEN;
    lks_bf16 *output = fetch(self, self->output, sizeof *output * CAPACITY * HIDDEN);
    for (size_t i = written; i < (size_t)CAPACITY * HIDDEN; i++) {
        REQUIRE(output[i] == lks_to_bf16(POISON));
    }
    free(output);
}

static trip plain_trip(const test_job *job, int capacity) {
    return (trip){.spread = {.experts = 13, .groups = job->world.size, .split = 1},
                  .capacity = capacity};
}

/* Neither count of experts divides, and 5 leave some of 8 ranks without any. */
static void check_spreads(const test_job *job, lks_all2all_path path) {
    static const int capacities[] = {1, CAPACITY, LKS_MOST_TRADED_TOKENS};
    int ranks = job->world.size;
    station *self = open_station(job, path, 60);
    REQUIRE(self->all2all && lks_all2all_uses_peers(self->all2all) == (path == LKS_ALL2ALL_PEER));
    long long trips = 0;
    for (int groups = 1; groups <= ranks; groups++) {
        for (int i = 0; ranks % groups == 0 && i < 12; i++) {
            trip what = {
                .spread = {.experts = i % 2 ? 127 : 5, .groups = groups, .split = ranks / groups},
                .routing = i < 8 ? SCATTERED : CROWDED,
                .scaling = trips % 4,
                .capacity = capacities[i % 3],
                .key = 2 * trips};
            trips++;
            check_trip(self, &what);
        }
    }
    REQUIRE(self->counts.all2all == trips);
    close_station(self);
}

static void check_peers(const test_job *job) {
    check_spreads(job, LKS_ALL2ALL_PEER);
}

static void check_library(const test_job *job) {
    check_spreads(job, LKS_ALL2ALL_LIBRARY);
}

static lks_graph *capture(station *self, const trip *trips, int count) {
    self->device->runtime->begin_graph(self->device);
    for (int i = 0; i < count; i++) {
        queue_trip(self, &trips[i]);
    }
    lks_graph *graph = self->device->runtime->end_graph(self->device, &self->error);
    REQUIRE(graph);
    return graph;
}

/* Trips of different sizes follow each other with no wait. Ranks take turns to be late, and to run
 * eagerly beside those that replay a graph. */
static void check_replays(const test_job *job) {
    station *self = open_station(job, LKS_ALL2ALL_PEER, 60);
    const lks_runtime *runtime = self->device->runtime;
    trip trips[] = {plain_trip(job, 1), plain_trip(job, CAPACITY), plain_trip(job, 5)};
    trips[2].scaling = LKS_QUANTISE_PER_GROUP;
    check_trip(self, &trips[1]);
    lks_graph *graph = runtime->begin_graph ? capture(self, trips, LKS_LENGTH(trips)) : NULL;
    for (int replay = 0; replay < REPLAYS; replay++) {
        trips[2].key = 2ULL * replay;
        load(self, &trips[2]);
        bool odd_one = replay % job->world.size == job->world.rank;
        for (double start = lks_now(); odd_one && lks_now() - start < 1e-3;) {
            lks_back_off(1e-3);
        }
        if (graph && !odd_one) {
            runtime->replay(self->device, graph);
        }
        for (size_t i = 0; (!graph || odd_one) && i < LKS_LENGTH(trips); i++) {
            queue_trip(self, &trips[i]);
        }
        check_arrivals(self, &trips[2]);
        check_outputs(self, &trips[2]);
    }
    if (graph) {
        runtime->destroy_graph(self->device, graph);
    }
    close_station(self);
}

static void lossy_combine(lks_device *device, const lks_peers *peers,
                          const lks_all2all_args *args) {
    lks_carrier_for(device->kind)->combine(device, peers, args);
    if (peers && peers->rank == 1) {
        device->runtime->zero(device, args->output, 16);
    }
}

static void check_fallback(const test_job *job) {
    lks_carrier lossy = *lks_carrier_for(job->placement.device->kind);
    lossy.combine = lossy_combine;
    test_job faulty = *job;
    faulty.carrier = &lossy;
    station *self = open_station(&faulty, LKS_ALL2ALL_AUTO, 60);
    REQUIRE(self->all2all && !lks_all2all_uses_peers(self->all2all));
    trip what = plain_trip(job, 4);
    check_trip(self, &what);
    close_station(self);

    self = open_station(&faulty, LKS_ALL2ALL_PEER, 60);
    REQUIRE(!self->all2all && strstr(self->error.message, "--all2all peer cannot be had"));
    close_station(self);
}

static void check_absence(const test_job *job) {
    station *self = open_station(job, LKS_ALL2ALL_PEER, 0.5);
    trip what = plain_trip(job, 4);
    load(self, &what);
    if (job->world.rank != 1) {
        double start = lks_now();
        for (int i = 0; i < 50; i++) { /* only the first may wait */
            queue_trip(self, &what);
        }
        REQUIRE(self->device->runtime->finish(self->device, &self->error));
        REQUIRE(lks_now() - start < 10);
        REQUIRE(!lks_all2all_healthy(self->all2all, &self->error));
        REQUIRE(strstr(self->error.message, "rank 1 did not arrive"));
    }
    close_station(self);
}

int main(int count, char **arguments) {
    static const struct {
        const char *name;
        void (*check)(const test_job *);
    } scenarios[] = {{"peers", check_peers},
                     {"library", check_library},
                     {"replays", check_replays},
                     {"fallback", check_fallback},
                     {"absence", check_absence}};
    test_job job = join_job(arguments[1]);
    for (int i = 2; i < count; i++) {
        size_t s = 0;
        while (strcmp(scenarios[s].name, arguments[i]) != 0) {
            REQUIRE(++s < LKS_LENGTH(scenarios));
        }
        scenarios[s].check(&job);
        if (job.world.rank == 0) {
            printf("passed %s\n", arguments[i]);
        }
    }
    leave_job(&job);
    return 0;
}
