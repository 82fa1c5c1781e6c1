#include "launcher/api/tool_calls.h"

#include <string.h>
#include <strings.h>

#include "launcher/api/chat_format.h"
#include "launcher/api/fields.h"
#include "launcher/api/json_text.h"

enum {
    MAX_DEPTH = 64, /* of arguments with bare keys */
};

typedef struct {
    const char *at, *end;
} cursor;

static size_t length_of(cursor text) {
    return text.end - text.at;
}

static bool is_space(char byte) {
    return byte == ' ' || byte == '\n' || byte == '\t' || byte == '\r';
}

/* Passes white space, and then `word` if that comes next. */
static bool take(cursor *text, const char *word) {
    while (text->at < text->end && is_space(*text->at)) {
        text->at++;
    }
    size_t length = strlen(word);
    bool found = length_of(*text) >= length && memcmp(text->at, word, length) == 0;
    text->at += found ? length : 0;
    return found;
}

static bool take_until(cursor *text, const char *word, cursor *before) {
    const char *found = memmem(text->at, length_of(*text), word, strlen(word));
    if (found) {
        *before = (cursor){text->at, found};
        text->at = found + strlen(word);
    }
    return found;
}

static bool at_end(cursor *text) {
    return take(text, "") && text->at == text->end;
}

/* The next JSON value or NULL, and its spelling. Integers may be of any size. */
static json_t *take_value(cursor *text, cursor *spelling) {
    take(text, "");
    json_error_t where;
    size_t flags =
        JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL;
    json_t *value = json_loadb(text->at, length_of(*text), flags, &where);
    *spelling = (cursor){text->at, text->at + (value ? where.position : 0)};
    text->at = spelling->end;
    return value;
}

static bool is_one_value(cursor text) {
    cursor spelling;
    json_t *value = take_value(&text, &spelling);
    bool whole = value && at_end(&text);
    json_decref(value);
    return whole;
}

static void assign(lks_buffer *buffer, const char *bytes, size_t length) {
    lks_buffer_truncate(buffer, 0);
    lks_buffer_append(buffer, bytes, length);
}

/* Some models write the arguments as a string that holds the object. */
static bool read_arguments(const json_t *value, cursor spelling, lks_buffer *arguments) {
    if (json_is_string(value)) {
        spelling.at = json_string_value(value);
        spelling.end = spelling.at + json_string_length(value);
    }
    assign(arguments, spelling.at, length_of(spelling));
    return is_one_value(spelling) && take(&spelling, "{");
}

static bool read_member(cursor *text, lks_tool_call *call) {
    cursor spelling;
    json_t *key = take_value(text, &spelling);
    json_t *value = json_is_string(key) && take(text, ":") ? take_value(text, &spelling) : NULL;
    bool valid = value;
    if (valid && lks_json_says(key, "name")) {
        assign(&call->function, json_string_value(value), json_string_length(value));
    } else if (valid && (lks_json_says(key, "arguments") || lks_json_says(key, "parameters"))) {
        valid = read_arguments(value, spelling, &call->arguments);
    }
    json_decref(key);
    json_decref(value);
    return valid;
}

static bool read_json_call(cursor *text, bool marked, lks_tool_call *call) {
    do {
        if (!read_member(text, call)) {
            return false;
        }
    } while (take(text, ","));
    if (marked && !call->arguments.data) {
        lks_buffer_append_string(&call->arguments, "{}");
    }
    return take(text, "}") && call->arguments.data;
}

static const json_t *parameters_of(const json_t *tools, const char *name) {
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *function = lks_member(json_array_get(tools, i), "function");
        if (lks_json_says(lks_member(function, "name"), name)) {
            return lks_member(lks_member(function, "parameters"), "properties");
        }
    }
    return NULL;
}

/* Whether `schema` names the type, by itself or as one of several. */
static bool has_type(const json_t *schema, const char *name) {
    const json_t *type = lks_member(schema, "type");
    bool found = lks_json_says(type, name);
    for (size_t i = 0; i < json_array_size(type); i++) {
        found = found || lks_json_says(json_array_get(type, i), name);
    }
    const json_t *branches = lks_member(schema, lks_member(schema, "oneOf") ? "oneOf" : "anyOf");
    for (size_t i = 0; i < json_array_size(branches); i++) {
        found = found || has_type(json_array_get(branches, i), name);
    }
    return found;
}

static bool says(cursor text, const char *word) {
    return length_of(text) == strlen(word) && strncasecmp(text.at, word, strlen(word)) == 0;
}

/* Older templates write values as Python prints them, and models learn that. */
static void write_parameter(cursor value, const json_t *schema, lks_buffer *json) {
    value.at += value.at < value.end && value.at[0] == '\n';
    value.end -= value.at < value.end && value.end[-1] == '\n';
    if (has_type(schema, "null") && (says(value, "null") || says(value, "none"))) {
        lks_buffer_append_string(json, "null");
    } else if (has_type(schema, "boolean") && (says(value, "true") || says(value, "false"))) {
        lks_buffer_append_string(json, says(value, "true") ? "true" : "false");
    } else if (!has_type(schema, "string") && is_one_value(value)) {
        lks_buffer_append(json, value.at, length_of(value));
    } else {
        lks_json_write_string(json, value.at, length_of(value));
    }
}

static bool read_xml_call(cursor *text, const json_t *tools, lks_tool_call *call) {
    cursor name;
    if (!take_until(text, ">", &name)) {
        return false;
    }
    assign(&call->function, name.at, length_of(name));
    const json_t *parameters = parameters_of(tools, call->function.data);
    lks_buffer *json = &call->arguments;
    lks_buffer_append_string(json, "{");
    while (take(text, "<parameter=")) {
        cursor value;
        if (!take_until(text, ">", &name) || !take_until(text, "</parameter>", &value)) {
            return false;
        }
        lks_buffer_append_string(json, json->length > 1 ? ", " : "");
        lks_json_write_string(json, name.at, length_of(name));
        lks_buffer_append_string(json, ": ");
        write_parameter(value, json_object_getn(parameters, name.at, length_of(name)), json);
    }
    lks_buffer_append_string(json, "}");
    return take(text, "</function>");
}

/* Each of these turns what it reads, which has bare keys and strings between marks, into JSON. */

static bool translate_string(cursor *text, const char *end, lks_buffer *json) {
    cursor string;
    bool ends = take_until(text, end, &string);
    if (ends) {
        lks_json_write_string(json, string.at, length_of(string));
    }
    return ends;
}

static bool translate_key(cursor *text, lks_buffer *json) {
    bool valid = take(text, LKS_QUOTE_MARK)
                     ? translate_string(text, LKS_QUOTE_MARK, json) && take(text, ":")
                     : translate_string(text, ":", json);
    lks_buffer_append_string(json, ": ");
    return valid;
}

static bool translate_value(cursor *text, int depth, lks_buffer *json);

/* What follows the opening bracket. */
static bool translate_items(cursor *text, bool keyed, int depth, lks_buffer *json) {
    const char *close = keyed ? "}" : "]";
    lks_buffer_append_string(json, keyed ? "{" : "[");
    for (bool first = true; !take(text, close); first = false) {
        lks_buffer_append_string(json, first ? "" : ", ");
        if (!(first || take(text, ",")) || (keyed && !translate_key(text, json)) ||
            depth == MAX_DEPTH || !translate_value(text, depth + 1, json)) {
            return false;
        }
    }
    lks_buffer_append_string(json, close);
    return true;
}

static bool translate_value(cursor *text, int depth, lks_buffer *json) {
    if (take(text, LKS_QUOTE_MARK)) {
        return translate_string(text, LKS_QUOTE_MARK, json);
    }
    bool keyed = take(text, "{");
    if (keyed || take(text, "[")) {
        return translate_items(text, keyed, depth, json);
    }
    cursor spelling;
    json_t *value = take_value(text, &spelling);
    bool valid = value;
    json_decref(value);
    lks_buffer_append(json, spelling.at, length_of(spelling));
    return valid;
}

static bool read_call(cursor *text, bool marked, const json_t *tools, lks_tool_call *call) {
    cursor name;
    if (take(text, "{")) {
        return read_json_call(text, marked, call);
    }
    if (take(text, "<function=")) {
        return read_xml_call(text, tools, call);
    }
    if (!take(text, "call:") || !take_until(text, "{", &name)) {
        return false;
    }
    assign(&call->function, name.at, length_of(name));
    return translate_items(text, true, 0, &call->arguments);
}

bool lks_tool_calls_read(const char *text, size_t length, bool marked, const json_t *tools,
                         lks_tool_calls *calls) {
    cursor rest = {text, text + length};
    size_t earlier = calls->count;
    do {
        lks_tool_call call = {0};
        bool valid = read_call(&rest, marked, tools, &call);
        LKS_PUSH(calls, call);
        if (!valid || call.function.length == 0) {
            lks_tool_calls_truncate(calls, earlier);
            return false;
        }
        take(&rest, ";");
    } while (!at_end(&rest));
    return true;
}

void lks_tool_calls_truncate(lks_tool_calls *calls, size_t count) {
    while (calls->count > count) {
        lks_tool_call *call = &calls->items[--calls->count];
        lks_buffer_free(&call->function);
        lks_buffer_free(&call->arguments);
    }
}
