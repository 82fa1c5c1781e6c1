/* The "decoder" of tokenizer.json. Whatever it does to a token by itself is done once, at load;
 * what depends on a token's neighbours is left to the detokenizer. */
#pragma once

#include "base/array.h"
#include "launcher/text/tokens/pattern.h"

typedef enum {
    LKS_DECODED_NOTHING,  /* no token has this id */
    LKS_DECODED_BYTES,    /* they join the neighbours' bytes, and may be part of a character */
    LKS_DECODED_FALLBACK, /* one byte, <0xNN>; a run of these is valid UTF-8 or is lost whole */
} lks_decoded_kind;

typedef struct {
    lks_decoded_kind kind;
    bool special;
    size_t start, middle, end; /* in `bytes`: as a later token, and from `middle` as the first */
} lks_decoded;

typedef struct {
    lks_pattern pattern;
    lks_buffer content;
    bool vanishes_in_first; /* in a text's first token, matches are dropped */
} lks_replacement;

typedef struct {
    /* The decoder, in the order that it applies. */
    bool spaced; /* there is none, so spaces join the tokens */
    LKS_ARRAY(lks_replacement) replacements;
    bool byte_level, byte_fallback, fused;
    lks_buffer stripped; /* a character, which is removed from the start of the text ... */
    int strip_count;     /* ... this many times at most */

    LKS_ARRAY(lks_decoded) tokens; /* by id */
    lks_buffer bytes;
} lks_token_decoder;

/* Fills a zeroed decoder, as yet without tokens. Free it also if this fails. */
bool lks_token_decoder_read(lks_token_decoder *decoder, const json_t *component, lks_error *error);

/* Decodes the token `name` for later. It takes the place of an earlier token with that id. */
bool lks_token_decoder_learn(lks_token_decoder *decoder, int32_t id, lks_span name, bool special,
                             lks_error *error);

/* Accepts any id. */
lks_decoded lks_token_decoder_token(const lks_token_decoder *decoder, int32_t id);

lks_span lks_token_decoder_bytes(const lks_token_decoder *decoder, lks_decoded token, bool first);

void lks_token_decoder_free(lks_token_decoder *decoder);

/* A tokenizer's decoder, for the detokenizer. */
struct lks_tokenizer;
const lks_token_decoder *lks_tokenizer_decoder(const struct lks_tokenizer *tokenizer);
