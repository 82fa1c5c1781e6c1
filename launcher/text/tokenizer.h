/* Text to token ids, as tokenizer.json describes and with the ids that the `tokenizers` library
 * gives. A loaded tokenizer never changes, so any number of threads may use it at once.
 * detokenizer.h goes the other way. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/array.h"
#include "base/error.h"
#include "kernels/sampling.h"

typedef struct lks_tokenizer lks_tokenizer;

/* Builds a tokenizer from the bytes of tokenizer.json, which it does not keep. A component that is
 * not supported is an error that names it. */
lks_tokenizer *lks_tokenizer_load(const char *json, size_t length, lks_error *error);

/* Accepts NULL. */
void lks_tokenizer_free(lks_tokenizer *tokenizer);

/* Appends the ids of `text`, which may hold zero bytes. Added tokens such as "<|im_start|>" are
 * always recognised in the text; `add_special_tokens` says whether the post-processor's, such as
 * the beginning-of-sequence token, go around it. Pass false for a rendered chat, which has its own.
 * Text that is not valid UTF-8 is an error. On an error `tokens` keeps its count. */
bool lks_tokenizer_encode(const lks_tokenizer *tokenizer, const char *text, size_t length,
                          bool add_special_tokens, lks_tokens *tokens, lks_error *error);

/* The id of the token that tokenizer.json spells as `name` ("<|eot_id|>"), or LKS_NO_TOKEN. */
int32_t lks_tokenizer_find(const lks_tokenizer *tokenizer, const char *name, size_t length);

/* One more than the highest id. A model's logits may have more rows than this. */
int32_t lks_tokenizer_size(const lks_tokenizer *tokenizer);
