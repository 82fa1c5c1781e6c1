#include "tests/collectives/rig.h"

#include <stdio.h>
#include <xxhash.h>

#include "base/array.h"
#include "base/memory.h"

void fail_job(const char *file, int line, const char *what) {
    fprintf(stderr, "%s:%d: failed: %s\n", file, line, what);
    MPI_Abort(MPI_COMM_WORLD, 1);
    abort();
}

static void require_done(bool ok, const lks_error *error) {
    if (!ok) {
        fail_job(__FILE__, __LINE__, error->message);
    }
}

test_job join_job(const char *device) {
    test_job job = {0};
    lks_error error;
    lks_device_kind kind = strcmp(device, "cuda") == 0 ? LKS_DEVICE_CUDA : LKS_DEVICE_CPU;
    require_done(lks_world_join(&job.world, 120, &error), &error);
    require_done(lks_place(&job.world, kind, false, &job.placement, &error), &error);
    return job;
}

void leave_job(test_job *job) {
    job->placement.device->runtime->close(job->placement.device);
    lks_world_leave(&job->world);
}

/* Pool 1 has runs of zeros of both signs, on all ranks at once so that sums of them occur, and
 * enough infinities and NaN to spoil about every other token. */
static lks_bf16 pool_value(int rank, int pool, int hidden, size_t index) {
    static const lks_bf16 spoilers[] = {0x7F80, 0xFF80, 0x7FC0, 0xFFFF};
    static const lks_bf16 tiny[] = {0x8000, 0x0000, 0x8000, 0x8001};
    uint64_t own = lks_random(lks_random(7, rank), index);
    if (pool == 1 && index / 16 % 5 == 0) {
        return tiny[own % LKS_LENGTH(tiny)];
    }
    if (pool == 1 && own % (4 * (uint64_t)hidden) == 0) {
        return spoilers[(own >> 40) % LKS_LENGTH(spoilers)];
    }
    return lks_dummy_value((lks_dummy){.key = lks_random(8, rank), .spread = 3}, index);
}

static void upload_pool(test_rig *rig, lks_bf16 *target, int rank, int pool, size_t count) {
    lks_bf16 *values = LKS_NEW(lks_bf16, count);
    for (size_t i = 0; i < count; i++) {
        values[i] = pool_value(rank, pool, rig->hidden, i);
    }
    lks_device_copy(rig->device, target, values, count * sizeof *values);
    finish(rig);
    free(values);
}

static size_t values_of(const test_rig *rig) {
    return (size_t)rig->max_tokens * rig->hidden;
}

static size_t scale_bytes(const test_rig *rig, int tokens) {
    return sizeof(float) * tokens * lks_divide_up(rig->hidden, LKS_QUANTISATION_GROUP);
}

static void take_buffers(test_rig *rig, lks_arena *shared, lks_arena *own) {
    rig->input = LKS_TAKE(shared, lks_bf16, values_of(rig));
    rig->output = LKS_TAKE(shared, lks_bf16, values_of(rig));
    rig->scales = lks_arena_take(shared, scale_bytes(rig, rig->max_tokens));
    rig->residual = LKS_TAKE(own, lks_bf16, values_of(rig));
    rig->first_residual = LKS_TAKE(own, lks_bf16, values_of(rig));
    rig->weight = LKS_TAKE(own, lks_bf16, rig->hidden);
    rig->static_scale = LKS_TAKE(own, float, 1);
    rig->pools[0] = LKS_TAKE(own, lks_bf16, values_of(rig) + POOL_SLACK);
    rig->pools[1] = LKS_TAKE(own, lks_bf16, values_of(rig) + POOL_SLACK);
}

test_rig *open_rig(const test_job *job, const lks_collective_settings *settings, int hidden,
                   int max_tokens) {
    test_rig *rig = LKS_NEW(test_rig, 1);
    *rig = (test_rig){
        .job = job, .device = job->placement.device, .hidden = hidden, .max_tokens = max_tokens};
    lks_arena shared = {0};
    lks_arena own = {0};
    take_buffers(rig, &shared, &own);
    lks_group_setup setup = {.world = &job->world,
                             .placement = &job->placement,
                             .settings = settings,
                             .carrier = job->carrier,
                             .ranks = job->world.size,
                             .hidden = hidden,
                             .max_tokens = max_tokens,
                             .shared_bytes = shared.peak,
                             .counts = &rig->counts};
    rig->group = lks_group_create(&setup, &rig->error);
    rig->memory = rig->device->runtime->allocate(rig->device, own.peak, &rig->error);
    require_done(rig->group && rig->memory, &rig->error);
    shared = lks_group_memory(rig->group);
    take_buffers(rig, &shared, &(lks_arena){.base = rig->memory, .capacity = own.peak});

    for (int pool = 0; pool < 2; pool++) {
        upload_pool(rig, rig->pools[pool], job->world.rank, pool, values_of(rig) + POOL_SLACK);
    }
    upload_pool(rig, rig->first_residual, 100, 0, values_of(rig));
    upload_pool(rig, rig->weight, 101, 0, hidden);
    lks_device_copy(rig->device, rig->static_scale, &(float){0.011f}, sizeof(float));
    finish(rig);
    return rig;
}

void close_rig(test_rig *rig) {
    lks_group_destroy(rig->group);
    rig->device->runtime->release(rig->device, rig->memory);
    free(rig);
}

void finish(test_rig *rig) {
    require_done(rig->device->runtime->finish(rig->device, &rig->error) &&
                     lks_group_healthy(rig->group, &rig->error),
                 &rig->error);
}

void load_inputs(test_rig *rig, const trial *what) {
    size_t bytes = sizeof(lks_bf16) * what->tokens * rig->hidden;
    lks_device_copy(rig->device, rig->input, rig->pools[what->special] + what->pool_offset, bytes);
    lks_device_copy(rig->device, rig->residual, rig->first_residual, bytes);
    /* Values that differ from rank to rank, so that any left in place are noticed. */
    lks_device_copy(rig->device, rig->output, rig->pools[0], bytes);
    lks_device_copy(rig->device, rig->scales, rig->pools[0], scale_bytes(rig, what->tokens));
}

static lks_add_norm_args norm_of(const test_rig *rig, const trial *what) {
    return (lks_add_norm_args){
        .input = rig->input,
        .residual = rig->residual,
        .weight = rig->weight,
        .epsilon = 1e-5f,
        .output = rig->output,
        .quantisation = what->quantisation,
        .scales = what->quantisation == LKS_QUANTISE_STATIC ? rig->static_scale : rig->scales,
        .tokens = what->tokens,
        .hidden = rig->hidden,
    };
}

void queue_fused(test_rig *rig, const trial *what) {
    lks_add_norm_args norm = norm_of(rig, what);
    lks_allreduce_norm(rig->group, &norm);
}

void queue_unfused(test_rig *rig, const trial *what) {
    lks_add_norm_args norm = norm_of(rig, what);
    lks_allreduce(rig->group, rig->input, what->tokens);
    rig->device->ops->add_norm(rig->device, &norm);
}

outcome new_outcome(test_rig *rig) {
    size_t bytes = sizeof(lks_bf16) * values_of(rig);
    char *memory = rig->device->runtime->allocate_staging(rig->device, 3 * bytes, &rig->error);
    require_done(memory != NULL, &rig->error);
    return (outcome){memory, memory + bytes, memory + 2 * bytes};
}

void free_outcome(test_rig *rig, outcome *result) {
    rig->device->runtime->release_staging(rig->device, result->output);
}

void fetch_outcome(test_rig *rig, const trial *what, outcome *result) {
    size_t bytes = sizeof(lks_bf16) * what->tokens * rig->hidden;
    lks_device_copy(rig->device, result->output, rig->output, bytes);
    lks_device_copy(rig->device, result->residual, rig->residual, bytes);
    lks_device_copy(rig->device, result->scales, rig->scales, scale_bytes(rig, what->tokens));
}

static void require_same_on_all_ranks(const void *data, size_t bytes) {
    int64_t digest = (int64_t)XXH3_64bits(data, bytes);
    REQUIRE(lks_ranks_least(MPI_COMM_WORLD, digest) == digest);
}

void require_same(const test_rig *rig, const trial *what, const outcome *a, const outcome *b) {
    lks_add_norm_args norm = norm_of(rig, what);
    size_t row_bytes = sizeof(lks_bf16) * rig->hidden;
    size_t output = what->tokens * (what->quantisation ? (size_t)rig->hidden : row_bytes);
    size_t scales = sizeof(float) * what->tokens * lks_scales_per_token(&norm);
    lks_range own = lks_share(what->tokens, rig->job->world.rank, rig->job->world.size);
    REQUIRE(memcmp(a->output, b->output, output) == 0);
    REQUIRE(memcmp(a->scales, b->scales, scales) == 0);
    REQUIRE(memcmp(a->residual + own.first * row_bytes, b->residual + own.first * row_bytes,
                   own.count * row_bytes) == 0);
    require_same_on_all_ranks(a->output, output);
    require_same_on_all_ranks(a->scales, scales);
}

void check_plain_sum(test_rig *rig, int tokens, bool special, bool exact) {
    const lks_world *world = &rig->job->world;
    int count = tokens * rig->hidden;
    lks_bf16 *sums = LKS_NEW(lks_bf16, count);
    load_inputs(rig, &(trial){.tokens = tokens, .special = special});
    lks_allreduce(rig->group, rig->input, tokens);
    lks_device_copy(rig->device, sums, rig->input, count * sizeof *sums);
    finish(rig);
    require_same_on_all_ranks(sums, count * sizeof *sums);
    lks_range own = lks_share(count, world->rank, world->size); /* so each checks only a share */
    for (int i = own.first; i < own.first + own.count; i++) {
        float sum = 0;
        float magnitudes = 0x1p-120f;
        for (int rank = 0; rank < world->size; rank++) {
            float term = lks_from_bf16(pool_value(rank, special, rig->hidden, i));
            sum += term;
            magnitudes += fabsf(term);
        }
        float found = lks_from_bf16(sums[i]);
        REQUIRE(sums[i] == lks_to_bf16(sum) ||
                (!exact && ((isnan(sum) && isnan(found)) ||
                            fabsf(found - sum) <= (float)world->size * 0x1p-8f * magnitudes)));
    }
    free(sums);
}
