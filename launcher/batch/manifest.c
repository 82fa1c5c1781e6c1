#include "launcher/batch/manifest.h"

#include <inttypes.h>
#include <string.h>
#include <time.h>

#include "base/file.h"
#include "launcher/api/json_text.h"
#include "rank/applying.h"

/* Paths need not be UTF-8, and JSON must be. */
static json_t *text_value(const char *text) {
    if (!text) {
        return json_null();
    }
    lks_buffer quoted = {0};
    lks_json_write_string(&quoted, text, strlen(text));
    json_t *value = json_loadb(quoted.data, quoted.length, JSON_DECODE_ANY, NULL);
    lks_buffer_free(&quoted);
    return value;
}

static json_t *time_value(time_t seconds) {
    char text[32] = "";
    struct tm parts = {0};
    gmtime_r(&seconds, &parts);
    strftime(text, sizeof text, "%Y-%m-%dT%H:%M:%SZ", &parts);
    return json_string(text);
}

static void set_count(json_t *object, const char *name, int64_t count) {
    json_object_set_new(object, name, count < 0 ? json_null() : json_integer(count));
}

static void set_real(json_t *object, const char *name, double value) {
    json_object_set_new(object, name, value >= 0 ? json_real(value) : json_null());
}

static void set_switch(json_t *object, const char *name, bool on) {
    json_object_set_new(object, name, json_boolean(on));
}

static void set_text(json_t *object, const char *name, const char *text) {
    json_object_set_new(object, name, text_value(text));
}

static json_t *add_object(json_t *parent, const char *name) {
    json_t *object = json_object();
    json_object_set_new(parent, name, object);
    return object;
}

static void describe_sources(json_t *root, const lks_manifest *manifest) {
    const lks_options *options = manifest->options;
    json_t *model = add_object(root, "model");
    set_text(model, "name", manifest->model->name);
    set_text(model, "fingerprint", manifest->model->fingerprint);
    json_object_set_new(model, "stamp", json_sprintf("%016" PRIx64, manifest->model_stamp));
    set_switch(model, "dummy_weights", options->load_format == LKS_LOAD_DUMMY);
    set_text(model, "tokenizer", options->tokenizer);
    set_text(model, "chat_template", options->chat_template);
    const lks_adapters *adapters = &manifest->model->architecture.adapters;
    json_t *digests = add_object(model, "adapters");
    for (size_t i = 0; i < adapters->count; i++) {
        json_object_set_new(digests, adapters->items[i].name,
                            json_sprintf("%016" PRIx64, adapters->items[i].digest));
    }

    json_t *input = add_object(root, "input");
    set_text(input, "path", options->input);
    json_object_set_new(
        input, "digest",
        strcmp(manifest->status, "finished") == 0
            ? json_sprintf("%016" PRIx64 "%016" PRIx64, manifest->input.high, manifest->input.low)
            : json_null());
    set_count(input, "shard", options->shard.index);
    set_count(input, "shards", options->shard.count);
}

/* The values in force, which for most are known only once the engine has chosen them. */
static void describe_settings(json_t *settings, const lks_manifest *manifest) {
    static const char *const cache_dtypes[] = {
        [LKS_BF16] = "bfloat16", [LKS_FP8] = "fp8", [LKS_NVFP4] = "nvfp4"};
    static const char *const allreduces[] = {
        [LKS_ALLREDUCE_AUTO] = "auto",
        [LKS_ALLREDUCE_ONE_SHOT] = "one-shot",
        [LKS_ALLREDUCE_TWO_SHOT] = "two-shot",
        [LKS_ALLREDUCE_LIBRARY] = "library",
    };
    static const char *const all2alls[] = {
        [LKS_ALL2ALL_AUTO] = "auto",
        [LKS_ALL2ALL_PEER] = "peer",
        [LKS_ALL2ALL_LIBRARY] = "library",
    };
    const lks_options *options = manifest->options;
    const lks_settings *chosen = &options->settings;
    const lks_runner_report *report = &manifest->report;
    set_count(settings, "ranks", manifest->world->size);
    set_count(settings, "nodes", manifest->world->nodes);
    set_count(settings, "tp", report->layout.tp);
    set_count(settings, "dp", report->layout.dp);
    set_count(settings, "ep", report->layout.ep ? report->layout.ep : -1);
    set_text(settings, "transport", manifest->world->transport);
    set_text(settings, "device", report->device == LKS_DEVICE_CUDA ? "cuda" : "cpu");
    set_text(settings, "device_name", report->device_name);
    set_real(settings, "gpu_memory_utilization", chosen->gpu_memory_utilization);
    set_switch(settings, "enforce_eager", chosen->enforce_eager);
    set_switch(settings, "portable_kernels", chosen->portable_kernels);
    set_count(settings, "max_model_len", report->capacity.max_model_len);
    set_count(settings, "max_num_seqs", report->capacity.slots);
    set_count(settings, "max_num_batched_tokens", report->capacity.step_tokens);
    set_text(settings, "kv_cache_dtype", cache_dtypes[report->cache_dtype]);
    set_count(settings, "kv_cache_tokens", (int64_t)(report->capacity.pages - 1) * LKS_PAGE_TOKENS);
    set_switch(settings, "enable_prefix_caching", chosen->prefix_caching);
    set_switch(settings, "async_scheduling", chosen->async_scheduling);
    set_text(settings, "allreduce", allreduces[chosen->collectives.allreduce]);
    set_switch(settings, "fuse_allreduce", chosen->collectives.fuse_allreduce);
    set_switch(settings, "fuse_quantization", chosen->collectives.fuse_quantisation);
    set_text(settings, "all2all", all2alls[chosen->collectives.all2all]);
    set_switch(settings, "deterministic", chosen->deterministic);
    set_count(settings, "seed", options->seed);
    set_count(settings, "max_tokens", options->max_tokens);
    set_real(settings, "temperature", options->temperature);
}

static void describe_counters(json_t *root, const lks_manifest *manifest) {
    const lks_tally *tally = &manifest->tally;
    json_t *requests = add_object(root, "requests");
    set_count(requests, "total", tally->total);
    set_count(requests, "succeeded", tally->succeeded);
    set_count(requests, "failed", tally->failed);
    set_count(requests, "resumed", tally->resumed);
    set_count(requests, "cut_off", tally->cut_off);

    json_t *tokens = add_object(root, "tokens");
    set_count(tokens, "prompt", tally->prompt_tokens);
    set_count(tokens, "cached", tally->cached_tokens);
    set_count(tokens, "generated", tally->generated_tokens);

    set_count(root, "steps", manifest->counts.steps);
    set_count(root, "preemptions", manifest->counts.preemptions);
    set_count(root, "swaps", manifest->counts.swaps);
    set_count(root, "encoded_images", manifest->counts.encoded_images);

    const lks_collective_counts *calls = &manifest->report.collectives;
    json_t *collectives = add_object(root, "collectives");
    set_count(collectives, "one_shot", calls->one_shot);
    set_count(collectives, "two_shot", calls->two_shot);
    set_count(collectives, "library", calls->library);
    set_count(collectives, "all2all", calls->all2all);
}

static void describe_timings(json_t *timings, const lks_manifest *manifest) {
    json_object_set_new(timings, "first_started", time_value(manifest->first_started));
    json_object_set_new(timings, "ended", time_value(time(NULL)));
    set_real(timings, "start_seconds", manifest->start_seconds);
    set_real(timings, "load_seconds", manifest->report.load_seconds);
    set_real(timings, "run_seconds", manifest->run_seconds);
    set_real(timings, "device_busy_seconds", manifest->report.busy_seconds);
    set_real(timings, "device_idle_seconds", manifest->report.idle_seconds);
}

static void describe_memory(json_t *memory, const lks_runner_report *report) {
    set_count(memory, "planned", (int64_t)lks_memory_plan_total(&report->memory));
    set_count(memory, "used", (int64_t)report->memory_used);
    json_t *plan = add_object(memory, "plan");
    set_count(plan, "weights", (int64_t)report->memory.weights);
    set_count(plan, "workspace", (int64_t)report->memory.workspace);
    set_count(plan, "collectives", (int64_t)report->memory.collectives);
    set_count(plan, "runtime", (int64_t)report->memory.runtime);
    set_count(plan, "cache", (int64_t)report->memory.cache);
}

static json_t *count_list(const int64_t *counts, int length) {
    json_t *list = json_array();
    for (int i = 0; i < length; i++) {
        json_array_append_new(list, json_integer(counts[i]));
    }
    return list;
}

static void describe_experts(json_t *experts, const lks_expert_load *load,
                             const lks_architecture *architecture) {
    lks_expert_balance balance = lks_expert_load_balance(load);
    set_real(experts, "touched", balance.touched);
    set_real(experts, "touched_if_uniform", balance.touched_if_uniform);
    set_real(experts, "rank_imbalance", balance.rank_imbalance);
    json_object_set_new(experts, "routes_per_rank", count_list(load->rank_routes, load->ranks));
    json_t *layers = json_array();
    const int64_t *tokens = load->tokens;
    for (int layer = 0; layer < architecture->layer_count; layer++) {
        int count = architecture->layers[layer].feed_forward.experts;
        json_array_append_new(layers, count ? count_list(tokens, count) : json_null());
        tokens += count;
    }
    json_object_set_new(experts, "tokens_per_expert", layers);
}

static json_t *describe_heading(const char *status) {
    json_t *root = json_object();
    set_count(root, "format", LKS_MANIFEST_FORMAT);
    set_text(root, "version", LKS_VERSION);
    set_text(root, "status", status);
    return root;
}

json_t *lks_manifest_describe(const lks_manifest *manifest) {
    json_t *root = describe_heading(manifest->status);
    describe_sources(root, manifest);
    describe_settings(add_object(root, "settings"), manifest);
    describe_counters(root, manifest);
    describe_timings(add_object(root, "timings"), manifest);
    describe_memory(add_object(root, "memory"), &manifest->report);
    if (manifest->experts) {
        describe_experts(add_object(root, "experts"), manifest->experts,
                         &manifest->model->architecture);
    }
    if (manifest->report.solutions) {
        json_object_set_new(root, "solutions", lks_applying_json(manifest->report.solutions));
    }
    return root;
}

/* Adds a count, or each in a group of them, to the member of `totals` with the same name. */
static void add_counts(json_t *totals, const char *name, json_t *counts) {
    json_t *total = json_object_get(totals, name);
    if (!json_is_object(counts)) {
        set_count(totals, name, json_integer_value(total) + json_integer_value(counts));
        return;
    }
    total = total ? total : add_object(totals, name);
    const char *member = NULL;
    json_t *count = NULL;
    json_object_foreach(counts, member, count) {
        add_counts(total, member, count);
    }
}

json_t *lks_manifest_join(json_t *parts) {
    static const char *const counters[] = {
        "requests", "tokens", "steps", "preemptions", "swaps", "encoded_images", "collectives"};
    json_t *root = describe_heading("finished");
    const json_t *first = json_array_get(parts, 0);
    json_object_set(root, "model", json_object_get(first, "model"));
    json_t *input = json_copy(json_object_get(first, "input"));
    set_count(input, "shards", 1);
    json_object_set_new(root, "input", input);
    for (size_t k = 0; k < json_array_size(parts); k++) {
        for (size_t i = 0; i < LKS_LENGTH(counters); i++) {
            add_counts(root, counters[i], json_object_get(json_array_get(parts, k), counters[i]));
        }
    }
    json_object_set_new(root, "parts", parts);
    return root;
}

bool lks_manifest_write(const char *path, json_t *description, lks_error *error) {
    char *text = json_dumps(description, JSON_INDENT(2) | JSON_REAL_PRECISION(9));
    lks_buffer contents = {0};
    lks_buffer_format(&contents, "%s\n", text);
    bool ok = lks_file_replace(path, contents.data, contents.length, error);
    lks_buffer_free(&contents);
    free(text);
    json_decref(description);
    return ok;
}

json_t *lks_manifest_read(const char *path, lks_error *error) {
    json_error_t cause;
    json_t *root = json_load_file(path, 0, &cause);
    if (!root) {
        lks_error_set(error, "cannot read the manifest %s: %s", path, cause.text);
    } else if (json_integer_value(json_object_get(root, "format")) != LKS_MANIFEST_FORMAT) {
        lks_error_set(error, "%s is not in manifest format %d, which this lockstep reads", path,
                      LKS_MANIFEST_FORMAT);
        json_decref(root);
        root = NULL;
    }
    return root;
}
