#include "launcher/api/chat_format.h"

#include <string.h>

#include "launcher/text/detokenizer.h"

static const lks_chat_syntax *const SYNTAXES[] = {&lks_harmony, &lks_gemma, &lks_tags};

lks_chat_format lks_chat_format_find(const lks_tokenizer *tokenizer, const char *template) {
    for (size_t i = 0; i < LKS_LENGTH(SYNTAXES); i++) {
        lks_chat_format format = {.syntax = SYNTAXES[i], .tokenizer = tokenizer};
        for (int mark = 0; mark < format.syntax->mark_count; mark++) {
            const char *name = format.syntax->marks[mark];
            format.marks[mark] = lks_tokenizer_find(tokenizer, name, strlen(name));
        }
        if (format.syntax->adopt(&format, template)) {
            return format;
        }
    }
    return (lks_chat_format){0};
}

/* The mark's index, or -1. */
static int find_mark(const lks_chat_format *format, int32_t token) {
    int mark = format->syntax->mark_count - 1;
    while (mark >= 0 && format->marks[mark] != token) {
        mark--;
    }
    return mark;
}

bool lks_chat_format_has_mark(const lks_chat_format *format, int32_t token) {
    return find_mark(format, token) >= 0;
}

/* The first mark does, and so does a special token of the template's own, such as <|im_start|>. */
static bool starts_afresh(const lks_chat_format *format, int32_t token) {
    int mark = find_mark(format, token);
    return mark == 0 || (mark < 0 && lks_token_is_special(format->tokenizer, token));
}

lks_chat_place lks_chat_format_start(const lks_chat_format *format, const lks_tokens *prompt) {
    size_t start = prompt->count - 1;
    while (start > 0 && !starts_afresh(format, prompt->items[start])) {
        start--;
    }
    lks_chat_place place = {0};
    for (size_t i = start; i < prompt->count; i++) {
        if (!lks_chat_format_read(format, &place, prompt->items[i])) {
            place.padding = 0;
        }
    }
    place.begun = false; /* the name of the role is not part of the answer */
    return place;
}

bool lks_chat_format_read(const lks_chat_format *format, lks_chat_place *place, int32_t token) {
    int mark = find_mark(format, token);
    if (mark >= 0 && format->syntax->read_mark(place, mark)) {
        return true;
    }
    size_t length = 0;
    const char *bytes = lks_token_bytes(format->tokenizer, token, &length);
    format->syntax->read_text(place, bytes, length);
    return false;
}

void lks_chat_place_free(lks_chat_place *place) {
    lks_buffer_free(&place->header);
    lks_buffer_free(&place->function);
}
