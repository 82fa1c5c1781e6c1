#include "launcher/text/detokenizer.h"

#include <string.h>

#include "launcher/text/tokens/decoder.h"

static const lks_span REPLACEMENT_CHARACTER = {"\xEF\xBF\xBD", 3};

/* Appends whole characters, less those that the decoder strips from the start of a text. */
static void emit(lks_detokenizer *detokenizer, lks_span characters, lks_buffer *text) {
    lks_span stripped = lks_span_of(&lks_tokenizer_decoder(detokenizer->tokenizer)->stripped);
    while (detokenizer->to_strip > 0 && characters.length > 0) {
        if (stripped.length > 0 && characters.length >= stripped.length &&
            memcmp(characters.data, stripped.data, stripped.length) == 0) {
            characters = lks_span_between(characters, stripped.length, characters.length);
            detokenizer->to_strip--;
        } else {
            detokenizer->to_strip = 0;
        }
    }
    lks_buffer_append(text, characters.data, characters.length);
}

/* For bytes that do not start with a whole character: how many of them could start one. */
static size_t character_beginning(lks_span bytes) {
    uint8_t lead = bytes.data[0];
    if (lead < 0xC2 || lead > 0xF4) {
        return 0;
    }
    /* The second byte rules out overlong forms, surrogates and what lies past U+10FFFF. */
    uint8_t lowest = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    uint8_t highest = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    if (bytes.length < 2 || (uint8_t)bytes.data[1] < lowest || (uint8_t)bytes.data[1] > highest) {
        return 1;
    }
    return bytes.length > 2 && (bytes.data[2] & 0xC0) == 0x80 ? 3 : 2;
}

/* Emits `bytes`, with one U+FFFD for each broken character, and returns how many it used. Unless
 * they are the `last`, an unfinished character at their end is left for later. */
static size_t emit_bytes(lks_detokenizer *detokenizer, lks_span bytes, bool last,
                         lks_buffer *text) {
    size_t at = 0;
    while (at < bytes.length) {
        lks_span rest = lks_span_between(bytes, at, bytes.length);
        size_t valid = lks_valid_prefix(rest);
        if (valid > 0) {
            emit(detokenizer, lks_span_between(rest, 0, valid), text);
            at += valid;
            continue;
        }
        size_t begun = character_beginning(rest);
        if (begun == rest.length && !last) {
            break;
        }
        emit(detokenizer, REPLACEMENT_CHARACTER, text);
        at += begun > 0 ? begun : 1;
    }
    return at;
}

/* One bad byte turns a whole run of <0xNN> tokens into U+FFFD, so a run is held until it ends. */
static void end_fallback_run(lks_detokenizer *detokenizer, lks_buffer *text) {
    lks_span run = lks_span_of(&detokenizer->held);
    if (lks_valid_prefix(run) == run.length) {
        emit(detokenizer, run, text);
    } else {
        for (size_t i = 0; i < run.length; i++) {
            emit(detokenizer, REPLACEMENT_CHARACTER, text);
        }
    }
    lks_buffer_truncate(&detokenizer->held, 0);
}

static void release(lks_detokenizer *detokenizer, bool last, lks_buffer *text) {
    lks_buffer *held = &detokenizer->held;
    size_t used = emit_bytes(detokenizer, lks_span_of(held), last, text);
    if (used > 0) {
        memmove(held->data, held->data + used, held->length - used);
        lks_buffer_truncate(held, held->length - used);
    }
}

void lks_detokenizer_push(lks_detokenizer *detokenizer, int32_t token, lks_buffer *text) {
    const lks_token_decoder *decoder = lks_tokenizer_decoder(detokenizer->tokenizer);
    lks_decoded decoded = lks_token_decoder_token(decoder, token);
    if (decoded.kind == LKS_DECODED_NOTHING ||
        (decoded.special && detokenizer->skip_special_tokens)) {
        return;
    }
    if (decoder->byte_fallback && decoded.kind != LKS_DECODED_FALLBACK) {
        end_fallback_run(detokenizer, text);
    }
    lks_span bytes = lks_token_decoder_bytes(decoder, decoded, !detokenizer->started);
    detokenizer->started = true;
    lks_buffer_append(&detokenizer->held, bytes.data, bytes.length);
    if (decoded.kind != LKS_DECODED_FALLBACK) {
        release(detokenizer, false, text);
    }
}

void lks_detokenizer_finish(lks_detokenizer *detokenizer, lks_buffer *text) {
    if (lks_tokenizer_decoder(detokenizer->tokenizer)->byte_fallback) {
        end_fallback_run(detokenizer, text);
    } else {
        release(detokenizer, true, text);
    }
}

lks_detokenizer lks_detokenizer_start(const lks_tokenizer *tokenizer, bool skip_special_tokens,
                                      const int32_t *prompt, size_t prompt_count) {
    lks_detokenizer detokenizer = {.tokenizer = tokenizer,
                                   .skip_special_tokens = skip_special_tokens,
                                   .to_strip = lks_tokenizer_decoder(tokenizer)->strip_count};
    lks_buffer unwanted = {0};
    for (size_t i = 0; i < prompt_count && (!detokenizer.started || detokenizer.to_strip > 0);
         i++) {
        lks_detokenizer_push(&detokenizer, prompt[i], &unwanted);
    }
    lks_detokenizer_finish(&detokenizer, &unwanted);
    lks_buffer_free(&unwanted);
    return detokenizer;
}

void lks_detokenizer_free(lks_detokenizer *detokenizer) {
    lks_buffer_free(&detokenizer->held);
}

void lks_detokenize(const lks_tokenizer *tokenizer, const int32_t *tokens, size_t count,
                    bool skip_special_tokens, lks_buffer *text) {
    lks_detokenizer detokenizer = lks_detokenizer_start(tokenizer, skip_special_tokens, NULL, 0);
    for (size_t i = 0; i < count; i++) {
        lks_detokenizer_push(&detokenizer, tokens[i], text);
    }
    lks_detokenizer_finish(&detokenizer, text);
    lks_detokenizer_free(&detokenizer);
}

const char *lks_token_bytes(const lks_tokenizer *tokenizer, int32_t token, size_t *length) {
    const lks_token_decoder *decoder = lks_tokenizer_decoder(tokenizer);
    lks_span bytes =
        lks_token_decoder_bytes(decoder, lks_token_decoder_token(decoder, token), false);
    *length = bytes.length;
    return bytes.data;
}

bool lks_token_is_special(const lks_tokenizer *tokenizer, int32_t token) {
    return lks_token_decoder_token(lks_tokenizer_decoder(tokenizer), token).special;
}

void lks_token_text(const lks_tokenizer *tokenizer, int32_t token, lks_buffer *text) {
    lks_span bytes;
    bytes.data = lks_token_bytes(tokenizer, token, &bytes.length);
    lks_detokenizer inside_a_text = {.tokenizer = tokenizer};
    emit_bytes(&inside_a_text, bytes, true, text);
}
