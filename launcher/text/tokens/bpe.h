/* The "model" of tokenizer.json, which turns one word into tokens: each character becomes a symbol,
 * and the symbols merge. A byte-level tokenizer is the same model over the byte alphabet. */
#pragma once

#include <jansson.h>

#include "launcher/text/tokens/merges.h"
#include "launcher/text/tokens/vocabulary.h"

enum {
    LKS_BPE_TABLED_CHARACTERS = 0x180 /* covers the byte alphabet */
};

/* Ids are LKS_NO_TOKEN where the model has no such token. */
typedef struct {
    lks_vocabulary vocabulary;
    lks_merges merges;
    int32_t characters[LKS_BPE_TABLED_CHARACTERS];
    int32_t fallback_bytes[256]; /* <0x00> to <0xFF>, for characters that have no token */
    int32_t unknown;             /* for those that have no bytes either; without it they vanish */
    bool fuse_unknown;
    bool ignore_merges; /* a word that is in the vocabulary is one token */
} lks_bpe;

/* Fills a zeroed model. Free it also if this fails. */
bool lks_bpe_read(lks_bpe *bpe, const json_t *model, lks_error *error);

void lks_bpe_free(lks_bpe *bpe);

/* One thread's memory for encoding. A zeroed one is ready. */
typedef struct {
    lks_tokens symbols;
    lks_merge_scratch merging;
} lks_bpe_scratch;

/* Appends the tokens of `word`, which is under 2 GiB. */
void lks_bpe_encode(const lks_bpe *bpe, lks_span word, lks_bpe_scratch *scratch,
                    lks_tokens *tokens);

void lks_bpe_scratch_free(lks_bpe_scratch *scratch);
