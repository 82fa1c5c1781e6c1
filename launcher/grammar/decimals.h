/* The spellings of the JSON numbers that lie in a range. */
#pragma once

#include <jansson.h>

#include "launcher/grammar/automaton.h"

typedef enum {
    LKS_AT_LEAST,
    LKS_ABOVE,
    LKS_AT_MOST,
    LKS_BELOW,
    LKS_MULTIPLE_OF, /* a number above zero */
} lks_relation;

typedef struct {
    lks_relation relation;
    const json_t *number;
} lks_condition;

/* With any condition there are no exponents, and a number with a fraction has at most 15 digits
 * that count, so that it compares as a double just as it does as a decimal. */
lks_automaton lks_decimals(lks_effort *effort, bool integers, const lks_condition *conditions,
                           size_t count);

/* Appends a number without an exponent: the shortest spelling that reads back as it, or all the
 * digits of a whole one. */
void lks_decimal_write(lks_buffer *text, const json_t *number);

/* Whether such a spelling meets the condition. */
bool lks_decimal_meets(lks_effort *effort, const lks_buffer *text, lks_condition condition);
