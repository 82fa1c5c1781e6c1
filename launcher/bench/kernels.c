/* bench kernels: a model's ops, expert layer and recurrent layer at their own shapes, from one
 * token to a whole step. */
#include "collectives/placement.h"
#include "launcher/bench/delta_trial.h"
#include "launcher/bench/experts_trial.h"
#include "launcher/bench/op_table.h"
#include "launcher/commands.h"
#include "rank/memory_plan.h"

enum {
    MOST_TOKENS = 8192,
};

/* Each routing has these columns. */
typedef enum {
    MICROSECONDS,
    SPREAD,
    TOUCHED,
    FLOOR,
    ROUTING_COLUMNS,
} routing_column;

typedef enum {
    TOKENS,
    BALANCED,
    ROUTED = BALANCED + ROUTING_COLUMNS,
    UNIFORM = ROUTED + ROUTING_COLUMNS,
    WRONG,
    COLUMNS,
} column;

static const lks_figure columns[COLUMNS] = {
    [TOKENS] = {"tokens", "tokens", 0},
    [BALANCED + MICROSECONDS] = {"balanced_us", "balanced", 1},
    [BALANCED + SPREAD] = {"balanced_spread_percent", "spread %", 1},
    [BALANCED + TOUCHED] = {"balanced_experts", "experts", 1},
    [BALANCED + FLOOR] = {"balanced_floor_percent", "floor %", 1},
    [ROUTED + MICROSECONDS] = {"routed_us", "routed", 1},
    [ROUTED + SPREAD] = {"routed_spread_percent", "spread %", 1},
    [ROUTED + TOUCHED] = {"routed_experts", "experts", 1},
    [ROUTED + FLOOR] = {"routed_floor_percent", "floor %", 1},
    [UNIFORM] = {"uniform_experts", "if uniform", 1},
    [WRONG] = {"wrong", "#wrong", 0},
};

typedef struct {
    lks_report *report;
    lks_floor_basis floor;
    lks_experts_trial_setup setup;
} layer_bench;

static bool time_row(const layer_bench *self, lks_experts_trial *trial, int tokens,
                     lks_error *error) {
    double experts = self->setup.layer.experts;
    double row[COLUMNS] = {
        [TOKENS] = tokens,
        [UNIFORM] = experts * (1 - pow(1 - self->setup.layer.top_k / experts, tokens)),
    };
    for (int first = BALANCED; first <= ROUTED; first += ROUTING_COLUMNS) {
        lks_experts_timing timing;
        if (!lks_experts_trial_run(trial, tokens, first == BALANCED, &timing, error)) {
            return false;
        }
        row[first + MICROSECONDS] = 1e6 * timing.seconds.median;
        row[first + SPREAD] = 100 * timing.seconds.spread;
        row[first + TOUCHED] = timing.touched;
        row[first + FLOOR] =
            100 * lks_expert_layer_floor(&self->floor, &self->setup.layer, tokens, timing.touched) /
            timing.seconds.median;
        row[WRONG] += (double)timing.wrong;
    }
    lks_report_row(self->report, row);
    return row[WRONG] == 0 || LKS_FAIL(error, "some results were wrong");
}

static int time_layer(const layer_bench *self, lks_error *error) {
    static const int token_counts[] = {1, 64, 1024, MOST_TOKENS};
    const lks_experts_trial_setup *setup = &self->setup;
    lks_experts_trial *trial = lks_experts_trial_open(setup, error);
    if (!trial) {
        return LKS_EXIT_REFUSED;
    }
    lks_report *report = self->report;
    lks_report_figure(report, (lks_figure){"hidden", "hidden size", 0}, setup->hidden);
    lks_report_figure(report, (lks_figure){"width", "width of an expert", 0}, setup->layer.width);
    lks_report_figure(report, (lks_figure){"experts", "experts", 0}, setup->layer.experts);
    lks_report_figure(report, (lks_figure){"top_k", "experts a token", 0}, setup->layer.top_k);
    lks_tensor_format format = setup->layer.gate_up_format;
    format.activations = lks_experts_trial_activations(setup);
    lks_report_text(report, "format", "format", lks_name_format(format).text);
    if (format.activations != LKS_QUANTISE_NONE) {
        lks_report_text(report, "fp8_floor", "the floor's FP8 products are taken at",
                        "twice the BF16 GEMM rate");
    }
    lks_report_text(report, "note", "times",
                    "us for an expert layer, with routes dealt evenly and with the router's own");
    lks_report_table(report, columns, COLUMNS);
    bool ok = true;
    for (size_t i = 0; ok && i < LKS_LENGTH(token_counts); i++) {
        ok = token_counts[i] > setup->max_tokens || time_row(self, trial, token_counts[i], error);
    }
    lks_experts_trial_close(trial);
    return ok ? LKS_EXIT_DONE : LKS_EXIT_FAILED;
}

static bool time_delta_row(const layer_bench *self, lks_delta_trial trial, lks_error *error) {
    const lks_floor_basis *basis = &self->floor;
    lks_delta_timing timing;
    if (!lks_delta_trial_run(self->setup.device, trial, &timing, error)) {
        return false;
    }
    double seconds = timing.seconds.median;
    double traffic = 2.0 * trial.sequences * (double)lks_delta_state_bytes(&trial.shape);
    double all =
        seconds * lks_count_delta_layers(basis->architecture, basis->architecture->layer_count);
    double rest = lks_step_floor(basis, trial.tokens, 1, 1) +
                  lks_prefill_attention_floor(basis, trial.tokens);
    bool decodes = trial.tokens == 1;
    const double row[] = {trial.sequences,
                          trial.tokens,
                          1e6 * seconds,
                          100 * timing.seconds.spread,
                          decodes ? 100 * traffic / basis->ceilings.read.median / seconds : NAN,
                          decodes ? NAN : 100 * all / (all + rest),
                          timing.wrong};
    lks_report_named_row(self->report, decodes ? "delta_decode" : "delta_prefill", row);
    return timing.wrong == 0 || LKS_FAIL(error, "some results were wrong");
}

static bool time_delta(const layer_bench *self, lks_delta_shape shape, lks_error *error) {
    static const lks_figure delta_columns[] = {
        {"sequences", "sequences", 0},
        {"tokens", "tokens each", 0},
        {"us", "us", 1},
        {"spread_percent", "spread %", 1},
        {"read_ceiling_percent", "read ceiling %", 1},
        {"step_percent", "of a step %", 1},
        {"wrong", "#wrong", 0},
    };
    const lks_delta_trial trials[] = {
        {shape, 1, 1}, {shape, 64, 1}, {shape, 1, self->setup.max_tokens}};
    lks_report_text(self->report, "delta_note", "times",
                    "us for a delta-rule layer, projections aside");
    lks_report_named_table(self->report, "delta_rows", delta_columns, LKS_LENGTH(delta_columns));
    bool ok = true;
    for (size_t i = 0; ok && i < LKS_LENGTH(trials); i++) {
        ok = trials[i].sequences * trials[i].tokens > self->setup.max_tokens ||
             time_delta_row(self, trials[i], error);
    }
    return ok;
}

static int time_on_device(const lks_bench *bench, layer_bench *self, lks_error *error) {
    lks_device *device = self->setup.device;
    /* For what it refuses: a model or a cache that the device's ops do not take. */
    if (!lks_choose_limits(&bench->options->settings, self->floor.architecture, device->kind,
                           &(lks_capacity){0}, error)) {
        return LKS_EXIT_REFUSED;
    }
    if (!lks_report_ops(bench, device, &self->floor, self->setup.max_tokens, error)) {
        return LKS_EXIT_FAILED;
    }
    lks_delta_shape delta = lks_architecture_delta(self->floor.architecture);
    if (delta.key_heads > 0 && !time_delta(self, delta, error)) {
        return LKS_EXIT_FAILED;
    }
    self->floor.multiplies_fp8 = lks_experts_trial_activations(&self->setup) != LKS_QUANTISE_NONE;
    return self->setup.layer.experts ? time_layer(self, error) : LKS_EXIT_DONE;
}

static int time_model(const lks_bench *bench, const lks_model *model, lks_error *error) {
    const lks_settings *settings = &bench->options->settings;
    int limit = settings->max_num_batched_tokens;
    layer_bench self = {
        .report = bench->report,
        .floor = {.architecture = &model->architecture},
        .setup = {.layer = lks_architecture_experts(&model->architecture),
                  .hidden = model->architecture.hidden,
                  .max_tokens = limit ? (int)lks_min(limit, MOST_TOKENS) : MOST_TOKENS},
    };
    lks_placement placement;
    if (!lks_measure_ceilings(bench, &self.floor.ceilings, error) ||
        !lks_place(bench->world, settings->device, settings->portable_kernels, &placement, error)) {
        return LKS_EXIT_REFUSED;
    }
    self.setup.device = placement.device;
    self.floor.multiplies_fp8 = placement.device->multiplies_fp8;
    self.floor.cache_dtype = lks_choose_cache_dtype(settings, &model->architecture);
    int status = time_on_device(bench, &self, error);
    placement.device->runtime->close(placement.device);
    return status;
}

int lks_bench_kernels(const lks_bench *bench, lks_error *error) {
    if (!bench->options->model || bench->world->size > 1) {
        lks_error_set(error, "this benchmark needs --model, and runs on one rank");
        return LKS_EXIT_REFUSED;
    }
    lks_model_options options = lks_options_for_model(bench->options);
    options.weights = LKS_WEIGHTS_DUMMY;
    lks_model model;
    if (!lks_model_open(&options, &model, error)) {
        return LKS_EXIT_REFUSED;
    }
    int status = time_model(bench, &model, error);
    lks_model_close(&model);
    return status;
}
