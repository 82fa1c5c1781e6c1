/* Gathers the engine's events for one request. reply.h and chunks.h write what it holds. */
#pragma once

#include "launcher/api/choice.h"

typedef struct {
    lks_scored_tokens tokens;
    lks_buffer echo; /* what comes before each choice's text */
    int cached_tokens;
} lks_prompt_record;

typedef struct {
    const lks_api *api;
    const lks_request *request;
    int64_t created;
    lks_prompt_record *prompts;
    lks_choice *choices; /* [prompt][choice] */
    size_t choice_count, finished;
    lks_refusal *failure; /* NULL unless the model failed a choice */
} lks_response;

/* Both arguments must outlive the response. */
lks_response *lks_response_create(const lks_api *api, const lks_request *request);

/* Accepts NULL. */
void lks_response_destroy(lks_response *response);

typedef enum {
    LKS_RESPONSE_GROWING,
    LKS_RESPONSE_STOPPED,  /* the event's choice met a stop string, and should be cancelled */
    LKS_RESPONSE_COMPLETE, /* that was the last event */
} lks_response_progress;

/* Takes an event of the generation for `prompt`. `scores` is what the event's `score` indexes. */
lks_response_progress lks_response_add(lks_response *response, size_t prompt,
                                       const lks_event *event, const lks_sample *scores);

/* A reply with the counts of tokens, and no body yet. */
lks_reply lks_response_count(const lks_response *response);
