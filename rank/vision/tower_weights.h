/* One rank's part of the tower's weights. */
#pragma once

#include "rank/vision/tower.h"

/* As in lks_projection, only the first rank has the bias of a matrix that is split by columns. */
typedef struct {
    lks_matrix weight;
    lks_bf16 *bias;
} lks_affine;

/* A block's attention or feed-forward, or a merger: a norm, and products into and out of a width
 * that ranks may split. */
typedef struct {
    lks_affine norm, in, out;
} lks_tower_stage;

typedef struct {
    lks_tower_stage attention, feed_forward;
} lks_tower_block;

typedef struct {
    bool summed;           /* ranks split the weights, so products out of a stage are terms */
    lks_image_heads shape; /* this rank's heads */
    lks_affine patches;
    lks_bf16 *positions;
    lks_tower_block *blocks;
    lks_tower_stage mergers[1 + LKS_MAX_TAPS];
} lks_tower_weights;
