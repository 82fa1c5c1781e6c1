/* One step of one replica: what rank 0's scheduler decides and every rank of the replica runs. */
#pragma once

#include "base/array.h"
#include "base/buffer.h"
#include "kernels/ops.h"
#include "rank/schedule/cache_group.h"

enum {
    LKS_STEPS_IN_FLIGHT = 2,
    LKS_DUMMY_PAGE = 0, /* where padding rows write; no sequence is given it */
};

/* Host memory for preempted sequences. Costs are in tokens computed again, for there and back. */
typedef struct {
    int64_t bytes;                 /* of each rank; 0 for no swapping */
    int64_t page_bytes[LKS_POOLS]; /* in all layers, on the rank that has most */
    double copy_cost, byte_cost;
} lks_swap_space;

/* What a replica can hold. All replicas of a job have the same. */
typedef struct {
    int max_model_len; /* tokens in a sequence, prompt and output; one always fits in the pages */
    int slots;         /* running sequences */
    int step_tokens;   /* tokens in a step; at least `slots` */
    int step_rows;     /* rows of logits in a step; at least `slots` */
    int pages;         /* in a pool that nothing else limits, the dummy page included */
    int group_count;
    lks_cache_group groups[LKS_MAX_CACHE_GROUPS];
    int states; /* recurrent ones, running or in snapshots: at least 2, or 0 if the model has none
                 */
    lks_swap_space swap;
    int encoder_tokens; /* of the images that a step encodes: no fewer than any one has, or 0 */
} lks_capacity;

/* Image tokens whose features a rank keeps. */
static inline int lks_feature_rows(const lks_capacity *capacity) {
    return capacity->encoder_tokens ? capacity->encoder_tokens + capacity->step_tokens : 0;
}

/* The pages in a group's pool, the dummy page included. */
static inline int lks_pool_pages(const lks_capacity *capacity, int group) {
    int most = capacity->groups[group].most_pages;
    return most ? (int)lks_min(capacity->pages, most) : capacity->pages;
}

static inline int lks_running_limit(const lks_capacity *capacity) {
    return capacity->states ? (int)lks_min(capacity->slots, capacity->states) : capacity->slots;
}

/* How many sequences of `length` tokens a replica can run together. */
static inline int lks_sequences_at_once(const lks_capacity *capacity, int length) {
    int64_t sequences = lks_running_limit(capacity);
    for (int group = 0; group < capacity->group_count; group++) {
        int64_t pages =
            lks_min(lks_pages_for(length), lks_most_pages_seen(capacity->groups[group]));
        sequences = lks_min(sequences, (lks_pool_pages(capacity, group) - 1) / pages);
    }
    return (int)sequences;
}

/* Entry `index` of a slot's page table, or token `index` of its history, becomes `value`. */
typedef struct {
    int32_t slot, index, value;
    int32_t group; /* whose page table it is */
} lks_slot_update;

/* A page or a state, and where it lies in the swap space. */
typedef struct {
    int32_t pool, page;
    int64_t offset;
} lks_swap_move;

typedef LKS_ARRAY(lks_swap_move) lks_swap_moves;

/* A rank applies the parts in the order that they have here. A slot is in at most one chunk, and no
 * entry of a table or a history is updated twice. */
typedef struct {
    lks_swap_moves swaps_out, swaps_in;
    LKS_ARRAY(lks_slot_update) page_updates;
    LKS_ARRAY(int32_t) cleared_histories; /* slots */
    LKS_ARRAY(lks_slot_update) history_updates;

    /* In each layer every chunk's keys are written before any is read, so a chunk may use pages
     * that another chunk of the same step fills. */
    LKS_ARRAY(lks_chunk) chunks;
    LKS_ARRAY(int32_t) adapters; /* of each chunk */
    lks_tokens tokens; /* of the chunks; LKS_NO_TOKEN is the last token that the slot drew */
    LKS_ARRAY(lks_delta_span) spans; /* which cover the chunks, if the model has recurrent states */

    /* If the model takes images. They are encoded before the forward pass. */
    LKS_ARRAY(lks_rotary_place) places; /* of each token */
    LKS_ARRAY(lks_token_grid) images;
    LKS_ARRAY(uint8_t) pixels;          /* theirs, as in lks_image */
    lks_tokens stored_rows;             /* where the features of each of their tokens are kept */
    LKS_ARRAY(lks_row_move) image_rows; /* from rows of the store to the step's image tokens */

    /* At most `slots` in each pool; after the forward pass. */
    LKS_ARRAY(lks_page_copy) page_copies[LKS_POOLS];

    /* Row i samples from the logits that follow tokens[sources[i]]. Sources may repeat. */
    LKS_ARRAY(int32_t) sources;
    LKS_ARRAY(lks_sample_row) rows;
    LKS_ARRAY(lks_logit_edit) edits; /* only rows that draw have any */

    int largest_in_round; /* lks_plan_size, over replicas that step together; otherwise 0 */
} lks_plan;

static inline int lks_plan_size(const lks_plan *plan) {
    return (int)lks_max((int64_t)plan->tokens.count, (int64_t)plan->rows.count);
}

/* Empties the plan and keeps its memory. */
void lks_plan_clear(lks_plan *plan);
void lks_plan_free(lks_plan *plan);

/* To and from one flat message. */
void lks_plan_pack(const lks_plan *plan, lks_buffer *message);
void lks_plan_unpack(lks_plan *plan, const void *message);

/* The second part of a plan that has masked rows. It depends on the samples of the step before, so
 * it is sent while the forward pass runs. Devices keep masks in `step_rows` places. */
typedef struct {
    LKS_ARRAY(int32_t) places;  /* that get new masks */
    LKS_ARRAY(uint32_t) bits;   /* [places, lks_mask_words] */
    LKS_ARRAY(int32_t) of_rows; /* a place for each row */
} lks_plan_masks;

bool lks_plan_has_masks(const lks_plan *plan);

void lks_plan_masks_clear(lks_plan_masks *masks);
void lks_plan_masks_free(lks_plan_masks *masks);
void lks_plan_masks_pack(const lks_plan_masks *masks, lks_buffer *message);
void lks_plan_masks_unpack(lks_plan_masks *masks, const void *message);
