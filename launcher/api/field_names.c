#include "launcher/api/field_names.h"

#include <string.h>

#include "base/nearest.h"

typedef struct {
    const char *name;
    lks_route only; /* the one route that has it, or zero for both */
    bool inert;     /* no value of it changes the answer */
    /* For a field that is not supported: why, and the value with which it asks for nothing. */
    const char *unsupported, *neutral;
} known_field;

#define RENAMED "use `structured_outputs`"
#define NO_BEAMS "there is no beam search; sample with `n`"
#define ONLY_TEXT "only text is supported"

static const known_field known_fields[] = {
    {.name = "prompt", .only = LKS_ROUTE_COMPLETIONS},
    {.name = "messages", .only = LKS_ROUTE_CHAT},
    {.name = "max_tokens"},
    {.name = "max_completion_tokens"},
    {.name = "min_tokens"},
    {.name = "temperature"},
    {.name = "top_p"},
    {.name = "top_k"},
    {.name = "min_p"},
    {.name = "repetition_penalty"},
    {.name = "frequency_penalty"},
    {.name = "presence_penalty"},
    {.name = "logit_bias"},
    {.name = "model"},
    {.name = "seed"},
    {.name = "n"},
    {.name = "best_of"},
    {.name = "stop"},
    {.name = "stop_token_ids"},
    {.name = "ignore_eos"},
    {.name = "include_stop_str_in_output"},
    {.name = "echo"},
    {.name = "logprobs"},
    {.name = "top_logprobs", .only = LKS_ROUTE_CHAT},
    {.name = "prompt_logprobs"},
    {.name = "return_token_ids"},
    {.name = "return_tokens_as_token_ids"},
    {.name = "skip_special_tokens"},
    {.name = "add_special_tokens"},
    {.name = "truncate_prompt_tokens"},
    {.name = "add_generation_prompt", .only = LKS_ROUTE_CHAT},
    {.name = "continue_final_message", .only = LKS_ROUTE_CHAT},
    {.name = "chat_template_kwargs", .only = LKS_ROUTE_CHAT},
    {.name = "reasoning_effort", .only = LKS_ROUTE_CHAT},
    {.name = "include_reasoning"},
    {.name = "documents", .only = LKS_ROUTE_CHAT},
    {.name = "response_format"},
    {.name = "structured_outputs"},
    {.name = "tools", .only = LKS_ROUTE_CHAT},
    {.name = "tool_choice", .only = LKS_ROUTE_CHAT},
    {.name = "parallel_tool_calls", .only = LKS_ROUTE_CHAT},

    {.name = "user", .inert = true},
    {.name = "metadata", .inert = true},
    {.name = "store", .inert = true},
    {.name = "service_tier", .inert = true},
    {.name = "safety_identifier", .inert = true},
    {.name = "request_id", .inert = true},
    {.name = "priority", .inert = true},
    {.name = "prediction", .inert = true},
    {.name = "prompt_cache_key", .inert = true},
    {.name = "prompt_cache_retention", .inert = true},
    {.name = "cache_salt", .inert = true},
    {.name = "stream_options", .inert = true},
    {.name = "spaces_between_special_tokens", .inert = true},

    {"stream", .unsupported = "in a batch, responses come whole", .neutral = "false"},
    {"guided_json", .unsupported = RENAMED},
    {"guided_regex", .unsupported = RENAMED},
    {"guided_choice", .unsupported = RENAMED},
    {"guided_grammar", .unsupported = RENAMED},
    {"use_beam_search", .unsupported = NO_BEAMS, .neutral = "false"},
    {"length_penalty", .unsupported = NO_BEAMS, .neutral = "1"},
    {"early_stopping", .unsupported = NO_BEAMS, .neutral = "false"},
    {"suffix", .unsupported = "write the model's fill-in tokens in the prompt", .neutral = "\"\""},
    {"bad_words", .unsupported = "forbid tokens with `logit_bias`", .neutral = "[]"},
    {"allowed_token_ids", .unsupported = "favour tokens with `logit_bias`"},
    {"logits_processors", .unsupported = "requests cannot run code", .neutral = "[]"},
    {"prompt_embeds", .unsupported = "give `prompt` as text or token ids"},
    {"functions", .unsupported = "use `tools`", .neutral = "[]"},
    {"function_call", .unsupported = "use `tool_choice`", .neutral = "\"none\""},
    {"chat_template", .unsupported = "use --chat-template"},
    {"verbosity", .unsupported = "ask for it in the prompt", .neutral = "\"medium\""},
    {"modalities", .unsupported = ONLY_TEXT, .neutral = "[\"text\"]"},
    {"audio", .unsupported = ONLY_TEXT},
    {"mm_processor_kwargs", .unsupported = "--mm-processor-kwargs sets them for the whole job",
     .neutral = "{}"},
    {"web_search_options", .unsupported = "there are no built-in tools"},
    {"extra_body", .unsupported = "move its members up into the body", .neutral = "{}"},
};

static bool refuse_unknown(const lks_fields *fields, const char *name) {
    lks_nearest nearest = {.typed = name};
    for (size_t i = 0; i < LKS_LENGTH(known_fields); i++) {
        lks_nearest_offer(&nearest, known_fields[i].name);
    }
    if (nearest.best) {
        return LKS_REFUSE(fields->refusal, "unknown_field",
                          "`%.80s` is not a request field; did you mean `%s`?", name, nearest.best);
    }
    return LKS_REFUSE(fields->refusal, "unknown_field",
                      "`%.80s` is not a request field; remove it, or move it into `metadata`",
                      name);
}

static bool is_neutral(const known_field *field, const json_t *value) {
    json_t *neutral = field->neutral ? json_loads(field->neutral, JSON_DECODE_ANY, NULL) : NULL;
    bool same = json_is_number(neutral) && json_is_number(value)
                    ? json_number_value(neutral) == json_number_value(value)
                    : json_equal(neutral, value);
    json_decref(neutral);
    return same;
}

static bool check_name(const lks_fields *fields, bool chat, const char *name, const json_t *value) {
    for (size_t i = 0; i < LKS_LENGTH(known_fields); i++) {
        const known_field *field = &known_fields[i];
        if (strcmp(field->name, name) != 0) {
            continue;
        }
        if (field->only == (chat ? LKS_ROUTE_COMPLETIONS : LKS_ROUTE_CHAT)) {
            return LKS_REFUSE(fields->refusal, "unknown_field",
                              "`%s` is a field of %s, but this request is for %s", name,
                              lks_route_url(!chat), lks_route_url(chat));
        }
        if (field->unsupported && !is_neutral(field, value)) {
            return LKS_REFUSE(fields->refusal, "unsupported",
                              "`%s` is %s, which is not supported: %s", name, lks_quote(value).text,
                              field->unsupported);
        }
        return true;
    }
    return refuse_unknown(fields, name);
}

bool lks_field_names_check(const lks_fields *fields, bool chat) {
    const char *name;
    json_t *value;
    json_object_foreach((json_t *)fields->object, name, value) {
        if (!json_is_null(value) && !check_name(fields, chat, name, value)) {
            return false;
        }
    }
    return true;
}

bool lks_field_matters(const char *name) {
    for (size_t i = 0; i < LKS_LENGTH(known_fields); i++) {
        if (strcmp(known_fields[i].name, name) == 0) {
            return !known_fields[i].inert;
        }
    }
    return false;
}
