/* The answers that need no engine. Each call appends JSON. */
#pragma once

#include "launcher/api/call.h"

/* /v1/models. `root` names the model as a tokenizer can be loaded by. */
void lks_lookup_models(const lks_api *api, const char *root, lks_buffer *json);

/* /tokenizer_info */
void lks_lookup_tokenizer(const lks_api *api, const lks_assets *assets, lks_buffer *json);

/* /tokenize, of a `prompt` or of a chat request. It may change `body`. */
bool lks_lookup_tokens(const lks_api *api, json_t *body, lks_buffer *json, lks_refusal *refusal);

/* /detokenize */
bool lks_lookup_text(const lks_api *api, const json_t *body, lks_buffer *json,
                     lks_refusal *refusal);
