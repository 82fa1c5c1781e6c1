/* bench allreduce: every path, fused and not, at sizes that double; and where the paths cross. */
#include <stdio.h>

#include "base/log.h"
#include "launcher/bench/allreduce_trial.h"
#include "launcher/commands.h"

enum {
    DEFAULT_SIZE = 8192, /* both the hidden size and the most tokens */
    MOST_SIZES = 21,
};

typedef enum {
    BYTES,
    TOKENS,
    ONE_SHOT,
    ONE_SHOT_UNFUSED,
    TWO_SHOT,
    TWO_SHOT_UNFUSED,
    LIBRARY,
    GAIN,
    ALGORITHM_BANDWIDTH,
    BUS_BANDWIDTH,
    WRONG,
    COLUMNS,
} column;

static const lks_figure columns[COLUMNS] = {
    [BYTES] = {"bytes", "size (B)", 0},
    [TOKENS] = {"tokens", "tokens", 0},
    [ONE_SHOT] = {"one_shot_us", "one-shot", 2},
    [ONE_SHOT_UNFUSED] = {"one_shot_unfused_us", "unfused", 2},
    [TWO_SHOT] = {"two_shot_us", "two-shot", 2},
    [TWO_SHOT_UNFUSED] = {"two_shot_unfused_us", "unfused", 2},
    [LIBRARY] = {"library_us", "library", 2},
    [GAIN] = {"fusion_gain", "gain", 2},
    [ALGORITHM_BANDWIDTH] = {"algbw_gb_per_second", "algbw", 2},
    [BUS_BANDWIDTH] = {"busbw_gb_per_second", "busbw", 2},
    [WRONG] = {"wrong", "#wrong", 0},
};

typedef struct {
    int count;
    double rows[MOST_SIZES][COLUMNS];
} size_table;

static size_table new_table(int hidden, int max_tokens) {
    size_table table = {0};
    for (int tokens = 1; tokens <= max_tokens; tokens *= 2) {
        double *row = table.rows[table.count++];
        for (int i = 0; i < COLUMNS; i++) {
            row[i] = NAN;
        }
        row[BYTES] = (double)sizeof(lks_bf16) * tokens * hidden;
        row[TOKENS] = tokens;
        row[WRONG] = 0;
    }
    return table;
}

static bool time_path(const lks_allreduce_trial_setup *setup, size_table *table, lks_error *error) {
    lks_allreduce_trial *trial = lks_allreduce_trial_open(setup, error);
    if (!trial) {
        return false;
    }
    column first = ONE_SHOT + 2 * (setup->path - LKS_ALLREDUCE_ONE_SHOT);
    for (int i = 0; i < table->count; i++) {
        double *row = table->rows[i];
        for (column at = first; at <= first + 1 && at <= LIBRARY; at++) {
            lks_allreduce_timing timing =
                lks_allreduce_trial_run(trial, (int)row[TOKENS], at == first);
            row[at] = 1e6 * timing.seconds;
            row[WRONG] += (double)timing.wrong;
        }
    }
    lks_allreduce_trial_close(trial);
    return true;
}

/* Left to itself it leaves out NCCL between ranks of one GPU, which would time sockets. */
static bool is_wanted(const lks_allreduce_trial_setup *setup) {
    lks_allreduce_path chosen = setup->bench->options->settings.collectives.allreduce;
    bool shared_gpu = setup->placement->device->kind == LKS_DEVICE_CUDA &&
                      lks_ranks_least(setup->bench->world->all, -setup->placement->sharers) < -1;
    return chosen == LKS_ALLREDUCE_AUTO ? !(setup->path == LKS_ALLREDUCE_LIBRARY && shared_gpu)
                                        : chosen == setup->path;
}

/* The largest size at which `path` beats the paths after it, or 1 byte if there is none. */
static double last_win(const size_table *table, column path) {
    double bytes = 1;
    for (int i = 0; i < table->count; i++) {
        const double *row = table->rows[i];
        double rival = path == ONE_SHOT ? fmin(row[TWO_SHOT], row[LIBRARY]) : row[LIBRARY];
        bytes = row[path] <= rival || (isfinite(row[path]) && isnan(rival)) ? row[BYTES] : bytes;
    }
    return bytes;
}

/* Returns how many values were wrong. */
static double report_table(const lks_bench *bench, size_table *table) {
    int ranks = bench->world->size;
    double wrong = 0;
    lks_report_text(
        bench->report, "note", "times",
        "us for a call; gain is unfused over fused; bandwidths are GB/s, on the best path");
    lks_report_table(bench->report, columns, COLUMNS);
    for (int i = 0; i < table->count; i++) {
        double *row = table->rows[i];
        double fused = fmin(row[ONE_SHOT], row[TWO_SHOT]);
        row[GAIN] = fmin(row[ONE_SHOT_UNFUSED], row[TWO_SHOT_UNFUSED]) / fused;
        row[ALGORITHM_BANDWIDTH] = row[BYTES] / fmin(fused, row[LIBRARY]) / 1e3;
        row[BUS_BANDWIDTH] = row[ALGORITHM_BANDWIDTH] * 2 * (ranks - 1) / ranks;
        wrong += row[WRONG];
        lks_report_row(bench->report, row);
    }
    if (bench->options->settings.collectives.allreduce == LKS_ALLREDUCE_AUTO) {
        char flags[96];
        snprintf(flags, sizeof flags, "--one-shot-limit %.0f --two-shot-limit %.0f",
                 last_win(table, ONE_SHOT), last_win(table, TWO_SHOT));
        lks_report_text(bench->report, "best_flags", "the best limits here", flags);
    }
    return wrong;
}

static int run(lks_allreduce_trial_setup setup, lks_error *error) {
    const lks_bench *bench = setup.bench;
    lks_report_begin(bench->report, setup.placement->device->name, setup.placement->sharers);
    lks_report_figure(bench->report, (lks_figure){"hidden", "hidden size", 0}, setup.hidden);
    size_table table = new_table(setup.hidden, setup.max_tokens);
    bool any = false;
    for (setup.path = LKS_ALLREDUCE_ONE_SHOT; setup.path <= LKS_ALLREDUCE_LIBRARY; setup.path++) {
        if (is_wanted(&setup) && time_path(&setup, &table, error)) {
            any = true;
        } else if (bench->report && error->message[0]) {
            lks_log("a path is left out: %s", error->message);
        }
        error->message[0] = '\0';
    }
    if (!any) {
        lks_error_set(error, "no path could be timed");
        return LKS_EXIT_REFUSED;
    }
    if (report_table(bench, &table) > 0) {
        lks_error_set(error, "some results were wrong");
        return LKS_EXIT_FAILED;
    }
    return LKS_EXIT_DONE;
}

int lks_bench_allreduce(const lks_bench *bench, lks_error *error) {
    const lks_options *options = bench->options;
    const lks_settings *settings = &options->settings;
    lks_placement placement;
    lks_allreduce_trial_setup setup = {
        .bench = bench,
        .placement = &placement,
        .quantisation = options->epilogue,
        .hidden = options->hidden_size ? options->hidden_size : DEFAULT_SIZE,
        .max_tokens =
            settings->max_num_batched_tokens ? settings->max_num_batched_tokens : DEFAULT_SIZE,
    };
    if (!lks_place_for_collective(bench, setup.hidden, &placement, error)) {
        return LKS_EXIT_REFUSED;
    }
    error->message[0] = '\0';
    int status = run(setup, error);
    placement.device->runtime->close(placement.device);
    return status;
}
