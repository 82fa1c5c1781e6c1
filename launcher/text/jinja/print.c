#include "launcher/text/jinja/print.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

#include "base/numbers.h"
#include "launcher/text/jinja/operators.h"
#include "launcher/text/jinja/text.h"

enum {
    STEPS_PER_CONVERSION = 16, /* the C library's conversions of numbers are slow */
};

/* The fewest digits that read back as `real`. */
static void print_float(lks_jinja_state *state, double real) {
    if (!isfinite(real)) {
        lks_jinja_write_string(state, isnan(real) ? "nan" : real < 0 ? "-inf" : "inf");
        return;
    }
    char text[48];
    int decimals = -1;
    do {
        lks_jinja_spend(state, STEPS_PER_CONVERSION);
        snprintf(text, sizeof text, "%.*e", ++decimals, real);
    } while (decimals < DBL_DECIMAL_DIG - 1 && strtod(text, NULL) != real);
    long exponent = strtol(strchr(text, 'e') + 1, NULL, 10);
    if (exponent >= -4 && exponent < 16) {
        snprintf(text, sizeof text, "%.*f", (int)lks_max(decimals - exponent, 1), real);
    }
    lks_jinja_write_string(state, text);
}

static void print_integer(lks_jinja_state *state, int64_t integer) {
    char text[24];
    lks_jinja_spend(state, STEPS_PER_CONVERSION);
    lks_jinja_write(state, text, snprintf(text, sizeof text, "%" PRId64, integer));
}

static void print_hex_escape(lks_jinja_state *state, char letter, int digits, int32_t code_point) {
    char text[16];
    lks_jinja_write(state, text,
                    snprintf(text, sizeof text, "\\%c%0*x", letter, digits, (unsigned)code_point));
}

static bool is_printable(int32_t code_point) {
    utf8proc_category_t category = utf8proc_category(code_point);
    return code_point == ' ' ||
           (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

/* Writes the escape of `code_point`, if `pairs` (character, letter, ...) has one. */
static bool print_short_escape(lks_jinja_state *state, const char *pairs, int32_t code_point) {
    for (; *pairs; pairs += 2) {
        if (pairs[0] == code_point) {
            lks_jinja_write(state, (char[]){'\\', pairs[1]}, 2);
            return true;
        }
    }
    return false;
}

static void print_quoted(lks_jinja_state *state, lks_jinja_value text) {
    bool doubled = memchr(text.bytes, '\'', text.length) && !memchr(text.bytes, '"', text.length);
    lks_jinja_write_string(state, doubled ? "\"" : "'");
    for (size_t at = 0; at < text.length; at = lks_jinja_after(text, at)) {
        int32_t code_point = lks_jinja_code_point(text, at);
        if (print_short_escape(state, doubled ? "\\\\\nn\rr\tt" : "''\\\\\nn\rr\tt", code_point)) {
            continue;
        }
        if (is_printable(code_point)) {
            lks_jinja_write_code_point(state, code_point);
        } else if (code_point <= 0xFF) {
            print_hex_escape(state, 'x', 2, code_point);
        } else if (code_point <= 0xFFFF) {
            print_hex_escape(state, 'u', 4, code_point);
        } else {
            print_hex_escape(state, 'U', 8, code_point);
        }
    }
    lks_jinja_write_string(state, doubled ? "\"" : "'");
}

static void print_items(lks_jinja_state *state, lks_jinja_value items) {
    lks_jinja_write_string(state, items.kind == LKS_JINJA_TUPLE ? "(" : "[");
    for (size_t i = 0; i < items.length; i++) {
        lks_jinja_write_string(state, i ? ", " : "");
        lks_jinja_print_repr(state, items.items[i]);
    }
    lks_jinja_write_string(state, items.kind != LKS_JINJA_TUPLE ? "]"
                                  : items.length == 1           ? ",)"
                                                                : ")");
}

static void print_dict(lks_jinja_state *state, const lks_jinja_dict *dict) {
    lks_jinja_write_string(state, "{");
    for (size_t i = 0; i < 2 * dict->count; i++) {
        lks_jinja_write_string(state, i == 0 ? "" : i % 2 ? ": " : ", ");
        lks_jinja_print_repr(state, dict->pairs[i]);
    }
    lks_jinja_write_string(state, "}");
}

void lks_jinja_print_repr(lks_jinja_state *state, lks_jinja_value value) {
    lks_jinja_enter(state);
    switch (value.kind) {
    case LKS_JINJA_UNDEFINED:
        lks_jinja_write_string(state, "Undefined");
        break;
    case LKS_JINJA_NONE:
        lks_jinja_write_string(state, "None");
        break;
    case LKS_JINJA_BOOLEAN:
        lks_jinja_write_string(state, value.integer ? "True" : "False");
        break;
    case LKS_JINJA_INTEGER:
        print_integer(state, value.integer);
        break;
    case LKS_JINJA_FLOAT:
        print_float(state, value.real);
        break;
    case LKS_JINJA_STRING:
        print_quoted(state, value);
        break;
    case LKS_JINJA_LIST:
    case LKS_JINJA_TUPLE:
        print_items(state, value);
        break;
    case LKS_JINJA_DICT:
        print_dict(state, value.dict);
        break;
    default:
        /* Python shows an address for most of these, which no prompt can depend on. */
        lks_jinja_write_string(state, "<");
        lks_jinja_write_string(state, lks_jinja_type_name(value));
        lks_jinja_write_string(state, ">");
    }
    lks_jinja_leave(state);
}

void lks_jinja_print(lks_jinja_state *state, lks_jinja_value value) {
    if (value.kind == LKS_JINJA_STRING) {
        lks_jinja_write(state, value.bytes, value.length);
    } else if (value.kind != LKS_JINJA_UNDEFINED) {
        lks_jinja_print_repr(state, value);
    }
}

lks_jinja_value lks_jinja_to_string(lks_jinja_state *state, lks_jinja_value value) {
    if (value.kind == LKS_JINJA_STRING) {
        return value;
    }
    size_t start = state->text.length;
    lks_jinja_print(state, value);
    return lks_jinja_take_text(state, start);
}

static void print_json_string(lks_jinja_state *state, lks_jinja_value text, bool ascii) {
    lks_jinja_write_string(state, "\"");
    lks_jinja_spend(state, text.length / 8);
    size_t copied = 0;
    for (size_t at = 0; at < text.length; at = at < copied ? copied : at + 1) {
        unsigned char byte = text.bytes[at];
        if (byte >= ' ' && byte != '"' && byte != '\\' && (!ascii || byte <= '~')) {
            continue;
        }
        lks_jinja_write_part(state, text, copied, at);
        copied = lks_jinja_after(text, at);
        int32_t code_point = lks_jinja_code_point(text, at);
        if (code_point > 0xFFFF) {
            print_hex_escape(state, 'u', 4, 0xD800 + ((code_point - 0x10000) >> 10));
            print_hex_escape(state, 'u', 4, 0xDC00 + (code_point & 0x3FF));
        } else if (!print_short_escape(state, "\"\"\\\\\nn\rr\tt\bb\ff", code_point)) {
            print_hex_escape(state, 'u', 4, code_point);
        }
    }
    lks_jinja_write_part(state, text, copied, text.length);
    lks_jinja_write_string(state, "\"");
}

static void print_json_scalar(lks_jinja_state *state, lks_jinja_value value,
                              const lks_jinja_json_style *style) {
    if (value.kind == LKS_JINJA_STRING) {
        print_json_string(state, value, style->ascii);
    } else if (value.kind == LKS_JINJA_NONE) {
        lks_jinja_write_string(state, "null");
    } else if (value.kind == LKS_JINJA_BOOLEAN) {
        lks_jinja_write_string(state, value.integer ? "true" : "false");
    } else if (value.kind == LKS_JINJA_FLOAT && !isfinite(value.real)) {
        lks_jinja_write_string(state, isnan(value.real) ? "NaN"
                                      : value.real < 0  ? "-Infinity"
                                                        : "Infinity");
    } else if (lks_jinja_is_number(value)) {
        lks_jinja_print(state, value);
    } else {
        lks_jinja_refuse(state, "make JSON of", value);
    }
}

static void start_json_line(lks_jinja_state *state, const lks_jinja_json_style *style, int level) {
    if (style->indent.kind == LKS_JINJA_STRING) {
        lks_jinja_write_string(state, "\n");
        for (int i = 0; i < level; i++) {
            lks_jinja_print(state, style->indent);
        }
    }
}

static void print_json(lks_jinja_state *state, lks_jinja_value value,
                       const lks_jinja_json_style *style, int level) {
    bool object = value.kind == LKS_JINJA_DICT;
    if (!object && value.kind != LKS_JINJA_LIST && value.kind != LKS_JINJA_TUPLE) {
        print_json_scalar(state, value, style);
        return;
    }
    lks_jinja_enter(state);
    lks_jinja_value items = object ? lks_jinja_view(state, value.dict, LKS_JINJA_PAIRS) : value;
    if (object && style->sort_keys) {
        items = lks_jinja_sort(state, items, items, false);
    }
    lks_jinja_write_string(state, object ? "{" : "[");
    for (size_t i = 0; i < items.length; i++) {
        lks_jinja_value item = items.items[i];
        if (i > 0) {
            lks_jinja_print(state, style->item_separator);
        }
        start_json_line(state, style, level + 1);
        if (object) {
            const char *quote = item.items[0].kind == LKS_JINJA_STRING ? "" : "\"";
            lks_jinja_write_string(state, quote);
            print_json_scalar(state, item.items[0], style);
            lks_jinja_write_string(state, quote);
            lks_jinja_print(state, style->key_separator);
            item = item.items[1];
        }
        print_json(state, item, style, level + 1);
    }
    if (items.length) {
        start_json_line(state, style, level);
    }
    lks_jinja_write_string(state, object ? "}" : "]");
    lks_jinja_leave(state);
}

lks_jinja_value lks_jinja_to_json(lks_jinja_state *state, lks_jinja_value value,
                                  const lks_jinja_json_style *style) {
    size_t start = state->text.length;
    print_json(state, value, style, 0);
    return lks_jinja_take_text(state, start);
}

lks_jinja_value lks_jinja_join(lks_jinja_state *state, lks_jinja_value items,
                               lks_jinja_value separator) {
    lks_jinja_spend(state, items.length);
    size_t start = state->text.length;
    for (size_t i = 0; i < items.length; i++) {
        if (i > 0) {
            lks_jinja_print(state, separator);
        }
        lks_jinja_print(state, lks_jinja_at(items, i));
    }
    return lks_jinja_take_text(state, start);
}
