/* The costly part of reading a request: its prompts as tokens, and the room left to continue them.
 */
#pragma once

#include "launcher/api/fields.h"
#include "launcher/api/request.h"

/* Fills in `prompts` and `min_tokens`. The rest of the request must have been read. */
bool lks_prompts_read(const lks_api *api, const lks_fields *fields, lks_request *request);

/* Refuses `field`, which holds text, if the model has no tokenizer. */
bool lks_require_tokenizer(const lks_api *api, const char *field, lks_refusal *refusal);
