#include "launcher/api/json_text.h"

#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

static bool needs_escape(int32_t character) {
    return character < 0x20 || character == '"' || character == '\\' || character == 0x85 ||
           character == 0x2028 || character == 0x2029;
}

static void write_escape(lks_buffer *json, int32_t character) {
    static const char letters[] = {
        ['\n'] = 'n', ['\r'] = 'r', ['\t'] = 't', ['"'] = '"', ['\\'] = '\\',
    };
    if ((size_t)character < sizeof letters && letters[character]) {
        lks_buffer_append(json, (char[]){'\\', letters[character]}, 2);
    } else {
        lks_buffer_format(json, "\\u%04x", (unsigned)character);
    }
}

void lks_json_write_string(lks_buffer *json, const char *bytes, size_t length) {
    const uint8_t *text = (const uint8_t *)(bytes ? bytes : "");
    lks_buffer_append(json, "\"", 1);
    size_t written = 0;
    for (size_t at = 0; at < length;) {
        int32_t character = text[at];
        utf8proc_ssize_t size =
            character < 0x80 ? 1 : utf8proc_iterate(text + at, length - at, &character);
        size_t next = at + (size > 0 ? size : 1);
        if (size <= 0 || needs_escape(character)) {
            lks_buffer_append(json, text + written, at - written);
            write_escape(json, size > 0 ? character : 0xFFFD);
            written = next;
        }
        at = next;
    }
    lks_buffer_append(json, text + written, length - written);
    lks_buffer_append(json, "\"", 1);
}

void lks_json_write_integer(lks_buffer *json, int64_t value) {
    char digits[24];
    int length = snprintf(digits, sizeof digits, "%lld", (long long)value);
    lks_buffer_append(json, digits, length);
}

void lks_json_write_float(lks_buffer *json, float value) {
    char digits[32];
    int length = snprintf(digits, sizeof digits, "%.9g", value);
    lks_buffer_append(json, digits, length);
    if (!strpbrk(digits, ".e")) {
        lks_buffer_append_string(json, ".0");
    }
}

void lks_json_write_comma(lks_buffer *json) {
    char last = json->data[json->length - 1];
    if (last != '[' && last != '{') {
        lks_buffer_append(json, ",", 1);
    }
}

void lks_json_write_ids(lks_buffer *json, const char *name, const lks_tokens *tokens) {
    lks_json_write_comma(json);
    lks_buffer_format(json, "\"%s\":[", name);
    for (size_t i = 0; i < tokens->count; i++) {
        lks_json_write_comma(json);
        lks_json_write_integer(json, tokens->items[i]);
    }
    lks_buffer_append_string(json, "]");
}
