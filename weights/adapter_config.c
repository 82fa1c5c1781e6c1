#include "weights/adapter_config.h"

#include <float.h>
#include <limits.h>
#include <math.h>
#include <pcre2.h>
#include <string.h>

#include "base/array.h"
#include "base/memory.h"
#include "weights/config.h"

enum {
    DEFAULT_RANK = 8,
    DEFAULT_ALPHA = 8,
};

typedef struct {
    pcre2_code *expression;
    double value;
} pattern;

typedef LKS_ARRAY(pattern) pattern_list;

struct lks_adapter_config {
    int rank;
    double alpha;
    bool stabilised; /* rsLoRA */
    pattern_list ranks, alphas, excluded;
    pattern_list targets; /* empty for all; the value says whether `layers` limits the match */
    LKS_ARRAY(double) layers;
};

/* ---- What lockstep lacks ---- */

static bool is_set(const json_t *value) {
    return json_is_true(value) || json_object_size(value) || json_array_size(value) ||
           json_string_length(value) || json_number_value(value) != 0;
}

static bool is_among(const char *word, const char *const *words, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (strcmp(word, words[i]) == 0) {
            return true;
        }
    }
    return false;
}

/* PEFT turns each variant of LoRA on with a key use_* or *_config, so those that it has yet to add
 * are refused too. */
static bool asks_for_more(const char *key) {
    static const char *const features[] = {
        "modules_to_save",   "target_parameters",       "lora_bias",
        "layer_replication", "trainable_token_indices", "alora_invocation_tokens"};
    static const char *const harmless[] = {"use_rslora",      "eva_config",     "loftq_config",
                                           "corda_config",    "astra_config",   "lora_ga_config",
                                           "megatron_config", "runtime_config", "velora_config"};
    const char *last_word = strrchr(key, '_');
    bool variant = strncmp(key, "use_", 4) == 0 || (last_word && strcmp(last_word, "_config") == 0);
    return is_among(key, features, LKS_LENGTH(features)) ||
           (variant && !is_among(key, harmless, LKS_LENGTH(harmless)));
}

static void refuse_features(lks_config config) {
    static const char *const keep_the_base[] = {"gaussian", "eva", "orthogonal", "mica", "nora"};
    const char *type = lks_config_string(config, "peft_type", "LORA");
    if (strcmp(type, "LORA") != 0) {
        lks_config_refuse(config, "peft_type is %.40s, but lockstep runs only LORA", type);
    }
    const char *key;
    json_t *value;
    json_object_foreach(config.object, key, value) {
        if (is_set(value) && asks_for_more(key)) {
            lks_config_refuse(
                config, "%.80s is not supported; merge this adapter into its base model", key);
        }
    }
    const char *bias = lks_config_string(config, "bias", "none");
    if (strcmp(bias, "none") != 0) {
        lks_config_refuse(config, "bias is \"%.40s\", but only \"none\" is supported", bias);
    }
    const char *start = json_string_value(json_object_get(config.object, "init_lora_weights"));
    if (start && !is_among(start, keep_the_base, LKS_LENGTH(keep_the_base))) {
        lks_config_refuse(config,
                          "init_lora_weights is \"%.40s\", which changes the base model's weights; "
                          "have PEFT convert the adapter to plain LoRA, or merge it",
                          start);
    }
}

/* ---- Patterns of modules' names ---- */

/* Frees `text`, which must match a whole name. */
static void add_pattern(lks_config config, const char *key, char *text, double value,
                        pattern_list *list) {
    int code;
    PCRE2_SIZE offset;
    pcre2_code *expression =
        pcre2_compile((PCRE2_SPTR)text, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED | PCRE2_ENDANCHORED,
                      &code, &offset, NULL);
    if (expression) {
        LKS_PUSH(list, (pattern){expression, value});
    } else {
        PCRE2_UCHAR cause[128];
        pcre2_get_error_message(code, cause, sizeof cause);
        lks_config_refuse(config, "%s holds a bad regular expression: %s", key, (char *)cause);
    }
    free(text);
}

static const pattern *first_match(const pattern_list *list, const char *module) {
    pcre2_match_data *data = pcre2_match_data_create(1, NULL);
    const pattern *found = NULL;
    for (size_t i = 0; !found && i < list->count; i++) {
        int result = pcre2_match(list->items[i].expression, (PCRE2_SPTR)module,
                                 PCRE2_ZERO_TERMINATED, 0, 0, data, NULL);
        found = result >= 0 ? &list->items[i] : NULL;
    }
    pcre2_match_data_free(data);
    return found;
}

static void free_patterns(pattern_list *list) {
    for (size_t i = 0; i < list->count; i++) {
        pcre2_code_free(list->items[i].expression);
    }
    free(list->items);
}

/* One regular expression, or a list of names and of their endings. */
static void read_modules(lks_config config, const char *key, pattern_list *list) {
    const char *expression = json_string_value(json_object_get(config.object, key));
    if (expression) {
        if (*expression && strcasecmp(expression, "all-linear") != 0) {
            add_pattern(config, key, lks_format("%s", expression), false, list);
        }
        return;
    }
    int count = lks_config_length(config, key);
    for (int ending = 0; ending < 2; ending++) {
        for (int i = 0; i < count; i++) {
            const char *name = lks_config_item(config, key, i);
            add_pattern(config, key, lks_format("%s\\Q%s\\E", ending ? ".*\\." : "", name), ending,
                        list);
        }
    }
}

static double read_rank(lks_config config, const char *key) {
    return lks_config_integer(config, key, DEFAULT_RANK, 1, INT_MAX);
}

static double read_alpha(lks_config config, const char *key) {
    const json_t *value = json_object_get(config.object, key);
    if (value && (!json_is_number(value) || fabs(json_number_value(value)) > FLT_MAX)) {
        lks_config_refuse(config, "%s %.80s must be a number", config.key ? config.key : "its",
                          key);
    }
    return value ? json_number_value(value) : DEFAULT_ALPHA;
}

static void read_overrides(lks_config config, const char *key,
                           double (*read_value)(lks_config, const char *), pattern_list *list) {
    lks_config section = lks_config_section(config, key);
    const char *ending;
    json_t *value;
    json_object_foreach(section.object, ending, value) {
        add_pattern(config, key, lks_format("(?:.*\\.)?(?:%s)", ending),
                    read_value(section, ending), list);
    }
}

/* One layer, or a list of them. */
static void read_layers(lks_config config, lks_adapter_config *self) {
    const char *key = "layers_to_transform";
    const json_t *layers = json_object_get(config.object, key);
    if (json_is_number(layers)) {
        LKS_PUSH(&self->layers, json_number_value(layers));
        return;
    }
    lks_config_lists(config, key, 0); /* for its check of the type */
    for (size_t i = 0; i < json_array_size(layers); i++) {
        LKS_PUSH(&self->layers, json_number_value(json_array_get(layers, i)));
    }
}

lks_adapter_config *lks_adapter_config_parse(const lks_buffer *text, lks_error *error) {
    lks_config config;
    if (!lks_config_open(text, "adapter_config.json", &config, error)) {
        return NULL;
    }
    refuse_features(config);
    lks_adapter_config *self = LKS_NEW(lks_adapter_config, 1);
    self->rank = (int)read_rank(config, "r");
    self->alpha = read_alpha(config, "lora_alpha");
    self->stabilised = lks_config_flag(config, "use_rslora", false);
    read_overrides(config, "rank_pattern", read_rank, &self->ranks);
    read_overrides(config, "alpha_pattern", read_alpha, &self->alphas);
    read_modules(config, "target_modules", &self->targets);
    read_modules(config, "exclude_modules", &self->excluded);
    read_layers(config, self);
    if (!lks_config_close(config, error)) {
        lks_adapter_config_free(self);
        return NULL;
    }
    return self;
}

void lks_adapter_config_free(lks_adapter_config *config) {
    if (!config) {
        return;
    }
    free_patterns(&config->ranks);
    free_patterns(&config->alphas);
    free_patterns(&config->excluded);
    free_patterns(&config->targets);
    free(config->layers.items);
    free(config);
}

/* A module's layer is the first part of its name that is a number. */
static bool in_chosen_layer(const lks_adapter_config *config, const char *module) {
    const char *dot = strchr(module, '.');
    while (dot && (dot[1] < '0' || dot[1] > '9')) {
        dot = strchr(dot + 1, '.');
    }
    for (size_t i = 0; dot && i < config->layers.count; i++) {
        if ((double)strtol(dot + 1, NULL, 10) == config->layers.items[i]) {
            return true;
        }
    }
    return config->layers.count == 0;
}

static bool is_targeted(const lks_adapter_config *config, const char *module) {
    if (first_match(&config->excluded, module)) {
        return false;
    }
    const pattern *target = first_match(&config->targets, module);
    return (target && target->value == 0) ||
           ((target || config->targets.count == 0) && in_chosen_layer(config, module));
}

lks_module_setting lks_adapter_config_module(const lks_adapter_config *config, const char *module) {
    const pattern *own_rank = first_match(&config->ranks, module);
    const pattern *own_alpha = first_match(&config->alphas, module);
    double rank = own_rank ? own_rank->value : config->rank;
    double alpha = own_alpha ? own_alpha->value : config->alpha;
    return (lks_module_setting){.targeted = is_targeted(config, module),
                                .rank = (int)rank,
                                .scale = (float)(alpha / (config->stabilised ? sqrt(rank) : rank))};
}
