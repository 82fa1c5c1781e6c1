/* The part of Jinja that chat templates use, set up as `transformers` sets it up: an immutable
 * sandbox with trim_blocks, lstrip_blocks and loop controls. docs/chat-templates.md lists it.
 *
 * Source goes through lexer.h and parser.h to a tree (syntax.h), which interpreter.h walks. */
#pragma once

#include <jansson.h>
#include <stdint.h>
#include <time.h>

#include "base/buffer.h"

enum {
    LKS_JINJA_MAX_SOURCE_BYTES = 1 << 20,
    LKS_JINJA_MAX_NESTING = 200, /* of blocks and brackets in the source */
    LKS_JINJA_MAX_DEPTH = 2000,  /* of calls, blocks, expressions and data together, in a render */
};

/* What one render may use. */
typedef struct {
    int64_t steps;       /* one is a node of the tree, an item of a list or a few bytes of text */
    size_t text_bytes;   /* the output, and any one string */
    size_t memory_bytes; /* the values that the template makes */
} lks_jinja_limits;

#define LKS_JINJA_DEFAULT_LIMITS                                                                   \
    ((lks_jinja_limits){.steps = 200000000, .text_bytes = 256 << 20, .memory_bytes = 1 << 30})

/* Immutable, so any number of threads may render it at once. */
typedef struct lks_jinja_template lks_jinja_template;

/* `source` is UTF-8 and is not needed afterwards. Messages start with the line. */
lks_jinja_template *lks_jinja_compile(const char *source, size_t length, lks_error *error);

void lks_jinja_free(lks_jinja_template *template);

typedef struct {
    const char *name;
    const json_t *value; /* only read; NULL is none */
} lks_jinja_variable;

typedef struct {
    const lks_jinja_variable *variables; /* of two with one name, the later counts */
    size_t variable_count;
    time_t now; /* for strftime_now() */
    lks_jinja_limits limits;
} lks_jinja_input;

/* Appends to `output`, which is left as it was on failure. */
bool lks_jinja_render(const lks_jinja_template *template, const lks_jinja_input *input,
                      lks_buffer *output, lks_error *error);

/* Whether some loop runs over a field or variable called `name`, or a variable set from one. */
bool lks_jinja_loops_over(const lks_jinja_template *template, const char *name);
