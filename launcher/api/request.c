#include "launcher/api/request.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <xxhash.h>

#include "base/log.h"
#include "launcher/api/demand.h"
#include "launcher/api/field_names.h"
#include "launcher/api/languages.h"
#include "launcher/api/prompts.h"

enum {
    MAX_CHOICES = 1024,
    MAX_STOPS = 256,
    MAX_STOP_BYTES = 4096,
    MAX_OWN_STOP_TOKENS = LKS_MAX_STOP_TOKENS / 2, /* the other half is for the model's */
};

/* Dividing logits by less than this is greedy in all but name, and may overflow. */
#define LOWEST_TEMPERATURE 0.01f

static bool read_sampling(const lks_api *api, const lks_fields *fields, lks_sampling *sampling) {
    *sampling = api->sampling;
    if (!lks_field_sampling(fields, sampling) || !lks_field_penalties(fields, sampling)) {
        return false;
    }
    if (sampling->temperature > 0) {
        sampling->temperature = fmaxf(sampling->temperature, LOWEST_TEMPERATURE);
    }
    if (sampling->top_k < 0 || sampling->top_k >= api->vocabulary) {
        sampling->top_k = 0;
    }
    return true;
}

static bool read_seed(const lks_fields *fields, uint64_t *seed) {
    const json_t *member = lks_member(fields->object, "seed");
    int64_t given = -1;
    if (member && !lks_json_whole(member, &given)) {
        return lks_field_refuse(fields, "seed", "a signed 64-bit integer");
    }
    if (given != -1) {
        *seed = (uint64_t)given;
    }
    return true;
}

static bool read_choices(const lks_fields *fields, lks_request *request) {
    if (!lks_field_integer(fields, "n", 1, MAX_CHOICES, &request->choices)) {
        return false;
    }
    int best_of = request->choices;
    if (!lks_field_integer(fields, "best_of", 1, INT_MAX, &best_of)) {
        return false;
    }
    if (best_of != request->choices) {
        return LKS_REFUSE(fields->refusal, "unsupported",
                          "`best_of` is %d, which is not supported unless it equals `n`: ask for "
                          "`n` choices with `logprobs`, and pick one",
                          best_of);
    }
    if (request->choices > 1 && request->sampling.temperature == 0) {
        return lks_field_refuse(fields, "n", "1 with temperature 0, where all choices are alike");
    }
    return true;
}

/* Ids are taken in one spelling only, which keeps the tokens of an object's keys distinct. */
static bool parse_token_id(const char *digits, int vocabulary, int32_t *token) {
    bool plain = (digits[0] >= '1' && digits[0] <= '9') || (digits[0] == '0' && !digits[1]);
    char *end = NULL;
    long long value = strtoll(digits, &end, 10);
    *token = (int32_t)value;
    return plain && !*end && value < vocabulary;
}

static bool read_biases(const lks_api *api, const lks_fields *fields, lks_request *request) {
    json_t *biases = lks_member(fields->object, "logit_bias");
    if (biases && !json_is_object(biases)) {
        return lks_field_refuse(fields, "logit_bias", "an object such as {\"42\": -100}");
    }
    if (json_object_size(biases) > LKS_MAX_LOGIT_BIASES) {
        return LKS_REFUSE(
            fields->refusal, "limit_exceeded", "`logit_bias` has %s entries, but the limit is %s",
            lks_count(json_object_size(biases)).text, lks_count(LKS_MAX_LOGIT_BIASES).text);
    }
    const char *key;
    json_t *bias;
    json_object_foreach(biases, key, bias) {
        int32_t token = 0;
        if (!parse_token_id(key, api->vocabulary, &token)) {
            return LKS_REFUSE(fields->refusal, "invalid_value",
                              "`logit_bias` has the key \"%.80s\", but keys must be token ids in "
                              "the vocabulary, 0 to %d",
                              key, api->vocabulary - 1);
        }
        if (!json_is_number(bias) || fabs(json_number_value(bias)) > 100) {
            return LKS_REFUSE(
                fields->refusal, "invalid_value",
                "`logit_bias` for token %s is %s, but must be a number from -100 to 100", key,
                lks_quote(bias).text);
        }
        LKS_PUSH(&request->biases, (lks_logit_edit){token, (float)json_number_value(bias)});
    }
    return true;
}

static bool add_stop(const lks_fields *fields, const json_t *stop, lks_request *request) {
    size_t length = json_string_length(stop);
    if (length == 0) {
        return lks_field_refuse(fields, "stop",
                                "a string or a list of strings, none of them empty");
    }
    if (length > MAX_STOP_BYTES) {
        return LKS_REFUSE(fields->refusal, "limit_exceeded",
                          "`stop` has a string of %s bytes, but the limit is %s",
                          lks_count(length).text, lks_count(MAX_STOP_BYTES).text);
    }
    lks_buffer copy = {0};
    lks_buffer_append(&copy, json_string_value(stop), length);
    LKS_PUSH(&request->stops, copy);
    return true;
}

static bool read_stops(const lks_api *api, const lks_fields *fields, lks_request *request) {
    const json_t *stops = lks_member(fields->object, "stop");
    if (json_is_array(stops) ? !lks_field_list(fields, "stop", MAX_STOPS, &stops)
                             : stops && !add_stop(fields, stops, request)) {
        return false;
    }
    for (size_t i = 0; i < json_array_size(stops); i++) {
        if (!add_stop(fields, json_array_get(stops, i), request)) {
            return false;
        }
    }
    return request->stops.count == 0 || lks_require_tokenizer(api, "stop", fields->refusal);
}

static void add_distinct(lks_tokens *set, const lks_tokens *tokens) {
    for (size_t i = 0; i < tokens->count; i++) {
        if (lks_tokens_find(set, tokens->items[i]) == set->count) {
            LKS_PUSH(set, tokens->items[i]);
        }
    }
}

static bool read_stop_tokens(const lks_api *api, const lks_fields *fields, lks_request *request) {
    const json_t *list = NULL;
    lks_tokens own = {0};
    bool ignore_eos = false;
    bool valid = lks_field_flag(fields, "ignore_eos", &ignore_eos) &&
                 lks_field_list(fields, "stop_token_ids", MAX_OWN_STOP_TOKENS, &list) &&
                 lks_read_token_ids(list, "stop_token_ids", api->vocabulary, &own, fields->refusal);
    add_distinct(&request->stop_tokens, &own);
    request->own_stop_tokens = request->stop_tokens.count;
    if (!ignore_eos) {
        add_distinct(&request->stop_tokens, &api->stop_tokens);
    }
    free(own.items);
    return valid;
}

static bool read_chat_logprobs(const lks_fields *fields, int *logprobs) {
    bool wanted = false;
    int alternatives = 0;
    if (!lks_field_flag(fields, "logprobs", &wanted) ||
        !lks_field_integer(fields, "top_logprobs", 0, LKS_MAX_TOP_LOGPROBS, &alternatives)) {
        return false;
    }
    if (!wanted && alternatives > 0) {
        return lks_field_refuse(fields, "logprobs", "true when `top_logprobs` is set");
    }
    *logprobs = wanted ? alternatives : -1;
    return true;
}

static bool read_logprobs(const lks_fields *fields, lks_request *request) {
    const int most = LKS_MAX_TOP_LOGPROBS;
    if (!lks_field_integer(fields, "prompt_logprobs", 0, most, &request->prompt_logprobs)) {
        return false;
    }
    if (request->chat) {
        return read_chat_logprobs(fields, &request->logprobs);
    }
    return json_is_false(lks_member(fields->object, "logprobs")) ||
           lks_field_integer(fields, "logprobs", 0, most, &request->logprobs);
}

static bool read_flags(const lks_api *api, const lks_fields *fields, lks_request *request) {
    bool valid = lks_field_flag(fields, "echo", &request->echo) &&
                 lks_field_flag(fields, "include_stop_str_in_output", &request->include_stop) &&
                 lks_field_flag(fields, "skip_special_tokens", &request->skip_special_tokens) &&
                 lks_field_flag(fields, "include_reasoning", &request->include_reasoning) &&
                 lks_field_flag(fields, "return_token_ids", &request->return_token_ids) &&
                 lks_field_flag(fields, "return_tokens_as_token_ids", &request->tokens_as_ids);
    if (valid && !request->include_reasoning && !api->chat_format.syntax) {
        return LKS_REFUSE(fields->refusal, "unsupported",
                          "`include_reasoning` is false, which is not supported: this model's "
                          "reasoning stays in the text");
    }
    if (!api->tokenizer) { /* ids are all the answer that there can be */
        request->return_token_ids = true;
        request->tokens_as_ids = true;
    }
    return valid;
}

static void expect_calls(const lks_api *api, const json_t *body, lks_request *request) {
    const json_t *tools = lks_member(body, "tools");
    if (json_array_size(tools) > 0 && !lks_json_says(lks_member(body, "tool_choice"), "none")) {
        request->calls = api->chat_format.calls;
        request->tools = request->calls == LKS_CALLS_XML ? json_deep_copy(tools) : NULL;
    }
}

static bool read_adapter(const lks_api *api, const lks_fields *fields, int *adapter) {
    *adapter = lks_api_find_adapter(api, fields->object);
    return *adapter != LKS_UNKNOWN_MODEL ||
           LKS_REFUSE(fields->refusal, "model_not_found",
                      "`model` is %s, which is neither one of --lora-modules nor the base model; "
                      "for that, leave it out or give \"%.200s\"",
                      lks_quote(lks_member(fields->object, "model")).text,
                      api->settings.model_name);
}

bool lks_request_parse(const lks_api *api, const lks_call *call, lks_request *request,
                       lks_refusal *refusal) {
    *request = (lks_request){
        .chat = lks_call_is_chat(call),
        .id = XXH3_64bits_withSeed(call->key, call->key_length, (uint64_t)api->settings.clock),
        .seed = XXH3_64bits_withSeed(call->key, call->key_length, api->settings.seed),
        .choices = 1,
        .logprobs = -1,
        .prompt_logprobs = -1,
        .skip_special_tokens = true,
        .include_reasoning = true,
    };
    if (!json_is_object(call->body)) {
        return LKS_REFUSE(refusal, "invalid_value",
                          "the body is %s, but must be an object with `prompt` or `messages`",
                          lks_quote(call->body).text);
    }
    expect_calls(api, call->body, request);
    const lks_fields *fields = &(lks_fields){.object = call->body, .refusal = refusal};
    bool valid = lks_field_names_check(fields, request->chat) &&
                 read_adapter(api, fields, &request->adapter) &&
                 read_sampling(api, fields, &request->sampling) &&
                 read_seed(fields, &request->seed) && read_choices(fields, request) &&
                 read_biases(api, fields, request) && read_stops(api, fields, request) &&
                 read_stop_tokens(api, fields, request) && read_logprobs(fields, request) &&
                 read_flags(api, fields, request) && lks_prompts_read(api, fields, request) &&
                 lks_demand_read(api, fields, request);
    if (!valid) {
        lks_request_free(request);
    }
    return valid;
}

void lks_request_free(lks_request *request) {
    for (size_t i = 0; i < request->prompts.count; i++) {
        free(request->prompts.items[i].tokens.items);
        lks_prompt_images_free(&request->prompts.items[i].images);
        lks_buffer_free(&request->prompts.items[i].text);
    }
    for (size_t i = 0; i < request->stops.count; i++) {
        lks_buffer_free(&request->stops.items[i]);
    }
    free(request->prompts.items);
    free(request->stops.items);
    free(request->biases.items);
    json_decref(request->tools);
    lks_language_release(request->language);
    free(request->stop_tokens.items);
    *request = (lks_request){0};
}

lks_generation lks_request_generation(const lks_request *request, size_t prompt) {
    const lks_prompt *source = &request->prompts.items[prompt];
    int echoed = lks_request_echoes_logprobs(request) ? request->logprobs : -1;
    return (lks_generation){
        .prompt = source->tokens.items,
        .prompt_tokens = (int)source->tokens.count,
        .images = source->images,
        .adapter = request->adapter,
        .choices = request->choices,
        .max_tokens = source->max_tokens,
        .min_tokens = request->min_tokens,
        .sampling = request->sampling,
        .seed = request->seed,
        .stop_tokens = request->stop_tokens.items,
        .stop_token_count = (int)request->stop_tokens.count,
        .biases = request->biases.items,
        .bias_count = (int)request->biases.count,
        .constraint = lks_language_constraint(request->language),
        .logprobs = request->logprobs,
        .prompt_logprobs = (int)lks_max(request->prompt_logprobs, echoed),
    };
}
