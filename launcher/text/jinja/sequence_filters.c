/* The filters that go through the items of a value. */
#include "launcher/text/jinja/builtins.h"
#include "launcher/text/jinja/operators.h"
#include "launcher/text/jinja/print.h"
#include "launcher/text/jinja/text.h"

/* The variants of select. */
enum {
    REJECTS = 1,
    BY_ATTRIBUTE = 2,
};

/* One step of a path: digits are an index. */
static lks_jinja_value path_key(lks_jinja_value part) {
    int64_t index = 0;
    for (size_t i = 0; i < part.length; i++) {
        if (part.bytes[i] < '0' || part.bytes[i] > '9' || index > INT32_MAX) {
            return part;
        }
        index = 10 * index + part.bytes[i] - '0';
    }
    return part.length ? lks_jinja_integer(index) : part;
}

/* Follows an `attribute` argument such as "function.name". Without a path, gives `item`. A
 * `fallback` other than none stands in for whatever is undefined on the way. */
static lks_jinja_value follow(lks_jinja_state *state, lks_jinja_value item, lks_jinja_value path,
                              lks_jinja_value fallback) {
    if (path.kind != LKS_JINJA_STRING) {
        return lks_jinja_is_whole(path) ? lks_jinja_item(state, item, path) : item;
    }
    for (size_t first = 0; first <= path.length;) {
        int64_t dot = lks_jinja_search(state, path, lks_jinja_literal("."), first);
        size_t end = dot < 0 ? path.length : (size_t)dot;
        item = lks_jinja_item(state, item, path_key(lks_jinja_substring(path, first, end)));
        if (item.kind == LKS_JINJA_UNDEFINED && fallback.kind != LKS_JINJA_NONE) {
            item = fallback;
        }
        first = end + 1;
    }
    return item;
}

/* A list of what `path` leads to in each of `items`. */
static lks_jinja_value pluck(lks_jinja_state *state, lks_jinja_value items, lks_jinja_value path,
                             bool fold_case) {
    lks_jinja_builder keys = {0};
    for (size_t i = 0; i < items.length; i++) {
        lks_jinja_value key = follow(state, lks_jinja_at(items, i), path, lks_jinja_none());
        lks_jinja_push(state, &keys,
                       fold_case && key.kind == LKS_JINJA_STRING
                           ? lks_jinja_change_case(state, key, LKS_JINJA_LOWER)
                           : key);
    }
    return lks_jinja_finish(keys, LKS_JINJA_LIST);
}

static lks_jinja_value length(lks_jinja_state *state, const lks_jinja_call *call) {
    return lks_jinja_integer(lks_jinja_length(state, call->self));
}

static lks_jinja_value to_list(lks_jinja_state *state, const lks_jinja_call *call) {
    return call->self.kind == LKS_JINJA_LIST
               ? call->self
               : pluck(state, lks_jinja_iterate(state, call->self), lks_jinja_none(), false);
}

static lks_jinja_value first_or_last(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value self = call->self;
    if (self.kind == LKS_JINJA_STRING) {
        return lks_jinja_item(state, self, lks_jinja_integer(call->variant));
    }
    if (self.kind == LKS_JINJA_GENERATOR && call->variant < 0) {
        lks_jinja_refuse(state, "take the last item of", self);
    }
    lks_jinja_value items = lks_jinja_iterate(state, self);
    if (items.length == 0) {
        return lks_jinja_undefined(lks_jinja_none());
    }
    if (self.kind == LKS_JINJA_GENERATOR) {
        *self.remaining = (lks_jinja_value){
            .kind = LKS_JINJA_LIST, .items = items.items + 1, .length = items.length - 1};
    }
    return lks_jinja_at(items, call->variant < 0 ? items.length - 1 : 0);
}

static lks_jinja_value reverse(lks_jinja_state *state, const lks_jinja_call *call) {
    bool is_string = call->self.kind == LKS_JINJA_STRING;
    lks_jinja_value reversed =
        lks_jinja_slice(state, is_string ? call->self : lks_jinja_iterate(state, call->self),
                        lks_jinja_none(), lks_jinja_none(), lks_jinja_integer(-1));
    if (is_string || call->self.kind == LKS_JINJA_GENERATOR) {
        return reversed;
    }
    return lks_jinja_generator(state, reversed);
}

static lks_jinja_value join(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value items =
        pluck(state, lks_jinja_iterate(state, call->self), call->arguments[1], false);
    return lks_jinja_join(state, items, call->arguments[0]);
}

static lks_jinja_value dict_pairs(lks_jinja_state *state, lks_jinja_value dict) {
    if (dict.kind != LKS_JINJA_DICT) {
        lks_jinja_refuse(state, "take key and value pairs from", dict);
    }
    return lks_jinja_view(state, dict.dict, LKS_JINJA_PAIRS);
}

static lks_jinja_value pairs(lks_jinja_state *state, const lks_jinja_call *call) {
    return lks_jinja_generator(state, call->self.kind == LKS_JINJA_UNDEFINED
                                          ? lks_jinja_iterate(state, call->self)
                                          : dict_pairs(state, call->self));
}

static lks_jinja_value sort_dict(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value items = dict_pairs(state, call->self);
    lks_jinja_value keys =
        pluck(state, items, lks_jinja_integer(lks_jinja_is(call->arguments[1], "value")),
              !lks_jinja_truth(call->arguments[0]));
    return lks_jinja_sort(state, items, keys, lks_jinja_truth(call->arguments[2]));
}

/* The attribute may be several, with commas. Stable sorts from the last to the first order by all.
 */
static lks_jinja_value sort(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value items = lks_jinja_iterate(state, call->self);
    lks_jinja_value paths = call->arguments[2];
    for (;;) {
        int64_t comma =
            paths.kind == LKS_JINJA_STRING
                ? lks_jinja_search_back(state, paths, lks_jinja_literal(","), paths.length)
                : -1;
        lks_jinja_value path =
            comma < 0 ? paths : lks_jinja_substring(paths, comma + 1, paths.length);
        items = lks_jinja_sort(state, items,
                               pluck(state, items, path, !lks_jinja_truth(call->arguments[1])),
                               lks_jinja_truth(call->arguments[0]));
        if (comma < 0) {
            return items;
        }
        paths = lks_jinja_substring(paths, 0, comma);
    }
}

static lks_jinja_value unique(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value items = lks_jinja_iterate(state, call->self);
    lks_jinja_value keys =
        pluck(state, items, call->arguments[1], !lks_jinja_truth(call->arguments[0]));
    lks_jinja_dict firsts = {0};
    for (size_t i = 0; i < items.length; i++) {
        if (!lks_jinja_find(state, &firsts, lks_jinja_at(keys, i))) {
            lks_jinja_put(state, &firsts, lks_jinja_at(keys, i), lks_jinja_at(items, i));
        }
    }
    return lks_jinja_generator(state, lks_jinja_view(state, &firsts, LKS_JINJA_VALUES));
}

static lks_jinja_value extreme(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value items = lks_jinja_iterate(state, call->self);
    lks_jinja_value keys =
        pluck(state, items, call->arguments[1], !lks_jinja_truth(call->arguments[0]));
    size_t best = 0;
    for (size_t i = 1; i < items.length; i++) {
        if (lks_jinja_operate(state, call->variant, lks_jinja_at(keys, i), lks_jinja_at(keys, best))
                .integer) {
            best = i;
        }
    }
    return items.length ? lks_jinja_at(items, best) : lks_jinja_undefined(lks_jinja_none());
}

static lks_jinja_value sum(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value terms =
        pluck(state, lks_jinja_iterate(state, call->self), call->arguments[0], false);
    lks_jinja_value total = lks_jinja_argument_or(call, 1, lks_jinja_integer(0));
    for (size_t i = 0; i < terms.length; i++) {
        total = lks_jinja_operate(state, LKS_JINJA_ADD, total, lks_jinja_at(terms, i));
    }
    return total;
}

static lks_jinja_value batch(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value items = lks_jinja_iterate(state, call->self);
    int64_t size = lks_jinja_need_integer(state, call->arguments[0]);
    if (size < 1) {
        lks_jinja_fail(state, "'batch' needs a positive size");
    }
    lks_jinja_builder batches = {0};
    for (size_t i = 0; i < items.length;) {
        lks_jinja_builder row = {0};
        while (row.count < (size_t)size && (i < items.length || lks_jinja_has_argument(call, 1))) {
            lks_jinja_push(state, &row,
                           i < items.length ? lks_jinja_at(items, i++) : call->arguments[1]);
        }
        lks_jinja_push(state, &batches, lks_jinja_finish(row, LKS_JINJA_LIST));
    }
    return lks_jinja_generator(state, lks_jinja_finish(batches, LKS_JINJA_LIST));
}

/* Jinja's map and select take anything false, none included, as empty. */
static lks_jinja_value items_if_any(lks_jinja_state *state, lks_jinja_value value) {
    return lks_jinja_truth(value) ? lks_jinja_iterate(state, value)
                                  : (lks_jinja_value){.kind = LKS_JINJA_LIST};
}

/* Applies the filter or test that the argument at `position` names, with those after it. */
static lks_jinja_value apply_named(lks_jinja_state *state, const lks_jinja_call *call,
                                   size_t position, bool is_test, lks_jinja_value item) {
    lks_jinja_value name = lks_jinja_need_string(
        state, lks_jinja_item(state, call->rest, lks_jinja_integer(position)));
    const lks_jinja_builtin *builtin =
        is_test ? lks_jinja_find_test(name) : lks_jinja_find_filter(name);
    if (!builtin) {
        lks_jinja_refuse_builtin(state, is_test ? "test" : "filter", name);
    }
    lks_jinja_spend(state, 8); /* for the search of the table */
    lks_jinja_arguments arguments = {
        .positional = lks_jinja_slice(state, call->rest, lks_jinja_integer(position + 1),
                                      lks_jinja_none(), lks_jinja_none()),
        .keywords = *call->keywords,
    };
    return lks_jinja_invoke(state, builtin, item, &arguments);
}

static lks_jinja_value map(lks_jinja_state *state, const lks_jinja_call *call) {
    const lks_jinja_value *path =
        lks_jinja_find(state, call->keywords, lks_jinja_literal("attribute"));
    const lks_jinja_value *fallback =
        lks_jinja_find(state, call->keywords, lks_jinja_literal("default"));
    lks_jinja_value items = items_if_any(state, call->self);
    lks_jinja_builder results = {0};
    for (size_t i = 0; i < items.length; i++) {
        lks_jinja_value item = lks_jinja_at(items, i);
        lks_jinja_push(state, &results,
                       path && call->rest.length == 0
                           ? follow(state, item, *path, fallback ? *fallback : lks_jinja_none())
                           : apply_named(state, call, 0, false, item));
    }
    return lks_jinja_generator(state, lks_jinja_finish(results, LKS_JINJA_LIST));
}

static lks_jinja_value select_items(lks_jinja_state *state, const lks_jinja_call *call) {
    size_t test_position = (call->variant & BY_ATTRIBUTE) != 0;
    if (call->rest.length < test_position) {
        lks_jinja_fail(state, "'selectattr' and 'rejectattr' need an attribute");
    }
    lks_jinja_value path = test_position ? call->rest.items[0] : lks_jinja_none();
    lks_jinja_value items = items_if_any(state, call->self);
    lks_jinja_spend(state, items.length);
    lks_jinja_builder kept = {0};
    for (size_t i = 0; i < items.length; i++) {
        lks_jinja_value verdict = follow(state, lks_jinja_at(items, i), path, lks_jinja_none());
        if (call->rest.length > test_position) {
            verdict = apply_named(state, call, test_position, true, verdict);
        }
        if (lks_jinja_truth(verdict) != (call->variant & REJECTS)) {
            lks_jinja_push(state, &kept, lks_jinja_at(items, i));
        }
    }
    return lks_jinja_generator(state, lks_jinja_finish(kept, LKS_JINJA_LIST));
}

static const lks_jinja_builtin filters[] = {
    {"batch", batch, {"linecount", "fill_with"}, .required = 1},
    {"count", .run = length},
    {"dictsort", sort_dict, .parameters = {"case_sensitive", "by", "reverse"}},
    {"first", first_or_last, .variant = 0},
    {"items", .run = pairs},
    {"join", join, .parameters = {"d", "attribute"}},
    {"last", first_or_last, .variant = -1},
    {"length", .run = length},
    {"list", .run = to_list},
    {"map", map, .variadic = true},
    {"max", extreme, {"case_sensitive", "attribute"}, .variant = LKS_JINJA_GREATER},
    {"min", extreme, {"case_sensitive", "attribute"}, .variant = LKS_JINJA_LESS},
    {"reject", select_items, .variant = REJECTS, .variadic = true},
    {"rejectattr", select_items, .variant = REJECTS | BY_ATTRIBUTE, .variadic = true},
    {"reverse", .run = reverse},
    {"select", select_items, .variadic = true},
    {"selectattr", select_items, .variant = BY_ATTRIBUTE, .variadic = true},
    {"sort", sort, .parameters = {"reverse", "case_sensitive", "attribute"}},
    {"sum", sum, .parameters = {"attribute", "start"}},
    {"unique", unique, .parameters = {"case_sensitive", "attribute"}},
    {0},
};

const lks_jinja_builtin *lks_jinja_find_sequence_filter(lks_jinja_value name) {
    return lks_jinja_find_builtin(filters, name);
}
