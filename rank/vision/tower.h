/* Qwen3-VL's vision tower as data: what config.json and the processor's settings say of it. */
#pragma once

#include "weights/assets.h"
#include "weights/config.h"
#include "weights/tensor.h"

enum {
    LKS_MAX_TAPS = 16,
    LKS_MAX_ASPECT = 200, /* an image's long side over its short one, as the processor allows */
};

typedef struct {
    int blocks; /* 0 for a model that takes no images */
    int hidden, heads, width;
    bool exact_gelu; /* in the blocks; the mergers' always is */
    float theta;
    int patch_side, frames; /* an image is repeated to fill the frames */
    int merge_side;         /* a token is this many patches each way */
    int table_side;         /* of the learned positions */
    /* After block taps[i], features are merged and kept to be added after text layer i. */
    int tap_count, taps[LKS_MAX_TAPS];
    int output; /* the language model's hidden size */
    int32_t image_token;

    /* An image is resized to an area within these, and its levels are 0 to 255. */
    int least_pixels, most_pixels;
    float mean[LKS_CHANNELS], deviation[LKS_CHANNELS];
} lks_tower;

/* In the order of --mm-encoder-tp-mode's words. */
typedef enum {
    LKS_TOWER_BY_WEIGHTS, /* ranks split its heads and widths, and each sees every image */
    LKS_TOWER_BY_IMAGES,  /* each rank has all of it, and takes whole images */
} lks_tower_split;

/* The language model that a tower feeds. */
typedef struct {
    int hidden, vocabulary;
    int tapped_layers;   /* how many may have features added after them */
    int32_t placeholder; /* unless config.json names another */
} lks_tower_host;

/* Reads `vision_config` from the top of config.json. The tower has no blocks if there is none, or
 * if it cannot feed the host, as in a model that was cut down for its text alone. */
lks_tower lks_tower_describe(lks_config top, lks_tower_host host);

/* Adds the processor's settings. Without any, those of the published models apply. */
bool lks_tower_read_processor(lks_tower *tower, const lks_assets *assets, lks_error *error);

/* Replaces its limits on an image's area by those in --mm-processor-kwargs. */
bool lks_tower_override(lks_tower *tower, const char *json, lks_error *error);

static inline int lks_tower_head_dim(const lks_tower *tower) {
    return tower->hidden / tower->heads;
}

static inline int lks_tower_token_patches(const lks_tower *tower) {
    return tower->merge_side * tower->merge_side;
}

/* In pixels. */
static inline int lks_tower_token_side(const lks_tower *tower) {
    return tower->patch_side * tower->merge_side;
}

static inline size_t lks_tower_token_bytes(const lks_tower *tower) {
    return (size_t)LKS_CHANNELS * lks_tower_token_side(tower) * lks_tower_token_side(tower);
}

/* What an image of that many pixels is resized to. */
lks_token_grid lks_tower_grid(const lks_tower *tower, int height, int width);

/* Where an image's patch number `patch` lies. Patches go token by token, and in each by rows. */
lks_patch_place lks_tower_place(const lks_tower *tower, lks_token_grid grid, int patch);

/* No image within LKS_MAX_ASPECT becomes more tokens than this. */
int lks_tower_most_tokens(const lks_tower *tower);

/* ---- Its tensors, which are always BF16 ---- */

typedef enum {
    LKS_TOWER_PATCHES,
    LKS_TOWER_POSITIONS, /* it alone has no bias */
    /* One in a block. */
    LKS_TOWER_ATTENTION_NORM,
    LKS_TOWER_QKV,
    LKS_TOWER_OUTPUT,
    LKS_TOWER_FEED_FORWARD_NORM,
    LKS_TOWER_UP,
    LKS_TOWER_DOWN,
    /* One in a merger: 0 is the last, and 1 + i that of tap i. */
    LKS_TOWER_MERGER_NORM,
    LKS_TOWER_MERGER_UP,
    LKS_TOWER_MERGER_DOWN,
    LKS_TOWER_MODULES,
} lks_tower_module;

lks_tensor_spec lks_tower_weight(const lks_tower *tower, lks_tower_module module, int index);
lks_tensor_spec lks_tower_bias(const lks_tower *tower, lks_tower_module module, int index);

/* Appends them all. */
void lks_tower_tensors(const lks_tower *tower, lks_tensor_specs *specs);
