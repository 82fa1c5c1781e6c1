/* What the files that compile a schema share. Each list of terms becomes one rule. */
#pragma once

#include "launcher/grammar/grammar.h"
#include "launcher/grammar/terms.h"

typedef struct {
    lks_grammar *grammar;
    lks_document document;
    int space;          /* the rule of white space, or LKS_NOWHERE */
    lks_interner lists; /* of terms, in the order that their rules are built */
    lks_tokens rules;   /* by list */
    json_t *made;       /* schemas of the compiler's own making */
} lks_schema_compiler;

/* The rule for these terms, which it frees. The rule may be built later. */
int lks_schema_rule(lks_schema_compiler *compiler, lks_terms terms);

/* White space, or none. */
int lks_then_space(lks_schema_compiler *compiler, int next);

/* Both return the start of a rule. */
int lks_schema_array(lks_schema_compiler *compiler, const lks_terms *terms);
int lks_schema_object(lks_schema_compiler *compiler, const lks_terms *terms);
