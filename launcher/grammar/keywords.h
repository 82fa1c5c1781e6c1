/* The keywords of JSON Schema: which are enforced, which only annotate, and which are refused. */
#pragma once

#include <jansson.h>

#include "launcher/grammar/effort.h"

/* A number is an integer or a fraction. */
enum {
    LKS_TYPE_NULL = 1,
    LKS_TYPE_BOOLEAN = 2,
    LKS_TYPE_INTEGER = 4,
    LKS_TYPE_FRACTION = 8,
    LKS_TYPE_STRING = 16,
    LKS_TYPE_ARRAY = 32,
    LKS_TYPE_OBJECT = 64,
    LKS_TYPE_NUMBER = LKS_TYPE_INTEGER | LKS_TYPE_FRACTION,
    LKS_TYPE_ANY = 127,
};

int lks_type_of(const json_t *value);

/* The types that the value of a `type` keyword names; 0 if it is malformed. */
int lks_types_named(const json_t *type);

typedef struct {
    bool asserts; /* it has an enforced keyword, beside `$ref` and `allOf` */
    int about;    /* the types for which it has keywords of their own */
} lks_keywords;

/* Checks the names of a schema's keywords and the form of their values, but not its subschemas. */
lks_keywords lks_keywords_check(lks_effort *effort, const json_t *schema);
