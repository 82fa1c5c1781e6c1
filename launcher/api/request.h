/* A request: a call that has been checked, given its defaults and tokenized. docs/requests.md lists
 * the fields, their ranges and the error codes. */
#pragma once

#include "launcher/api/call.h"
#include "launcher/grammar/matcher.h"
#include "rank/schedule/generation.h"

typedef struct {
    lks_tokens tokens;
    lks_prompt_images images;
    lks_buffer text; /* what `echo` repeats; `data` is NULL if that must come from the tokens */
    int max_tokens;  /* what was asked for, or the default cut to the room that is left */
} lks_prompt;

/* It shares nothing with the call that it came from. */
typedef struct {
    bool chat;
    uint64_t id; /* of the response */
    LKS_ARRAY(lks_prompt) prompts;
    int adapter; /* as in lks_generation */
    int choices; /* for each prompt */
    int min_tokens;
    lks_sampling sampling;
    uint64_t seed;
    LKS_ARRAY(lks_logit_edit) biases;
    lks_tokens stop_tokens; /* the request's, and the model's unless `ignore_eos` */
    size_t own_stop_tokens; /* how many, at the front, are the request's */
    LKS_ARRAY(lks_buffer) stops;
    int logprobs, prompt_logprobs; /* how many alternatives, or -1 for no log-probabilities */
    bool echo, include_stop, skip_special_tokens, include_reasoning;
    bool return_token_ids, tokens_as_ids;
    lks_call_style calls;         /* the tool calls to look for in the answer */
    json_t *tools;                /* kept only where those do not say their arguments' types */
    const lks_language *language; /* that constrains its answers, or NULL */
    size_t language_bytes;        /* unless an earlier request compiled it */
} lks_request;

/* On failure there is nothing to free. Safe on many threads at once, each with its own call. */
bool lks_request_parse(const lks_api *api, const lks_call *call, lks_request *request,
                       lks_refusal *refusal);
void lks_request_free(lks_request *request);

/* Where `token` is among `tokens`, or their count if it is not. */
static inline size_t lks_tokens_find(const lks_tokens *tokens, int32_t token) {
    size_t index = 0;
    while (index < tokens->count && tokens->items[index] != token) {
        index++;
    }
    return index;
}

/* Whether the response holds the log-probabilities of the prompt in `logprobs`. */
static inline bool lks_request_echoes_logprobs(const lks_request *request) {
    return !request->chat && request->echo && request->logprobs >= 0;
}

/* What to submit for one of the prompts, but for `id` and `owner`. It points into the request. */
lks_generation lks_request_generation(const lks_request *request, size_t prompt);
