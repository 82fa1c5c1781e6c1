#include "launcher/bench/allreduce_trial.h"

#include "base/memory.h"
#include "launcher/bench/timing.h"

enum {
    MOST_CALLS = 200, /* in a run, each on rows of its own, since a call may overwrite its input */
    CHECKED_TOKENS = 6,
    REPEATS = 5,
};

static const float STATIC_SCALE = 0.02f;
static const float EPSILON = 1e-5f;
static const lks_dummy RESIDUAL = {.key = 1, .spread = 1};
static const lks_dummy WEIGHT = {.key = 2, .mean = 1, .spread = 0.25f};

struct lks_allreduce_trial {
    lks_allreduce_trial_setup setup;
    lks_device *device;
    lks_group *group;
    lks_collective_counts counts;
    void *memory;
    lks_bf16 *input, *output, *residual, *weight, *greeting;
    float *scales;
    int rows; /* of each buffer */

    int tokens, calls;
    bool fused;
    uint64_t run; /* each has its own inputs, so a stale output cannot pass */
    int64_t wrong;
};

static int scale_stride(const lks_allreduce_trial *trial) {
    lks_add_norm_args norm = {.quantisation = trial->setup.quantisation,
                              .hidden = trial->setup.hidden};
    return lks_scales_per_token(&norm);
}

static void take_buffers(lks_allreduce_trial *trial, lks_arena *shared, lks_arena *own) {
    size_t values = (size_t)trial->rows * trial->setup.hidden;
    trial->input = LKS_TAKE(shared, lks_bf16, values);
    trial->output = LKS_TAKE(shared, lks_bf16, values);
    trial->scales = LKS_TAKE(shared, float, 1 + (size_t)trial->rows * scale_stride(trial));
    trial->greeting = LKS_TAKE(shared, lks_bf16, trial->setup.hidden);
    trial->residual = LKS_TAKE(own, lks_bf16, values);
    trial->weight = LKS_TAKE(own, lks_bf16, trial->setup.hidden);
}

static void fill(const lks_allreduce_trial *trial, lks_bf16 *target, int rows, lks_dummy values) {
    lks_fill_rows(trial->device, target, rows, trial->setup.hidden, values);
}

/* A peer path may have given way to the library, which a first call shows. */
static bool takes_its_path(lks_allreduce_trial *trial, lks_error *error) {
    lks_allreduce(trial->group, trial->greeting, 1);
    return trial->device->runtime->finish(trial->device, error) &&
           (trial->setup.path == LKS_ALLREDUCE_LIBRARY || trial->counts.library == 0 ||
            LKS_FAIL(error, "the ranks cannot map each other's memory"));
}

lks_allreduce_trial *lks_allreduce_trial_open(const lks_allreduce_trial_setup *setup,
                                              lks_error *error) {
    lks_allreduce_trial *trial = LKS_NEW(lks_allreduce_trial, 1);
    trial->setup = *setup;
    trial->device = setup->placement->device;
    trial->rows = (int)lks_max(setup->max_tokens, MOST_CALLS);
    lks_arena shared = {0};
    lks_arena own = {0};
    take_buffers(trial, &shared, &own);

    const lks_world *world = setup->bench->world;
    lks_collective_settings settings = setup->bench->options->settings.collectives;
    settings.allreduce = setup->path;
    settings.fuse_allreduce = true;
    lks_group_setup group = {.world = world,
                             .placement = setup->placement,
                             .settings = &settings,
                             .ranks = world->size,
                             .hidden = setup->hidden,
                             .max_tokens = setup->max_tokens,
                             .shared_bytes = shared.peak,
                             .counts = &trial->counts};
    trial->group = lks_group_create(&group, error);
    trial->memory =
        trial->group ? trial->device->runtime->allocate(trial->device, own.peak, error) : NULL;
    if (lks_world_agree(world, trial->memory != NULL, error)) {
        shared = lks_group_memory(trial->group);
        take_buffers(trial, &shared, &(lks_arena){.base = trial->memory, .capacity = own.peak});
        fill(trial, trial->weight, 1, WEIGHT);
        lks_device_copy(trial->device, trial->scales, &STATIC_SCALE, sizeof STATIC_SCALE);
        if (lks_world_agree(world, takes_its_path(trial, error), error)) {
            return trial;
        }
    }
    lks_allreduce_trial_close(trial);
    return NULL;
}

void lks_allreduce_trial_close(lks_allreduce_trial *trial) {
    lks_group_destroy(trial->group);
    trial->device->runtime->release(trial->device, trial->memory);
    free(trial);
}

static lks_dummy input_of(const lks_allreduce_trial *trial, int rank) {
    return (lks_dummy){.key = lks_random(lks_random(0, trial->run), rank), .spread = 1};
}

static void prepare(void *context) {
    lks_allreduce_trial *trial = context;
    const lks_world *world = trial->setup.bench->world;
    trial->run++;
    fill(trial, trial->input, trial->calls * trial->tokens, input_of(trial, world->rank));
    fill(trial, trial->residual, trial->calls * trial->tokens, RESIDUAL);
    MPI_Barrier(world->all);
    lks_allreduce(trial->group, trial->greeting, 1); /* so that all clocks start together */
}

static size_t output_row_bytes(const lks_allreduce_trial *trial) {
    return trial->setup.hidden * (trial->setup.quantisation ? sizeof(lks_fp8) : sizeof(lks_bf16));
}

static void queue_calls(void *context) {
    lks_allreduce_trial *trial = context;
    for (size_t row = 0; row < (size_t)trial->calls * trial->tokens; row += trial->tokens) {
        lks_bf16 *input = trial->input + row * trial->setup.hidden;
        lks_add_norm_args norm = {
            .input = input,
            .residual = trial->residual + row * trial->setup.hidden,
            .weight = trial->weight,
            .epsilon = EPSILON,
            .output = (char *)trial->output + row * output_row_bytes(trial),
            .quantisation = trial->setup.quantisation,
            .scales = trial->scales + row * scale_stride(trial),
            .tokens = trial->tokens,
            .hidden = trial->setup.hidden,
        };
        if (trial->fused) {
            lks_allreduce_norm(trial->group, &norm);
        } else {
            lks_allreduce(trial->group, input, trial->tokens);
            trial->device->ops->add_norm(trial->device, &norm);
        }
    }
}

static void expect_row(const lks_allreduce_trial *trial, size_t row, float *expected) {
    int hidden = trial->setup.hidden;
    double squares = 0;
    for (int i = 0; i < hidden; i++) {
        expected[i] = lks_from_bf16(lks_dummy_value(RESIDUAL, row * hidden + i));
        for (int rank = 0; rank < trial->setup.bench->world->size; rank++) {
            expected[i] += lks_from_bf16(lks_dummy_value(input_of(trial, rank), row * hidden + i));
        }
        squares += expected[i] * expected[i];
    }
    float factor = 1 / sqrtf((float)squares / (float)hidden + EPSILON);
    for (int i = 0; i < hidden; i++) {
        expected[i] *= factor * lks_from_bf16(lks_dummy_value(WEIGHT, i));
    }
}

static int count_wrong(const lks_allreduce_trial *trial, size_t row) {
    lks_device *device = trial->device;
    int hidden = trial->setup.hidden;
    lks_quantisation quantisation = trial->setup.quantisation;
    int stride = scale_stride(trial);
    float *expected = LKS_NEW(float, hidden);
    float *scales = LKS_NEW(float, 1 + stride);
    void *output = LKS_NEW(lks_bf16, hidden);
    lks_device_copy(device, output, (char *)trial->output + row * output_row_bytes(trial),
                    output_row_bytes(trial));
    lks_device_copy(device, scales, trial->scales + row * stride, sizeof(float) * (1 + stride));
    device->runtime->finish(device, &(lks_error){{0}});
    expect_row(trial, row, expected);

    /* Half a step of the output's format, and the BF16 roundings of sums whose size is about 1. */
    float relative = (quantisation ? 0x1p-4f : 0) + 0x1p-6f;
    float absolute = 0x1p-5f;
    int wrong = 0;
    for (int i = 0; i < hidden; i++) {
        float scale = scales[stride > 1 ? i / LKS_QUANTISATION_GROUP : 0];
        float found = quantisation ? scale * lks_from_fp8(((lks_fp8 *)output)[i])
                                   : lks_from_bf16(((lks_bf16 *)output)[i]);
        wrong += !(fabsf(found - expected[i]) <= relative * fabsf(expected[i]) + absolute);
    }
    free(output);
    free(scales);
    free(expected);
    return wrong;
}

/* The last row, and a few others that differ from run to run and from rank to rank. */
static void inspect(void *context) {
    lks_allreduce_trial *trial = context;
    const lks_world *world = trial->setup.bench->world;
    lks_error error;
    if (!trial->device->runtime->healthy(trial->device, &error) ||
        !lks_group_healthy(trial->group, &error)) {
        lks_world_abort(world, &error);
    }
    size_t rows = (size_t)trial->calls * trial->tokens;
    for (int i = 0; i < CHECKED_TOKENS; i++) {
        uint64_t pick = lks_random(input_of(trial, world->rank).key, i);
        trial->wrong += count_wrong(trial, i == 0 ? rows - 1 : pick % rows);
    }
}

lks_allreduce_timing lks_allreduce_trial_run(lks_allreduce_trial *trial, int tokens, bool fused) {
    trial->tokens = tokens;
    trial->calls = (int)lks_min(MOST_CALLS, trial->rows / tokens);
    trial->fused = fused;
    trial->wrong = 0;
    lks_timed_work work = {.queue = queue_calls,
                           .prepare = prepare,
                           .inspect = inspect,
                           .context = trial,
                           .repeats = REPEATS};
    lks_allreduce_timing timing = {.seconds =
                                       lks_time_work(trial->device, &work).median / trial->calls};
    MPI_Comm all = trial->setup.bench->world->all;
    MPI_Allreduce(MPI_IN_PLACE, &timing.seconds, 1, MPI_DOUBLE, MPI_MAX, all);
    MPI_Allreduce(&trial->wrong, &timing.wrong, 1, MPI_INT64_T, MPI_SUM, all);
    return timing;
}
