/* What the sampler is asked for one row of logits, and what it answers. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/numbers.h"

enum {
    LKS_MAX_TOP_LOGPROBS = 20,
    LKS_MAX_LOGIT_EDITS = 2048, /* for one row */
    LKS_NO_TOKEN = -1,
};

/* A sequence's history holds one uint16_t for each token of the vocabulary. */
enum {
    LKS_HISTORY_IN_PROMPT = 0x8000,
    LKS_HISTORY_COUNT = 0x7FFF, /* times generated; it saturates */
};

/* A mask has a bit for each token, which is set if the token may be drawn. */
LKS_INLINE int lks_mask_words(int vocabulary) {
    return (int)lks_divide_up(vocabulary, 32);
}

LKS_INLINE bool lks_mask_allows(const uint32_t *mask, int token) {
    return mask[token / 32] >> token % 32 & 1;
}

LKS_INLINE void lks_mask_allow(uint32_t *mask, int token) {
    mask[token / 32] |= 1u << token % 32;
}

/* Adds `bias` to a token's logit; -INFINITY forbids the token. */
typedef struct {
    int32_t token;
    float bias;
} lks_logit_edit;

typedef struct {
    float temperature;        /* 0 is greedy */
    float min_p;              /* 0 is off */
    int32_t top_k;            /* 0 is off */
    float top_p;              /* 1 is off */
    float repetition_penalty; /* 1 is off */
    float frequency_penalty, presence_penalty;
} lks_sampling;

LKS_INLINE bool lks_sampling_has_penalties(const lks_sampling *sampling) {
    return sampling->repetition_penalty != 1 || sampling->frequency_penalty != 0 ||
           sampling->presence_penalty != 0;
}

LKS_INLINE float lks_penalise(const lks_sampling *sampling, float logit, uint16_t history) {
    if (history == 0) {
        return logit;
    }
    logit = logit > 0 ? logit / sampling->repetition_penalty : logit * sampling->repetition_penalty;
    int count = history & LKS_HISTORY_COUNT;
    return count ? logit - sampling->frequency_penalty * count - sampling->presence_penalty : logit;
}

/* The steps, in order:
 *   1. Log-probabilities and the rank come from the raw logits.
 *   2. Edits are added, and then penalties applied. NaN counts as -INFINITY, and so does every
 *      token that the row's mask leaves out.
 *   3. Greedy takes the largest logit, and the lowest id among equals.
 *   4. Otherwise logits are divided by the temperature. min_p keeps tokens with at least that share
 *      of the best probability; top_k keeps those with fewer than k strictly above them; top_p
 *      keeps those whose strictly likelier survivors weigh under p of all survivors.
 *   5. The survivor with the largest scaled logit plus Gumbel noise (kernels/random.h) is drawn.
 *      Unlike a draw from the cumulative sum, this rarely changes when logits round differently. */
typedef struct {
    lks_sampling sampling;
    int32_t slot;         /* whose history to read, and whose last token to set */
    int32_t forced_token; /* score this prompt token and change no state; or LKS_NO_TOKEN: draw */
    int32_t logprobs;     /* how many alternatives to report, or -1 for no log-probability */
    int32_t first_edit, edits; /* a range of the step's edits, whose tokens are distinct */
    bool masked;
    uint64_t noise_key;
} lks_sample_row;

typedef struct {
    int32_t token; /* LKS_NO_TOKEN if the largest logit after step 2 is not finite */
    /* The rest means something only where log-probabilities were asked for. */
    float logprob;
    int32_t rank; /* 1 + the number of strictly likelier tokens */
    /* Likeliest first, lowest id among equals; LKS_NO_TOKEN once the finite logits run out. */
    int32_t top_tokens[LKS_MAX_TOP_LOGPROBS];
    float top_logprobs[LKS_MAX_TOP_LOGPROBS];
} lks_sample;
