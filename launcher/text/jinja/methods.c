/* The methods of dicts, lists and tuples. */
#include "launcher/text/jinja/builtins.h"

static lks_jinja_value get(lks_jinja_state *state, const lks_jinja_call *call) {
    const lks_jinja_value *found = lks_jinja_find(state, call->self.dict, call->arguments[0]);
    return found ? *found : lks_jinja_argument_or(call, 1, lks_jinja_none());
}

static lks_jinja_value view(lks_jinja_state *state, const lks_jinja_call *call) {
    return lks_jinja_view(state, call->self.dict, call->variant);
}

/* Nothing can change a dict or a list, so it serves as its own copy. */
static lks_jinja_value copy(lks_jinja_state *state, const lks_jinja_call *call) {
    (void)state;
    return call->self;
}

static lks_jinja_value count(lks_jinja_state *state, const lks_jinja_call *call) {
    int64_t found = 0;
    for (size_t i = 0; i < call->self.length; i++) {
        found += lks_jinja_equal(state, lks_jinja_at(call->self, i), call->arguments[0]);
    }
    return lks_jinja_integer(found);
}

static lks_jinja_value index_of(lks_jinja_state *state, const lks_jinja_call *call) {
    for (size_t i = 0; i < call->self.length; i++) {
        if (lks_jinja_equal(state, lks_jinja_at(call->self, i), call->arguments[0])) {
            return lks_jinja_integer(i);
        }
    }
    lks_jinja_fail(state, "'index' did not find the value");
}

static const lks_jinja_builtin dict_methods[] = {
    {"copy", .run = copy},
    {"get", get, {"key", "default"}, .required = 1},
    {"items", view, .variant = LKS_JINJA_PAIRS},
    {"keys", view, .variant = LKS_JINJA_KEYS},
    {"values", view, .variant = LKS_JINJA_VALUES},
    {.name = "clear"},
    {.name = "pop"},
    {.name = "popitem"},
    {.name = "setdefault"},
    {.name = "update"},
    {0},
};

static const lks_jinja_builtin list_methods[] = {
    {"copy", .run = copy},
    {"count", count, {"value"}, .required = 1},
    {"index", index_of, {"value"}, .required = 1},
    {.name = "append"},
    {.name = "clear"},
    {.name = "extend"},
    {.name = "insert"},
    {.name = "pop"},
    {.name = "remove"},
    {.name = "reverse"},
    {.name = "sort"},
    {0},
};

const lks_jinja_builtin *lks_jinja_find_method(lks_jinja_kind kind, lks_jinja_value name) {
    switch (kind) {
    case LKS_JINJA_STRING:
        return lks_jinja_find_string_method(name);
    case LKS_JINJA_DICT:
        return lks_jinja_find_builtin(dict_methods, name);
    case LKS_JINJA_LIST:
    case LKS_JINJA_TUPLE:
        return lks_jinja_find_builtin(list_methods, name);
    default:
        return NULL;
    }
}
