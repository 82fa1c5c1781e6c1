#include "launcher/http/lookups.h"

#include <inttypes.h>
#include <string.h>

#include "launcher/api/json_text.h"
#include "launcher/api/prompts.h"
#include "launcher/text/detokenizer.h"
#include "weights/config.h"

enum {
    MAX_DECODED_TOKENS = 1 << 22
};

static void write_member(lks_buffer *json, const char *name, const char *text) {
    lks_json_write_comma(json);
    lks_buffer_format(json, "\"%s\":", name);
    if (text) {
        lks_json_write_string(json, text, strlen(text));
    } else {
        lks_buffer_append_string(json, "null");
    }
}

static void write_model(const lks_api *api, const char *name, const char *root, lks_buffer *json) {
    lks_json_write_comma(json);
    lks_buffer_append_string(json, "{\"object\":\"model\",\"owned_by\":\"lockstep\"");
    write_member(json, "id", name);
    write_member(json, "root", root);
    lks_buffer_format(json, ",\"created\":%" PRId64 ",\"max_model_len\":%d}",
                      (int64_t)api->settings.clock, api->settings.max_model_len);
}

void lks_lookup_models(const lks_api *api, const char *root, lks_buffer *json) {
    lks_buffer_append_string(json, "{\"object\":\"list\",\"data\":[");
    write_model(api, api->settings.model_name, root, json);
    for (size_t i = 0; i < api->adapters.count; i++) {
        write_model(api, api->adapters.items[i].name, root, json);
    }
    lks_buffer_append_string(json, "]}");
}

/* NULL if the model lacks the file or it is no JSON object. */
static json_t *parse_asset(const lks_assets *assets, lks_asset asset) {
    const lks_buffer *file = &assets->files[asset];
    return file->data ? lks_config_parse(file, lks_asset_name(asset), &(lks_error){{0}}) : NULL;
}

/* A token is given as its text, or as an object that holds it. */
static const char *setting_of(const json_t *config, const char *name) {
    const json_t *value = lks_member(config, name);
    return json_string_value(json_is_object(value) ? lks_member(value, "content") : value);
}

void lks_lookup_tokenizer(const lks_api *api, const lks_assets *assets, lks_buffer *json) {
    static const char *const names[] = {"tokenizer_class", "bos_token", "eos_token", "pad_token",
                                        "unk_token"};
    json_t *config = parse_asset(assets, LKS_ASSET_TOKENIZER_CONFIG);
    json_t *special = parse_asset(assets, LKS_ASSET_SPECIAL_TOKENS);
    lks_buffer_append_string(json, "{");
    for (size_t i = 0; i < LKS_LENGTH(names); i++) {
        const char *text = setting_of(config, names[i]);
        write_member(json, names[i], text ? text : setting_of(special, names[i]));
    }
    const char *template = lks_chat_template_source(api->chat_template);
    write_member(json, "chat_template", *template ? template : NULL);
    lks_buffer_format(json, ",\"model_max_length\":%d}", api->settings.max_model_len);
    json_decref(special);
    json_decref(config);
}

static bool tokenize_prompt(const lks_api *api, const json_t *body, lks_tokens *tokens,
                            lks_refusal *refusal) {
    const lks_fields fields = {body, refusal};
    const json_t *prompt = lks_member(body, "prompt");
    bool special = true;
    if (!json_is_string(prompt)) {
        return lks_field_refuse(&fields, "prompt", "text, unless there are `messages`");
    }
    if (!lks_require_tokenizer(api, "prompt", refusal) ||
        !lks_field_flag(&fields, "add_special_tokens", &special)) {
        return false;
    }
    lks_error error;
    return lks_tokenizer_encode(api->tokenizer, json_string_value(prompt),
                                json_string_length(prompt), special, tokens, &error) ||
           LKS_REFUSE(refusal, "invalid_value", "`prompt`: %s", error.message);
}

/* Reading it as a request gives the very tokens that the model would see. */
static bool tokenize_chat(const lks_api *api, json_t *body, lks_tokens *tokens,
                          lks_refusal *refusal) {
    json_object_del(body, "return_token_strs");
    lks_request request;
    lks_call call = {.route = LKS_ROUTE_CHAT, .body = body, .key = ""};
    if (!lks_request_parse(api, &call, &request, refusal)) {
        return false;
    }
    const lks_tokens *prompt = &request.prompts.items[0].tokens;
    LKS_APPEND(tokens, prompt->items, prompt->count);
    lks_request_free(&request);
    return true;
}

static void write_token_texts(const lks_api *api, const lks_tokens *tokens, lks_buffer *json) {
    lks_buffer text = {0};
    lks_buffer_append_string(json, ",\"token_strs\":[");
    for (size_t i = 0; i < tokens->count; i++) {
        lks_buffer_truncate(&text, 0);
        lks_token_text(api->tokenizer, tokens->items[i], &text);
        lks_json_write_comma(json);
        lks_json_write_string(json, text.data, text.length);
    }
    lks_buffer_append_string(json, "]");
    lks_buffer_free(&text);
}

bool lks_lookup_tokens(const lks_api *api, json_t *body, lks_buffer *json, lks_refusal *refusal) {
    lks_tokens tokens = {0};
    bool with_texts = false;
    bool valid = lks_field_flag(&(lks_fields){body, refusal}, "return_token_strs", &with_texts) &&
                 (lks_member(body, "messages") ? tokenize_chat(api, body, &tokens, refusal)
                                               : tokenize_prompt(api, body, &tokens, refusal));
    if (valid) {
        lks_buffer_format(json, "{\"count\":%zu,\"max_model_len\":%d", tokens.count,
                          api->settings.max_model_len);
        lks_json_write_ids(json, "tokens", &tokens);
        if (with_texts) {
            write_token_texts(api, &tokens, json);
        }
        lks_buffer_append_string(json, "}");
    }
    free(tokens.items);
    return valid;
}

bool lks_lookup_text(const lks_api *api, const json_t *body, lks_buffer *json,
                     lks_refusal *refusal) {
    const lks_fields fields = {body, refusal};
    const json_t *list = NULL;
    lks_tokens tokens = {0};
    bool valid = lks_require_tokenizer(api, "prompt", refusal) &&
                 lks_field_list(&fields, "tokens", MAX_DECODED_TOKENS, &list) &&
                 (list || lks_field_refuse(&fields, "tokens", "a list of token ids")) &&
                 lks_read_token_ids(list, "tokens", api->vocabulary, &tokens, refusal);
    if (valid) {
        lks_buffer text = {0};
        lks_detokenize(api->tokenizer, tokens.items, tokens.count, false, &text);
        lks_buffer_append_string(json, "{\"prompt\":");
        lks_json_write_string(json, text.data, text.length);
        lks_buffer_append_string(json, "}");
        lks_buffer_free(&text);
    }
    free(tokens.items);
    return valid;
}
