/* lockstep check: reads a batch as `run` would, with no GPU and no weights, and counts it. */
#include <stdio.h>

#include "base/log.h"
#include "base/memory.h"
#include "launcher/api/request.h"
#include "launcher/batch/input.h"
#include "launcher/batch/prefix_share.h"
#include "launcher/commands.h"

/* A round of requests is read, tokenized on all cores, and then counted in order. */
enum {
    ROUND_REQUESTS = 1024,
    ROUND_IMAGE_REQUESTS = 32, /* whose pixels are all held at once */
    ROUND_BYTES = 16 << 20,
};

typedef struct {
    lks_entry entry;
    lks_request request; /* unless the entry has a refusal */
} item;

typedef struct {
    int64_t good, bad;
    int64_t prompt_tokens, most_generated, images;
    int64_t longest_prompt, longest_line;
    lks_prefix_share prefixes;
} findings;

static void count_request(findings *found, const item *checked) {
    found->good++;
    for (size_t i = 0; i < checked->request.prompts.count; i++) {
        const lks_prompt *prompt = &checked->request.prompts.items[i];
        int64_t length = (int64_t)prompt->tokens.count;
        found->prompt_tokens += length;
        found->images += (int64_t)prompt->images.count;
        found->most_generated += (int64_t)prompt->max_tokens * checked->request.choices;
        if (length > found->longest_prompt) {
            found->longest_prompt = length;
            found->longest_line = checked->entry.line;
        }
        lks_prefix_share_add(&found->prefixes, &prompt->tokens, &prompt->images);
    }
}

static void check_round(const lks_api *api, const char *name, item *items, int count,
                        findings *found) {
#pragma omp parallel for schedule(dynamic)
    for (int i = 0; i < count; i++) {
        lks_call call = lks_entry_call(&items[i].entry);
        lks_refusal refusal;
        if (call.body && !lks_request_parse(api, &call, &items[i].request, &refusal)) {
            items[i].entry.envelope.refusal = refusal;
        }
    }
    for (int i = 0; i < count; i++) {
        const lks_refusal *refusal = &items[i].entry.envelope.refusal;
        if (refusal->code) {
            found->bad++;
            lks_log("%s:%lld: %s", name, (long long)items[i].entry.line, refusal->error.message);
        } else {
            count_request(found, &items[i]);
            lks_request_free(&items[i].request);
        }
        lks_entry_free(&items[i].entry);
    }
}

static bool check_all(const lks_options *options, const lks_api *api, findings *found,
                      lks_error *error) {
    lks_input *input = lks_input_open(options->input, options->shard, error);
    if (!input) {
        return false;
    }
    item *items = LKS_NEW(item, ROUND_REQUESTS);
    int most = api->images ? ROUND_IMAGE_REQUESTS : ROUND_REQUESTS;
    lks_read_status status = LKS_READ_ONE;
    while (status == LKS_READ_ONE) {
        int count = 0;
        for (size_t bytes = 0; count < most && bytes < ROUND_BYTES; count++) {
            status = lks_input_next(input, &items[count].entry, error);
            if (status != LKS_READ_ONE) {
                break;
            }
            bytes += items[count].entry.bytes;
        }
        check_round(api, lks_decoder_name(options->input), items, count, found);
    }
    free(items);
    lks_input_close(input);
    return status == LKS_READ_ENDED;
}

static void report(const findings *found, int max_model_len) {
    printf("requests          %s (%s good, %s bad)\n", lks_count(found->good + found->bad).text,
           lks_count(found->good).text, lks_count(found->bad).text);
    if (found->good == 0) {
        return;
    }
    int64_t shared = lks_prefix_share_tokens(&found->prefixes);
    printf("prompt tokens     %s\n", lks_count(found->prompt_tokens).text);
    if (found->images > 0) {
        printf("images            %s\n", lks_count(found->images).text);
    }
    printf("generated tokens  at most %s\n", lks_count(found->most_generated).text);
    printf("longest prompt    %s tokens, on line %lld (the limit is %s)\n",
           lks_count(found->longest_prompt).text, (long long)found->longest_line,
           lks_count(max_model_len).text);
    printf("shared prefixes   %.1f%% of prompt tokens (%s%s)\n",
           100.0 * (double)shared / (double)found->prompt_tokens,
           found->prefixes.sparseness ? "about " : "", lks_count(shared).text);
}

int lks_command_check(const lks_options *options) {
    lks_model_options model_options = lks_options_for_model(options);
    if (!options->dry_run) {
        model_options.weights = LKS_WEIGHTS_NONE;
    }
    lks_api_settings settings = lks_options_for_api(options);
    lks_error error;
    lks_model model;
    lks_api *api = lks_model_open(&model_options, &model, &error)
                       ? lks_api_create(&model.assets, &model.architecture, &settings, &error)
                       : NULL;
    lks_model_close(&model);

    findings found = {0};
    int status = LKS_EXIT_REFUSED;
    if (api && check_all(options, api, &found, &error)) {
        report(&found, api->settings.max_model_len);
        status = found.bad > 0 ? LKS_EXIT_FAILED : LKS_EXIT_DONE;
    } else {
        lks_log("%s", error.message);
    }
    lks_prefix_share_free(&found.prefixes);
    lks_api_destroy(api);
    return status;
}
