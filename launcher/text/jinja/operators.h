/* Python's operators, and Jinja's rules for reaching into a value. */
#pragma once

#include "launcher/text/jinja/value.h"

typedef enum {
    LKS_JINJA_ADD,
    LKS_JINJA_SUBTRACT,
    LKS_JINJA_MULTIPLY,
    LKS_JINJA_DIVIDE,
    LKS_JINJA_FLOOR_DIVIDE,
    LKS_JINJA_MODULO,
    LKS_JINJA_POWER,
    LKS_JINJA_JOIN, /* ~ */
    LKS_JINJA_EQUAL,
    LKS_JINJA_NOT_EQUAL,
    LKS_JINJA_LESS,
    LKS_JINJA_LESS_EQUAL,
    LKS_JINJA_GREATER,
    LKS_JINJA_GREATER_EQUAL,
    LKS_JINJA_IN,
    LKS_JINJA_NOT_IN,
} lks_jinja_operator;

const char *lks_jinja_operator_symbol(lks_jinja_operator operation);

lks_jinja_value lks_jinja_operate(lks_jinja_state *state, lks_jinja_operator operation,
                                  lks_jinja_value left, lks_jinja_value right);

/* int(number) */
int64_t lks_jinja_truncate(lks_jinja_state *state, lks_jinja_value number);

/* A list of `items`, stably sorted by the `keys` at the same places. */
lks_jinja_value lks_jinja_sort(lks_jinja_state *state, lks_jinja_value items, lks_jinja_value keys,
                               bool descending);

/* subject.name prefers a method to an item, and subject[key] an item to a method. Both give an
 * undefined value if there is neither, and fail if `subject` is undefined. */
lks_jinja_value lks_jinja_attribute(lks_jinja_state *state, lks_jinja_value subject,
                                    lks_jinja_value name);
lks_jinja_value lks_jinja_item(lks_jinja_state *state, lks_jinja_value subject,
                               lks_jinja_value key);

/* subject[start:stop:step], where a bound that was left out is none. */
lks_jinja_value lks_jinja_slice(lks_jinja_state *state, lks_jinja_value subject,
                                lks_jinja_value start, lks_jinja_value stop, lks_jinja_value step);
