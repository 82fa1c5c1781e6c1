#include "launcher/bench/workload.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "launcher/commands.h"

enum {
    DEFAULT_LENGTH = 128,
};

void lks_workload_submit(lks_workload *workload, void *owner) {
    int32_t *prompt = LKS_NEW(int32_t, workload->input_len);
    const lks_options *options = workload->bench->options;
    uint64_t key = lks_random(lks_max(options->seed, 0), workload->submitted);
    for (int i = 0; i < workload->input_len; i++) {
        prompt[i] = (int32_t)(lks_random(key, i) % workload->floor.architecture->vocabulary);
    }
    size_t adapters = workload->floor.architecture->adapters.count;
    lks_generation generation = {
        .id = workload->submitted++,
        .owner = owner,
        .prompt = prompt,
        .prompt_tokens = workload->input_len,
        .adapter = adapters ? 1 + (int)(key % adapters) : 0,
        .choices = 1,
        .max_tokens = workload->output_len,
        .sampling = {.temperature = options->temperature < 0 ? 1 : (float)options->temperature,
                     .top_p = 1,
                     .repetition_penalty = 1},
        .seed = key,
        .logprobs = -1,
        .prompt_logprobs = -1,
    };
    lks_engine_submit(workload->engine, &generation);
    free(prompt);
}

static bool all_sound(const lks_events *events, lks_error *error) {
    for (size_t i = 0; i < events->events.count; i++) {
        const lks_event *event = &events->events.items[i];
        if (event->kind == LKS_EVENT_FINISH && event->finish != LKS_FINISH_LENGTH) {
            return LKS_FAIL(error, "the model's logits are not finite, so it cannot be timed");
        }
    }
    return true;
}

const lks_events *lks_workload_step(lks_workload *workload) {
    lks_events *events = &workload->events;
    lks_error error;
    events->events.count = 0;
    if (!lks_engine_step(workload->engine, events, &error) || !all_sound(events, &error)) {
        lks_world_abort(workload->bench->world, &error);
    }
    return events;
}

lks_timeline lks_workload_run(lks_workload *workload, int requests) {
    lks_engine *engine = workload->engine;
    int64_t end = workload->submitted + requests;
    int64_t earlier_prompts = lks_engine_count(engine).prompt_tokens;
    lks_timeline timeline = {0};
    lks_progress_point point = {0};
    double start = lks_now();
    while (point.finished < requests) {
        while (workload->submitted < end && lks_engine_has_room(engine)) {
            lks_workload_submit(workload, NULL);
        }
        const lks_events *events = lks_workload_step(workload);
        for (size_t i = 0; i < events->events.count; i++) {
            point.generated_tokens += events->events.items[i].kind == LKS_EVENT_TOKEN;
            point.finished += events->events.items[i].kind == LKS_EVENT_FINISH;
        }
        point.seconds = lks_now() - start;
        point.prompt_tokens = lks_engine_count(engine).prompt_tokens - earlier_prompts;
        LKS_PUSH(&timeline, point);
    }
    return timeline;
}

double lks_workload_devices(const lks_workload *workload) {
    /* CPU ranks have their own cores, but not their own memory, so that floor is generous. */
    lks_runner_report report = lks_engine_describe(workload->engine);
    int sharers = report.device == LKS_DEVICE_CUDA ? report.ranks_on_device : 1;
    return (double)workload->bench->world->size / sharers;
}

double lks_workload_report_experts(lks_workload *workload) {
    const lks_expert_load *load = lks_engine_expert_load(workload->engine);
    if (!load) {
        return 1;
    }
    lks_expert_balance balance = lks_expert_load_balance(load);
    lks_report *report = workload->bench->report;
    lks_report_figure(report,
                      (lks_figure){"experts_touched", "experts touched in a layer and step", 2},
                      balance.touched);
    lks_report_figure(report,
                      (lks_figure){"experts_touched_if_uniform", "under uniform routing", 2},
                      balance.touched_if_uniform);
    lks_report_figure(report,
                      (lks_figure){"rank_imbalance", "the busiest rank's routes over the mean", 3},
                      balance.rank_imbalance);
    return balance.touched / balance.touched_if_uniform;
}

void lks_workload_report_floor(const lks_workload *workload, double share) {
    lks_report *report = workload->bench->report;
    lks_report_figure(report, (lks_figure){"floor_percent", "share of the floor reached, %", 1},
                      100 * share);
    if (lks_floor_has_fp8_products(&workload->floor)) {
        lks_report_text(report, "fp8_floor", "its FP8 products are taken at",
                        "twice the BF16 GEMM rate");
    }
}

static int drive(lks_workload *workload, void (*measure)(lks_workload *), lks_error *error) {
    int64_t length = (int64_t)workload->input_len + workload->output_len;
    lks_runner_report runner = lks_engine_describe(workload->engine);
    int limit = runner.capacity.max_model_len;
    if (length > limit) {
        lks_error_set(error, "--input-len and --output-len come to %s but --max-model-len is %s",
                      lks_count(length).text, lks_count(limit).text);
        return LKS_EXIT_REFUSED;
    }
    lks_report *report = workload->bench->report;
    lks_report_figure(report, (lks_figure){"input_len", "input tokens", 0}, workload->input_len);
    lks_report_figure(report, (lks_figure){"output_len", "output tokens", 0}, workload->output_len);
    workload->floor.cache_dtype = runner.cache_dtype;
    workload->floor.multiplies_fp8 = runner.multiplies_fp8;
    measure(workload);

    runner = lks_engine_describe(workload->engine);
    lks_report_figure(report, (lks_figure){"memory_planned_mib", "memory planned, MiB", 1},
                      (double)lks_memory_plan_total(&runner.memory) / (1 << 20));
    lks_report_figure(report, (lks_figure){"memory_used_mib", "memory used, MiB", 1},
                      (double)runner.memory_used / (1 << 20));
    return LKS_EXIT_DONE;
}

int lks_with_workload(const lks_bench *bench, void (*measure)(lks_workload *), lks_error *error) {
    const lks_options *options = bench->options;
    if (!options->model) {
        lks_error_set(error, "this benchmark needs --model");
        return LKS_EXIT_REFUSED;
    }
    lks_model model;
    lks_model_options model_options = lks_options_for_model(options);
    if (!lks_model_open_together(bench->world, &model_options, &model, error)) {
        return LKS_EXIT_REFUSED;
    }
    lks_setup setup = {.world = bench->world,
                       .settings = &options->settings,
                       .architecture = &model.architecture,
                       .weights = model.file};
    lks_workload workload = {
        .bench = bench,
        .floor = {.architecture = &model.architecture},
        .input_len = options->input_len ? options->input_len : DEFAULT_LENGTH,
        .output_len = options->output_len ? options->output_len : DEFAULT_LENGTH,
    };
    int status = LKS_EXIT_REFUSED;
    if (lks_measure_ceilings(bench, &workload.floor.ceilings, error)) {
        workload.engine = lks_engine_create(&setup, error);
    }
    if (workload.engine) {
        if (bench->world->rank == 0) {
            status = drive(&workload, measure, error);
        } else {
            lks_engine_follow(workload.engine);
            status = LKS_EXIT_DONE;
        }
        lks_engine_destroy(workload.engine);
        free(workload.events.events.items);
        free(workload.events.scores.items);
    }
    lks_model_close(&model);
    return status;
}
