#include "launcher/batch/envelope.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/log.h"
#include "launcher/api/field_names.h"

enum {
    PARSE_FLAGS = JSON_ALLOW_NUL | JSON_DECODE_ANY
};

static size_t span_of(const char *text, const char *end, const char *accepted) {
    size_t length = 0;
    while (text + length < end && text[length] && strchr(accepted, text[length])) {
        length++;
    }
    return length;
}

/* Where the value of custom_id starts in a record that jansson refused, or NULL. Quotes inside a
 * string are escaped, so the name cannot be matched there. */
static const char *find_id_text(const lks_record *record) {
    static const char name[] = "\"custom_id\"";
    const char *found = memmem(record->text, record->length, name, strlen(name));
    if (!found) {
        return NULL;
    }
    found += strlen(name);
    return found + span_of(found, record->text + record->length, ": \t\n");
}

/* Numeric ids are often hashes, too large for jansson's integers: this parses one as a string. */
static json_t *parse_with_quoted_id(const lks_record *record) {
    const char *end = record->text + record->length;
    const char *id = find_id_text(record);
    size_t digits = id ? span_of(id, end, "-0123456789") : 0;
    if (digits == 0) {
        return NULL;
    }
    lks_buffer quoted = {0};
    lks_buffer_append(&quoted, record->text, (size_t)(id - record->text));
    lks_buffer_format(&quoted, "\"%.*s\"", (int)digits, id);
    lks_buffer_append(&quoted, id + digits, (size_t)(end - id) - digits);
    json_t *value = json_loadb(quoted.data, quoted.length, PARSE_FLAGS, NULL);
    lks_buffer_free(&quoted);
    return value;
}

static bool refuse_json(const lks_record *record, const json_error_t *cause, lks_refusal *refusal) {
    if (json_error_code(cause) == json_error_stack_overflow) {
        return LKS_REFUSE(refusal, "request_too_deep",
                          "the request is nested deeper than the limit of %s levels",
                          lks_count(JSON_PARSER_MAX_DEPTH).text);
    }
    /* A request need not start its line, so only on later lines is jansson's column the file's. */
    char place[64];
    if (cause->line > 1) {
        snprintf(place, sizeof place, "line %lld, column %d",
                 (long long)record->line + cause->line - 1, cause->column);
    } else {
        snprintf(place, sizeof place, "character %d of the request", cause->column);
    }
    if (json_error_code(cause) == json_error_invalid_utf8) {
        return LKS_REFUSE(refusal, "invalid_encoding",
                          "invalid UTF-8 after %s (%s); save the file as UTF-8", place,
                          cause->text);
    }
    if (strstr(cause->text, "invalid Unicode")) {
        return LKS_REFUSE(refusal, "invalid_encoding",
                          "the string that ends at %s holds a lone surrogate, which is half of a "
                          "character (%s)",
                          place, cause->text);
    }
    return LKS_REFUSE(refusal, "invalid_json", "invalid JSON at %s: %s%s", place, cause->text,
                      strstr(cause->text, "'NaN'") ? "; write null for a field that is unset" : "");
}

static bool read_id(const json_t *id, lks_envelope *envelope) {
    lks_buffer *text = &envelope->custom_id;
    double real = json_real_value(id);
    if (json_is_string(id)) {
        lks_buffer_append(text, json_string_value(id), json_string_length(id));
    } else if (json_is_integer(id)) {
        lks_buffer_format(text, "%" JSON_INTEGER_FORMAT, json_integer_value(id));
    } else if (json_is_real(id)) {
        lks_buffer_format(text, real == floor(real) ? "%.0f" : "%.15g", real);
    } else if (id && !json_is_null(id)) {
        return LKS_REFUSE(&envelope->refusal, "invalid_custom_id",
                          "`custom_id` must be a string or a number");
    }
    return true;
}

static json_t *parse(const lks_record *record, lks_envelope *envelope) {
    json_error_t cause;
    json_t *value = json_loadb(record->text, record->length, PARSE_FLAGS, &cause);
    if (!value && json_error_code(&cause) == json_error_numeric_overflow) {
        value = parse_with_quoted_id(record);
    }
    if (value) {
        return value;
    }
    const char *id_text = record->kind == LKS_RECORD_WHOLE ? find_id_text(record) : NULL;
    if (id_text) {
        json_t *id = json_loadb(id_text, (size_t)(record->text + record->length - id_text),
                                PARSE_FLAGS | JSON_DISABLE_EOF_CHECK, NULL);
        read_id(id, envelope);
        json_decref(id);
    }
    refuse_json(record, &cause, &envelope->refusal);
    return NULL;
}

static bool read_address(const json_t *object, lks_envelope *envelope) {
    const json_t *method = lks_member(object, "method");
    if (method && (!json_is_string(method) || strcasecmp(json_string_value(method), "POST") != 0)) {
        return LKS_REFUSE(&envelope->refusal, "invalid_method",
                          "`method` is %s, but must be \"POST\"", lks_quote(method).text);
    }
    const json_t *url = lks_member(object, "url");
    if (url && !json_is_string(url)) {
        return LKS_REFUSE(&envelope->refusal, "invalid_url",
                          "`url` must be a string, such as \"/v1/chat/completions\"");
    }
    if (url &&
        !lks_route_find(json_string_value(url), &envelope->route, &envelope->refusal.error)) {
        envelope->refusal.code = "invalid_url";
        return false;
    }
    return true;
}

/* Users' own notes may lie beside the body. A field there was meant for the model. */
static bool check_beside_body(json_t *object, lks_refusal *refusal) {
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach(object, name, value) {
        if (!json_is_null(value) && lks_field_matters(name)) {
            return LKS_REFUSE(refusal, "invalid_request", "`%s` must be inside `body`", name);
        }
    }
    return true;
}

static bool read_object(json_t *object, lks_envelope *envelope) {
    if (!json_is_object(object)) {
        return LKS_REFUSE(&envelope->refusal, "invalid_request",
                          "a request must be a JSON object, such as {\"prompt\": \"...\"}");
    }
    if (!read_id(lks_member(object, "custom_id"), envelope) || !read_address(object, envelope)) {
        return false;
    }
    json_t *body = lks_member(object, "body");
    if (body && !check_beside_body(object, &envelope->refusal)) {
        return false;
    }
    if (body) {
        envelope->body = json_incref(body);
        return true;
    }
    static const char *const envelope_names[] = {"custom_id", "method", "url", "body"};
    for (size_t i = 0; i < LKS_LENGTH(envelope_names); i++) {
        json_object_del(object, envelope_names[i]);
    }
    if (json_object_size(object) == 0) {
        return LKS_REFUSE(&envelope->refusal, "invalid_request",
                          "the request has no body, and no prompt or messages");
    }
    envelope->body = json_incref(object);
    return true;
}

void lks_envelope_open(const lks_record *record, lks_envelope *envelope) {
    *envelope = (lks_envelope){.route = LKS_ROUTE_BY_FIELDS};
    if (record->kind == LKS_RECORD_TOO_LARGE) {
        envelope->refusal.code = "request_too_large";
        lks_error_set(&envelope->refusal.error, "the request is larger than the limit of %d MiB",
                      LKS_MAX_RECORD_BYTES >> 20);
    } else if (record->kind == LKS_RECORD_OPEN_ARRAY) {
        envelope->refusal.code = "invalid_json";
        lks_error_set(&envelope->refusal.error,
                      "the array of requests has no closing ']'; the file may have been cut short");
    } else {
        json_t *value = parse(record, envelope);
        if (value) {
            read_object(value, envelope);
        }
        json_decref(value);
    }
}
