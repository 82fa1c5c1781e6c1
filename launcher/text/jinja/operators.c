#include "launcher/text/jinja/operators.h"

#include <math.h>

#include "base/numbers.h"
#include "launcher/text/jinja/print.h"
#include "launcher/text/jinja/text.h"

const char *lks_jinja_operator_symbol(lks_jinja_operator operation) {
    static const char *const symbols[] = {
        [LKS_JINJA_ADD] = "+",           [LKS_JINJA_SUBTRACT] = "-",
        [LKS_JINJA_MULTIPLY] = "*",      [LKS_JINJA_DIVIDE] = "/",
        [LKS_JINJA_FLOOR_DIVIDE] = "//", [LKS_JINJA_MODULO] = "%",
        [LKS_JINJA_POWER] = "**",        [LKS_JINJA_JOIN] = "~",
        [LKS_JINJA_EQUAL] = "==",        [LKS_JINJA_NOT_EQUAL] = "!=",
        [LKS_JINJA_LESS] = "<",          [LKS_JINJA_LESS_EQUAL] = "<=",
        [LKS_JINJA_GREATER] = ">",       [LKS_JINJA_GREATER_EQUAL] = ">=",
        [LKS_JINJA_IN] = "in",           [LKS_JINJA_NOT_IN] = "not in",
    };
    return symbols[operation];
}

static void check_overflow(lks_jinja_state *state, bool overflowed) {
    if (overflowed) {
        lks_jinja_fail(state, "integers of more than 64 bits are not supported");
    }
}

int64_t lks_jinja_truncate(lks_jinja_state *state, lks_jinja_value number) {
    if (number.kind != LKS_JINJA_FLOAT) {
        return lks_jinja_need_integer(state, number);
    }
    check_overflow(state, !(fabs(number.real) < 0x1p63));
    return (int64_t)number.real;
}

static int64_t integer_power(lks_jinja_state *state, int64_t base, int64_t exponent) {
    int64_t result = 1;
    for (; exponent; exponent /= 2) {
        check_overflow(state, exponent % 2 && __builtin_mul_overflow(result, base, &result));
        check_overflow(state, exponent > 1 && __builtin_mul_overflow(base, base, &base));
    }
    return result;
}

static int64_t integer_arithmetic(lks_jinja_state *state, lks_jinja_operator operation,
                                  int64_t left, int64_t right) {
    int64_t result = 0;
    switch (operation) {
    case LKS_JINJA_ADD:
        check_overflow(state, __builtin_add_overflow(left, right, &result));
        return result;
    case LKS_JINJA_SUBTRACT:
        check_overflow(state, __builtin_sub_overflow(left, right, &result));
        return result;
    case LKS_JINJA_MULTIPLY:
        check_overflow(state, __builtin_mul_overflow(left, right, &result));
        return result;
    case LKS_JINJA_POWER:
        return integer_power(state, left, right);
    default:
        check_overflow(state, left == INT64_MIN && right == -1);
        bool rounded_up = left % right != 0 && (left < 0) != (right < 0);
        return operation == LKS_JINJA_MODULO ? left % right + rounded_up * right
                                             : left / right - rounded_up;
    }
}

static double float_arithmetic(lks_jinja_operator operation, double left, double right) {
    switch (operation) {
    case LKS_JINJA_ADD:
        return left + right;
    case LKS_JINJA_SUBTRACT:
        return left - right;
    case LKS_JINJA_MULTIPLY:
        return left * right;
    case LKS_JINJA_DIVIDE:
        return left / right;
    case LKS_JINJA_POWER:
        return pow(left, right);
    default: {
        double rest = fmod(left, right);
        rest = rest != 0 && (rest < 0) != (right < 0) ? rest + right : copysign(rest, right);
        return operation == LKS_JINJA_MODULO ? rest : round((left - rest) / right);
    }
    }
}

static lks_jinja_value arithmetic(lks_jinja_state *state, lks_jinja_operator operation,
                                  lks_jinja_value left, lks_jinja_value right) {
    if (operation >= LKS_JINJA_DIVIDE && operation <= LKS_JINJA_MODULO && !lks_jinja_truth(right)) {
        lks_jinja_fail(state, "division by zero");
    }
    if (lks_jinja_is_whole(left) && lks_jinja_is_whole(right) && operation != LKS_JINJA_DIVIDE &&
        (operation != LKS_JINJA_POWER || right.integer >= 0)) {
        return lks_jinja_integer(integer_arithmetic(state, operation, left.integer, right.integer));
    }
    return lks_jinja_float(float_arithmetic(operation, lks_jinja_need_number(state, left),
                                            lks_jinja_need_number(state, right)));
}

static bool can_concatenate(lks_jinja_value value) {
    return value.kind == LKS_JINJA_STRING || value.kind == LKS_JINJA_LIST ||
           value.kind == LKS_JINJA_TUPLE;
}

static lks_jinja_value repeat(lks_jinja_state *state, lks_jinja_value unit, int64_t times) {
    size_t bytes = unit.length * (unit.kind == LKS_JINJA_STRING ? 1 : sizeof unit);
    times = bytes ? lks_max(times, 0) : 0;
    char *copies = lks_jinja_allocate(state, times, bytes);
    lks_jinja_value result = {.kind = unit.kind,
                              .bytes = copies,
                              .length = unit.length * times,
                              .characters = unit.characters * times};
    if (unit.kind == LKS_JINJA_STRING) {
        lks_jinja_check_text(state, result.length);
    }
    lks_jinja_spend(state, times / 4);
    for (int64_t i = 0; i < times; i++) {
        copies = mempcpy(copies, unit.bytes, bytes);
    }
    return result;
}

static lks_jinja_value calculate(lks_jinja_state *state, lks_jinja_operator operation,
                                 lks_jinja_value left, lks_jinja_value right) {
    if (lks_jinja_is_number(left) && lks_jinja_is_number(right)) {
        return arithmetic(state, operation, left, right);
    }
    if (operation == LKS_JINJA_ADD && left.kind == right.kind && can_concatenate(left)) {
        bool markup = left.markup || right.markup;
        lks_jinja_value sum =
            lks_jinja_concatenate(state, markup ? lks_jinja_escape(state, left) : left,
                                  markup ? lks_jinja_escape(state, right) : right);
        sum.markup = markup;
        return sum;
    }
    if (operation == LKS_JINJA_MULTIPLY && can_concatenate(left) && lks_jinja_is_whole(right)) {
        return repeat(state, left, right.integer);
    }
    if (operation == LKS_JINJA_MULTIPLY && lks_jinja_is_whole(left) && can_concatenate(right)) {
        return repeat(state, right, left.integer);
    }
    if (operation == LKS_JINJA_MODULO && left.kind == LKS_JINJA_STRING) {
        return lks_jinja_format_percent(state, left, right);
    }
    if (left.kind == LKS_JINJA_UNDEFINED || right.kind == LKS_JINJA_UNDEFINED) {
        lks_jinja_refuse(state, "calculate with", left.kind == LKS_JINJA_UNDEFINED ? left : right);
    }
    lks_jinja_fail(state, "cannot apply %s to %s and %s", lks_jinja_operator_symbol(operation),
                   lks_jinja_type_name(left), lks_jinja_type_name(right));
}

static bool contains(lks_jinja_state *state, lks_jinja_value whole, lks_jinja_value part) {
    if (whole.kind == LKS_JINJA_STRING) {
        return lks_jinja_search(state, whole, lks_jinja_need_string(state, part), 0) >= 0;
    }
    if (whole.kind == LKS_JINJA_DICT) {
        return lks_jinja_find(state, whole.dict, part) != NULL;
    }
    lks_jinja_value items = lks_jinja_iterate(state, whole);
    for (size_t i = 0; i < items.length; i++) {
        if (lks_jinja_equal(state, lks_jinja_at(items, i), part)) {
            return true;
        }
    }
    return false;
}

lks_jinja_value lks_jinja_operate(lks_jinja_state *state, lks_jinja_operator operation,
                                  lks_jinja_value left, lks_jinja_value right) {
    switch (operation) {
    case LKS_JINJA_JOIN: {
        lks_jinja_value joined = lks_jinja_concatenate(state, lks_jinja_to_string(state, left),
                                                       lks_jinja_to_string(state, right));
        joined.markup = false;
        return joined;
    }
    case LKS_JINJA_EQUAL:
    case LKS_JINJA_NOT_EQUAL:
        return lks_jinja_boolean(lks_jinja_equal(state, left, right) ==
                                 (operation == LKS_JINJA_EQUAL));
    case LKS_JINJA_LESS:
        return lks_jinja_boolean(lks_jinja_order(state, left, right) < 0);
    case LKS_JINJA_LESS_EQUAL:
        return lks_jinja_boolean(lks_jinja_order(state, left, right) <= 0);
    case LKS_JINJA_GREATER:
        return lks_jinja_boolean(lks_jinja_order(state, left, right) > 0);
    case LKS_JINJA_GREATER_EQUAL:
        return lks_jinja_boolean(lks_jinja_order(state, left, right) >= 0);
    case LKS_JINJA_IN:
    case LKS_JINJA_NOT_IN:
        return lks_jinja_boolean(contains(state, right, left) == (operation == LKS_JINJA_IN));
    default:
        return calculate(state, operation, left, right);
    }
}

/* A merge sort of our own, because a failing comparison could not leave qsort safely. */
lks_jinja_value lks_jinja_sort(lks_jinja_state *state, lks_jinja_value items, lks_jinja_value keys,
                               bool descending) {
    size_t count = items.length;
    size_t *order = LKS_JINJA_NEW(state, size_t, count),
           *merged = LKS_JINJA_NEW(state, size_t, count);
    for (size_t i = 0; i < count; i++) {
        order[i] = i;
    }
    for (size_t run = 1; run < count; run *= 2) {
        lks_jinja_spend(state, count);
        for (size_t first = 0; first < count; first += 2 * run) {
            size_t middle = lks_min(first + run, count), end = lks_min(middle + run, count);
            for (size_t i = first, left = first, right = middle; i < end; i++) {
                bool take_right = left == middle;
                if (left < middle && right < end) {
                    int sign = lks_jinja_order(state, lks_jinja_at(keys, order[left]),
                                               lks_jinja_at(keys, order[right]));
                    take_right = descending ? sign < 0 : sign > 0;
                }
                merged[i] = order[take_right ? right++ : left++];
            }
        }
        memcpy(order, merged, count * sizeof *order);
    }
    lks_jinja_builder sorted = {0};
    for (size_t i = 0; i < count; i++) {
        lks_jinja_push(state, &sorted, lks_jinja_at(items, order[i]));
    }
    return lks_jinja_finish(sorted, LKS_JINJA_LIST);
}
