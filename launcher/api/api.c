#include "launcher/api/api.h"

#include <float.h>
#include <limits.h>
#include <math.h>
#include <string.h>

#include "base/file.h"
#include "base/memory.h"
#include "launcher/api/fields.h"
#include "launcher/api/languages.h"
#include "launcher/text/detokenizer.h"
#include "rank/schedule/generation.h"
#include "weights/config.h"

enum {
    TEMPLATE_BYTE_LIMIT = 16 << 20,
    COMPLETION_MAX_TOKENS = 16, /* OpenAI's default */
};

static bool load_tokenizer(lks_api *api, const lks_assets *assets, lks_error *error) {
    const lks_buffer *file = &assets->files[LKS_ASSET_TOKENIZER];
    if (!file->data) {
        return true;
    }
    api->tokenizer = lks_tokenizer_load(file->data, file->length, error);
    if (!api->tokenizer) {
        return false;
    }
    for (int32_t token = 0; token < lks_tokenizer_size(api->tokenizer); token++) {
        size_t length = 0;
        lks_token_bytes(api->tokenizer, token, &length);
        api->longest_token = lks_max(api->longest_token, length);
    }
    return true;
}

static bool load_template(lks_api *api, const lks_assets *assets, lks_error *error) {
    const char *path = api->settings.chat_template_path;
    if (!path) {
        api->chat_template = lks_chat_template_load(assets, NULL);
        return true;
    }
    lks_buffer source = {0};
    bool usable = lks_file_read(path, TEMPLATE_BYTE_LIMIT, &source, error);
    if (usable) {
        api->chat_template = lks_chat_template_load(assets, &source);
        usable = lks_chat_template_check(api->chat_template, error);
    }
    lks_buffer_free(&source);
    return usable || LKS_FAIL_WITHIN(error, "--chat-template");
}

static bool load_text(lks_api *api, const lks_assets *assets, lks_error *error) {
    if (!load_tokenizer(api, assets, error) || !load_template(api, assets, error)) {
        return false;
    }
    if (api->tokenizer) {
        api->chat_format =
            lks_chat_format_find(api->tokenizer, lks_chat_template_source(api->chat_template));
    }
    return true;
}

/* Passes over what is no token: configs write -1 for none, and a model cut down for a test often
 * keeps the ids of the whole one. */
static void add_stop_token(lks_api *api, int64_t token) {
    if (token >= 0 && token < api->vocabulary && api->stop_tokens.count < LKS_MAX_STOP_TOKENS / 2) {
        LKS_PUSH(&api->stop_tokens, (int32_t)token);
    }
}

/* Adds a config's `eos_token_id`, which is one id or a list. */
static void add_stop_tokens(lks_api *api, const json_t *ids) {
    int64_t token = 0;
    if (lks_json_whole(ids, &token)) {
        add_stop_token(api, token);
    }
    for (size_t i = 0; i < json_array_size(ids); i++) {
        add_stop_tokens(api, json_array_get(ids, i));
    }
}

/* Sets `config` to NULL if the model has no such file. */
static bool parse_config(const lks_assets *assets, lks_asset asset, json_t **config,
                         lks_error *error) {
    const lks_buffer *file = &assets->files[asset];
    *config = file->data ? lks_config_parse(file, lks_asset_name(asset), error) : NULL;
    return *config || !file->data;
}

/* As in vLLM, the tokenizer's end of text counts beside those of generation_config.json, and
 * config.json stands in where that names none. The chat format's ends always count. */
static bool read_stop_tokens(lks_api *api, const lks_assets *assets, const json_t *generation,
                             lks_error *error) {
    const char *name = lks_chat_template_eos_token(api->chat_template);
    if (name && api->tokenizer) {
        add_stop_token(api, lks_tokenizer_find(api->tokenizer, name, strlen(name)));
    }
    const lks_chat_syntax *syntax = api->chat_format.syntax;
    for (int i = 1; syntax && i <= syntax->stop_marks; i++) {
        add_stop_token(api, api->chat_format.marks[syntax->mark_count - i]);
    }
    const json_t *ids = lks_member(generation, "eos_token_id");
    json_t *config = NULL;
    if (!ids && !parse_config(assets, LKS_ASSET_CONFIG, &config, error)) {
        return false;
    }
    ids = ids ? ids : lks_member(config, "eos_token_id");
    add_stop_tokens(api, ids ? ids : lks_member(lks_member(config, "text_config"), "eos_token_id"));
    json_decref(config);
    return true;
}

static bool read_sampling(lks_api *api, const json_t *generation, lks_error *error) {
    api->sampling = (lks_sampling){.temperature = 1, .top_p = 1, .repetition_penalty = 1};
    lks_refusal refusal;
    if (!lks_field_sampling(&(lks_fields){generation, &refusal}, &api->sampling)) {
        return LKS_FAIL(error, "%s: %s", lks_asset_name(LKS_ASSET_GENERATION_CONFIG),
                        refusal.error.message);
    }
    if (api->settings.temperature >= 0) {
        api->sampling.temperature = (float)fmin(api->settings.temperature, FLT_MAX);
    }
    return true;
}

static bool expect_images(lks_api *api, const lks_tower *tower, lks_error *error) {
    if (tower->blocks == 0) {
        return true;
    }
    api->image_token = tower->image_token;
    api->images = lks_image_loader_create(tower, api->settings.media_path, error);
    return api->images != NULL;
}

lks_api *lks_api_create(const lks_assets *assets, const lks_architecture *architecture,
                        const lks_api_settings *settings, lks_error *error) {
    lks_api *api = LKS_NEW(lks_api, 1);
    api->settings = *settings;
    api->vocabulary = architecture->vocabulary;
    api->adapters = architecture->adapters;
    if (settings->max_model_len == 0) {
        api->settings.max_model_len = architecture->max_positions;
    }
    api->full_model_len = api->settings.max_model_len;
    api->languages = lks_languages_create(api);
    json_t *generation = NULL;
    bool ready = load_text(api, assets, error) && expect_images(api, &architecture->tower, error) &&
                 parse_config(assets, LKS_ASSET_GENERATION_CONFIG, &generation, error) &&
                 read_stop_tokens(api, assets, generation, error) &&
                 read_sampling(api, generation, error);
    json_decref(generation);
    if (!ready) {
        lks_api_destroy(api);
        return NULL;
    }
    return api;
}

void lks_api_destroy(lks_api *api) {
    if (!api) {
        return;
    }
    lks_languages_destroy(api->languages);
    lks_tokenizer_free(api->tokenizer);
    if (api->chat_template) {
        lks_chat_template_free(api->chat_template);
    }
    lks_image_loader_destroy(api->images);
    free(api->stop_tokens.items);
    free(api);
}

const char *lks_api_model_name(const lks_api *api, int adapter) {
    return adapter > 0 ? api->adapters.items[adapter - 1].name : api->settings.model_name;
}

int lks_api_find_adapter(const lks_api *api, const json_t *body) {
    const json_t *name = lks_member(body, "model");
    if (!name || api->adapters.count == 0) {
        return 0;
    }
    int adapter = (int)api->adapters.count;
    while (adapter > LKS_UNKNOWN_MODEL && !lks_json_says(name, lks_api_model_name(api, adapter))) {
        adapter--;
    }
    return adapter;
}

int lks_api_default_max_tokens(const lks_api *api, bool chat) {
    if (api->settings.max_tokens > 0) {
        return api->settings.max_tokens;
    }
    return chat ? INT_MAX : COMPLETION_MAX_TOKENS;
}
