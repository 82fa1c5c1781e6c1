#include "launcher/model_adapters.h"

#include "base/memory.h"
#include "rank/models/adapters.h"

static bool is_new_name(const lks_model *model, const char *name, lks_error *error) {
    const lks_adapters *adapters = &model->architecture.adapters;
    for (size_t i = 0; i < adapters->count; i++) {
        if (strcmp(adapters->items[i].name, name) == 0) {
            return LKS_FAIL(error, "the name is given twice");
        }
    }
    return strcmp(name, model->name) != 0 || LKS_FAIL(error, "the name is the base model's");
}

static bool add_adapter(lks_model *model, const char *word, int most_rank, lks_error *error) {
    const char *equals = strchr(word, '=');
    if (!equals || equals == word || !equals[1]) {
        return LKS_FAIL(error, "--lora-modules takes NAME=DIR, not '%s'", word);
    }
    char *name = lks_duplicate(word, equals - word);
    lks_adapter adapter = {0};
    bool ok = (is_new_name(model, name, error) &&
               lks_adapter_read(name, equals + 1, most_rank, &adapter, error) &&
               lks_adapter_fits(&adapter, &model->architecture, error)) ||
              LKS_FAIL_WITHIN(error, "adapter %s", name);
    LKS_PUSH(&model->architecture.adapters, adapter);
    free(name);
    return ok;
}

bool lks_model_add_adapters(lks_model *model, const lks_model_options *options, lks_error *error) {
    const lks_arguments *words = &options->adapters;
    bool ok = words->count <= LKS_MAX_ADAPTERS ||
              LKS_FAIL(error, "--lora-modules has %zu adapters, but the limit is %d", words->count,
                       LKS_MAX_ADAPTERS);
    for (size_t i = 0; ok && i < words->count; i++) {
        ok = add_adapter(model, words->items[i], options->max_lora_rank, error);
    }
    return ok;
}

uint64_t lks_model_adapters_digest(const lks_model *model) {
    uint64_t digest = 0;
    for (size_t i = 0; i < model->architecture.adapters.count; i++) {
        digest = lks_random(digest, model->architecture.adapters.items[i].digest);
    }
    return digest;
}
