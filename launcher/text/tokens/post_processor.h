/* The "post_processor" of tokenizer.json. For a single text, all that one does is to put tokens
 * around it. */
#pragma once

#include <jansson.h>

#include "base/array.h"
#include "base/error.h"

typedef struct {
    lks_tokens before, after;
} lks_post_processor;

/* Fills a zeroed post-processor. Free it also if this fails. */
bool lks_post_processor_read(lks_post_processor *processor, const json_t *component,
                             lks_error *error);

/* Refuses one that adds an id of `size` or more. */
bool lks_post_processor_check(const lks_post_processor *processor, int32_t size, lks_error *error);

void lks_post_processor_free(lks_post_processor *processor);
