/* The one forward pass, and the sampling that follows it. Both only queue work, so both can be
 * captured in a graph. */
#pragma once

#include "collectives/group.h"
#include "rank/cache.h"
#include "rank/models/weights.h"

/* What a rank keeps on the device from step to step. The last slot is for padding. */
typedef struct {
    lks_cache cache;
    int32_t *last_tokens; /* [slots + 1] */
    uint16_t *histories;  /* [slots + 1, lks_logits_stride] */
    uint32_t *masks;      /* [step_rows, lks_mask_words] */
    int32_t *row_masks;   /* [step_rows] */
    lks_attention_shape attention[LKS_ATTENTION_KINDS];
    void *attention_scratch[LKS_ATTENTION_KINDS];
    int padding_slot;
    int adapters;              /* how many the model has */
    uint32_t *expert_counters; /* [experts held + 1] */
    uint64_t *expert_tally;    /* [layers with experts, experts held + 1] */
    size_t tally_bytes;
    lks_bf16 *features; /* of images: [1 + the tower's taps, feature_rows, hidden] */
    int feature_rows;
} lks_state;

/* Where a layer keeps its keys and values. The scales are 1, unless the caller has others. */
static inline lks_kv_cache lks_layer_cache(const lks_state *state, int layer) {
    return lks_cache_of_layer(&state->cache, layer);
}

typedef struct {
    const lks_attention_item *decode_items, *prefill_items;
    int decode_count, prefill_count;
    int decoded_sequences;
} lks_attention_work;

/* A step's inputs, on the device. Counts include padding. */
typedef struct {
    int tokens;
    int most_tokens; /* no fewer than any replica has that shares experts with this one */
    const int32_t *ids, *positions, *slots;
    const lks_rotary_place *places; /* NULL unless the model takes images */
    const lks_row_move *image_rows; /* from the state's features to the tokens of images */
    int image_tokens;
    lks_attention_work attention[LKS_ATTENTION_KINDS];
    lks_delta_work delta;
    const lks_adapter_tile *adapter_tiles;
    int adapter_tile_count;
    int rows;
    const int32_t *sources;
    const lks_sample_row *sample_rows;
    const lks_logit_edit *edits;
} lks_batch;

/* Without a device and collectives, and over counting arenas, a pass is a dry run that measures its
 * memory. What it takes from the arenas lasts until the next step. */
typedef struct {
    const lks_weights *model;
    const lks_state *state;
    lks_device *device;
    lks_group *group;
    lks_all2all *all2all; /* with expert parallelism */
    lks_arena workspace, shared;
    bool rehearsal; /* run only the first layer of each kind */
} lks_pass;

static inline int lks_logits_stride(const lks_shard *shard) {
    return shard->vocabulary_stride * shard->ranks;
}

/* Returns this rank's columns of the logits: [batch->rows, vocabulary_stride]. */
float *lks_forward(lks_pass *pass, const lks_batch *batch);

/* Each rank samples its share of the rows, and all learn every sample: [batch->rows]. */
const lks_sample *lks_sample_logits(lks_pass *pass, const lks_batch *batch, float *logits);
