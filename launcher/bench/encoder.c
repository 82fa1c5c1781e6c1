/* bench encoder: a model's image encoder on one rank, from pixels on the host to features. */
#include "base/clock.h"
#include "base/memory.h"
#include "launcher/bench/ceilings.h"
#include "launcher/commands.h"
#include "rank/memory_plan.h"
#include "rank/vision/image_staging.h"

enum {
    DEFAULT_IMAGES = 32,
    MOST_IMAGES = 256,
    REPEATS = 5,
};

/* Heights and widths, taken in turn. */
static const int SIZES[][2] = {{480, 640}, {1024, 1024}, {256, 256},   {720, 1280},
                               {512, 512}, {1024, 768},  {1080, 1920}, {375, 500}};

/* A rank that has nothing but the tower, and one step for it. */
typedef struct {
    lks_architecture architecture;
    lks_device *device;
    lks_plan plan;
    lks_weights model;
    lks_state state;
    lks_pass pass;
    lks_stager stager;
} trial;

static lks_plan plan_images(const lks_tower *tower, int count) {
    lks_plan plan = {0};
    for (int i = 0; i < count; i++) {
        const int *size = SIZES[i % LKS_LENGTH(SIZES)];
        lks_token_grid grid = lks_tower_grid(tower, size[0], size[1]);
        LKS_PUSH(&plan.images, grid);
        for (int token = 0; token < grid.rows * grid.columns; token++) {
            int32_t row = (int32_t)plan.stored_rows.count;
            LKS_PUSH(&plan.stored_rows, row);
        }
    }
    for (size_t i = 0; i < plan.stored_rows.count * lks_tower_token_bytes(tower); i++) {
        LKS_PUSH(&plan.pixels, (uint8_t)lks_random(0, i));
    }
    return plan;
}

/* Of the products and of attention, without padding. */
static double count_operations(const lks_tower *tower, const lks_plan *plan) {
    double hidden = tower->hidden, token_patches = lks_tower_token_patches(tower);
    double merged = hidden * token_patches;
    double patch_weights = hidden * lks_tower_weight(tower, LKS_TOWER_PATCHES, 0).columns +
                           tower->blocks * hidden * (4 * hidden + 2 * tower->width);
    double token_weights = (1 + tower->tap_count) * merged * (merged + tower->output);
    double operations = 0;
    for (size_t i = 0; i < plan->images.count; i++) {
        double tokens = plan->images.items[i].rows * plan->images.items[i].columns;
        double patches = tokens * token_patches;
        operations += 2 * (patches * patch_weights + tokens * token_weights) +
                      4 * patches * patches * hidden * tower->blocks;
    }
    return operations;
}

/* `memory` is zeroed, or only counts. */
static void place(trial *self, lks_arena *memory) {
    const lks_tower *tower = &self->architecture.tower;
    int tokens = (int)self->plan.stored_rows.count;
    lks_weights_release(&self->model);
    self->model =
        (lks_weights){.architecture = &self->architecture, .shard = {.rank = 0, .ranks = 1}};
    self->model.tower = lks_place_tower(&(lks_placer){.model = &self->model, .memory = memory});
    self->state.feature_rows = tokens;
    self->state.features =
        LKS_TAKE(memory, lks_bf16, (size_t)(1 + tower->tap_count) * tokens * tower->output);
    self->stager.host.capacity =
        lks_image_staging_bytes(tower, &(lks_capacity){.encoder_tokens = tokens});
    self->stager.device = lks_arena_take(memory, self->stager.host.capacity);

    lks_pass dry = {.model = &self->model, .state = &self->state};
    lks_encode_images(&dry, &(lks_image_batch){.all_tokens = tokens, .padded = tokens});
    self->pass = (lks_pass){.model = &self->model, .state = &self->state, .device = self->device};
    self->pass.workspace = (lks_arena){.base = lks_arena_take(memory, dry.workspace.peak),
                                       .capacity = dry.workspace.peak};
    self->pass.shared =
        (lks_arena){.base = lks_arena_take(memory, dry.shared.peak), .capacity = dry.shared.peak};
}

static bool time_passes(trial *self, lks_summary *seconds, lks_error *error) {
    lks_device *device = self->device;
    device->ops->expect_images(device, self->model.tower.shape);
    double times[1 + REPEATS]; /* the first warms up */
    bool ok = true;
    for (int i = 0; ok && i <= REPEATS; i++) {
        double start = lks_now();
        lks_stager stager = self->stager;
        lks_image_batch batch = lks_stage_images(&stager, &self->model, &self->plan, 0);
        lks_device_copy(device, stager.device, stager.host.base, stager.host.used);
        lks_encode_images(&self->pass, &batch);
        ok = device->runtime->finish(device, error);
        times[i] = lks_now() - start;
    }
    if (ok) {
        *seconds = lks_summarise(times + 1, REPEATS);
    }
    return ok;
}

static bool run_trial(trial *self, lks_summary *seconds, lks_error *error) {
    lks_device *device = self->device;
    lks_arena needed = {0};
    place(self, &needed);
    lks_arena memory = {.base = device->runtime->allocate(device, needed.peak, error),
                        .capacity = needed.peak};
    lks_arena *host = &self->stager.host;
    host->base =
        memory.base ? device->runtime->allocate_staging(device, host->capacity, error) : NULL;
    if (host->base) {
        place(self, &memory);
    }
    bool ok = host->base && lks_weights_load(&self->model, NULL, device, 1, error) &&
              time_passes(self, seconds, error);
    lks_weights_release(&self->model);
    device->runtime->release_staging(device, host->base);
    device->runtime->release(device, memory.base);
    return ok;
}

static void report(lks_report *report, const trial *self, lks_summary seconds, double ceiling) {
    static const lks_figure columns[] = {{"rows", "rows", 0}, {"columns", "columns", 0}};
    const lks_tower *tower = &self->architecture.tower;
    const lks_plan *plan = &self->plan;
    double rate = count_operations(tower, plan) / seconds.median;
    lks_report_figure(report, (lks_figure){"images", "images", 0}, (double)plan->images.count);
    lks_report_figure(report, (lks_figure){"encoder_ms", "ms a pass", 2}, 1e3 * seconds.median);
    lks_report_figure(report, (lks_figure){"spread_percent", "spread %", 1}, 100 * seconds.spread);
    lks_report_figure(report, (lks_figure){"encoder_tflops", "TFLOP/s", 3}, rate / 1e12);
    lks_report_figure(report, (lks_figure){"ceiling_percent", "% of the GEMM ceiling", 1},
                      100 * rate / ceiling);
    lks_report_text(report, "note", "sizes", "in patches; the images take them in turn");
    lks_report_table(report, columns, LKS_LENGTH(columns));
    for (size_t i = 0; i < plan->images.count && i < LKS_LENGTH(SIZES); i++) {
        lks_patch_place place = lks_tower_place(tower, plan->images.items[i], 0);
        lks_report_row(report, (double[]){place.rows, place.columns});
    }
}

static int time_tower(const lks_bench *bench, const lks_architecture *architecture,
                      lks_error *error) {
    const lks_settings *settings = &bench->options->settings;
    lks_ceilings ceilings;
    lks_placement placement;
    if (!lks_measure_ceilings(bench, &ceilings, error) ||
        !lks_place(bench->world, settings->device, settings->portable_kernels, &placement, error)) {
        return LKS_EXIT_REFUSED;
    }
    int images = bench->options->batch_size ? bench->options->batch_size : DEFAULT_IMAGES;
    trial self = {.architecture = {.tower = architecture->tower, .hidden = architecture->hidden},
                  .device = placement.device,
                  .plan = plan_images(&architecture->tower, images)};
    lks_summary seconds;
    bool ok =
        lks_choose_limits(settings, architecture, self.device->kind, &(lks_capacity){0}, error) &&
        run_trial(&self, &seconds, error);
    if (ok) {
        report(bench->report, &self, seconds, ceilings.multiply.median);
    }
    lks_plan_free(&self.plan);
    self.device->runtime->close(self.device);
    return ok ? LKS_EXIT_DONE : LKS_EXIT_FAILED;
}

int lks_bench_encoder(const lks_bench *bench, lks_error *error) {
    if (!bench->options->model || bench->world->size > 1 ||
        bench->options->batch_size > MOST_IMAGES) {
        lks_error_set(error, "this benchmark needs --model, and runs up to %d images on one rank",
                      MOST_IMAGES);
        return LKS_EXIT_REFUSED;
    }
    lks_model_options options = lks_options_for_model(bench->options);
    options.weights = LKS_WEIGHTS_DUMMY;
    lks_model model;
    if (!lks_model_open(&options, &model, error)) {
        return LKS_EXIT_REFUSED;
    }
    int status = LKS_EXIT_REFUSED;
    if (model.architecture.tower.blocks > 0) {
        status = time_tower(bench, &model.architecture, error);
    } else {
        lks_error_set(error, "this benchmark times an image encoder, and %s has none", model.name);
    }
    lks_model_close(&model);
    return status;
}
