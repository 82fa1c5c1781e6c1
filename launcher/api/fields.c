#include "launcher/api/fields.h"

#include <float.h>
#include <limits.h>
#include <math.h>
#include <string.h>

#include "base/log.h"

json_t *lks_member(const json_t *object, const char *name) {
    json_t *member = json_object_get(object, name);
    return json_is_null(member) ? NULL : member;
}

bool lks_json_whole(const json_t *value, int64_t *whole) {
    if (json_is_integer(value)) {
        *whole = json_integer_value(value);
        return true;
    }
    double number = json_real_value(value);
    if (!json_is_real(value) || number != floor(number) || fabs(number) >= 0x1p63) {
        return false;
    }
    *whole = (int64_t)number;
    return true;
}

bool lks_json_says(const json_t *value, const char *string) {
    return json_is_string(value) && json_string_length(value) == strlen(string) &&
           strcmp(json_string_value(value), string) == 0;
}

/* Stops the dump once the quotation is full, so that a huge value costs no more than a small one.
 */
static int add_to_quote(const char *piece, size_t length, void *target) {
    lks_quoted *quoted = target;
    size_t used = strlen(quoted->text);
    size_t room = sizeof quoted->text - sizeof "..." - used;
    if (length <= room) {
        memcpy(quoted->text + used, piece, length);
        return 0;
    }
    while (room > 0 && (piece[room] & 0xC0) == 0x80) {
        room--;
    }
    memcpy(quoted->text + used, piece, room);
    return -1;
}

lks_quoted lks_quote(const json_t *value) {
    if (!value) {
        return (lks_quoted){"missing"};
    }
    lks_quoted quoted = {0};
    size_t flags = JSON_ENCODE_ANY | JSON_REAL_PRECISION(DBL_DIG);
    if (json_dump_callback(value, add_to_quote, &quoted, flags) != 0) {
        memcpy(quoted.text + strlen(quoted.text), "...", sizeof "...");
    }
    return quoted;
}

bool lks_field_refuse(const lks_fields *fields, const char *name, const char *wanted) {
    return LKS_REFUSE(fields->refusal, "invalid_value", "`%s` is %s, but must be %s", name,
                      lks_quote(lks_member(fields->object, name)).text, wanted);
}

bool lks_field_flag(const lks_fields *fields, const char *name, bool *value) {
    const json_t *member = lks_member(fields->object, name);
    if (!member) {
        return true;
    }
    if (!json_is_boolean(member)) {
        return lks_field_refuse(fields, name, "true or false");
    }
    *value = json_is_true(member);
    return true;
}

bool lks_field_integer(const lks_fields *fields, const char *name, int low, int high, int *value) {
    const json_t *member = lks_member(fields->object, name);
    if (!member) {
        return true;
    }
    int64_t whole = 0;
    if (lks_json_whole(member, &whole) && whole >= low && lks_min(whole, INT_MAX) <= high) {
        *value = (int)lks_min(whole, INT_MAX);
        return true;
    }
    lks_error wanted;
    if (high == INT_MAX) {
        lks_error_set(&wanted, "an integer of at least %d", low);
    } else {
        lks_error_set(&wanted, "an integer from %d to %s", low, lks_count(high).text);
    }
    return lks_field_refuse(fields, name, wanted.message);
}

bool lks_field_list(const lks_fields *fields, const char *name, size_t limit, const json_t **list) {
    *list = lks_member(fields->object, name);
    if (*list && !json_is_array(*list)) {
        return lks_field_refuse(fields, name, "a list");
    }
    if (json_array_size(*list) > limit) {
        return LKS_REFUSE(fields->refusal, "limit_exceeded",
                          "`%s` has %s entries, but the limit is %s", name,
                          lks_count(json_array_size(*list)).text, lks_count(limit).text);
    }
    return true;
}

bool lks_read_token_ids(const json_t *list, const char *name, int vocabulary, lks_tokens *tokens,
                        lks_refusal *refusal) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *element = json_array_get(list, i);
        int64_t token = 0;
        if (!lks_json_whole(element, &token) || token < 0 || token >= vocabulary) {
            return LKS_REFUSE(refusal, "invalid_value",
                              "`%s[%zu]` is %s, but must be a token id in the vocabulary, 0 to %d",
                              name, i, lks_quote(element).text, vocabulary - 1);
        }
        LKS_PUSH(tokens, (int32_t)token);
    }
    return true;
}

typedef struct {
    double low, high;
    const char *words;
} number_range;

static bool read_number(const lks_fields *fields, const char *name, number_range range,
                        float *value) {
    const json_t *member = lks_member(fields->object, name);
    if (!member) {
        return true;
    }
    double number = json_number_value(member);
    if (!json_is_number(member) || number < range.low || number > range.high) {
        return lks_field_refuse(fields, name, range.words);
    }
    /* Zero has its own meaning in every field, so nothing positive may round to it. */
    *value = number > 0 ? (float)fmin(fmax(number, FLT_MIN), FLT_MAX) : (float)number;
    return true;
}

bool lks_field_sampling(const lks_fields *fields, lks_sampling *sampling) {
    const number_range not_negative = {0, INFINITY, "a number of at least 0"};
    const number_range positive = {DBL_MIN, INFINITY, "a number above 0"};
    const number_range share = {0, 1, "a number from 0 to 1"};
    const number_range positive_share = {DBL_MIN, 1, "a number above 0 and at most 1"};
    return read_number(fields, "temperature", not_negative, &sampling->temperature) &&
           read_number(fields, "top_p", positive_share, &sampling->top_p) &&
           read_number(fields, "min_p", share, &sampling->min_p) &&
           read_number(fields, "repetition_penalty", positive, &sampling->repetition_penalty) &&
           lks_field_integer(fields, "top_k", -1, INT_MAX, &sampling->top_k);
}

bool lks_field_penalties(const lks_fields *fields, lks_sampling *sampling) {
    const number_range range = {-2, 2, "a number from -2 to 2"};
    return read_number(fields, "frequency_penalty", range, &sampling->frequency_penalty) &&
           read_number(fields, "presence_penalty", range, &sampling->presence_penalty);
}
