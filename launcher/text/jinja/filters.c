/* The filters of strings, numbers and single values. */
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "launcher/text/jinja/builtins.h"
#include "launcher/text/jinja/operators.h"
#include "launcher/text/jinja/print.h"
#include "launcher/text/jinja/text.h"

enum {
    MAX_ROUNDING_DIGITS = 100,
    TRUNCATE_LEEWAY = 5,
};

static lks_jinja_value or_default(lks_jinja_state *state, const lks_jinja_call *call) {
    (void)state;
    if (call->self.kind == LKS_JINJA_UNDEFINED ||
        (lks_jinja_truth(call->arguments[1]) && !lks_jinja_truth(call->self))) {
        return call->given[0] ? call->arguments[0] : lks_jinja_literal("");
    }
    return call->self;
}

static lks_jinja_value to_string(lks_jinja_state *state, const lks_jinja_call *call) {
    return lks_jinja_to_string(state, call->self);
}

static lks_jinja_value mark_safe(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value text = lks_jinja_to_string(state, call->self);
    text.markup = true;
    return text;
}

static lks_jinja_value escape(lks_jinja_state *state, const lks_jinja_call *call) {
    return lks_jinja_escape(state, lks_jinja_to_string(state, call->self));
}

static lks_jinja_value change_case(lks_jinja_state *state, const lks_jinja_call *call) {
    return lks_jinja_change_case(state, lks_jinja_to_string(state, call->self), call->variant);
}

static lks_jinja_value trim(lks_jinja_state *state, const lks_jinja_call *call) {
    return lks_jinja_strip(state, lks_jinja_to_string(state, call->self), call->arguments[0],
                           LKS_JINJA_BOTH);
}

static lks_jinja_value center(lks_jinja_state *state, const lks_jinja_call *call) {
    return lks_jinja_pad(state, lks_jinja_to_string(state, call->self),
                         lks_jinja_integer_or(state, call, 0, 80), lks_jinja_literal(" "),
                         LKS_JINJA_BOTH);
}

static lks_jinja_value replace(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value text = lks_jinja_to_string(state, call->self);
    text.markup = false;
    return lks_jinja_replace(state, text, lks_jinja_to_string(state, call->arguments[0]),
                             lks_jinja_to_string(state, call->arguments[1]),
                             lks_jinja_integer_or(state, call, 2, -1));
}

static lks_jinja_value format(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_dict keywords = *call->keywords;
    lks_jinja_value arguments =
        keywords.count ? (lks_jinja_value){.kind = LKS_JINJA_DICT, .dict = &keywords} : call->rest;
    return lks_jinja_format_percent(state, lks_jinja_to_string(state, call->self), arguments);
}

/* A string as it is, or that many spaces. */
static lks_jinja_value indentation(lks_jinja_state *state, lks_jinja_value width) {
    return width.kind == LKS_JINJA_STRING
               ? width
               : lks_jinja_operate(state, LKS_JINJA_MULTIPLY, lks_jinja_literal(" "), width);
}

static lks_jinja_value indent(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value prefix =
        indentation(state, lks_jinja_argument_or(call, 0, lks_jinja_integer(4)));
    lks_jinja_value text = lks_jinja_concatenate(state, lks_jinja_need_string(state, call->self),
                                                 lks_jinja_literal("\n"));
    lks_jinja_value lines = lks_jinja_split_lines(state, text, false);
    size_t start = state->text.length;
    for (size_t i = 0; i < lines.length; i++) {
        lks_jinja_write_string(state, i ? "\n" : "");
        if (i == 0 ? lks_jinja_truth(call->arguments[1])
                   : lines.items[i].length || lks_jinja_truth(call->arguments[2])) {
            lks_jinja_print(state, prefix);
        }
        lks_jinja_print(state, lines.items[i]);
    }
    return lks_jinja_take_text(state, start);
}

static lks_jinja_value truncate_text(lks_jinja_state *state, const lks_jinja_call *call) {
    int64_t length = lks_jinja_integer_or(state, call, 0, 255);
    int64_t leeway = lks_jinja_integer_or(state, call, 3, TRUNCATE_LEEWAY);
    lks_jinja_value end =
        lks_jinja_need_string(state, lks_jinja_argument_or(call, 2, lks_jinja_literal("...")));
    if (length < end.characters || leeway < 0) {
        lks_jinja_fail(state, "'truncate' needs room for its ending, and no negative leeway");
    }
    if ((int64_t)lks_jinja_length(state, call->self) - length <= leeway) {
        return call->self;
    }
    lks_jinja_value text = lks_jinja_need_string(state, call->self);
    size_t cut = lks_jinja_offset(state, text, length - end.characters);
    int64_t space = lks_jinja_truth(call->arguments[1])
                        ? -1
                        : lks_jinja_search_back(state, text, lks_jinja_literal(" "), cut);
    return lks_jinja_concatenate(
        state, lks_jinja_substring(text, 0, space < 0 ? cut : (size_t)space), end);
}

static lks_jinja_value to_json(lks_jinja_state *state, const lks_jinja_call *call) {
    bool indented = lks_jinja_has_argument(call, 1);
    lks_jinja_json_style style = {
        .ascii = lks_jinja_truth(call->arguments[0]),
        .sort_keys = lks_jinja_truth(call->arguments[3]),
        .indent = indented ? indentation(state, call->arguments[1]) : lks_jinja_none(),
        .item_separator = lks_jinja_literal(indented ? "," : ", "),
        .key_separator = lks_jinja_literal(": "),
    };
    if (lks_jinja_has_argument(call, 2)) {
        lks_jinja_value separators = lks_jinja_iterate(state, call->arguments[2]);
        if (separators.length != 2) {
            lks_jinja_fail(state, "'tojson' needs two separators");
        }
        style.item_separator = lks_jinja_at(separators, 0);
        style.key_separator = lks_jinja_at(separators, 1);
    }
    return lks_jinja_to_json(state, call->self, &style);
}

/* The number that a string spells, or none. */
static lks_jinja_value parse_number(lks_jinja_state *state, lks_jinja_value text, int64_t base) {
    text = lks_jinja_strip(state, text, lks_jinja_none(), LKS_JINJA_BOTH);
    text = lks_jinja_replace(state, text, lks_jinja_literal("_"), lks_jinja_literal(""), -1);
    lks_jinja_spend(state, text.length);
    char *digits = memcpy(LKS_JINJA_NEW(state, char, text.length + 1), text.bytes, text.length);
    char *end = NULL;
    errno = 0;
    int64_t integer = strtoll(digits, &end, base >= 2 && base <= 36 ? (int)base : 0);
    if (text.length && end == digits + text.length && errno == 0) {
        return lks_jinja_integer(integer);
    }
    double real = strtod(digits, &end);
    return text.length && end == digits + text.length && !strpbrk(digits, "xX(")
               ? lks_jinja_float(real)
               : lks_jinja_none();
}

static lks_jinja_value to_number(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value value = call->self;
    if (value.kind == LKS_JINJA_UNDEFINED) {
        lks_jinja_refuse(state, "take a number from", value);
    }
    if (value.kind == LKS_JINJA_STRING) {
        value = parse_number(state, value, lks_jinja_integer_or(state, call, 1, 10));
    }
    bool whole = call->variant == LKS_JINJA_INTEGER;
    if (!lks_jinja_is_number(value) ||
        (whole && value.kind == LKS_JINJA_FLOAT && !isfinite(value.real))) {
        return call->given[0] ? call->arguments[0]
               : whole        ? lks_jinja_integer(0)
                              : lks_jinja_float(0);
    }
    return whole ? lks_jinja_integer(lks_jinja_truncate(state, value))
                 : lks_jinja_float(lks_jinja_need_number(state, value));
}

static lks_jinja_value absolute(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value sign =
        lks_jinja_integer(signbit(lks_jinja_need_number(state, call->self)) ? -1 : 1);
    return lks_jinja_operate(state, LKS_JINJA_MULTIPLY, call->self, sign);
}

static lks_jinja_value round_number(lks_jinja_state *state, const lks_jinja_call *call) {
    double real = lks_jinja_need_number(state, call->self);
    int64_t digits = lks_jinja_integer_or(state, call, 0, 0);
    lks_jinja_value method = lks_jinja_argument_or(call, 1, lks_jinja_literal("common"));
    if (digits > MAX_ROUNDING_DIGITS || digits < -MAX_ROUNDING_DIGITS) {
        lks_jinja_fail(state, "'round' takes at most %d digits", MAX_ROUNDING_DIGITS);
    }
    double scale = pow(10, (double)digits);
    if (lks_jinja_is(method, "ceil") || lks_jinja_is(method, "floor")) {
        return lks_jinja_float(
            (lks_jinja_is(method, "ceil") ? ceil(real * scale) : floor(real * scale)) / scale +
            0.0);
    }
    if (!lks_jinja_is(method, "common")) {
        lks_jinja_fail(state, "the method of 'round' must be common, ceil or floor");
    }
    if (digits < 0) {
        double unit = pow(10, (double)-digits);
        lks_jinja_value rounded = lks_jinja_float(nearbyint(real / unit) * unit);
        return lks_jinja_is_whole(call->self)
                   ? lks_jinja_integer(lks_jinja_truncate(state, rounded))
                   : rounded;
    }
    if (lks_jinja_is_whole(call->self)) {
        return lks_jinja_integer(call->self.integer);
    }
    /* Through decimal text, since scaling would round twice. */
    char text[MAX_ROUNDING_DIGITS + 320];
    lks_jinja_spend(state, 8 * snprintf(text, sizeof text, "%.*f", (int)digits, real));
    return lks_jinja_float(strtod(text, NULL));
}

/* Unlike a dot, this never gives an item of a dict. */
static lks_jinja_value attribute(lks_jinja_state *state, const lks_jinja_call *call) {
    lks_jinja_value name = lks_jinja_need_string(state, call->arguments[0]);
    bool is_item =
        call->self.kind == LKS_JINJA_DICT && !lks_jinja_find_method(LKS_JINJA_DICT, name);
    return is_item ? lks_jinja_undefined(name) : lks_jinja_attribute(state, call->self, name);
}

static const lks_jinja_builtin filters[] = {
    {"abs", .run = absolute},
    {"attr", attribute, {"name"}, .required = 1},
    {"capitalize", change_case, .variant = LKS_JINJA_CAPITALIZE},
    {"center", center, .parameters = {"width"}},
    {"d", or_default, .parameters = {"default_value", "boolean"}},
    {"default", or_default, .parameters = {"default_value", "boolean"}},
    {"e", .run = escape},
    {"escape", .run = escape},
    {"float", to_number, {"default"}, .variant = LKS_JINJA_FLOAT},
    {"format", format, .variadic = true},
    {"indent", indent, .parameters = {"width", "first", "blank"}},
    {"int", to_number, {"default", "base"}, .variant = LKS_JINJA_INTEGER},
    {"lower", change_case, .variant = LKS_JINJA_LOWER},
    {"replace", replace, {"old", "new", "count"}, .required = 2},
    {"round", round_number, .parameters = {"precision", "method"}},
    {"safe", .run = mark_safe},
    {"string", .run = to_string},
    {"title", change_case, .variant = LKS_JINJA_TITLE_WORDS},
    {"tojson", to_json, .parameters = {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {"trim", trim, .parameters = {"chars"}},
    {"truncate", truncate_text, .parameters = {"length", "killwords", "end", "leeway"}},
    {"upper", change_case, .variant = LKS_JINJA_UPPER},
    {0},
};

const lks_jinja_builtin *lks_jinja_find_filter(lks_jinja_value name) {
    const lks_jinja_builtin *filter = lks_jinja_find_builtin(filters, name);
    return filter ? filter : lks_jinja_find_sequence_filter(name);
}
