/* lockstep bench NAME */
#include "launcher/bench/bench.h"

#include <string.h>

#include "base/log.h"
#include "launcher/commands.h"

typedef struct {
    const char *name;
    int (*run)(const lks_bench *, lks_error *);
} benchmark;

static const benchmark benchmarks[] = {
    {"ceilings", lks_bench_ceilings},     {"latency", lks_bench_latency},
    {"throughput", lks_bench_throughput}, {"kernels", lks_bench_kernels},
    {"allreduce", lks_bench_allreduce},   {"all2all", lks_bench_all2all},
    {"encoder", lks_bench_encoder},
};

bool lks_place_for_collective(const lks_bench *bench, int hidden, lks_placement *placement,
                              lks_error *error) {
    const lks_settings *settings = &bench->options->settings;
    if (bench->world->size < 2) {
        return LKS_FAIL(error, "a collective needs two ranks or more; start it with mpirun -np N");
    }
    if (!lks_place(bench->world, settings->device, settings->portable_kernels, placement, error)) {
        return false;
    }
    lks_device *device = placement->device;
    if (device->kind == LKS_DEVICE_CUDA && (hidden % 8 != 0 || hidden > LKS_CUDA_MAX_HIDDEN)) {
        device->runtime->close(device);
        return LKS_FAIL(error, "on CUDA --hidden-size is a multiple of 8 up to %d",
                        LKS_CUDA_MAX_HIDDEN);
    }
    return true;
}

static const benchmark *find_benchmark(const char *name, lks_error *error) {
    lks_buffer names = {0};
    const benchmark *found = NULL;
    for (size_t i = 0; i < LKS_LENGTH(benchmarks); i++) {
        found = strcmp(name, benchmarks[i].name) == 0 ? &benchmarks[i] : found;
        lks_buffer_format(&names, "%s%s", i ? ", " : "", benchmarks[i].name);
    }
    if (!found) {
        lks_error_set(error, "unknown benchmark '%s'; there are %s", name, names.data);
    }
    lks_buffer_free(&names);
    return found;
}

static int run_in_world(const lks_options *options, const lks_world *world, lks_error *error) {
    const benchmark *chosen = find_benchmark(options->operands.items[0], error);
    if (!chosen) {
        return LKS_EXIT_REFUSED;
    }
    bool steps = chosen->run == lks_bench_latency || chosen->run == lks_bench_throughput;
    if (options->settings.profile && !steps) {
        lks_error_set(error, "--profile shows steps, which only latency and throughput take");
        return LKS_EXIT_REFUSED;
    }
    lks_bench bench = {
        .options = options,
        .world = world,
        .report = world->rank == 0 ? lks_report_create(chosen->name, world->size) : NULL,
    };
    int status = chosen->run(&bench, error);
    if (status == LKS_EXIT_DONE && bench.report && options->json &&
        !lks_report_save(bench.report, options->json, error)) {
        status = LKS_EXIT_FAILED;
    }
    lks_report_destroy(bench.report);
    return status;
}

int lks_command_bench(const lks_options *options) {
    lks_world world;
    lks_error error;
    if (!lks_world_join(&world, options->settings.collectives.stall_timeout, &error)) {
        lks_log("%s", error.message);
        return LKS_EXIT_REFUSED;
    }
    int status = run_in_world(options, &world, &error);
    if (status != LKS_EXIT_DONE && world.rank == 0) {
        lks_log("%s", error.message);
    }
    lks_world_leave(&world);
    return status;
}
