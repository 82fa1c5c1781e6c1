/* lockstep plan: the layouts that fit some GPUs, from a config alone. */
#include <jansson.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "launcher/commands.h"
#include "launcher/plan/estimate.h"

enum {
    FORMAT_VERSION = 1,
    DEFAULT_LENGTH = 1000, /* of a prompt, and of an answer */
    NODE_GPUS = 8,
};

typedef struct {
    lks_job_plan plan;
    bool fits;
    lks_error why_not;
    lks_estimate estimate;
} candidate;

typedef struct {
    const lks_settings *settings;
    const lks_model *model;
    const lks_card *card;
    int gpus;
    lks_request_lengths lengths;
    LKS_ARRAY(candidate) candidates;
    int fitting;
    candidate last; /* it splits the model the most, so what stops it is what must change */
} survey;

static void try_layout(survey *self, lks_layout layout) {
    const lks_architecture *architecture = &self->model->architecture;
    candidate tried = {0};
    tried.fits = lks_plan_job(self->settings, architecture, layout, self->card->size, &tried.plan,
                              &tried.why_not);
    if (tried.fits) {
        tried.estimate = lks_estimate_speed(architecture, self->card, &tried.plan, self->lengths);
        self->fitting++;
    }
    LKS_PUSH(&self->candidates, tried);
    self->last = tried;
}

/* Past one node, a split that leaves ranks without a piece is of no use, and is not listed. */
static bool is_useful_split(int ways, int64_t pieces) {
    return ways <= lks_max(NODE_GPUS, pieces);
}

/* Tries each --ep for the `chosen` layout, unless the flags gave one. */
static void try_expert_groups(survey *self, lks_layout chosen) {
    try_layout(self, chosen);
    if (self->settings->ep || self->settings->expert_parallel) {
        return;
    }
    lks_settings settings = {.tp = chosen.tp, .deterministic = chosen.in_tree};
    lks_feed_forward_description layer = lks_architecture_experts(&self->model->architecture);
    for (settings.ep = 1; settings.ep <= lks_min(self->gpus, layer.experts); settings.ep++) {
        lks_layout layout;
        if (is_useful_split(self->gpus / settings.ep,
                            lks_divide_up(layer.width, LKS_WIDTH_BLOCK)) &&
            lks_layout_choose(&settings, self->gpus, 0, &layout, &(lks_error){{0}}) &&
            layout.ep == settings.ep) {
            try_layout(self, layout);
        }
    }
}

static bool try_layouts(survey *self, lks_error *error) {
    if (!lks_layout_suits(self->settings, &self->model->architecture, error)) {
        return false;
    }
    bool given = self->settings->tp || self->settings->dp;
    int heads = lks_architecture_attention(&self->model->architecture, 0).heads;
    for (int tp = 1; tp <= self->gpus; tp++) {
        lks_layout layout;
        if (!lks_layout_choose(self->settings, self->gpus, tp, &layout, error)) {
            return false;
        }
        if (layout.tp == tp && self->gpus % tp == 0 && (given || is_useful_split(tp, heads))) {
            try_expert_groups(self, layout);
        }
    }
    return true;
}

static int64_t cache_tokens(const lks_job_plan *plan) {
    return (int64_t)(plan->capacity.pages - 1) * LKS_PAGE_TOKENS;
}

static lks_spelled spell_layout(lks_layout layout) {
    lks_spelled flags;
    snprintf(flags.text, sizeof flags.text,
             layout.ep ? "--tp %d --dp %d --ep %d" : "--tp %d --dp %d", layout.tp, layout.dp,
             layout.ep);
    return flags;
}

/* To three figures, which is already more than an estimate knows. */
static lks_spelled spell_estimate(double value) {
    if (isnan(value)) {
        return (lks_spelled){"-"};
    }
    double unit = pow(10, fmax(0, floor(log10(value)) - 2));
    return lks_count(llround(round(value / unit) * unit));
}

#define ROW "%-25s%11s%11s%11s%11s%14s%11s%11s\n"

static void print_row(const candidate *row) {
    const lks_memory_plan *memory = &row->plan.memory;
    int64_t total = (int64_t)lks_memory_plan_total(memory);
    printf(ROW, spell_layout(row->plan.layout).text, lks_bytes((int64_t)memory->weights).text,
           lks_bytes((int64_t)memory->cache).text,
           lks_bytes(total - (int64_t)(memory->weights + memory->cache)).text,
           lks_bytes(total).text, lks_count(cache_tokens(&row->plan)).text,
           lks_count(row->plan.capacity.max_model_len).text,
           spell_estimate(row->estimate.tokens_per_second).text);
}

static void print_table(const survey *self) {
    const lks_card *card = self->card;
    printf("%s on %d x %s, with %s of each\n\n", self->model->name, self->gpus, card->name,
           lks_bytes((int64_t)lks_memory_budget(self->settings, card->size.memory, 0, 1)).text);
    printf(ROW, "", "", "", "", "in all", "cache tokens", "longest", "estimated");
    printf(ROW, "layout", "weights", "cache", "other", "per rank", "per replica", "sequence",
           "tokens/s");
    for (size_t i = 0; i < self->candidates.count; i++) {
        const candidate *row = &self->candidates.items[i];
        if (row->fits) {
            print_row(row);
        } else {
            printf("%-25s%s\n", spell_layout(row->plan.layout).text, "   does not fit");
        }
    }
    printf("\nMemory is that of the fullest rank. Speed is an estimate, not a measurement: the "
           "output of all GPUs\nfor requests of %s tokens in and %s out, if steps took only their "
           "floor at %.2f TB/s and\n%.0f TFLOP/s (%s) with links of %.0f GB/s between all GPUs "
           "(datasheet). Expect less.\n",
           lks_count(self->lengths.input_len).text, lks_count(self->lengths.output_len).text,
           card->read / 1e12, card->multiply / 1e12, card->source, card->link / 1e9);
}

static json_t *count_or_null(double value) {
    return isnan(value) ? json_null() : json_integer(llround(value));
}

static json_t *describe_candidate(const candidate *row) {
    const lks_job_plan *plan = &row->plan;
    json_t *object = json_pack("{si si si}", "tp", plan->layout.tp, "dp", plan->layout.dp, "ep",
                               plan->layout.ep);
    if (!row->fits) {
        json_object_set_new(object, "reason", json_string(row->why_not.message));
        return object;
    }
    const lks_memory_plan *memory = &plan->memory;
    json_object_update_new(
        object,
        json_pack("{sI s{sI sI sI sI sI} sI si so so}", "bytes_per_rank",
                  (json_int_t)lks_memory_plan_total(memory), "memory", "weights",
                  (json_int_t)memory->weights, "workspace", (json_int_t)memory->workspace,
                  "collectives", (json_int_t)memory->collectives, "runtime",
                  (json_int_t)memory->runtime, "cache", (json_int_t)memory->cache, "cache_tokens",
                  (json_int_t)cache_tokens(plan), "max_model_len", plan->capacity.max_model_len,
                  "estimated_sequences", count_or_null(row->estimate.sequences),
                  "estimated_tokens_per_second", count_or_null(row->estimate.tokens_per_second)));
    json_object_set_new(object, "states", json_integer(plan->capacity.states));
    return object;
}

static bool save(const survey *self, const char *path, lks_error *error) {
    json_t *fitting = json_array();
    json_t *refused = json_array();
    for (size_t i = 0; i < self->candidates.count; i++) {
        const candidate *row = &self->candidates.items[i];
        json_array_append_new(row->fits ? fitting : refused, describe_candidate(row));
    }
    json_t *root = json_pack("{si ss si sI ss si si so so}", "format_version", FORMAT_VERSION,
                             "gpu", self->card->name, "gpus", self->gpus, "gpu_bytes",
                             (json_int_t)self->card->size.memory, "ceilings", self->card->source,
                             "input_len", self->lengths.input_len, "output_len",
                             self->lengths.output_len, "layouts", fitting, "refused", refused);
    char *json = json_dumps(root, JSON_INDENT(2));
    char *text = lks_format("%s\n", json);
    bool ok = lks_file_replace(path, text, strlen(text), error);
    free(text);
    free(json);
    json_decref(root);
    return ok;
}

static bool refuse_all(const survey *self, lks_error *error) {
    return LKS_FAIL(error, "no layout fits %d x %s; with %s, %s", self->gpus, self->card->name,
                    spell_layout(self->last.plan.layout).text, self->last.why_not.message);
}

static int choose_length(int given, const lks_options *options, const lks_model *model) {
    int limit = options->settings.max_model_len;
    limit = limit ? limit : model->architecture.max_positions;
    return given ? given : (int)lks_max(1, lks_min(DEFAULT_LENGTH, limit / 2));
}

static bool plan(const lks_options *options, const lks_model *model, lks_error *error) {
    const lks_settings *settings = &options->settings;
    int64_t needed = lks_max(settings->ep, lks_max(1, settings->tp) * lks_max(1, settings->dp));
    survey self = {
        .settings = settings,
        .model = model,
        .card = lks_card_find(options->gpu, error),
        .gpus = options->gpus ? options->gpus : (int)lks_min(needed, LKS_MOST_PLANNED_GPUS),
        .lengths = {choose_length(options->input_len, options, model),
                    choose_length(options->output_len, options, model)},
    };
    bool ok = self.card && try_layouts(&self, error) &&
              (!options->json || save(&self, options->json, error)) &&
              (self.fitting > 0 || refuse_all(&self, error));
    if (ok) {
        print_table(&self);
    }
    free(self.candidates.items);
    return ok;
}

int lks_command_plan(const lks_options *options) {
    lks_model_options model_options = lks_options_for_model(options);
    model_options.weights = LKS_WEIGHTS_NONE;
    lks_model model = {0};
    lks_error error;
    bool ok = (options->settings.device != LKS_DEVICE_CPU ||
               LKS_FAIL(&error, "plan is for GPUs; leave out --device cpu")) &&
              lks_model_open(&model_options, &model, &error) && plan(options, &model, &error);
    if (!ok) {
        lks_log("%s", error.message);
    }
    lks_model_close(&model);
    return ok ? LKS_EXIT_DONE : LKS_EXIT_REFUSED;
}
