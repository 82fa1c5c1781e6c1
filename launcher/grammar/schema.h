/* JSON Schema as a grammar. Every text that it allows is valid, but not every valid text is
 * allowed: docs/structured-output.md says what is left out. */
#pragma once

#include <jansson.h>

#include "launcher/grammar/grammar.h"

typedef struct {
    bool compact;      /* no white space */
    bool only_objects; /* as for a function's arguments */
} lks_schema_style;

/* A failure's message says where in the schema it is. */
int lks_then_schema(lks_grammar *grammar, const json_t *schema, lks_schema_style style, int next);
