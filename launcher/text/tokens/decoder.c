#include "launcher/text/tokens/decoder.h"

#include <ctype.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"
#include "launcher/text/tokens/component.h"

static bool read_replacement(lks_token_decoder *decoder, const json_t *component,
                             lks_error *error) {
    LKS_PUSH(&decoder->replacements, (lks_replacement){0});
    lks_replacement *replacement = &decoder->replacements.items[decoder->replacements.count - 1];
    if (lks_component_is(component, "Replace")) {
        lks_span content = lks_span_of_json(json_object_get(component, "content"));
        lks_buffer_append(&replacement->content, content.data, content.length);
        return lks_pattern_read(&replacement->pattern, component, error);
    }
    lks_buffer_append_string(&replacement->content, " ");
    replacement->vanishes_in_first = lks_component_prepend_scheme(component) != LKS_PREPEND_NEVER;
    return lks_pattern_from_string(
        &replacement->pattern, lks_span_of_json(json_object_get(component, "replacement")), error);
}

static bool read_strip(lks_token_decoder *decoder, const json_t *component, lks_error *error) {
    if (!decoder->fused || decoder->stripped.data ||
        json_integer_value(json_object_get(component, "stop")) != 0) {
        return LKS_FAIL(error, "Strip is supported only once, after Fuse, and with \"stop\": 0");
    }
    lks_buffer_append_string(&decoder->stripped, lks_component_text(component, "content"));
    decoder->strip_count =
        lks_min(json_integer_value(json_object_get(component, "start")), INT_MAX);
    return true;
}

static bool read_component(void *target, const json_t *component, lks_error *error) {
    lks_token_decoder *decoder = target;
    bool tokens_joined = decoder->fused || decoder->byte_fallback;
    if (lks_component_is(component, "Fuse")) {
        decoder->fused = true;
        return true;
    }
    if (lks_component_is(component, "Strip")) {
        return read_strip(decoder, component, error);
    }
    if (lks_component_is(component, "ByteLevel")) {
        decoder->byte_level = decoder->fused = true;
    } else if (lks_component_is(component, "ByteFallback")) {
        decoder->byte_fallback = true;
    } else if (!lks_component_is(component, "Replace") &&
               !lks_component_is(component, "Metaspace")) {
        return lks_component_refuse(
            component, "ByteLevel, Metaspace, Replace, ByteFallback, Fuse and Strip", error);
    } else if (!read_replacement(decoder, component, error)) {
        return false;
    }
    return !tokens_joined ||
           LKS_FAIL(error, "%s is not supported after ByteLevel, ByteFallback or Fuse",
                    lks_component_text(component, "type"));
}

bool lks_token_decoder_read(lks_token_decoder *decoder, const json_t *component, lks_error *error) {
    decoder->spaced = !component || json_is_null(component);
    return lks_components_read(component, "decoders", read_component, decoder, error);
}

static bool replace_all(const lks_token_decoder *decoder, bool first, lks_buffer *text,
                        lks_error *error) {
    bool ok = true;
    for (size_t i = 0; ok && i < decoder->replacements.count; i++) {
        const lks_replacement *replacement = &decoder->replacements.items[i];
        lks_span content = lks_span_of(&replacement->content);
        if (first && replacement->vanishes_in_first) {
            content.length = 0;
        }
        lks_search search = {0};
        lks_buffer replaced = {0};
        ok = lks_search_replace(&search, &replacement->pattern, lks_span_of(text), content,
                                &replaced, error);
        lks_search_free(&search);
        lks_buffer_free(text);
        *text = replaced;
    }
    return ok;
}

/* A token with a character outside the alphabet, as added tokens may have, stands for itself. */
static void leave_byte_alphabet(lks_buffer *text) {
    lks_span spelled = lks_span_of(text);
    for (size_t at = 0; at < spelled.length;) {
        if (lks_byte_of_character(lks_character_next(spelled, &at)) < 0) {
            return;
        }
    }
    size_t length = 0;
    for (size_t at = 0; at < spelled.length;) {
        text->data[length++] = (char)lks_byte_of_character(lks_character_next(spelled, &at));
    }
    lks_buffer_truncate(text, length);
}

static bool is_fallback_byte(lks_span name) {
    return name.length == strlen("<0xNN>") && memcmp(name.data, "<0x", 3) == 0 &&
           isxdigit((uint8_t)name.data[3]) && isxdigit((uint8_t)name.data[4]) &&
           name.data[5] == '>';
}

/* Appends the token's bytes to the decoder's, and sets its kind. */
static bool decode(lks_token_decoder *decoder, lks_span name, bool first, lks_decoded *token,
                   lks_error *error) {
    lks_buffer text = {0};
    lks_buffer_append_string(&text, decoder->spaced && !first ? " " : "");
    lks_buffer_append(&text, name.data, name.length);
    bool ok = replace_all(decoder, first, &text, error);
    if (decoder->byte_level) {
        leave_byte_alphabet(&text);
    }
    token->kind = LKS_DECODED_BYTES;
    if (decoder->byte_fallback && is_fallback_byte(lks_span_of(&text))) {
        token->kind = LKS_DECODED_FALLBACK;
        text.data[0] = (char)strtol(text.data + 1, NULL, 16);
        lks_buffer_truncate(&text, 1);
    }
    lks_buffer_append(&decoder->bytes, text.data, text.length);
    lks_buffer_free(&text);
    return ok;
}

bool lks_token_decoder_learn(lks_token_decoder *decoder, int32_t id, lks_span name, bool special,
                             lks_error *error) {
    lks_decoded token = {.special = special, .start = decoder->bytes.length};
    if (!decode(decoder, name, false, &token, error)) {
        return false;
    }
    token.middle = decoder->bytes.length;
    if (!decode(decoder, name, true, &token, error)) {
        return false;
    }
    token.end = decoder->bytes.length;
    while (decoder->tokens.count <= (size_t)id) {
        LKS_PUSH(&decoder->tokens, (lks_decoded){.kind = LKS_DECODED_NOTHING});
    }
    decoder->tokens.items[id] = token;
    return true;
}

lks_decoded lks_token_decoder_token(const lks_token_decoder *decoder, int32_t id) {
    if (id < 0 || (size_t)id >= decoder->tokens.count) {
        return (lks_decoded){.kind = LKS_DECODED_NOTHING};
    }
    return decoder->tokens.items[id];
}

lks_span lks_token_decoder_bytes(const lks_token_decoder *decoder, lks_decoded token, bool first) {
    lks_span bytes = lks_span_of(&decoder->bytes);
    return first ? lks_span_between(bytes, token.middle, token.end)
                 : lks_span_between(bytes, token.start, token.middle);
}

void lks_token_decoder_free(lks_token_decoder *decoder) {
    for (size_t i = 0; i < decoder->replacements.count; i++) {
        lks_pattern_free(&decoder->replacements.items[i].pattern);
        lks_buffer_free(&decoder->replacements.items[i].content);
    }
    free(decoder->replacements.items);
    lks_buffer_free(&decoder->stripped);
    free(decoder->tokens.items);
    lks_buffer_free(&decoder->bytes);
}
