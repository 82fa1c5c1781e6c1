/* Measures how much of a batch's prompts an unlimited prefix cache would spare. It counts whole
 * pages of tokens, as the cache does, in about 50 MiB at most: exactly up to a million distinct
 * pages, and beyond that from a sample of at least half as many. A zeroed one is ready. */
#pragma once

#include "launcher/batch/digest_set.h"
#include "rank/schedule/image.h"

typedef struct {
    lks_digest_set sample; /* of prefixes: those whose digest ends in `sparseness` zero bits */
    int sparseness;
    int64_t pages;
} lks_prefix_share;

void lks_prefix_share_add(lks_prefix_share *share, const lks_tokens *prompt,
                          const lks_prompt_images *images);

/* The tokens in pages that an earlier prompt had too, with all before them. */
int64_t lks_prefix_share_tokens(const lks_prefix_share *share);

void lks_prefix_share_free(lks_prefix_share *share);
