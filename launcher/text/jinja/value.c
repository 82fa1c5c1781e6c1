#include "launcher/text/jinja/value.h"

#include <string.h>

#include "base/numbers.h"
#include "launcher/text/jinja/text.h"

lks_jinja_value lks_jinja_undefined(lks_jinja_value key) {
    lks_jinja_value name = key.kind == LKS_JINJA_STRING ? key : lks_jinja_literal("[item]");
    return (lks_jinja_value){
        .kind = LKS_JINJA_UNDEFINED, .bytes = name.bytes, .length = name.length};
}

const char *lks_jinja_type_name(lks_jinja_value value) {
    static const char *const names[] = {
        [LKS_JINJA_UNDEFINED] = "undefined", [LKS_JINJA_NONE] = "None",
        [LKS_JINJA_BOOLEAN] = "bool",        [LKS_JINJA_INTEGER] = "int",
        [LKS_JINJA_FLOAT] = "float",         [LKS_JINJA_STRING] = "str",
        [LKS_JINJA_LIST] = "list",           [LKS_JINJA_TUPLE] = "tuple",
        [LKS_JINJA_VIEW] = "dict view",      [LKS_JINJA_RANGE] = "range",
        [LKS_JINJA_GENERATOR] = "generator", [LKS_JINJA_DICT] = "dict",
        [LKS_JINJA_NAMESPACE] = "namespace", [LKS_JINJA_LOOP] = "loop",
        [LKS_JINJA_MACRO] = "macro",         [LKS_JINJA_FUNCTION] = "function",
    };
    return names[value.kind];
}

void lks_jinja_refuse(lks_jinja_state *state, const char *action, lks_jinja_value value) {
    if (value.kind != LKS_JINJA_UNDEFINED) {
        lks_jinja_fail(state, "cannot %s a value of type %s", action, lks_jinja_type_name(value));
    }
    if (value.length == 0) {
        lks_jinja_fail(state, "cannot %s a missing value", action);
    }
    lks_jinja_fail(state, "'%.*s' %s", LKS_JINJA_QUOTE(value),
                   value.reason ? value.reason : "is undefined");
}

int64_t lks_jinja_need_integer(lks_jinja_state *state, lks_jinja_value value) {
    if (!lks_jinja_is_whole(value)) {
        lks_jinja_refuse(state, "take an integer from", value);
    }
    return value.integer;
}

double lks_jinja_need_number(lks_jinja_state *state, lks_jinja_value value) {
    if (!lks_jinja_is_number(value)) {
        lks_jinja_refuse(state, "take a number from", value);
    }
    return value.kind == LKS_JINJA_FLOAT ? value.real : (double)value.integer;
}

lks_jinja_value lks_jinja_need_string(lks_jinja_state *state, lks_jinja_value value) {
    if (value.kind != LKS_JINJA_STRING) {
        lks_jinja_refuse(state, "take a string from", value);
    }
    return value;
}

bool lks_jinja_truth(lks_jinja_value value) {
    switch (value.kind) {
    case LKS_JINJA_UNDEFINED:
    case LKS_JINJA_NONE:
        return false;
    case LKS_JINJA_BOOLEAN:
    case LKS_JINJA_INTEGER:
        return value.integer != 0;
    case LKS_JINJA_FLOAT:
        return value.real != 0;
    case LKS_JINJA_STRING:
        return value.length != 0;
    case LKS_JINJA_DICT:
        return value.dict->count != 0;
    default:
        return !lks_jinja_has_items(value) || value.length != 0;
    }
}

size_t lks_jinja_length(lks_jinja_state *state, lks_jinja_value value) {
    switch (value.kind) {
    case LKS_JINJA_UNDEFINED:
        return 0;
    case LKS_JINJA_STRING:
        return value.characters;
    case LKS_JINJA_DICT:
        return value.dict->count;
    default:
        if (!lks_jinja_has_items(value)) {
            lks_jinja_refuse(state, "take the length of", value);
        }
        return value.length;
    }
}

/* The index of the first items that differ, or the shorter length. */
static size_t first_difference(lks_jinja_state *state, lks_jinja_value left,
                               lks_jinja_value right) {
    size_t i = 0;
    while (i < left.length && i < right.length &&
           lks_jinja_equal(state, lks_jinja_at(left, i), lks_jinja_at(right, i))) {
        i++;
    }
    return i;
}

static bool equal_dicts(lks_jinja_state *state, const lks_jinja_dict *left,
                        const lks_jinja_dict *right) {
    bool equal = left->count == right->count;
    for (size_t i = 0; equal && i < left->count; i++) {
        const lks_jinja_value *other = lks_jinja_find(state, right, left->pairs[2 * i]);
        equal = other && lks_jinja_equal(state, left->pairs[2 * i + 1], *other);
    }
    return equal;
}

static bool equal_of_one_kind(lks_jinja_state *state, lks_jinja_value left, lks_jinja_value right) {
    if (left.kind == LKS_JINJA_STRING) {
        lks_jinja_spend_bytes(state, left.length == right.length ? left.length : 0);
        return lks_jinja_same_text(left, right);
    }
    if (lks_jinja_has_items(left)) {
        return left.length == right.length && first_difference(state, left, right) == left.length;
    }
    if (left.kind == LKS_JINJA_DICT) {
        return left.dict == right.dict || equal_dicts(state, left.dict, right.dict);
    }
    return left.kind == LKS_JINJA_UNDEFINED || left.kind == LKS_JINJA_NONE ||
           left.bytes == right.bytes;
}

bool lks_jinja_equal(lks_jinja_state *state, lks_jinja_value left, lks_jinja_value right) {
    lks_jinja_enter(state);
    bool equal = false;
    if (lks_jinja_is_whole(left) && lks_jinja_is_whole(right)) {
        equal = left.integer == right.integer;
    } else if (lks_jinja_is_number(left) && lks_jinja_is_number(right)) {
        equal = lks_jinja_need_number(state, left) == lks_jinja_need_number(state, right);
    } else if (left.kind == right.kind) {
        equal = equal_of_one_kind(state, left, right);
    }
    lks_jinja_leave(state);
    return equal;
}

#define ORDER(left, right) (((left) > (right)) - ((left) < (right)))

int lks_jinja_order(lks_jinja_state *state, lks_jinja_value left, lks_jinja_value right) {
    if (lks_jinja_is_whole(left) && lks_jinja_is_whole(right)) {
        return ORDER(left.integer, right.integer);
    }
    if (lks_jinja_is_number(left) && lks_jinja_is_number(right)) {
        return ORDER(lks_jinja_need_number(state, left), lks_jinja_need_number(state, right));
    }
    size_t common = lks_min(left.length, right.length);
    if (left.kind == LKS_JINJA_STRING && right.kind == LKS_JINJA_STRING) {
        lks_jinja_spend_bytes(state, common);
        int order = memcmp(left.bytes, right.bytes, common);
        return order ? order : ORDER(left.length, right.length);
    }
    if (left.kind == right.kind && (left.kind == LKS_JINJA_LIST || left.kind == LKS_JINJA_TUPLE)) {
        size_t i = first_difference(state, left, right);
        return i < common ? lks_jinja_order(state, left.items[i], right.items[i])
                          : ORDER(left.length, right.length);
    }
    if (left.kind == LKS_JINJA_UNDEFINED || right.kind == LKS_JINJA_UNDEFINED) {
        lks_jinja_refuse(state, "order", left.kind == LKS_JINJA_UNDEFINED ? left : right);
    }
    lks_jinja_fail(state, "cannot order %s and %s", lks_jinja_type_name(left),
                   lks_jinja_type_name(right));
}

lks_jinja_value lks_jinja_from_json(lks_jinja_state *state, const json_t *json) {
    lks_jinja_enter(state);
    lks_jinja_value value = lks_jinja_none();
    if (json_is_string(json)) {
        lks_jinja_check_text(state, json_string_length(json));
        value = lks_jinja_string(json_string_value(json), json_string_length(json));
    } else if (json_is_integer(json)) {
        value = lks_jinja_integer(json_integer_value(json));
    } else if (json_is_real(json)) {
        value = lks_jinja_float(json_real_value(json));
    } else if (json_is_boolean(json)) {
        value = lks_jinja_boolean(json_is_true(json));
    } else if (json_is_array(json)) {
        lks_jinja_builder list = {0};
        for (size_t i = 0; i < json_array_size(json); i++) {
            lks_jinja_push(state, &list, lks_jinja_from_json(state, json_array_get(json, i)));
        }
        value = lks_jinja_finish(list, LKS_JINJA_LIST);
    } else if (json_is_object(json)) {
        value = lks_jinja_new_dict(state);
        json_t *object = (json_t *)json; /* jansson's iterators take no const, but only read */
        for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at)) {
            lks_jinja_value key =
                lks_jinja_string(json_object_iter_key(at), json_object_iter_key_len(at));
            lks_jinja_put(state, value.dict, key,
                          lks_jinja_from_json(state, json_object_iter_value(at)));
        }
    }
    lks_jinja_leave(state);
    return value;
}
