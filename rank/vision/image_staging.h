/* Deals a step's new images to the ranks, and stages this rank's. */
#pragma once

#include "rank/staging.h"
#include "rank/vision/encoder.h"

/* What they add to a step's block, at the most. */
size_t lks_image_staging_bytes(const lks_tower *tower, const lks_capacity *capacity);

/* `ladder_top` is 0 to run no padding. */
lks_image_batch lks_stage_images(lks_stager *stager, const lks_weights *model, const lks_plan *plan,
                                 int ladder_top);

/* A batch of nothing but padding, whose features all go to the store's first rows. */
lks_image_batch lks_stage_blank_images(lks_stager *stager, const lks_tower *tower, int tokens);
