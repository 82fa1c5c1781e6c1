/* The image encoder's pass, which runs before the forward pass of a step that has new images. It
 * leaves their features in the state's store, where rank/schedule/feature_store.h has put them. */
#pragma once

#include "rank/models/blocks/placer.h"
#include "rank/models/blocks/stream.h"

lks_tower_weights lks_place_tower(lks_placer *placer);

/* A step's new images, on the device. Counts are in tokens, and ranks' images follow each other. */
typedef struct {
    int all_tokens;
    const lks_row_move *moves; /* [all_tokens]: into the store */
    lks_range own;             /* those that this rank sees */
    int padded;                /* how many it runs */
    int images, longest;       /* of its own */
    const uint8_t *pixels;
    const lks_patch_place *places;
    const int32_t *starts; /* in patches */
} lks_image_batch;

/* On a device with graphs, products are run at a ladder of sizes whose gaps stay within a
 * sixteenth. This is the gap at `tokens`. */
static inline int lks_image_ladder_gap(int tokens) {
    int gap = 32;
    while (32 * gap <= tokens) {
        gap *= 2;
    }
    return gap;
}

static inline int lks_image_rung(int tokens, int ladder_top) {
    return (int)lks_min(lks_round_up(tokens, lks_image_ladder_gap(tokens)), ladder_top);
}

/* Collective over the replica. It leaves the arenas as they were. */
void lks_encode_images(lks_pass *pass, const lks_image_batch *batch);

/* The forward pass's two uses of the features. The first stands in for the embeddings of image
 * tokens, and the second adds those that are due after a layer. */
void lks_embed_images(lks_pass *pass, const lks_batch *batch, lks_stream *stream);
void lks_add_image_features(lks_pass *pass, const lks_batch *batch, lks_stream *stream, int layer);
