/* Reading the components of tokenizer.json: objects with a "type", which a "Sequence" may nest. */
#pragma once

#include <jansson.h>

#include "launcher/text/tokens/characters.h"

/* The text of a JSON string; empty for any other value, or NULL. */
lks_span lks_span_of_json(const json_t *value);

/* A field's text; "" if it has none. */
const char *lks_component_text(const json_t *component, const char *key);

bool lks_component_flag(const json_t *component, const char *key, bool otherwise);

bool lks_component_is(const json_t *component, const char *type);

/* Sets an error that names the component's type and lists the `supported` ones. Returns false. */
bool lks_component_refuse(const json_t *component, const char *supported, lks_error *error);

typedef bool lks_component_reader(void *target, const json_t *component, lks_error *error);

/* Calls `read` on each component that is not a Sequence, in order; on none if `component` is null
 * or absent. A Sequence keeps its members under the key `members`. */
bool lks_components_read(const json_t *component, const char *members, lks_component_reader *read,
                         void *target, lks_error *error);

/* Where Metaspace, as a pre-tokenizer and as a decoder, expects a space that the text lacks. */
typedef enum {
    LKS_PREPEND_NEVER,
    LKS_PREPEND_FIRST,
    LKS_PREPEND_ALWAYS,
} lks_prepend_scheme;

lks_prepend_scheme lks_component_prepend_scheme(const json_t *metaspace);
