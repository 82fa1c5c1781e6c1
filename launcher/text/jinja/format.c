/* The two formatting languages of print.h, which share their conversions. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "launcher/text/jinja/operators.h"
#include "launcher/text/jinja/print.h"
#include "launcher/text/jinja/text.h"

enum {
    MAX_PRECISION = 100,
    MAX_FIELD_NUMBER = 100000000,
};

typedef struct {
    lks_jinja_value text;
    size_t at;
} cursor;

typedef struct {
    lks_jinja_value fill;
    char align; /* one of <>^, or 0 for the type's default */
    char sign;  /* what positive numbers start with, or 0 */
    char type;  /* 0 for str() */
    bool zeros;
    int64_t width, precision; /* negative if absent */
} field_format;

/* Consumes and returns the next character if it is in `set`. */
static char accept(cursor *pattern, const char *set) {
    char next = pattern->at < pattern->text.length ? pattern->text.bytes[pattern->at] : 0;
    if (!next || !strchr(set, next)) {
        return 0;
    }
    pattern->at++;
    return next;
}

static lks_jinja_value read_until(lks_jinja_state *state, cursor *pattern, const char *set) {
    size_t first = pattern->at;
    const char *bytes = pattern->text.bytes;
    while (pattern->at < pattern->text.length &&
           !(bytes[pattern->at] && strchr(set, bytes[pattern->at]))) {
        pattern->at++;
    }
    lks_jinja_spend(state, pattern->at - first);
    return lks_jinja_substring(pattern->text, first, pattern->at);
}

static _Noreturn void refuse_pattern(lks_jinja_state *state, const cursor *pattern) {
    lks_jinja_fail(state, "unsupported format in '%.*s'", LKS_JINJA_QUOTE(pattern->text));
}

static int64_t read_number(lks_jinja_state *state, cursor *pattern) {
    int64_t number = -1;
    for (char digit; (digit = accept(pattern, "0123456789"));) {
        lks_jinja_spend(state, 1);
        number = (number < 0 ? 0 : 10 * number) + digit - '0';
        if (number > MAX_FIELD_NUMBER) {
            refuse_pattern(state, pattern);
        }
    }
    return number;
}

static void read_sizes_and_type(lks_jinja_state *state, cursor *pattern, field_format *format) {
    format->width = read_number(state, pattern);
    format->precision = accept(pattern, ".") ? read_number(state, pattern) : -1;
    format->type = accept(pattern, "srdixXofeg");
}

/* The digits of `value`, without a sign. */
static lks_jinja_value format_magnitude(lks_jinja_state *state, lks_jinja_value value,
                                        const field_format *format) {
    char text[MAX_PRECISION + 320];
    double real = fabs(lks_jinja_need_number(state, value));
    if (format->precision > MAX_PRECISION) {
        lks_jinja_fail(state, "a number's precision is over the limit of %d", MAX_PRECISION);
    }
    int precision = format->precision < 0 ? 6 : (int)format->precision;
    if (strchr("feg", format->type)) {
        snprintf(text, sizeof text, (char[]){'%', '.', '*', format->type, 0}, precision, real);
    } else {
        int64_t integer = lks_jinja_truncate(state, value);
        uintmax_t magnitude = integer < 0 ? -(uintmax_t)integer : (uintmax_t)integer;
        char type = strchr("di", format->type) ? 'u' : format->type;
        snprintf(text, sizeof text, (char[]){'%', 'j', type, 0}, magnitude);
    }
    size_t start = state->text.length;
    lks_jinja_spend(state, 8 * strlen(text));
    lks_jinja_write_string(state, text);
    return lks_jinja_take_text(state, start);
}

static void write_field(lks_jinja_state *state, lks_jinja_value value, field_format format) {
    bool numeric = format.type && !strchr("sr", format.type);
    size_t start = state->text.length;
    if (numeric) {
        lks_jinja_value digits = format_magnitude(state, value, &format);
        char sign = signbit(lks_jinja_need_number(state, value)) ? '-' : format.sign;
        lks_jinja_write(state, &sign, sign != 0);
        int64_t width = format.zeros ? format.width - (sign != 0) : 0;
        lks_jinja_print(
            state, lks_jinja_pad(state, digits, width, lks_jinja_literal("0"), LKS_JINJA_LEFT));
    } else if (format.type == 'r') {
        lks_jinja_print_repr(state, value);
    } else {
        lks_jinja_print(state, value);
    }
    lks_jinja_value text = lks_jinja_take_text(state, start);
    if (!numeric && format.precision >= 0 && format.precision < text.characters) {
        text = lks_jinja_substring(text, 0, lks_jinja_offset(state, text, format.precision));
    }
    if (format.align == '^') {
        text = lks_jinja_pad(state, text, (format.width + text.characters) / 2, format.fill,
                             LKS_JINJA_LEFT);
    }
    bool flush_right = format.align ? format.align == '>' : lks_jinja_is_number(value);
    lks_jinja_print(state, lks_jinja_pad(state, text, format.width, format.fill,
                                         flush_right ? LKS_JINJA_LEFT : LKS_JINJA_RIGHT));
}

static field_format read_percent_format(lks_jinja_state *state, cursor *pattern) {
    field_format format = {.fill = lks_jinja_literal(" "), .align = '>'};
    for (char flag; (flag = accept(pattern, "-+ 0"));) {
        lks_jinja_spend(state, 1);
        if (flag == '-') {
            format.align = '<';
        } else if (flag == '0') {
            format.zeros = true;
        } else {
            format.sign = flag;
        }
    }
    read_sizes_and_type(state, pattern, &format);
    if (!format.type) {
        refuse_pattern(state, pattern);
    }
    return format;
}

static lks_jinja_value argument_at(lks_jinja_state *state, lks_jinja_value positional,
                                   size_t index) {
    if (index >= positional.length) {
        lks_jinja_fail(state, "the format has more fields than arguments");
    }
    return positional.items[index];
}

static lks_jinja_value argument_named(lks_jinja_state *state, const lks_jinja_dict *keywords,
                                      lks_jinja_value name) {
    const lks_jinja_value *found = keywords ? lks_jinja_find(state, keywords, name) : NULL;
    if (!found) {
        lks_jinja_fail(state, "the format has no argument for '%.*s'", LKS_JINJA_QUOTE(name));
    }
    return *found;
}

lks_jinja_value lks_jinja_format_percent(lks_jinja_state *state, lks_jinja_value pattern,
                                         lks_jinja_value arguments) {
    const lks_jinja_dict *keywords = arguments.kind == LKS_JINJA_DICT ? arguments.dict : NULL;
    lks_jinja_value positional =
        arguments.kind == LKS_JINJA_TUPLE
            ? arguments
            : (lks_jinja_value){.kind = LKS_JINJA_TUPLE, .items = &arguments, .length = 1};
    cursor rest = {.text = pattern};
    size_t start = state->text.length, used = 0;
    for (;;) {
        lks_jinja_print(state, read_until(state, &rest, "%"));
        if (!accept(&rest, "%")) {
            break;
        }
        if (accept(&rest, "%")) {
            lks_jinja_write_string(state, "%");
            continue;
        }
        lks_jinja_value value;
        if (accept(&rest, "(")) {
            value = argument_named(state, keywords, read_until(state, &rest, ")"));
            accept(&rest, ")");
        } else {
            value = argument_at(state, positional, used++);
        }
        write_field(state, value, read_percent_format(state, &rest));
    }
    if (!keywords && used < positional.length) {
        lks_jinja_fail(state, "the format has fewer fields than arguments");
    }
    return lks_jinja_take_text(state, start);
}

/* Reads what follows a field's name, with the closing brace. */
static field_format read_brace_format(lks_jinja_state *state, cursor *pattern,
                                      lks_jinja_value value) {
    field_format format = {.fill = lks_jinja_literal(" "), .width = -1, .precision = -1};
    char conversion = accept(pattern, "!") ? accept(pattern, "sr") : 0;
    if (accept(pattern, ":") && pattern->at < pattern->text.length) {
        cursor filled = {.text = pattern->text, .at = lks_jinja_after(pattern->text, pattern->at)};
        format.align = pattern->text.bytes[pattern->at] == '}' ? 0 : accept(&filled, "<>^");
        if (format.align) {
            format.fill = lks_jinja_substring(pattern->text, pattern->at, filled.at - 1);
            *pattern = filled;
        } else {
            format.align = accept(pattern, "<>^");
        }
        format.sign = accept(pattern, "+ ");
        format.zeros = accept(pattern, "0");
        read_sizes_and_type(state, pattern, &format);
    }
    if (!format.type) {
        format.type = conversion ? conversion : value.kind == LKS_JINJA_INTEGER ? 'd' : 0;
    }
    bool needs_type =
        value.kind == LKS_JINJA_FLOAT && (format.precision >= 0 || format.sign || format.zeros);
    if (!accept(pattern, "}") || (needs_type && !format.type)) {
        refuse_pattern(state, pattern);
    }
    return format;
}

lks_jinja_value lks_jinja_format_braces(lks_jinja_state *state, lks_jinja_value pattern,
                                        lks_jinja_value positional,
                                        const lks_jinja_dict *keywords) {
    cursor rest = {.text = pattern};
    size_t start = state->text.length, used = 0;
    for (;;) {
        lks_jinja_print(state, read_until(state, &rest, "{}"));
        char brace = accept(&rest, "{}");
        if (!brace) {
            return lks_jinja_take_text(state, start);
        }
        if (accept(&rest, (char[]){brace, 0})) {
            lks_jinja_write(state, &brace, 1);
            continue;
        }
        if (brace == '}') {
            refuse_pattern(state, &rest);
        }
        int64_t index = read_number(state, &rest);
        lks_jinja_value name = read_until(state, &rest, "!:}.[");
        lks_jinja_value value =
            name.length ? argument_named(state, keywords, name)
                        : argument_at(state, positional, index < 0 ? used++ : (size_t)index);
        write_field(state, value, read_brace_format(state, &rest, value));
    }
}
