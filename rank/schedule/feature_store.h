/* Which images' features a replica's ranks hold, and in which rows of their store: one for each
 * token. An image is encoded in the first step that computes any of its tokens, and is kept until
 * its rows are needed and it is the one that has gone unused for longest. */
#pragma once

#include "rank/schedule/image.h"
#include "rank/schedule/plan.h"

typedef struct lks_feature_store lks_feature_store;

/* NULL for a model without images, which every call accepts. */
lks_feature_store *lks_feature_store_create(const lks_capacity *capacity);
void lks_feature_store_destroy(lks_feature_store *store);

/* Starts a plan. The images of earlier ones may now give way, since steps run in order. */
void lks_feature_store_start(lks_feature_store *store);

/* How far the plan can take a prompt from position `first`, up to `end`. It stops before an image
 * for which the encoder or the store has no room left. A plan's first image always fits. */
int lks_feature_store_reach(const lks_feature_store *store, const lks_prompt_images *images,
                            int first, int end);

/* Gives the plan's last chunk, which must be within reach, its rotary places and its features.
 * Returns how many images that has the plan encode. */
int lks_feature_store_serve(lks_feature_store *store, const lks_prompt_images *images,
                            lks_plan *plan);
