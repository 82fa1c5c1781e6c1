/* A call is a request as it arrives, before any of it has been checked. A reply is its answer. */
#pragma once

#include <jansson.h>

#include "launcher/api/api.h"

typedef enum {
    LKS_ROUTE_BY_FIELDS, /* a chat if the body has `messages`, and else a completion */
    LKS_ROUTE_COMPLETIONS,
    LKS_ROUTE_CHAT,
} lks_route;

/* Finds the route of a path such as /v1/completions. The error lists those that are served. */
bool lks_route_find(const char *url, lks_route *route, lks_error *error);

const char *lks_route_url(bool chat);

typedef struct {
    lks_route route;
    json_t *body; /* any JSON value; parse it with JSON_ALLOW_NUL, as prompts may hold U+0000 */
    /* Tells the call from the others of its job: the custom_id. The response's id comes from it,
     * and so, with --seed, does the seed of a request that has none. */
    const char *key;
    size_t key_length;
} lks_call;

bool lks_call_is_chat(const lks_call *call);

typedef struct {
    uint64_t low, high;
} lks_call_digest;

/* Sums up what a call asks: its route, its body, and those of --seed, --max-tokens and
 * --temperature that it relies on. The key, the order of members, null fields and the spelling of
 * numbers do not count. It neither checks nor tokenizes. */
lks_call_digest lks_call_summarise(const lks_api *api, const lks_call *call);

/* Why a call gets no answer. */
typedef struct {
    const char *code; /* a string literal, such as "invalid_value" */
    lks_error error;
} lks_refusal;

/* Fills a refusal and is false, for `return LKS_REFUSE(refusal, "code", "format", ...)`. */
#define LKS_REFUSE(refusal, why, ...)                                                              \
    ((refusal)->code = (why), LKS_FAIL(&(refusal)->error, __VA_ARGS__))

typedef struct {
    int status;                 /* HTTP's: 200, 400 for a bad request, 500 for the model's fault */
    const lks_refusal *refusal; /* NULL with 200 */
    const char *body;           /* strict JSON on one line: the response, or {"error": {...}} */
    size_t body_length;
    int64_t prompt_tokens, cached_tokens, completion_tokens; /* as in the response's `usage` */
    bool cut_off; /* some choice ended at max_tokens, and that was not 0 */
} lks_reply;
