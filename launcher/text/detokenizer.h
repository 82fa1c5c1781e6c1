/* Token ids to text, a token at a time. The pieces of a sequence are each whole, valid UTF-8, and
 * together they equal what the `tokenizers` library decodes from all of its ids at once. Bytes that
 * spell no character become U+FFFD. Any id is accepted: one that has no token gives no text. */
#pragma once

#include "base/buffer.h"
#include "launcher/text/tokenizer.h"

/* The state of one sequence. Its fields are private. */
typedef struct {
    const lks_tokenizer *tokenizer;
    bool skip_special_tokens;
    bool started;    /* a token has been decoded */
    int to_strip;    /* leading characters that the decoder may still remove */
    lks_buffer held; /* bytes whose text depends on the tokens to come */
} lks_detokenizer;

/* Starts a sequence that continues `prompt`, which may be empty and is not kept. The prompt gives
 * no text. It matters because some decoders drop the space before the first word of a text, and a
 * continuation must keep that space. */
lks_detokenizer lks_detokenizer_start(const lks_tokenizer *tokenizer, bool skip_special_tokens,
                                      const int32_t *prompt, size_t prompt_count);

/* Appends to `text` what `token` settles, which may be nothing. */
void lks_detokenizer_push(lks_detokenizer *detokenizer, int32_t token, lks_buffer *text);

/* Appends what was held back, at the end of the sequence. */
void lks_detokenizer_finish(lks_detokenizer *detokenizer, lks_buffer *text);

/* Releases the state, finished or not. Accepts a zeroed one. */
void lks_detokenizer_free(lks_detokenizer *detokenizer);

/* Appends the text of a whole sequence. */
void lks_detokenize(const lks_tokenizer *tokenizer, const int32_t *tokens, size_t count,
                    bool skip_special_tokens, lks_buffer *text);

/* The bytes that `token` stands for inside a text, which may be part of a character. They belong to
 * the tokenizer and are never NULL. */
const char *lks_token_bytes(const lks_tokenizer *tokenizer, int32_t token, size_t *length);

/* Whether `skip_special_tokens` leaves it out. */
bool lks_token_is_special(const lks_tokenizer *tokenizer, int32_t token);

/* Appends those bytes as valid UTF-8: a token's name in log-probabilities. */
void lks_token_text(const lks_tokenizer *tokenizer, int32_t token, lks_buffer *text);
