/* The compiled grammars of a job or a server. Requests that demand the same share one, which is
 * compiled by the first thread that needs it. Any number of threads may take and release. */
#pragma once

#include "launcher/api/answer_grammar.h"
#include "launcher/api/call.h"
#include "launcher/grammar/matcher.h"

/* It keeps `api`, and uses it from the first request on. */
lks_languages *lks_languages_create(const lks_api *api);

/* Accepts NULL. All must have been released. */
void lks_languages_destroy(lks_languages *languages);

/* NULL if it cannot be compiled. `bytes` is the memory that this call has added. */
const lks_language *lks_languages_take(lks_languages *languages, const lks_demand *demand,
                                       size_t *bytes, lks_refusal *refusal);

/* Accepts NULL. */
void lks_language_release(const lks_language *language);
