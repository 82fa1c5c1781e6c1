/* The arguments of the ops that encode images, under the rules of ops.h. The patches of all images
 * lie in one list, each image's together. */
#pragma once

#include <stdbool.h>

#include "kernels/matrix.h"

enum {
    LKS_CHANNELS = 3,
    /* For cuDNN's workspace and lists. An engine that wants more is passed over. */
    LKS_IMAGE_ATTENTION_SCRATCH_BYTES = 32 << 20,
    /* On CUDA, the encoder's head size is a multiple of 8 up to this. */
    LKS_CUDA_MAX_IMAGE_HEAD_DIM = 128,
};

/* A token's rotary position in time, down and across. Text has the same on all three. */
typedef struct {
    int32_t axes[3];
} lks_rotary_place;

/* Frequencies take the axes in turn, until an axis has had its number. The rest follow time. */
typedef struct {
    int down, across;
} lks_rotary_sections;

LKS_INLINE int lks_rotary_axis(lks_rotary_sections sections, int frequency) {
    int axis = frequency % 3;
    return frequency / 3 < (axis == 1 ? sections.down : sections.across) ? axis : 0;
}

/* An image's size, in the language model's tokens. */
typedef struct {
    int rows, columns;
} lks_token_grid;

/* Where a patch is in an image of `rows` by `columns` patches. Padding is all zero. */
typedef struct {
    uint16_t row, column, rows, columns;
} lks_patch_place;

/* Makes the input of the patch embedding, and the positions that are added to its output.
 *
 * values[p, c, frame] = BF16((pixels[p, c] - mean[c]) / deviation[c]), or zeros for padding.
 * positions[p] = the table, stretched bilinearly so that its corners meet the image's. */
typedef struct {
    const uint8_t *pixels; /* [patches that are not padding, LKS_CHANNELS, area] */
    const lks_patch_place *places;
    float mean[LKS_CHANNELS], deviation[LKS_CHANNELS];
    lks_bf16 *values;      /* [patches, LKS_CHANNELS, frames, area] */
    const lks_bf16 *table; /* [table_side, table_side, hidden] */
    lks_bf16 *positions;   /* [patches, hidden] */
    int patches, frames, area, table_side, hidden;
} lks_prepare_patches_args;

/* Line `index` of `count` falls between two lines of the table, `fraction` of the way. */
typedef struct {
    int low, high;
    float fraction;
} lks_table_lines;

LKS_INLINE lks_table_lines lks_table_lines_of(int index, int count, int side) {
    int steps = count > 1 ? count - 1 : 1;
    int low = index * (side - 1) / steps;
    lks_table_lines lines = {low, low + 1 < side ? low + 1 : low,
                             (float)(index * (side - 1) % steps) / (float)steps};
    return lines;
}

/* One element of a patch's position. */
LKS_INLINE lks_bf16 lks_patch_position(const lks_prepare_patches_args *args, lks_table_lines down,
                                       lks_table_lines across, int element) {
    float sum = 0;
    for (int corner = 0; corner < 4; corner++) {
        int row = corner / 2 ? down.high : down.low;
        int column = corner % 2 ? across.high : across.low;
        float weight = (corner / 2 ? down.fraction : 1 - down.fraction) *
                       (corner % 2 ? across.fraction : 1 - across.fraction);
        size_t entry = (size_t)row * args->table_side + column;
        sum += weight * lks_from_bf16(args->table[entry * args->hidden + element]);
    }
    return lks_to_bf16(sum);
}

/* x = residual = BF16(residual + input), and
 * output = BF16((x - mean(x)) * rsqrt(variance(x) + epsilon) * weight + bias). */
typedef struct {
    const lks_bf16 *input; /* [rows, width], or NULL to leave the residual as it is */
    lks_bf16 *residual, *output;
    const lks_bf16 *weight, *bias;
    float epsilon;
    int rows, width;
} lks_layer_norm_args;

/* output = BF16(GELU(x)), where x is the linear op's output, rounded to BF16 or not. */
typedef struct {
    const lks_bf16 *input; /* [tokens, weight.columns] */
    lks_matrix weight;     /* in BF16 */
    const lks_bf16 *bias;  /* [weight.rows] */
    lks_bf16 *output;      /* [tokens, weight.rows] */
    bool exact;            /* with erf, or else the tanh approximation */
    int tokens;
} lks_linear_gelu_args;

typedef struct {
    int heads, head_dim;
} lks_image_heads;

/* Rotates elements i and i + head_dim / 2 of each query and key, in place. With q = head_dim / 4,
 * the FP32 angle is (i < q ? row : column) * theta^(-(i % q) / q). */
typedef struct {
    lks_bf16 *qkv; /* [patches, 3, heads, head_dim] */
    const lks_patch_place *places;
    float theta;
    lks_image_heads shape;
    int patches;
} lks_rotate_patches_args;

LKS_INLINE float lks_patch_angle(const lks_rotate_patches_args *args, lks_patch_place place,
                                 int element) {
    int quarter = args->shape.head_dim / 4;
    float frequency = 1 / powf(args->theta, (float)(element % quarter) / (float)quarter);
    return (float)(element < quarter ? place.row : place.column) * frequency;
}

/* Each patch attends to all of its own image, with the scale head_dim^(-1/2). Rows past the last
 * image must be finite, and their outputs are left alone. Images are best given longest first. */
typedef struct {
    const lks_bf16 *qkv;   /* as in lks_rotate_patches_args */
    lks_bf16 *output;      /* [patches, heads, head_dim] */
    const int32_t *starts; /* [images + 1]: each image's first patch, and the end */
    void *scratch;         /* LKS_IMAGE_ATTENTION_SCRATCH_BYTES; the CPU needs none */
    lks_image_heads shape;
    int images;
    int patches, longest; /* in all of them, and in one */
} lks_image_attention_args;

typedef struct {
    int32_t source, target;
} lks_row_move;

/* target[move.target] = source[move.source], or BF16 of their sum. The targets are distinct. */
typedef struct {
    const lks_bf16 *source;
    lks_bf16 *target;
    const lks_row_move *moves;
    bool adds;
    int count, width;
} lks_move_rows_args;
