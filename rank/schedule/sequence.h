/* A submitted generation (a request) and its choices (sequences), as the scheduler tracks them. */
#pragma once

#include <sys/queue.h>

#include "rank/schedule/cache_group.h"
#include "rank/schedule/generation.h"
#include "rank/schedule/prefix_cache.h"

enum {
    LKS_NO_SLOT = -1,
    LKS_NO_REPLICA = -1,
};

typedef struct lks_request lks_request;
typedef struct lks_sequence lks_sequence;

typedef struct {
    TAILQ_HEAD(lks_sequence_list, lks_sequence) list;
    int count;
} lks_queue;

/* A sequence's pages in one group of the cache, by position. */
typedef struct {
    lks_tokens pages;
    int first; /* those before it lie behind the window, and are not the sequence's */
    int found; /* on its return from the swap space: those before it were still in the cache */
} lks_holding;

struct lks_sequence {
    TAILQ_ENTRY(lks_sequence) neighbours;
    lks_queue *queue; /* the one that it is in, or NULL */
    lks_request *request;
    int choice;
    bool finished;
    int64_t load; /* the router's estimate of its work, in tokens */

    lks_tokens output;
    lks_cursor *cursor; /* in its constraint, from its first mask on */
    int pending;        /* tokens that planned steps draw, and that have not come back */
    int scored;         /* prompt positions whose scoring rows have been planned */
    int scores_posted;

    /* While it runs. */
    int slot;
    int computed; /* positions that planned steps put in the cache */
    lks_holding holdings[LKS_MAX_CACHE_GROUPS];
    int shared_pages;  /* the leading ones, which came from another sequence */
    int named_pages;   /* the leading ones, which the prefix cache has been told of */
    lks_prefix prefix; /* the name of the last of those */
    /* With recurrent states, as pages of their pool: its own, and the snapshot, if any, that its
     * next token starts from instead. */
    int32_t state, snapshot;
    int branch_page; /* how many of its pages were cached when it started, snapshot or not */

    /* While it waits in the swap space. */
    int swapped_tokens;
    int64_t swap_offset;
};

struct lks_request {
    lks_generation generation;
    lks_logit_edit *early_edits; /* the biases, and stop tokens forbidden: until min_tokens */
    int early_edit_count;
    int replica;
    bool started;
    int cached_tokens;
    /* If snapshots are kept: the names of its prompt's first 0, 1, 2, ... pages, and how many of
     * them it counts for in the ledger's demand. */
    lks_prefix *names;
    int awaited_pages;
    bool awaited;
    int unfinished; /* choices */
    int holders;    /* unfinished choices, and rows in flight */
    lks_sequence sequences[];
};

/* Copies the generation. */
lks_request *lks_request_create(const lks_generation *generation);
void lks_request_destroy(lks_request *request);

/* Tokens that the host has seen: the prompt and the output. */
static inline int lks_sequence_known(const lks_sequence *sequence) {
    return sequence->request->generation.prompt_tokens + (int)sequence->output.count;
}

/* Tokens generated, those in flight included. */
static inline int lks_sequence_drawn(const lks_sequence *sequence) {
    return (int)sequence->output.count + sequence->pending;
}

/* The positions to compute before its next draw. Scoring alone has no use for the last. */
static inline int lks_sequence_length(const lks_sequence *sequence) {
    int length = lks_sequence_known(sequence) + sequence->pending;
    return sequence->request->generation.max_tokens > 0 ? length : length - 1;
}

/* LKS_NO_TOKEN for one in flight. */
static inline int32_t lks_sequence_token(const lks_sequence *sequence, int position) {
    const lks_generation *generation = &sequence->request->generation;
    if (position < generation->prompt_tokens) {
        return generation->prompt[position];
    }
    size_t index = (size_t)(position - generation->prompt_tokens);
    return index < sequence->output.count ? sequence->output.items[index] : LKS_NO_TOKEN;
}

/* Whether it has prompt tokens left to score. */
bool lks_sequence_scoring(const lks_sequence *sequence);

/* The first position whose logits are still needed. Each one from there on takes a row. */
int lks_sequence_first_row(const lks_sequence *sequence);

/* The name of a page, whose tokens must all be known, from that of the page before it. */
lks_prefix lks_sequence_extend_prefix(const lks_sequence *sequence, lks_prefix before, int page);

void lks_queue_init(lks_queue *queue);

/* A sequence leaves the queue that it was in when it joins another. */
void lks_queue_append(lks_queue *queue, lks_sequence *sequence);
void lks_queue_prepend(lks_queue *queue, lks_sequence *sequence);
void lks_queue_leave(lks_sequence *sequence);

/* NULL where there is none. */
static inline lks_sequence *lks_queue_first(const lks_queue *queue) {
    return TAILQ_FIRST(&queue->list);
}

static inline lks_sequence *lks_queue_last(const lks_queue *queue) {
    return TAILQ_LAST(&queue->list, lks_sequence_list);
}

static inline lks_sequence *lks_queue_next(const lks_sequence *sequence) {
    return TAILQ_NEXT(sequence, neighbours);
}
