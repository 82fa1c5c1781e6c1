/* What may follow `is`. */
#include "launcher/text/jinja/builtins.h"
#include "launcher/text/jinja/operators.h"
#include "launcher/text/jinja/print.h"
#include "launcher/text/jinja/text.h"

#define KIND(name) (1 << LKS_JINJA_##name)

/* Jinja's undefined value has a length, items and a call, all of them empty or failing. */
enum {
    NUMBERS = KIND(BOOLEAN) | KIND(INTEGER) | KIND(FLOAT),
    SEQUENCES =
        KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(RANGE) | KIND(DICT),
    ITERABLES = SEQUENCES | KIND(VIEW) | KIND(GENERATOR) | KIND(LOOP),
    CALLABLES = KIND(UNDEFINED) | KIND(LOOP) | KIND(MACRO) | KIND(FUNCTION),
};

static lks_jinja_value has_kind(lks_jinja_state *state, const lks_jinja_call *call) {
    (void)state;
    return lks_jinja_boolean(call->variant & (1 << call->self.kind));
}

static lks_jinja_value is_boolean_constant(lks_jinja_state *state, const lks_jinja_call *call) {
    (void)state;
    return lks_jinja_boolean(call->self.kind == LKS_JINJA_BOOLEAN &&
                             call->self.integer == call->variant);
}

static lks_jinja_value is_escaped(lks_jinja_state *state, const lks_jinja_call *call) {
    (void)state;
    return lks_jinja_boolean(call->self.markup);
}

static lks_jinja_value compares(lks_jinja_state *state, const lks_jinja_call *call) {
    return lks_jinja_operate(state, call->variant, call->self, call->arguments[0]);
}

static lks_jinja_value has_remainder(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value remainder = lks_jinja_operate(
        state, LKS_JINJA_MODULO, call->self, lks_jinja_argument_or(call, 0, lks_jinja_integer(2)));
    return lks_jinja_operate(state, LKS_JINJA_EQUAL, remainder, lks_jinja_integer(call->variant));
}

static lks_jinja_value has_case(lks_jinja_state *state, const lks_jinja_call *call) {
    return lks_jinja_boolean(
        lks_jinja_has_case(state, lks_jinja_to_string(state, call->self), call->variant));
}

static lks_jinja_value is_same(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value self = call->self, other = call->arguments[0];
    if (self.kind != other.kind || self.kind == LKS_JINJA_UNDEFINED) {
        return lks_jinja_boolean(false);
    }
    if (self.kind <= LKS_JINJA_STRING) {
        return lks_jinja_boolean(lks_jinja_equal(state, self, other));
    }
    return lks_jinja_boolean(self.bytes == other.bytes && self.length == other.length);
}

static lks_jinja_value names_filter(lks_jinja_state *state, const lks_jinja_call *call) {
    return lks_jinja_boolean(lks_jinja_find_filter(lks_jinja_need_string(state, call->self)));
}

static lks_jinja_value names_test(lks_jinja_state *state, const lks_jinja_call *call) {
    return lks_jinja_boolean(lks_jinja_find_test(lks_jinja_need_string(state, call->self)));
}

#define COMPARISON(name, operation)                                                                \
    { name, compares, {"other"}, .required = 1, .variant = (operation) }

static const lks_jinja_builtin tests[] = {
    {"boolean", has_kind, .variant = KIND(BOOLEAN)},
    {"callable", has_kind, .variant = CALLABLES},
    {"defined", has_kind, .variant = ~KIND(UNDEFINED)},
    {"divisibleby", has_remainder, {"num"}, .required = 1},
    {"escaped", .run = is_escaped},
    {"even", has_remainder, .variant = 0},
    {"false", is_boolean_constant, .variant = false},
    {"filter", .run = names_filter},
    {"float", has_kind, .variant = KIND(FLOAT)},
    {"integer", has_kind, .variant = KIND(INTEGER)},
    {"iterable", has_kind, .variant = ITERABLES},
    {"lower", has_case, .variant = LKS_JINJA_LOWER},
    {"mapping", has_kind, .variant = KIND(DICT)},
    {"none", has_kind, .variant = KIND(NONE)},
    {"number", has_kind, .variant = NUMBERS},
    {"odd", has_remainder, .variant = 1},
    {"sameas", is_same, {"other"}, .required = 1},
    {"sequence", has_kind, .variant = SEQUENCES},
    {"string", has_kind, .variant = KIND(STRING)},
    {"test", .run = names_test},
    {"true", is_boolean_constant, .variant = true},
    {"undefined", has_kind, .variant = KIND(UNDEFINED)},
    {"upper", has_case, .variant = LKS_JINJA_UPPER},
    COMPARISON("==", LKS_JINJA_EQUAL),
    COMPARISON("eq", LKS_JINJA_EQUAL),
    COMPARISON("equalto", LKS_JINJA_EQUAL),
    COMPARISON("!=", LKS_JINJA_NOT_EQUAL),
    COMPARISON("ne", LKS_JINJA_NOT_EQUAL),
    COMPARISON("<", LKS_JINJA_LESS),
    COMPARISON("lt", LKS_JINJA_LESS),
    COMPARISON("lessthan", LKS_JINJA_LESS),
    COMPARISON("<=", LKS_JINJA_LESS_EQUAL),
    COMPARISON("le", LKS_JINJA_LESS_EQUAL),
    COMPARISON(">", LKS_JINJA_GREATER),
    COMPARISON("gt", LKS_JINJA_GREATER),
    COMPARISON("greaterthan", LKS_JINJA_GREATER),
    COMPARISON(">=", LKS_JINJA_GREATER_EQUAL),
    COMPARISON("ge", LKS_JINJA_GREATER_EQUAL),
    COMPARISON("in", LKS_JINJA_IN),
    {0},
};

const lks_jinja_builtin *lks_jinja_find_test(lks_jinja_value name) {
    return lks_jinja_find_builtin(tests, name);
}
