/* What one value must satisfy: several schemas at once, since `$ref`, `allOf` and the branches of
 * `anyOf` all apply beside the keywords that stand next to them. */
#pragma once

#include "launcher/grammar/automaton.h"
#include "launcher/grammar/keywords.h"

typedef struct {
    lks_effort *effort;
    const json_t *root;    /* what references are relative to */
    const json_t *culprit; /* the schema at which the effort failed, if that is known */
} lks_document;

typedef struct {
    const json_t *schema;
    int32_t about;   /* as in lks_keywords */
    int32_t settled; /* a bit for each keyword with branches, once one of them is a term too */
} lks_term;

/* A zeroed list allows anything. Free `items`. */
typedef LKS_ARRAY(lks_term) lks_terms;

/* Names `schema` as the culprit, if the effort has failed and nothing else has been named. */
void lks_document_blame(lks_document *document, const json_t *schema);

/* Adds a schema, which may be NULL, and all that it includes. */
void lks_terms_add(lks_document *document, lks_terms *terms, const json_t *schema);

lks_terms lks_terms_with(lks_document *document, const lks_terms *terms, const json_t *schema);

/* The types that all of them allow. */
int lks_terms_types(const lks_terms *terms);

/* The tightest of the bounds with these keywords; 0 and LKS_UNBOUNDED without any. */
int lks_terms_least(const lks_terms *terms, const char *keyword);
int lks_terms_most(const lks_terms *terms, const char *keyword);

/* As json_equal, but 1 and 1.0 are the same. `b` may be NULL. */
bool lks_same_value(lks_effort *effort, const json_t *a, const json_t *b);

/* A new list of the values that every `enum` and `const` has, or NULL if there are none such. */
json_t *lks_terms_literals(lks_document *document, const lks_terms *terms);

/* The strings that every `pattern` and `format` allows. Returns false, and leaves `values` alone,
 * if there are none such. */
bool lks_terms_patterns(lks_document *document, const lks_terms *terms, lks_automaton *values);

/* What the member with this name, or the element at this index, must satisfy. */
lks_terms lks_terms_of_member(lks_document *document, const lks_terms *terms, const char *name,
                              size_t length);
lks_terms lks_terms_of_element(lks_document *document, const lks_terms *terms, size_t index);

/* How many elements have schemas of their own. */
size_t lks_terms_prefix_length(const lks_terms *terms);

/* True only if no value satisfies both: by their types, their literals, or a required member. */
bool lks_terms_exclude(lks_document *document, const lks_terms *a, const lks_terms *b);
