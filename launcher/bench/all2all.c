/* bench all2all: dispatch + combine at sizes that double, beside a one-shot allreduce. */
#include "base/log.h"
#include "launcher/bench/all2all_trial.h"
#include "launcher/bench/allreduce_trial.h"
#include "launcher/commands.h"
#include "rank/layout.h"

/* Those of Qwen3-30B-A3B. */
enum {
    DEFAULT_HIDDEN = 2048,
    DEFAULT_EXPERTS = 128,
    DEFAULT_TOP_K = 8,
    DEFAULT_TOKENS = 8192,
};

typedef enum {
    TOKENS,
    COPIES,
    ALL2ALL,
    ONE_SHOT,
    RATIO,
    BANDWIDTH,
    WRONG,
    COLUMNS,
} column;

static const lks_figure columns[COLUMNS] = {
    [TOKENS] = {"tokens", "tokens", 0},       [COPIES] = {"copies", "copies", 2},
    [ALL2ALL] = {"all2all_us", "all2all", 2}, [ONE_SHOT] = {"one_shot_us", "one-shot", 2},
    [RATIO] = {"ratio", "ratio", 2},          [BANDWIDTH] = {"gb_per_second", "GB/s", 2},
    [WRONG] = {"wrong", "#wrong", 0},
};

static void report_heading(const lks_all2all_trial_setup *setup, bool peers) {
    lks_report *report = setup->bench->report;
    const lks_device *device = setup->placement->device;
    lks_report_begin(report, device->name, setup->placement->sharers);
    lks_report_text(report, "path", "path", peers ? "peer" : "library");
    lks_report_figure(report, (lks_figure){"hidden", "hidden size", 0}, setup->size.hidden);
    lks_report_figure(report, (lks_figure){"experts", "experts", 0}, setup->spread.experts);
    lks_report_figure(report, (lks_figure){"top_k", "experts for a token", 0}, setup->size.top_k);
    lks_report_figure(report, (lks_figure){"ep", "groups of ranks", 0}, setup->spread.groups);
    lks_report_text(report, "note", "times",
                    "us for dispatch + combine, and for allreduce + norm, of each rank's tokens; "
                    "GB/s counts a rank's copies, out and back");
    lks_report_table(report, columns, COLUMNS);
}

/* `allreduce` may be NULL. Returns how many values were wrong. */
static double time_size(const lks_all2all_trial_setup *setup, lks_all2all_trial *trial,
                        lks_allreduce_trial *allreduce, int tokens) {
    lks_all2all_timing timing = lks_all2all_trial_run(trial, tokens);
    lks_allreduce_timing rival = allreduce ? lks_allreduce_trial_run(allreduce, tokens, true)
                                           : (lks_allreduce_timing){.seconds = NAN};
    double bytes = 2 * timing.copies * tokens * setup->size.hidden * sizeof(lks_bf16);
    double row[COLUMNS] = {
        [TOKENS] = tokens,
        [COPIES] = timing.copies,
        [ALL2ALL] = 1e6 * timing.seconds,
        [ONE_SHOT] = 1e6 * rival.seconds,
        [RATIO] = timing.seconds / rival.seconds,
        [BANDWIDTH] = bytes / timing.seconds / 1e9,
        [WRONG] = (double)(timing.wrong + rival.wrong),
    };
    lks_report_row(setup->bench->report, row);
    return row[WRONG];
}

static int run(const lks_all2all_trial_setup *setup, lks_error *error) {
    lks_all2all_trial *trial = lks_all2all_trial_open(setup, error);
    if (!trial) {
        return LKS_EXIT_REFUSED;
    }
    lks_allreduce_trial_setup rival = {.bench = setup->bench,
                                       .placement = setup->placement,
                                       .path = LKS_ALLREDUCE_ONE_SHOT,
                                       .hidden = setup->size.hidden,
                                       .max_tokens = setup->size.capacity};
    lks_allreduce_trial *allreduce = lks_allreduce_trial_open(&rival, error);
    if (!allreduce && setup->bench->report) {
        lks_log("the one-shot allreduce is left out: %s", error->message);
    }
    report_heading(setup, lks_all2all_trial_uses_peers(trial));
    double wrong = 0;
    for (int tokens = 1; tokens <= setup->size.capacity; tokens *= 2) {
        wrong += time_size(setup, trial, allreduce, tokens);
    }
    if (allreduce) {
        lks_allreduce_trial_close(allreduce);
    }
    lks_all2all_trial_close(trial);
    if (wrong > 0) {
        lks_error_set(error, "some results were wrong");
        return LKS_EXIT_FAILED;
    }
    return LKS_EXIT_DONE;
}

static int chosen_or(int chosen, int otherwise) {
    return chosen ? chosen : otherwise;
}

static bool choose_shape(lks_all2all_trial_setup *setup, lks_error *error) {
    const lks_options *options = setup->bench->options;
    int ranks = setup->bench->world->size;
    int groups = chosen_or(options->settings.ep, ranks);
    int experts = chosen_or(options->num_experts, DEFAULT_EXPERTS);
    setup->spread =
        (lks_expert_spread){.experts = experts, .groups = groups, .split = ranks / groups};
    setup->size = (lks_all2all_size){
        .ranks = ranks,
        .hidden = chosen_or(options->hidden_size, DEFAULT_HIDDEN),
        .top_k = chosen_or(options->experts_per_token, (int)lks_min(DEFAULT_TOP_K, experts)),
        .capacity = chosen_or(options->settings.max_num_batched_tokens, DEFAULT_TOKENS),
    };
    if (setup->size.top_k > experts) {
        return LKS_FAIL(error, "--experts-per-token is %d but --num-experts is only %d",
                        setup->size.top_k, experts);
    }
    return lks_layout_choose(&options->settings, ranks, ranks, &(lks_layout){0}, error);
}

int lks_bench_all2all(const lks_bench *bench, lks_error *error) {
    lks_placement placement;
    lks_all2all_trial_setup setup = {.bench = bench, .placement = &placement};
    if (!choose_shape(&setup, error) ||
        !lks_place_for_collective(bench, setup.size.hidden, &placement, error)) {
        return LKS_EXIT_REFUSED;
    }
    int status = run(&setup, error);
    placement.device->runtime->close(placement.device);
    return status;
}
