/* Cuts a template into tokens. Comments, raw blocks and white-space control end here. */
#pragma once

#include "launcher/text/jinja/value.h"

typedef enum {
    LKS_JINJA_TOKEN_END, /* of the template */
    LKS_JINJA_TOKEN_TEXT,
    LKS_JINJA_TOKEN_NAME,
    LKS_JINJA_TOKEN_CONSTANT, /* a string or a number */
    LKS_JINJA_TOKEN_SYMBOL,   /* an operator, a bracket, or one of {{ }} {% %} */
} lks_jinja_token_kind;

typedef struct lks_jinja_token {
    lks_jinja_token_kind kind;
    int line;
    lks_jinja_value value; /* a constant's value, or else the spelling */
    struct lks_jinja_token *next;
} lks_jinja_token;

/* The first token. The last is LKS_JINJA_TOKEN_END, and is its own `next`. */
const lks_jinja_token *lks_jinja_tokenize(lks_jinja_state *state, const char *source,
                                          size_t length);
