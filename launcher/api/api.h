/* What requests are read against, and responses written with: a model's tokenizer, chat template,
 * stop tokens and defaults. It needs no weights and no engine. */
#pragma once

#include "base/array.h"
#include "kernels/sampling.h"
#include "launcher/api/chat_format.h"
#include "launcher/image/loader.h"
#include "launcher/text/chat_template.h"
#include "launcher/text/tokenizer.h"
#include "rank/models/architecture.h"

typedef struct lks_languages lks_languages; /* launcher/api/languages.h */

/* Strings are borrowed, and must outlive the lks_api. */
typedef struct {
    const char *model_name;         /* what responses call the model */
    const char *chat_template_path; /* --chat-template, or NULL for the model's own */
    const char *media_path;         /* --allowed-local-media-path, or NULL */
    int max_model_len;              /* 0 for all the positions that the model has */
    /* Seconds since 1970: the date in templates, and `created` in responses. */
    _Atomic int64_t clock;
    bool deterministic; /* responses tell nothing of the day, the cache or the memory */
    /* For requests that do not say. */
    uint64_t seed;
    int max_tokens;     /* 0 for the route's default */
    double temperature; /* negative for the model's default */
} lks_api_settings;

/* `settings.max_model_len` and `settings.clock` may be assigned once the engine and the job are
 * known. From the first request on only the clock may change, and any number of threads may share
 * it. */
typedef struct {
    lks_api_settings settings;
    int full_model_len; /* max_model_len before the engine lowered it to what its cache holds */
    int vocabulary;
    lks_tokenizer *tokenizer;         /* NULL if the model has none */
    size_t longest_token;             /* in bytes */
    lks_chat_template *chat_template; /* never NULL, but it may refuse to render */
    lks_chat_format chat_format;
    lks_image_loader *images; /* NULL if the model takes none */
    int32_t image_token;
    lks_tokens stop_tokens;   /* the model's ends of text */
    lks_sampling sampling;    /* for requests that do not say */
    lks_languages *languages; /* which has a lock of its own */
    lks_adapters adapters;    /* borrowed */
} lks_api;

/* Keeps nothing of `assets` or `architecture` but its adapters. A model without a tokenizer still
 * serves token ids, and one without a usable template still serves completions; a bad
 * --chat-template is an error. */
lks_api *lks_api_create(const lks_assets *assets, const lks_architecture *architecture,
                        const lks_api_settings *settings, lks_error *error);
void lks_api_destroy(lks_api *api);

enum {
    LKS_UNKNOWN_MODEL = -1
};

/* The adapter that a body's `model` names, as lks_generation has it. Any other name means the base
 * model, unless there are adapters: a slip in a name would then go unseen. */
int lks_api_find_adapter(const lks_api *api, const json_t *body);

/* What responses call the base model, or an adapter. */
const char *lks_api_model_name(const lks_api *api, int adapter);

/* `max_tokens` for a request without it. INT_MAX is as many as fit. */
int lks_api_default_max_tokens(const lks_api *api, bool chat);
