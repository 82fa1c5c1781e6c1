#include "launcher/grammar/json_strings.h"

#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"

/* One state of an automaton, whose states are the nodes from `first_node` on. */
typedef struct {
    lks_grammar *grammar;
    const lks_automaton *values;
    int state, first_node;
} origin;

/* The node that all of `first` to `last` lead to, or LKS_NOWHERE. */
static int node_after(origin from, int32_t first, int32_t last) {
    int target = lks_automaton_follow(from.values, from.state, first, last);
    return target == LKS_NOWHERE ? LKS_NOWHERE : from.first_node + target;
}

static void link_digits(lks_grammar *grammar, int from, int first, int last, int to) {
    lks_grammar_link_symbols(grammar, from, '0' + first, '0' + (int)lks_min(last, 9), to);
    for (const char *ten = "Aa"; *ten; ten++) {
        lks_grammar_link_symbols(grammar, from, *ten + (int)lks_max(first, 10) - 10,
                                 *ten + last - 10, to);
    }
}

static int then_digit(lks_grammar *grammar, int first, int last, int next) {
    int node = lks_grammar_node(grammar);
    link_digits(grammar, node, first, last, next);
    return node;
}

static int then_any_digits(lks_grammar *grammar, int digits, int next) {
    for (; digits > 0; digits--) {
        next = then_digit(grammar, 0, 15, next);
    }
    return next;
}

/* Links the last `digits` hexadecimal digits of the code points from `base`. */
static void link_code_points(origin from, int node, int32_t base, int digits) {
    int32_t size = 1 << 4 * (digits - 1);
    for (int first = 0, last = 0; first < 16; first = ++last) {
        int32_t start = base + first * size;
        bool straddles = start == 0xD000 && digits == 4;
        int target = straddles ? LKS_NOWHERE : node_after(from, start, start + size - 1);
        if (start >= 0xD800 && start <= 0xDFFF) {
            continue;
        }
        while (target != LKS_NOWHERE && last < 15 && base + (last + 1) * size != 0xD800 &&
               base + (last + 1) * size != 0xD000 &&
               node_after(from, start, base + (last + 2) * size - 1) == target) {
            last++;
        }
        if (target != LKS_NOWHERE) {
            link_digits(from.grammar, node, first, last,
                        then_any_digits(from.grammar, digits - 1, target));
        } else if (digits > 1 && (start == 0 || straddles)) {
            int rest = lks_grammar_node(from.grammar);
            link_digits(from.grammar, node, first, first, rest);
            link_code_points(from, rest, start, digits - 1);
        }
    }
}

/* What follows \u. Any character but a control can be written as itself, so escapes are offered
 * only for blocks that the automaton treats alike. */
static int then_unicode_escape(origin from) {
    lks_grammar *grammar = from.grammar;
    int node = lks_grammar_node(grammar);
    link_code_points(from, node, 0, 4);
    int astral = node_after(from, 0x10000, LKS_LAST_CODE_POINT);
    if (astral != LKS_NOWHERE) {
        int low = then_digit(grammar, 0xC, 0xF, then_any_digits(grammar, 2, astral));
        int between = lks_then_text(grammar, "\\u", then_digit(grammar, 0xD, 0xD, low));
        int high = then_digit(grammar, 0x8, 0xB, then_any_digits(grammar, 2, between));
        link_digits(grammar, node, 0xD, 0xD, high);
    }
    return node;
}

static void link_escapes(origin from, int node, bool has_controls) {
    static const char letters[] = "\"\\/bfnrt";
    static const char meanings[] = "\"\\/\b\f\n\r\t";
    int escape = lks_grammar_node(from.grammar);
    lks_grammar_link_symbols(from.grammar, node, '\\', '\\', escape);
    for (int i = 0; letters[i]; i++) {
        int target = node_after(from, meanings[i], meanings[i]);
        if (target != LKS_NOWHERE) {
            lks_grammar_link_symbols(from.grammar, escape, letters[i], letters[i], target);
        }
    }
    if (has_controls) {
        lks_grammar_link_symbols(from.grammar, escape, 'u', 'u', then_unicode_escape(from));
    }
}

/* Links each character that the state takes, from `node`. */
static void link_characters(origin from, int node) {
    static const int32_t plain[][2] = {{' ', '"' - 1}, {'"' + 1, '\\' - 1}, {'\\' + 1, INT32_MAX}};
    lks_automaton_state state = from.values->states.items[from.state];
    bool has_controls = false;
    for (int i = state.first_move; i < state.end_move; i++) {
        lks_move move = from.values->moves.items[i];
        has_controls |= move.first < ' ';
        for (size_t part = 0; part < LKS_LENGTH(plain); part++) {
            lks_grammar_link_symbols(from.grammar, node, (int)lks_max(move.first, plain[part][0]),
                                     (int)lks_min(move.last, plain[part][1]),
                                     from.first_node + move.target);
        }
    }
    link_escapes(from, node, has_controls);
}

int lks_then_string(lks_grammar *grammar, lks_automaton values, int next) {
    origin from = {.grammar = grammar, .values = &values, .first_node = grammar->nodes};
    grammar->nodes += (int)values.states.count;
    for (; from.state < (int)values.states.count && !grammar->effort->code; from.state++) {
        link_characters(from, from.first_node + from.state);
        if (values.states.items[from.state].accepts) {
            lks_grammar_link_symbols(grammar, from.first_node + from.state, '"', '"', next);
        }
    }
    lks_automaton_free(&values);
    return lks_then_symbol(grammar, '"', from.first_node);
}

int lks_then_any_string(lks_grammar *grammar, int least, int most, int next) {
    lks_automaton anything = lks_automaton_of_anything();
    int between = lks_grammar_node(grammar);
    int character = lks_grammar_node(grammar);
    link_characters((origin){.grammar = grammar, .values = &anything, .first_node = between},
                    character);
    lks_automaton_free(&anything);
    if (least <= most) {
        lks_grammar_link(grammar, between, lks_then_count(grammar, least, most, character));
        lks_grammar_link(grammar, between,
                         lks_then_check(grammar, least, lks_then_symbol(grammar, '"', next)));
    }
    return lks_then_symbol(grammar, '"', between);
}

void lks_words_add_quoted(lks_words *words, const char *value, size_t length) {
    json_t *string = json_stringn(value, length);
    char *quoted = json_dumps(string, JSON_ENCODE_ANY);
    lks_words_add(words, quoted, strlen(quoted));
    free(quoted);
    json_decref(string);
}

int lks_then_quoted(lks_grammar *grammar, const char *value, size_t length, int next) {
    lks_words words = {0};
    lks_words_add_quoted(&words, value, length);
    return lks_then_automaton(grammar, lks_automaton_of_words(grammar->effort, &words), next);
}

/* ---- Formats. Each is the common part of what its standard allows. ---- */

#define LEAP_YEAR "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
#define DATE                                                                                       \
    "(([1-9][0-9]{3}|0[1-9][0-9]{2})-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-"    \
    "(29|30)|(0[13578]|1[02])-31)|" LEAP_YEAR "-02-29)"
#define CLOCK "([01][0-9]|2[0-3]):[0-5][0-9]"
#define TIME CLOCK ":[0-5][0-9](\\.[0-9]{1,6})?(Z|[-+]" CLOCK ")"
#define COUNT "[0-9]{1,5}"
#define HOURS "T(" COUNT "H(" COUNT "M(" COUNT "S)?)?|" COUNT "M(" COUNT "S)?|" COUNT "S)"
#define DAYS "(" COUNT "Y(" COUNT "M(" COUNT "D)?)?|" COUNT "M(" COUNT "D)?|" COUNT "D)"
#define LABEL "[a-zA-Z0-9](-?[a-zA-Z0-9]){0,23}"
#define DOMAIN "(" LABEL "\\.){1,4}[a-zA-Z]{2,24}"
#define OCTET "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define HEX "[0-9a-fA-F]"
#define GROUP HEX "{1,4}"
#define GROUPS(more) "(" GROUP "(:" GROUP "){0," #more "})?"
#define IPV6                                                                                       \
    GROUP "(:" GROUP "){7}|" GROUPS(6) "::|" GROUPS(5) "::" GROUPS(0) "|" GROUPS(4) "::" GROUPS(   \
        1) "|" GROUPS(3) "::" GROUPS(2) "|" GROUPS(2) "::" GROUPS(3) "|" GROUPS(1) "::" GROUPS(4)
#define UUID(version, variant)                                                                     \
    HEX "{8}-" HEX "{4}-" version HEX "{3}-" variant HEX "{3}-" HEX "{12}"
#define URI_TEXT "([-a-zA-Z0-9._~!$&'()*+,;=:@/?]|%" HEX "{2})*"
#define URI_PATH "([/?]" URI_TEXT ")?(#" URI_TEXT ")?"
#define URI "[a-z][a-z0-9+]{1,15}://(" DOMAIN "|localhost|" IPV4 ")(:[1-9][0-9]{0,3})?" URI_PATH
#define ANY_TEXT "[\\x00-\\u{10FFFF}]*"

const char *lks_string_format(const char *name) {
    static const struct {
        const char *name, *regex;
    } formats[] = {
        {"date", DATE},
        {"time", TIME},
        {"date-time", DATE "T" TIME},
        {"duration", "P(" DAYS "(" HOURS ")?|" HOURS "|" COUNT "W)"},
        {"email", "[-a-zA-Z0-9_+](\\.?[-a-zA-Z0-9_+]){0,31}@" DOMAIN},
        {"hostname", LABEL "(\\." LABEL "){0,4}"},
        {"ipv4", IPV4},
        {"ipv6", IPV6},
        {"uuid", UUID(HEX, HEX)},
        {"uuid1", UUID("1", "[89abAB]")},
        {"uuid3", UUID("3", "[89abAB]")},
        {"uuid4", UUID("4", "[89abAB]")},
        {"uuid5", UUID("5", "[89abAB]")},
        {"uri", URI},
        {"uri-reference", URI "|" URI_PATH},
        {"binary", ANY_TEXT},
        {"password", ANY_TEXT},
        {"path", ANY_TEXT},
    };
    for (size_t i = 0; i < LKS_LENGTH(formats); i++) {
        if (strcmp(formats[i].name, name) == 0) {
            return formats[i].regex;
        }
    }
    return NULL;
}
