/* Unicode as the `tokenizers` library sees it. Its regular expressions know Unicode 16 and its
 * normalizers Unicode 9, while PCRE2 and utf8proc know whatever the system ships; token ids must
 * not depend on that. Text is valid UTF-8 unless a call says otherwise. */
#pragma once

#include <stdint.h>

#include "base/buffer.h"

/* Bytes that belong to someone else. */
typedef struct {
    const char *data;
    size_t length;
} lks_span;

static inline lks_span lks_span_between(lks_span text, size_t start, size_t end) {
    return (lks_span){text.data + start, end - start};
}

static inline lks_span lks_span_of(const lks_buffer *buffer) {
    return (lks_span){buffer->data ? buffer->data : "", buffer->length};
}

/* Reads the character at `*at` and steps over it. */
static inline int32_t lks_character_next(lks_span text, size_t *at) {
    int32_t character = (uint8_t)text.data[(*at)++];
    if (character < 0x80) {
        return character;
    }
    int following = 1 + (character >= 0xE0) + (character >= 0xF0);
    character &= 0x3F >> following;
    for (; following > 0; following--) {
        character = character << 6 | (text.data[(*at)++] & 0x3F);
    }
    return character;
}

/* Reads the character before `*at` and steps back over it. */
int32_t lks_character_previous(lks_span text, size_t *at);

void lks_character_append(lks_buffer *text, int32_t character);

bool lks_character_is_space(int32_t character);
bool lks_character_is_word(int32_t character);

/* How many bytes at the start of `bytes`, which may be anything, are whole and valid characters. */
size_t lks_valid_prefix(lks_span bytes);

/* Returns `text` with each character that is newer than Unicode 14 replaced by an old one of the
 * same category and length, so that offsets hold. A changed text lives in `scratch`. */
lks_span lks_with_stand_ins(lks_span text, lks_buffer *scratch);

/* Whether normalizing must pass `character` through, and neither reorder nor compose across it. */
bool lks_character_is_inert(int32_t character);

/* The byte-level alphabet, which gives each byte a printable character. */
int32_t lks_character_of_byte(uint8_t byte);
int lks_byte_of_character(int32_t character); /* -1 outside the alphabet */
