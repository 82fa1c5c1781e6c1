/* driver_collectives cpu|cuda (SCENARIO HIDDEN)..., under mpirun. A failed check ends the job. */
#include "tests/collectives/rig.h"

#include <stdio.h>

#include "base/array.h"
#include "base/clock.h"
#include "base/memory.h"

enum {
    ONE_SHOT_TOKENS = 5,
    TWO_SHOT_TOKENS = 20,
    MANY_TOKENS = 150, /* more than there are lanes, so blocks take several turns */
    REPLAYS = 10000,
    REPLAYS_IN_FLIGHT = 8,
    CHAINED = 3,
};

static lks_collective_settings with_limits(int hidden, int two_shot_tokens) {
    long long token_bytes = (long long)sizeof(lks_bf16) * hidden;
    return (lks_collective_settings){.fuse_allreduce = true,
                                     .fuse_quantisation = true,
                                     .one_shot_limit = ONE_SHOT_TOKENS * token_bytes,
                                     .two_shot_limit = two_shot_tokens * token_bytes,
                                     .stall_timeout = 120};
}

static lks_collective_settings forcing(lks_allreduce_path path) {
    return (lks_collective_settings){
        .allreduce = path, .fuse_allreduce = true, .fuse_quantisation = true, .stall_timeout = 120};
}

/* The plain sum is the host's, and every epilogue gives the same bits fused as not. */
static void check_size(test_rig *rig, int tokens, bool over_peers) {
    outcome fused = new_outcome(rig);
    outcome unfused = new_outcome(rig);
    for (int special = 0; special < 2; special++) {
        check_plain_sum(rig, tokens, special, over_peers);
        for (lks_quantisation kind = 0; kind <= LKS_QUANTISE_PER_GROUP; kind++) {
            trial what = {tokens, kind, .special = special, .pool_offset = 8 * (int)kind};
            load_inputs(rig, &what);
            queue_fused(rig, &what);
            fetch_outcome(rig, &what, &fused);
            load_inputs(rig, &what);
            queue_unfused(rig, &what);
            fetch_outcome(rig, &what, &unfused);
            finish(rig);
            require_same(rig, &what, &fused, &unfused);
        }
    }
    free_outcome(rig, &fused);
    free_outcome(rig, &unfused);
}

static void check_thresholds(const test_job *job, int hidden) {
    lks_collective_settings settings = with_limits(hidden, TWO_SHOT_TOKENS);
    test_rig *rig = open_rig(job, &settings, hidden, TWO_SHOT_TOKENS + 1);
    const int sizes[] = {ONE_SHOT_TOKENS, ONE_SHOT_TOKENS + 1, TWO_SHOT_TOKENS,
                         TWO_SHOT_TOKENS + 1};
    for (size_t i = 0; i < LKS_LENGTH(sizes); i++) {
        check_size(rig, sizes[i], sizes[i] <= TWO_SHOT_TOKENS);
    }
    lks_collective_counts counts = rig->counts;
    REQUIRE(counts.one_shot > 0 && counts.two_shot == 2 * counts.one_shot &&
            counts.library == counts.one_shot);
    close_rig(rig);
}

static void check_peer_paths(const test_job *job, int hidden) {
    for (lks_allreduce_path path = LKS_ALLREDUCE_ONE_SHOT; path <= LKS_ALLREDUCE_TWO_SHOT; path++) {
        lks_collective_settings settings = forcing(path);
        test_rig *rig = open_rig(job, &settings, hidden, MANY_TOKENS);
        check_size(rig, 1, true);
        check_size(rig, MANY_TOKENS, true);
        check_size(rig, 3, true);
        REQUIRE(rig->counts.library == 0 &&
                (path == LKS_ALLREDUCE_ONE_SHOT ? rig->counts.two_shot : rig->counts.one_shot) ==
                    0);
        close_rig(rig);
    }
}

/* Calls that follow each other closely, as a model's do; each takes the last one's output. */
static void queue_chain(test_rig *rig, const trial *last, bool fused) {
    trial plain = {.tokens = last->tokens};
    for (int i = 1; i <= CHAINED; i++) {
        (fused ? queue_fused : queue_unfused)(rig, i < CHAINED ? &plain : last);
        if (i < CHAINED) {
            lks_device_copy(rig->device, rig->input, rig->output,
                            sizeof(lks_bf16) * last->tokens * rig->hidden);
        }
    }
}

static void check_replays(const test_job *job, int hidden) {
    static const int sizes[] = {1, 2, 3, ONE_SHOT_TOKENS, ONE_SHOT_TOKENS + 1, 9, 17};
    enum {
        SHAPES = LKS_LENGTH(sizes) * (LKS_QUANTISE_PER_GROUP + 1)
    };
    lks_collective_settings settings = with_limits(hidden, TWO_SHOT_TOKENS);
    test_rig *rig = open_rig(job, &settings, hidden, TWO_SHOT_TOKENS);
    const lks_runtime *runtime = rig->device->runtime;
    trial shapes[SHAPES];
    lks_graph *graphs[SHAPES][2] = {0};
    for (int i = 0; i < SHAPES; i++) {
        shapes[i] =
            (trial){.tokens = sizes[i % LKS_LENGTH(sizes)], .quantisation = i / LKS_LENGTH(sizes)};
        for (int fused = 0; fused < 2 && runtime->begin_graph; fused++) {
            runtime->begin_graph(rig->device);
            queue_chain(rig, &shapes[i], fused);
            REQUIRE(graphs[i][fused] = runtime->end_graph(rig->device, &rig->error));
        }
    }
    trial trials[REPLAYS_IN_FLIGHT];
    outcome outcomes[REPLAYS_IN_FLIGHT][2];
    for (int i = 0; i < 2 * REPLAYS_IN_FLIGHT; i++) {
        outcomes[i / 2][i % 2] = new_outcome(rig);
    }

    test_random random = {.key = 1}; /* the same on all ranks */
    for (int replay = 0; replay < REPLAYS; replay++) {
        int shape = random_below(&random, SHAPES);
        int flight = replay % REPLAYS_IN_FLIGHT;
        trials[flight] = shapes[shape];
        trials[flight].special = random_below(&random, 8) == 0;
        trials[flight].pool_offset = random_below(&random, POOL_SLACK);
        for (int fused = 0; fused < 2; fused++) {
            load_inputs(rig, &trials[flight]);
            if (random_below(&random, 16 * job->world.size) == job->world.rank) {
                lks_sleep(200e-6);
            }
            if (runtime->replay) {
                runtime->replay(rig->device, graphs[shape][fused]);
            } else {
                queue_chain(rig, &trials[flight], fused);
            }
            fetch_outcome(rig, &trials[flight], &outcomes[flight][fused]);
        }
        for (int i = 0; flight == REPLAYS_IN_FLIGHT - 1 && i < REPLAYS_IN_FLIGHT; i++) {
            finish(rig);
            require_same(rig, &trials[i], &outcomes[i][1], &outcomes[i][0]);
        }
    }

    for (int i = 0; i < 2 * REPLAYS_IN_FLIGHT; i++) {
        free_outcome(rig, &outcomes[i / 2][i % 2]);
    }
    for (int i = 0; i < 2 * SHAPES && runtime->destroy_graph; i++) {
        runtime->destroy_graph(rig->device, graphs[i / 2][i % 2]);
    }
    close_rig(rig);
}

static uint32_t label(int row, int column) {
    return 1 + (uint32_t)row * 100000 + column;
}

static void check_gather_and_deal(test_rig *rig, int count, int width) {
    const lks_world *world = &rig->job->world;
    lks_range own = lks_share(count, world->rank, world->size);
    size_t row_bytes = sizeof(uint32_t) * width;
    uint32_t *host = LKS_NEW(uint32_t, (size_t)(count + world->size) * width);
    for (int i = own.first * width; i < (own.first + own.count) * width; i++) {
        host[i] = label(i / width, i % width);
    }
    lks_device_copy(rig->device, rig->output, host, count * row_bytes);
    lks_all_gather(rig->group, rig->output, count, row_bytes);
    lks_device_copy(rig->device, host, rig->output, count * row_bytes);
    finish(rig);
    for (int i = 0; i < count * width; i++) {
        REQUIRE(host[i] == label(i / width, i % width));
        host[i] = label(i / width, world->rank * width + i % width);
    }

    lks_device_copy(rig->device, rig->residual, host, count * row_bytes);
    lks_deal_args deal = {rig->residual, rig->output, rig->input, count, row_bytes};
    lks_deal_rows(rig->group, &deal);
    lks_device_copy(rig->device, host, rig->output, own.count * row_bytes * world->size);
    finish(rig);
    for (int i = 0, whole = width * world->size; i < own.count * whole; i++) {
        REQUIRE(host[i] == label(own.first + i / whole, i % whole));
    }
    free(host);
}

static void check_exchanges(const test_job *job, int hidden) {
    const lks_allreduce_path paths[] = {LKS_ALLREDUCE_TWO_SHOT, LKS_ALLREDUCE_LIBRARY};
    for (size_t i = 0; i < LKS_LENGTH(paths); i++) {
        lks_collective_settings settings = forcing(paths[i]);
        test_rig *rig = open_rig(job, &settings, hidden, MANY_TOKENS);
        check_gather_and_deal(rig, 1, 43);
        check_gather_and_deal(rig, 67, hidden / 2);
        check_gather_and_deal(rig, 11, 43);
        close_rig(rig);
    }
}

static void lossy_two_shot(lks_device *device, const lks_peers *peers,
                           const lks_peer_allreduce_args *args) {
    lks_carrier_for(device->kind)->two_shot(device, peers, args);
    if (peers->rank == 1) {
        device->runtime->zero(device, args->norm.output, 16);
    }
}

static void check_fallback(const test_job *job, int hidden) {
    lks_carrier lossy = *lks_carrier_for(job->placement.device->kind);
    lossy.two_shot = lossy_two_shot;
    test_job faulty = *job;
    faulty.carrier = &lossy;
    lks_collective_settings settings = forcing(LKS_ALLREDUCE_AUTO);
    test_rig *rig = open_rig(&faulty, &settings, hidden, TWO_SHOT_TOKENS);
    check_size(rig, 2, false);
    REQUIRE(rig->counts.library > 0 && rig->counts.one_shot + rig->counts.two_shot == 0);
    close_rig(rig);
}

static void check_absence(const test_job *job, int hidden) {
    for (lks_allreduce_path path = LKS_ALLREDUCE_ONE_SHOT; path <= LKS_ALLREDUCE_TWO_SHOT; path++) {
        lks_collective_settings settings = forcing(path);
        settings.stall_timeout = 0.5;
        test_rig *rig = open_rig(job, &settings, hidden, TWO_SHOT_TOKENS);
        if (job->world.rank != 1) {
            double start = lks_now();
            for (int i = 0; i < 50; i++) { /* only the first may wait */
                queue_fused(rig, &(trial){.tokens = 4});
            }
            REQUIRE(rig->device->runtime->finish(rig->device, &rig->error));
            REQUIRE(lks_now() - start < 10);
            REQUIRE(!lks_group_healthy(rig->group, &rig->error));
            REQUIRE(strstr(rig->error.message, "rank 1 did not arrive"));
        }
        close_rig(rig);
    }
}

int main(int count, char **arguments) {
    static const struct {
        const char *name;
        void (*check)(const test_job *, int hidden);
    } scenarios[] = {
        {"thresholds", check_thresholds}, {"peers", check_peer_paths},  {"replays", check_replays},
        {"exchanges", check_exchanges},   {"fallback", check_fallback}, {"absence", check_absence},
    };
    test_job job = join_job(arguments[1]);
    for (int i = 2; i + 1 < count; i += 2) {
        size_t s = 0;
        while (strcmp(scenarios[s].name, arguments[i]) != 0) {
            REQUIRE(++s < LKS_LENGTH(scenarios));
        }
        scenarios[s].check(&job, (int)strtol(arguments[i + 1], NULL, 10));
        if (job.world.rank == 0) {
            printf("passed %s %s\n", arguments[i], arguments[i + 1]);
        }
    }
    leave_job(&job);
    return 0;
}
