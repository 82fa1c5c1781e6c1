#include "launcher/api/prompts.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "base/log.h"
#include "launcher/api/conversation.h"
#include "launcher/api/images.h"

enum {
    MAX_REQUEST_CHOICES = 16384, /* prompts times `n` */
    MOST_SHRINKAGE = 4, /* Unicode normalisation shortens a text by less than this factor */
};

typedef struct {
    const lks_api *api;
    lks_request *request;
    lks_refusal *refusal;
    bool add_special_tokens;
    int max_tokens;
    const char *max_tokens_field; /* NULL if `max_tokens` is a default, which may be cut to fit */
    int keep;                     /* truncate prompts to this many tokens, unless it is 0 */
} prompt_reader;

bool lks_require_tokenizer(const lks_api *api, const char *field, lks_refusal *refusal) {
    return api->tokenizer || LKS_REFUSE(refusal, "unsupported",
                                        "`%s` is text, but the model has no tokenizer.json: use "
                                        "token ids, or name a tokenizer with --tokenizer",
                                        field);
}

static bool read_max_tokens(prompt_reader *reader, const lks_fields *fields) {
    lks_request *request = reader->request;
    reader->max_tokens = lks_api_default_max_tokens(reader->api, request->chat);
    const char *const names[] = {"max_tokens", "max_completion_tokens"}; /* the last one wins */
    for (size_t i = 0; i < LKS_LENGTH(names); i++) {
        if (!lks_field_integer(fields, names[i], 0, INT_MAX, &reader->max_tokens)) {
            return false;
        }
        if (lks_member(fields->object, names[i])) {
            reader->max_tokens_field = names[i];
        }
    }
    if (reader->max_tokens == 0 && !request->echo && request->prompt_logprobs < 0) {
        return lks_field_refuse(fields, reader->max_tokens_field,
                                "at least 1 unless `echo` or `prompt_logprobs` is set");
    }
    if (!lks_field_integer(fields, "min_tokens", 0, INT_MAX, &request->min_tokens)) {
        return false;
    }
    return request->min_tokens <= reader->max_tokens ||
           LKS_REFUSE(fields->refusal, "invalid_value",
                      "`min_tokens` is %d, but must be at most `max_tokens`, which is %d",
                      request->min_tokens, reader->max_tokens);
}

/* For a request that is about to be cut to --max-model-len. */
static bool may_cut(const prompt_reader *reader) {
    const lks_api *api = reader->api;
    return !api->settings.deterministic || api->settings.max_model_len == api->full_model_len ||
           LKS_REFUSE(
               reader->refusal, "context_length_exceeded",
               "the request would be cut to the %s tokens that this job's cache holds, which "
               "--deterministic does not allow: set `max_tokens`, or --max-model-len",
               lks_count(api->settings.max_model_len).text);
}

static bool read_truncation(prompt_reader *reader, const lks_fields *fields) {
    const char *name = "truncate_prompt_tokens";
    if (!lks_member(fields->object, name)) {
        return true;
    }
    if (!lks_field_integer(fields, name, -1, INT_MAX, &reader->keep) || reader->keep == 0) {
        return lks_field_refuse(fields, name, "an integer of at least 1, or -1 for what fits");
    }
    if (reader->keep == -1) {
        int output = reader->max_tokens;
        if (output == INT_MAX) {
            output = (int)lks_max(reader->request->min_tokens, 1);
        }
        reader->keep = (int)lks_max(reader->api->settings.max_model_len - output, 1);
        return may_cut(reader);
    }
    return true;
}

/* Settles how many tokens may follow the prompt. */
static bool make_room(const prompt_reader *reader, lks_prompt *prompt) {
    int limit = reader->api->settings.max_model_len;
    int64_t tokens = (int64_t)prompt->tokens.count;
    const char *field = reader->max_tokens_field;
    int needed = field ? reader->max_tokens : (int)lks_max(reader->request->min_tokens, 1);
    if (tokens + needed <= limit) {
        prompt->max_tokens = (int)lks_min(reader->max_tokens, limit - tokens);
        return prompt->max_tokens == reader->max_tokens || may_cut(reader);
    }
    if (tokens >= limit) {
        return LKS_REFUSE(
            reader->refusal, "context_length_exceeded",
            "the prompt has %s tokens but --max-model-len is %s, the answer included: "
            "shorten it, or set `truncate_prompt_tokens`",
            lks_count(tokens).text, lks_count(limit).text);
    }
    return LKS_REFUSE(reader->refusal, "context_length_exceeded",
                      "the prompt has %s tokens and `%s` is %s, but --max-model-len is %s: ask for "
                      "at most %s, or shorten the prompt",
                      lks_count(tokens).text, field ? field : "min_tokens", lks_count(needed).text,
                      lks_count(limit).text, lks_count(limit - tokens).text);
}

static bool fit(const prompt_reader *reader, const char *name, lks_prompt *prompt) {
    lks_tokens *tokens = &prompt->tokens;
    if (tokens->count == 0) {
        return LKS_REFUSE(reader->refusal, "invalid_value",
                          "`%s` is empty, but the model needs at least one token to continue",
                          name);
    }
    size_t keep = reader->keep;
    if (keep > 0 && tokens->count > keep) {
        if (prompt->images.count > 0) {
            return LKS_REFUSE(reader->refusal, "context_length_exceeded",
                              "the prompt has %s tokens, but `truncate_prompt_tokens` cannot cut "
                              "one with images: shorten it",
                              lks_count(tokens->count).text);
        }
        lks_tokens kept = {0};
        LKS_APPEND(&kept, tokens->items + tokens->count - keep, keep);
        free(tokens->items);
        *tokens = kept;
        if (!reader->request->chat) {
            lks_buffer_free(&prompt->text);
        }
    }
    return make_room(reader, prompt);
}

static bool tokenize(const prompt_reader *reader, const char *name, const char *text, size_t length,
                     lks_tokens *tokens) {
    const lks_api *api = reader->api;
    lks_refusal *refusal = reader->refusal;
    int limit = api->settings.max_model_len;
    if (reader->keep == 0 && length / MOST_SHRINKAGE > api->longest_token * limit) {
        return LKS_REFUSE(refusal, "context_length_exceeded",
                          "the prompt has %s bytes, far more tokens than the --max-model-len of "
                          "%s: shorten it, or set `truncate_prompt_tokens`",
                          lks_count(length).text, lks_count(limit).text);
    }
    if (!lks_tokenizer_encode(api->tokenizer, text, length, reader->add_special_tokens, tokens,
                              &refusal->error)) {
        return LKS_REFUSE(refusal, "invalid_value", "`%s`: %s", name, refusal->error.message);
    }
    for (size_t i = 0; i < tokens->count; i++) {
        if (tokens->items[i] >= api->vocabulary) {
            return LKS_REFUSE(refusal, "invalid_value",
                              "`%s` gives token id %d, but the model's vocabulary ends at %d: the "
                              "tokenizer does not belong to this model",
                              name, tokens->items[i], api->vocabulary - 1);
        }
    }
    return true;
}

static lks_prompt *add_prompt(lks_request *request) {
    LKS_PUSH(&request->prompts, (lks_prompt){0});
    return &request->prompts.items[request->prompts.count - 1];
}

static bool read_prompt(const prompt_reader *reader, const char *name, const json_t *value) {
    lks_prompt *prompt = add_prompt(reader->request);
    if (json_is_array(value)) {
        return lks_read_token_ids(value, name, reader->api->vocabulary, &prompt->tokens,
                                  reader->refusal) &&
               fit(reader, name, prompt);
    }
    if (!json_is_string(value)) {
        return LKS_REFUSE(reader->refusal, "invalid_value",
                          "`%s` is %s, but must be text or a list of token ids", name,
                          lks_quote(value).text);
    }
    const char *text = json_string_value(value);
    size_t length = json_string_length(value);
    if (reader->request->echo) {
        lks_buffer_append(&prompt->text, text, length);
    }
    return lks_require_tokenizer(reader->api, name, reader->refusal) &&
           tokenize(reader, name, text, length, &prompt->tokens) && fit(reader, name, prompt);
}

static bool read_completion_prompts(const prompt_reader *reader, const json_t *prompts) {
    if (!prompts) {
        return LKS_REFUSE(reader->refusal, "missing_field",
                          "the request needs a `prompt`, or `messages` for %s",
                          lks_route_url(true));
    }
    const json_t *first = json_array_get(prompts, 0);
    if (!json_is_string(first) && !json_is_array(first)) {
        return read_prompt(reader, "prompt", prompts);
    }
    size_t count = json_array_size(prompts);
    if (count * reader->request->choices > MAX_REQUEST_CHOICES) {
        return LKS_REFUSE(reader->refusal, "limit_exceeded",
                          "`prompt` has %s prompts and `n` is %d, but the limit is %s choices: "
                          "split the request",
                          lks_count(count).text, reader->request->choices,
                          lks_count(MAX_REQUEST_CHOICES).text);
    }
    for (size_t i = 0; i < count; i++) {
        char name[32];
        snprintf(name, sizeof name, "prompt[%zu]", i);
        if (!read_prompt(reader, name, json_array_get(prompts, i))) {
            return LKS_FAIL_WITHIN(&reader->refusal->error, "prompt %zu of %zu", i + 1, count);
        }
    }
    return true;
}

static bool read_chat_prompt(const prompt_reader *reader, const lks_fields *fields) {
    lks_prompt *prompt = add_prompt(reader->request);
    lks_buffer text = {0};
    bool valid = lks_require_tokenizer(reader->api, "messages", reader->refusal) &&
                 lks_conversation_render(reader->api, fields, &text, &prompt->text) &&
                 tokenize(reader, "messages", text.data, text.length, &prompt->tokens) &&
                 lks_images_insert(reader->api, lks_member(fields->object, "messages"), prompt,
                                   reader->refusal) &&
                 fit(reader, "messages", prompt);
    lks_buffer_free(&text);
    return valid;
}

bool lks_prompts_read(const lks_api *api, const lks_fields *fields, lks_request *request) {
    prompt_reader reader = {
        .api = api,
        .request = request,
        .refusal = fields->refusal,
        .add_special_tokens = !request->chat, /* a template writes its own */
    };
    if (!read_max_tokens(&reader, fields) || !read_truncation(&reader, fields) ||
        !lks_field_flag(fields, "add_special_tokens", &reader.add_special_tokens)) {
        return false;
    }
    return request->chat ? read_chat_prompt(&reader, fields)
                         : read_completion_prompts(&reader, lks_member(fields->object, "prompt"));
}
