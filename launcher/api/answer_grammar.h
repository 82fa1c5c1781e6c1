/* The grammar of a whole answer: free reasoning where the model's format has it, and then the
 * content or the tool calls that a request demands. */
#pragma once

#include "launcher/api/chat_format.h"
#include "launcher/grammar/grammar.h"
#include "launcher/grammar/schema.h"

typedef enum {
    LKS_CONTENT_NONE,
    LKS_CONTENT_SCHEMA,
    LKS_CONTENT_REGEX,
    LKS_CONTENT_CHOICE,
} lks_content_kind;

typedef enum {
    LKS_OPENING_ANSWER,    /* at the content or the calls */
    LKS_OPENING_UNDECIDED, /* where the model may start to reason */
    LKS_OPENING_REASONING,
} lks_opening;

typedef struct {
    lks_content_kind kind;
    json_t *content; /* a schema, a string, or a list of strings */
    bool compact;
    json_t *functions; /* a list of those that may be called instead, or NULL */
    bool one_call;
    lks_opening opening;
} lks_demand;

/* The format's marks are the grammar's. Free the grammar also if the effort fails. */
lks_grammar lks_answer_grammar(lks_effort *effort, const lks_chat_format *format,
                               const lks_demand *demand);
