/* What goes into the engine, and what comes out: token ids, never text. */
#pragma once

#include "base/array.h"
#include "kernels/sampling.h"
#include "rank/schedule/constraint.h"
#include "rank/schedule/image.h"

enum {
    LKS_MAX_LOGIT_BIASES = LKS_MAX_LOGIT_EDITS / 2,
    LKS_MAX_STOP_TOKENS = LKS_MAX_LOGIT_EDITS / 2,
    LKS_ALL_CHOICES = -1,
};

/* One prompt to continue. The engine copies it, arrays too. The submitter has checked that ids are
 * in the vocabulary, the prompt is not empty, and prompt_tokens + max_tokens <= max_model_len. */
typedef struct {
    int64_t id;  /* unique in the job; names it to cancel */
    void *owner; /* comes back in its events */
    const int32_t *prompt;
    int prompt_tokens;
    lks_prompt_images images; /* the prompt has a placeholder for each of their tokens */
    int adapter; /* 0 for the base model, or one more than its place among the model's */
    int choices;
    int max_tokens; /* 0 only scores the prompt */
    int min_tokens; /* stop tokens are forbidden until this many have been generated */
    lks_sampling sampling;
    uint64_t seed; /* choice i draws with seed + i */
    const int32_t *stop_tokens;
    int stop_token_count;
    const lks_logit_edit *biases; /* for distinct tokens */
    int bias_count;
    lks_constraint constraint;
    int logprobs;        /* alternatives for each generated token, or -1 for no log-probabilities */
    int prompt_logprobs; /* the same for each prompt token after the first */
} lks_generation;

typedef enum {
    LKS_EVENT_PROMPT_SCORE, /* once for each prompt token after the first, in order */
    LKS_EVENT_TOKEN,        /* a stop token is delivered too */
    LKS_EVENT_FINISH,       /* exactly once for each choice, as its last event */
} lks_event_kind;

typedef enum {
    LKS_FINISH_STOP,
    LKS_FINISH_LENGTH,
    LKS_FINISH_CANCELLED,
    LKS_FINISH_NO_TOKEN, /* every token was forbidden, or the logits were not finite */
} lks_finish;

/* Prompt scores belong to choice 0, and come before any token of the generation. */
typedef struct {
    void *owner;
    lks_event_kind kind;
    int choice;
    int32_t token;
    int score;         /* index in `scores`, or -1 if no log-probability was asked for */
    lks_finish finish; /* with LKS_EVENT_FINISH, as is the next */
    int cached_tokens; /* prompt tokens that prefix hits spared when the generation first ran */
} lks_event;

typedef struct {
    LKS_ARRAY(lks_event) events;
    LKS_ARRAY(lks_sample) scores;
} lks_events;
