#include "launcher/bench/ceilings.h"

#include "collectives/placement.h"
#include "launcher/commands.h"

enum {
    WIDEST = 28672,
};

static const lks_matrix layer[] = {
    {.rows = 6144, .columns = 4096},
    {.rows = 4096, .columns = 4096},
    {.rows = WIDEST, .columns = 4096},
    {.rows = 4096, .columns = 14336},
};

typedef struct {
    lks_device *device;
    int tokens, rounds;
    lks_arena memory;
    lks_matrix weights[LKS_LENGTH(layer)];
    lks_bf16 *input, *output;
} probe_state;

static void take_buffers(probe_state *probe) {
    for (size_t i = 0; i < LKS_LENGTH(layer); i++) {
        probe->weights[i] = layer[i];
        probe->weights[i].data = lks_arena_take(&probe->memory, lks_matrix_bytes(&layer[i]));
    }
    probe->input = LKS_TAKE(&probe->memory, lks_bf16, (size_t)probe->tokens * WIDEST);
    probe->output = LKS_TAKE(&probe->memory, lks_bf16, (size_t)probe->tokens * WIDEST);
}

static void queue_reads(void *context) {
    const probe_state *probe = context;
    for (int round = 0; round < probe->rounds; round++) {
        probe->device->runtime->read_through(probe->device, probe->memory.base, probe->memory.used);
    }
}

static void queue_products(void *context) {
    const probe_state *probe = context;
    for (size_t i = 0; i < probe->rounds * LKS_LENGTH(layer); i++) {
        lks_linear_args product = {.input = probe->input,
                                   .weight = probe->weights[i % LKS_LENGTH(layer)],
                                   .output = probe->output,
                                   .tokens = probe->tokens};
        probe->device->ops->linear(probe->device, &product);
    }
}

static lks_summary rate_of(probe_state *probe, void (*queue)(void *), double amount) {
    lks_timed_work work = {.queue = queue, .context = probe, .repeats = 5};
    lks_summary summary = lks_time_work(probe->device, &work);
    summary.median = amount * probe->rounds / summary.median;
    return summary;
}

static bool measure(lks_device *device, lks_ceilings *ceilings, lks_error *error) {
    bool gpu = device->kind == LKS_DEVICE_CUDA;
    probe_state probe = {.device = device, .tokens = gpu ? 8192 : 48, .rounds = gpu ? 12 : 1};
    take_buffers(&probe);
    size_t bytes = probe.memory.peak;
    probe.memory =
        (lks_arena){.base = device->runtime->allocate(device, bytes, error), .capacity = bytes};
    if (!probe.memory.base) {
        return false;
    }
    take_buffers(&probe);
    /* Zeros would multiply faster than real values do. */
    lks_fill_dummy_args fill = {.target = (lks_bf16 *)probe.memory.base,
                                .rows = (int)(bytes / sizeof(lks_bf16) / 4096),
                                .columns = 4096,
                                .target_stride = 4096,
                                .dummy = {.spread = 0.03f},
                                .index_stride = 4096};
    device->ops->fill_dummy(device, &fill);
    double operations = 0;
    for (size_t i = 0; i < LKS_LENGTH(layer); i++) {
        device->ops->pack(device, &probe.weights[i]);
        operations += 2.0 * probe.tokens * layer[i].rows * layer[i].columns;
    }
    ceilings->read = rate_of(&probe, queue_reads, (double)bytes);
    ceilings->multiply = rate_of(&probe, queue_products, operations);
    device->runtime->release(device, probe.memory.base);
    return device->runtime->finish(device, error);
}

bool lks_measure_ceilings(const lks_bench *bench, lks_ceilings *ceilings, lks_error *error) {
    const lks_settings *settings = &bench->options->settings;
    lks_placement placement;
    if (!lks_place(bench->world, settings->device, settings->portable_kernels, &placement, error)) {
        return false;
    }
    lks_report_begin(bench->report, placement.device->name, placement.sharers);
    *ceilings = (lks_ceilings){.read = {NAN, NAN}, .multiply = {NAN, NAN}};
    bool ok = bench->world->rank > 0 || !bench->options->floors ||
              measure(placement.device, ceilings, error);
    placement.device->runtime->close(placement.device);
    if (!lks_world_agree(bench->world, ok, error)) {
        return false;
    }
    lks_report_figure(bench->report, (lks_figure){"read_gb_per_second", "read ceiling, GB/s", 1},
                      ceilings->read.median / 1e9);
    lks_report_figure(bench->report,
                      (lks_figure){"gemm_tflop_per_second", "BF16 GEMM ceiling, TFLOP/s", 3},
                      ceilings->multiply.median / 1e12);
    return true;
}

int lks_bench_ceilings(const lks_bench *bench, lks_error *error) {
    lks_ceilings ceilings;
    if (!lks_measure_ceilings(bench, &ceilings, error)) {
        return LKS_EXIT_REFUSED;
    }
    lks_report_figure(bench->report, (lks_figure){"read_spread_percent", "spread of reads, %", 1},
                      100 * ceilings.read.spread);
    lks_report_figure(bench->report, (lks_figure){"gemm_spread_percent", "spread of GEMMs, %", 1},
                      100 * ceilings.multiply.spread);
    return LKS_EXIT_DONE;
}
