/* Template values, which behave as Python's do. They are passed by value, and what they point to
 * belongs to the state, the compiled template or the caller's JSON. */
#pragma once

#include "launcher/text/jinja/state.h"

typedef enum __attribute__((packed)) {
    LKS_JINJA_UNDEFINED,
    LKS_JINJA_NONE,
    LKS_JINJA_BOOLEAN,
    LKS_JINJA_INTEGER,
    LKS_JINJA_FLOAT,
    LKS_JINJA_STRING,
    LKS_JINJA_LIST,
    LKS_JINJA_TUPLE,
    LKS_JINJA_VIEW, /* of a dict's keys, values or items */
    LKS_JINJA_RANGE,
    LKS_JINJA_GENERATOR, /* what select and map give: always true, without a length, used up by
                            reading */
    LKS_JINJA_DICT,
    LKS_JINJA_NAMESPACE,
    LKS_JINJA_LOOP,
    LKS_JINJA_MACRO,
    LKS_JINJA_FUNCTION,
} lks_jinja_kind;

typedef struct lks_jinja_value lks_jinja_value;
typedef struct lks_jinja_dict lks_jinja_dict;

struct lks_jinja_value {
    lks_jinja_kind kind;
    bool markup;         /* a string that went through `safe`: + escapes its other operand */
    uint32_t characters; /* a string's code points */
    size_t length;       /* a string's bytes; the items of a list, tuple, view or range */
    union {
        int64_t integer; /* also a boolean, and the start of a range */
        double real;
        const char *bytes; /* valid UTF-8, not terminated; also an undefined value's name */
        const lks_jinja_value *items;
        lks_jinja_value *remaining; /* a generator's, as a list */
        lks_jinja_dict *dict;       /* also a namespace */
        struct lks_jinja_loop *loop;
        const struct lks_jinja_node *macro;
        const struct lks_jinja_builtin *function;
    };
    union {
        struct lks_jinja_room
            *room;          /* space around a string or list to concatenate into, or NULL */
        int64_t step;       /* a range's */
        const char *reason; /* why a value is undefined, to follow its name; or NULL */
        struct lks_jinja_scope *closure; /* a macro's */
        const lks_jinja_value *receiver; /* a function's, if it is a method */
    };
};

/* Keeps the order of insertion. A zeroed dict is empty. */
struct lks_jinja_dict {
    lks_jinja_value *pairs; /* [count][2]: key and value */
    size_t count, capacity;
    uint32_t *slots; /* [2 * capacity], a hash table of 1 + the pair's index; NULL when small */
};

/* A list under construction. A zeroed one is empty. */
typedef struct {
    lks_jinja_value *items;
    size_t count, capacity;
} lks_jinja_builder;

static inline lks_jinja_value lks_jinja_none(void) {
    return (lks_jinja_value){.kind = LKS_JINJA_NONE};
}

static inline lks_jinja_value lks_jinja_boolean(bool truth) {
    return (lks_jinja_value){.kind = LKS_JINJA_BOOLEAN, .integer = truth};
}

static inline lks_jinja_value lks_jinja_integer(int64_t integer) {
    return (lks_jinja_value){.kind = LKS_JINJA_INTEGER, .integer = integer};
}

static inline lks_jinja_value lks_jinja_float(double real) {
    return (lks_jinja_value){.kind = LKS_JINJA_FLOAT, .real = real};
}

static inline bool lks_jinja_is_whole(lks_jinja_value value) {
    return value.kind == LKS_JINJA_INTEGER || value.kind == LKS_JINJA_BOOLEAN;
}

static inline bool lks_jinja_is_number(lks_jinja_value value) {
    return lks_jinja_is_whole(value) || value.kind == LKS_JINJA_FLOAT;
}

/* Whether lks_jinja_at applies. */
static inline bool lks_jinja_has_items(lks_jinja_value value) {
    return value.kind >= LKS_JINJA_LIST && value.kind <= LKS_JINJA_RANGE;
}

static inline lks_jinja_value lks_jinja_at(lks_jinja_value items, size_t index) {
    if (items.kind == LKS_JINJA_RANGE) {
        return lks_jinja_integer(items.integer + (int64_t)index * items.step);
    }
    return items.items[index];
}

/* The result of looking for `key` in vain. */
lks_jinja_value lks_jinja_undefined(lks_jinja_value key);

/* Python's name for the type. */
const char *lks_jinja_type_name(lks_jinja_value value);

/* Fails with "cannot <action> <type>", or by naming the value if it is undefined. */
_Noreturn void lks_jinja_refuse(lks_jinja_state *state, const char *action, lks_jinja_value value);

/* These fail on a value of another type. */
int64_t lks_jinja_need_integer(lks_jinja_state *state, lks_jinja_value value);
double lks_jinja_need_number(lks_jinja_state *state, lks_jinja_value value);
lks_jinja_value lks_jinja_need_string(lks_jinja_state *state, lks_jinja_value value);

bool lks_jinja_truth(lks_jinja_value value);
size_t lks_jinja_length(lks_jinja_state *state, lks_jinja_value value);
bool lks_jinja_equal(lks_jinja_state *state, lks_jinja_value left, lks_jinja_value right);

/* Negative, zero or positive. Fails on values that have no order. */
int lks_jinja_order(lks_jinja_state *state, lks_jinja_value left, lks_jinja_value right);

/* What a loop over `value` sees, as a value for lks_jinja_at. */
lks_jinja_value lks_jinja_iterate(lks_jinja_state *state, lks_jinja_value value);

void lks_jinja_push(lks_jinja_state *state, lks_jinja_builder *builder, lks_jinja_value item);

/* `kind` is a list or a tuple. */
lks_jinja_value lks_jinja_finish(lks_jinja_builder builder, lks_jinja_kind kind);

/* A generator of the items of a list, tuple or view. */
lks_jinja_value lks_jinja_generator(lks_jinja_state *state, lks_jinja_value items);

/* Joins two strings, lists or tuples. Growing one at either end, over and over, is linear. */
lks_jinja_value lks_jinja_concatenate(lks_jinja_state *state, lks_jinja_value left,
                                      lks_jinja_value right);

lks_jinja_value lks_jinja_new_dict(lks_jinja_state *state);

/* The value under `key`, or NULL. */
lks_jinja_value *lks_jinja_find(lks_jinja_state *state, const lks_jinja_dict *dict,
                                lks_jinja_value key);
void lks_jinja_put(lks_jinja_state *state, lks_jinja_dict *dict, lks_jinja_value key,
                   lks_jinja_value value);

typedef enum {
    LKS_JINJA_KEYS,
    LKS_JINJA_VALUES,
    LKS_JINJA_PAIRS,
} lks_jinja_dict_part;

lks_jinja_value lks_jinja_view(lks_jinja_state *state, const lks_jinja_dict *dict,
                               lks_jinja_dict_part part);

/* Strings are not copied. NULL gives none. */
lks_jinja_value lks_jinja_from_json(lks_jinja_state *state, const json_t *json);
