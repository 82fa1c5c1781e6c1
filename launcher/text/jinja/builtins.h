/* Filters, tests, methods and global functions. Each is a row of a table that ends with {0}. */
#pragma once

#include "launcher/text/jinja/value.h"

enum {
    LKS_JINJA_MAX_PARAMETERS = 4
};

/* Arguments as the template wrote them. */
typedef struct {
    lks_jinja_value positional; /* a tuple */
    lks_jinja_dict keywords;
} lks_jinja_arguments;

/* Arguments as a builtin gets them. */
typedef struct {
    lks_jinja_value self; /* what is filtered or tested, or a method's object */
    lks_jinja_value arguments[LKS_JINJA_MAX_PARAMETERS]; /* by parameter; undefined if not given */
    bool given[LKS_JINJA_MAX_PARAMETERS];
    lks_jinja_value rest; /* a variadic builtin's further positional arguments, as a tuple */
    const lks_jinja_dict *keywords; /* all of them */
    int variant;
} lks_jinja_call;

typedef struct lks_jinja_builtin {
    const char *name;
    lks_jinja_value (*run)(
        lks_jinja_state *state,
        const lks_jinja_call *call); /* NULL for a method that the sandbox forbids */
    const char *parameters[LKS_JINJA_MAX_PARAMETERS];
    int required; /* how many of the parameters */
    int variant;  /* tells apart the rows that share `run` */
    bool variadic;
} lks_jinja_builtin;

/* These return NULL if there is no such name. */
const lks_jinja_builtin *lks_jinja_find_builtin(const lks_jinja_builtin *table,
                                                lks_jinja_value name);
const lks_jinja_builtin *lks_jinja_find_filter(lks_jinja_value name);
const lks_jinja_builtin *lks_jinja_find_sequence_filter(lks_jinja_value name);
const lks_jinja_builtin *lks_jinja_find_test(lks_jinja_value name);
const lks_jinja_builtin *lks_jinja_find_method(lks_jinja_kind kind, lks_jinja_value name);
const lks_jinja_builtin *lks_jinja_find_string_method(lks_jinja_value name);
const lks_jinja_builtin *lks_jinja_find_global(lks_jinja_value name);

/* Fails because there is no `sort` ("filter" or "test") called `name`. */
_Noreturn void lks_jinja_refuse_builtin(lks_jinja_state *state, const char *sort,
                                        lks_jinja_value name);

/* `method` as a value that remembers its object. */
lks_jinja_value lks_jinja_bound(lks_jinja_state *state, const lks_jinja_builtin *method,
                                lks_jinja_value receiver);

lks_jinja_value lks_jinja_invoke(lks_jinja_state *state, const lks_jinja_builtin *builtin,
                                 lks_jinja_value self, const lks_jinja_arguments *arguments);

/* Whether argument `index` was given and is not none. */
bool lks_jinja_has_argument(const lks_jinja_call *call, int index);

/* Argument `index`, or `fallback` if it was not given or is none. */
lks_jinja_value lks_jinja_argument_or(const lks_jinja_call *call, int index,
                                      lks_jinja_value fallback);
int64_t lks_jinja_integer_or(lks_jinja_state *state, const lks_jinja_call *call, int index,
                             int64_t fallback);
