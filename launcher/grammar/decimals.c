#include "launcher/grammar/decimals.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"
#include "launcher/grammar/regex.h"

enum {
    WHOLE_DIGITS = 19, /* unless a bound has more */
    PLACES = 15,       /* beyond those of the bounds */
    SURE_DIGITS = 15,  /* that a double keeps */
    FACTOR_DIGITS = 9, /* so that remainders fit 32 bits */
    BEFORE_POINT = -1,
};

static const char ALPHABET[] = "-.0123456789";

void lks_decimal_write(lks_buffer *text, const json_t *number) {
    if (json_is_integer(number)) {
        lks_buffer_format(text, "%lld", json_integer_value(number));
        return;
    }
    size_t start = text->length;
    double value = json_real_value(number) + 0.0; /* which drops the sign of zero */
    int places = 0;
    do {
        lks_buffer_truncate(text, start);
        lks_buffer_format(text, "%.*f", places++, value);
    } while (strtod(text->data + start, NULL) != value);
}

/* A number's digits, of which the first `whole` come before the point. */
typedef struct {
    lks_buffer digits;
    int whole, places;
    int sign;
} decimal;

static decimal decimal_of(const json_t *number) {
    lks_buffer text = {0};
    lks_decimal_write(&text, number);
    double value = json_number_value(number);
    const char *digits = text.data + (value < 0);
    decimal result = {.whole = (int)strcspn(digits, "."), .sign = (value > 0) - (value < 0)};
    lks_buffer_append(&result.digits, digits, result.whole);
    lks_buffer_append_string(&result.digits, digits + result.whole + (digits[result.whole] == '.'));
    result.places = (int)result.digits.length - result.whole;
    lks_buffer_free(&text);
    return result;
}

/* ---- Spelling ---- */

typedef struct {
    int negative, whole, places, significant;
} spelling;

/* Returns false if the character cannot come next. */
static bool spell(spelling *at, char character, int most_whole, int most_places) {
    if (character == '-') {
        return !at->negative++ && at->whole == 0;
    }
    if (character == '.') {
        return at->whole > 0 && at->places++ == BEFORE_POINT && most_places > 0;
    }
    bool after_zero = at->whole > 0 && at->significant == 0;
    at->significant += at->significant > 0 || character != '0';
    if (at->places == BEFORE_POINT) {
        return !after_zero && ++at->whole <= most_whole;
    }
    at->whole = 1; /* how many no longer matters */
    return ++at->places <= most_places && at->significant <= SURE_DIGITS;
}

static lks_automaton spellings(lks_effort *effort, int most_whole, int most_places) {
    lks_explorer explorer =
        lks_explore(effort, &(spelling){.places = BEFORE_POINT}, sizeof(spelling));
    for (const spelling *at; (at = lks_explorer_next(&explorer));) {
        lks_explorer_accept(&explorer, at->whole > 0 && at->places != 0 &&
                                           (at->significant > 0 || !at->negative));
        for (const char *character = ALPHABET; *character; character++) {
            spelling next = *at;
            if (spell(&next, *character, most_whole, most_places)) {
                lks_explorer_move(&explorer, *character, *character, &next, sizeof next);
            }
        }
    }
    return lks_explorer_finish(&explorer);
}

/* ---- Bounds, for spellings without leading zeros or a negative zero ---- */

typedef struct {
    int negative, in_fraction;
    int position; /* in the bound's digits */
    int order;    /* of the magnitude against the bound's, as far as the digits go */
} comparison;

static void end_whole_part(comparison *at, const decimal *bound) {
    if (!at->in_fraction && at->position != bound->whole) {
        at->order = at->position < bound->whole ? -1 : 1;
    }
    at->in_fraction = true;
    at->position = at->order ? 0 : at->position;
}

static void compare(comparison *at, char character, const decimal *bound) {
    int length = (int)bound->digits.length;
    if (character == '-') {
        at->negative = true;
    } else if (character == '.') {
        end_whole_part(at, bound);
    } else if (!at->in_fraction || at->order == 0) {
        int other = at->position < length ? bound->digits.data[at->position] : '0';
        at->order = at->order ? at->order : (character > other) - (character < other);
        at->position = (int)lks_min(at->position + 1, at->in_fraction ? length : bound->whole + 1);
    }
}

static bool within(comparison at, const decimal *bound, lks_relation relation) {
    end_whole_part(&at, bound);
    int order = at.order == 0 && at.position < (int)bound->digits.length ? -1 : at.order;
    if (at.negative != (bound->sign < 0)) {
        order = 1;
    }
    order = at.negative ? -order : order;
    const bool holds[] = {[LKS_AT_LEAST] = order >= 0,
                          [LKS_ABOVE] = order > 0,
                          [LKS_AT_MOST] = order <= 0,
                          [LKS_BELOW] = order < 0};
    return holds[relation];
}

static lks_automaton bounded(lks_effort *effort, const decimal *bound, lks_relation relation) {
    lks_explorer explorer = lks_explore(effort, &(comparison){0}, sizeof(comparison));
    for (const comparison *at; (at = lks_explorer_next(&explorer));) {
        lks_explorer_accept(&explorer, within(*at, bound, relation));
        for (const char *character = ALPHABET; *character; character++) {
            comparison next = *at;
            compare(&next, *character, bound);
            lks_explorer_move(&explorer, *character, *character, &next, sizeof next);
        }
    }
    return lks_explorer_finish(&explorer);
}

/* ---- Multiples: both numbers are scaled until the factor is whole ---- */

typedef struct {
    int remainder, places;
} division;

static bool divides(division at, int factor, int places) {
    int64_t remainder = at.remainder;
    for (int place = (int)lks_max(at.places, 0); place < places; place++) {
        remainder = remainder * 10 % factor;
    }
    return remainder == 0;
}

static lks_automaton multiples(lks_effort *effort, const decimal *of) {
    const char *digits = of->digits.data + strspn(of->digits.data, "0");
    if (strlen(digits) > FACTOR_DIGITS) {
        LKS_GIVE_UP(effort, "unsupported", "`multipleOf` has more than 9 digits");
    }
    int factor = (int)strtol(digits, NULL, 10);
    lks_explorer explorer = lks_explore(effort, &(division){0, BEFORE_POINT}, sizeof(division));
    for (const division *at; (at = lks_explorer_next(&explorer));) {
        lks_explorer_accept(&explorer, divides(*at, factor, of->places));
        lks_explorer_move(&explorer, '-', '-', at, sizeof *at);
        lks_explorer_move(&explorer, '.', '.', &(division){at->remainder, 0}, sizeof *at);
        if (at->places == of->places) {
            lks_explorer_move(&explorer, '0', '0', at, sizeof *at);
        }
        for (int digit = 0; digit < 10 && at->places < of->places; digit++) {
            division next = {(int)((10LL * at->remainder + digit) % factor),
                             at->places + (at->places != BEFORE_POINT)};
            lks_explorer_move(&explorer, '0' + digit, '0' + digit, &next, sizeof next);
        }
    }
    return lks_explorer_finish(&explorer);
}

static lks_automaton meeting(lks_effort *effort, const decimal *number, lks_relation relation) {
    return relation == LKS_MULTIPLE_OF ? multiples(effort, number)
                                       : bounded(effort, number, relation);
}

bool lks_decimal_meets(lks_effort *effort, const lks_buffer *text, lks_condition condition) {
    decimal number = decimal_of(condition.number);
    lks_automaton allowed = meeting(effort, &number, condition.relation);
    bool meets = lks_automaton_accepts(&allowed, text->data, text->length);
    lks_automaton_free(&allowed);
    lks_buffer_free(&number.digits);
    return meets;
}

lks_automaton lks_decimals(lks_effort *effort, bool integers, const lks_condition *conditions,
                           size_t count) {
    if (count == 0 && !integers) {
        const char *any = "-?(0|[1-9][0-9]{0,18})(\\.[0-9]{1,20})?([eE][-+]?[0-9]{1,2})?";
        return lks_regex_compile(effort, any, strlen(any), LKS_MATCH_WHOLE);
    }
    lks_automaton allowed = lks_automaton_of_anything();
    int whole = WHOLE_DIGITS;
    int places = 0;
    for (size_t i = 0; i < count && !effort->code; i++) {
        decimal number = decimal_of(conditions[i].number);
        whole = (int)lks_max(whole, number.whole + 1);
        places = (int)lks_max(places, number.places);
        allowed = lks_automaton_intersect(effort, allowed,
                                          meeting(effort, &number, conditions[i].relation));
        lks_buffer_free(&number.digits);
    }
    return lks_automaton_intersect(effort, spellings(effort, whole, integers ? 0 : places + PLACES),
                                   allowed);
}
