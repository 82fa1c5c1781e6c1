/* Rank 0's record of the masks that a replica's devices hold, so that each is sent once. */
#pragma once

#include "rank/schedule/step.h"

typedef struct lks_mask_pool lks_mask_pool;

/* Each device has room for `places`, which is no fewer than a step has rows. */
lks_mask_pool *lks_mask_pool_create(int places);

/* Accepts NULL. */
void lks_mask_pool_destroy(lks_mask_pool *pool);

/* Writes the masks of a step's plan. All steps before it must have been advanced. */
void lks_mask_pool_fill(lks_mask_pool *pool, const lks_step *step, lks_plan_masks *masks);
