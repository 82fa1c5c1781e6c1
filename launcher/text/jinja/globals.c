/* The functions that every template can call. */
#include "base/log.h"
#include "launcher/text/jinja/builtins.h"
#include "launcher/text/jinja/operators.h"
#include "launcher/text/jinja/print.h"
#include "launcher/text/jinja/text.h"

enum {
    MAX_RANGE_ITEMS = 100000, /* as in Jinja's sandbox */
    MAX_TIME_BYTES = 1024,
};

static lks_jinja_value range(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value first = call->given[1] ? call->arguments[0] : lks_jinja_integer(0);
    lks_jinja_value end = call->arguments[call->given[1]];
    int64_t step = lks_jinja_integer_or(state, call, 2, 1);
    if (step == 0) {
        lks_jinja_fail(state, "the step of a range cannot be zero");
    }
    int64_t span =
        lks_jinja_need_integer(state, lks_jinja_operate(state, LKS_JINJA_SUBTRACT, end, first));
    uint64_t count = 0;
    if (span != 0 && (span < 0) == (step < 0)) {
        count = (uint64_t)((span < 0 ? span + 1 : span - 1) / step) + 1;
    }
    if (count > MAX_RANGE_ITEMS) {
        lks_jinja_fail(state, "a range is longer than the limit of %s items",
                       lks_count(MAX_RANGE_ITEMS).text);
    }
    return (lks_jinja_value){
        .kind = LKS_JINJA_RANGE, .integer = first.integer, .step = step, .length = count};
}

static void put_pairs(lks_jinja_state *state, lks_jinja_dict *dict, lks_jinja_value pairs) {
    for (size_t i = 0; i < pairs.length; i++) {
        lks_jinja_value pair = lks_jinja_iterate(state, lks_jinja_at(pairs, i));
        if (pair.length != 2) {
            lks_jinja_fail(state, "a dict is made of pairs, not of %zu values", pair.length);
        }
        lks_jinja_put(state, dict, lks_jinja_at(pair, 0), lks_jinja_at(pair, 1));
    }
}

static lks_jinja_value dict_or_namespace(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value result = lks_jinja_new_dict(state);
    for (size_t i = 0; i < call->rest.length; i++) {
        lks_jinja_value source = call->rest.items[i];
        put_pairs(state, result.dict,
                  source.kind == LKS_JINJA_DICT
                      ? lks_jinja_view(state, source.dict, LKS_JINJA_PAIRS)
                      : lks_jinja_iterate(state, source));
    }
    put_pairs(state, result.dict, lks_jinja_view(state, call->keywords, LKS_JINJA_PAIRS));
    result.kind = call->variant;
    return result;
}

/* `self` is a dict of the separator and whether this is a later call than the first. */
static lks_jinja_value next_separator(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value *used = lks_jinja_find(state, call->self.dict, lks_jinja_literal("used"));
    lks_jinja_value separator = used->integer
                                    ? lks_jinja_item(state, call->self, lks_jinja_literal("sep"))
                                    : lks_jinja_literal("");
    *used = lks_jinja_boolean(true);
    return separator;
}

static lks_jinja_value joiner(lks_jinja_state *state, const lks_jinja_call *call) {
    static const lks_jinja_builtin next = {.name = "joiner", .run = next_separator};
    lks_jinja_value fields = lks_jinja_new_dict(state);
    lks_jinja_put(state, fields.dict, lks_jinja_literal("sep"),
                  lks_jinja_argument_or(call, 0, lks_jinja_literal(", ")));
    lks_jinja_put(state, fields.dict, lks_jinja_literal("used"), lks_jinja_boolean(false));
    return lks_jinja_bound(state, &next, fields);
}

static lks_jinja_value raise_exception(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value message = lks_jinja_to_string(state, call->arguments[0]);
    lks_jinja_fail(state, "%.*s", LKS_JINJA_QUOTE(message));
}

static lks_jinja_value strftime_now(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value format = lks_jinja_need_string(state, call->arguments[0]);
    /* Python has microseconds and no zone here. */
    format =
        lks_jinja_replace(state, format, lks_jinja_literal("%f"), lks_jinja_literal("000000"), -1);
    format = lks_jinja_replace(state, format, lks_jinja_literal("%z"), lks_jinja_literal(""), -1);
    format = lks_jinja_replace(state, format, lks_jinja_literal("%Z"), lks_jinja_literal(""), -1);
    char *terminated = LKS_JINJA_NEW(state, char, format.length + 2);
    terminated[0] = ' '; /* tells an empty result from one that is too long */
    memcpy(terminated + 1, format.bytes, format.length);
    char *text = LKS_JINJA_NEW(state, char, MAX_TIME_BYTES);
    struct tm local;
    if (!localtime_r(&state->now, &local) || !strftime(text, MAX_TIME_BYTES, terminated, &local)) {
        lks_jinja_fail(state, "strftime_now gives more than the limit of %d bytes", MAX_TIME_BYTES);
    }
    return lks_jinja_literal(text + 1);
}

const lks_jinja_builtin *lks_jinja_find_global(lks_jinja_value name) {
    static const lks_jinja_builtin globals[] = {
        {"dict", dict_or_namespace, .variant = LKS_JINJA_DICT, .variadic = true},
        {"joiner", joiner, .parameters = {"sep"}},
        {"namespace", dict_or_namespace, .variant = LKS_JINJA_NAMESPACE, .variadic = true},
        {"raise_exception", raise_exception, {"message"}, .required = 1},
        {"range", range, {"start", "stop", "step"}, .required = 1},
        {"strftime_now", strftime_now, {"format"}, .required = 1},
        {0},
    };
    return lks_jinja_find_builtin(globals, name);
}
