/* The table of ops that the forward pass is written over. The CPU and CUDA each fill it in.
 *
 * Every pointer in the arguments is device memory, 16-byte aligned unless it is a list. Tensors are
 * dense and row-major, activations are BF16, and sums are FP32. An op queues its work on the device
 * and returns: it never allocates on the device or waits for it, so it can be captured in a graph,
 * and a failure shows at the next wait. Any count may be zero. */
#pragma once

#include <stdbool.h>

#include "kernels/adapter_work.h"
#include "kernels/attention_work.h"
#include "kernels/delta_rule.h"
#include "kernels/expert_work.h"
#include "kernels/kv_cache.h"
#include "kernels/matrix.h"
#include "kernels/random.h"
#include "kernels/sampling.h"
#include "kernels/tree.h"
#include "kernels/vision.h"

typedef struct lks_device lks_device;

/* target[r, c] = lks_dummy_value(dummy, first_index + r * index_stride + c). Any alignment. */
typedef struct {
    lks_bf16 *target;
    int rows, columns, target_stride;
    lks_dummy dummy;
    uint64_t first_index, index_stride;
} lks_fill_dummy_args;

/* Fills rows of a quantised matrix, before `pack`, with random codes and with scales that give the
 * weights about the deviation of `dummy`. Rows [first_row, first_row + rows.count) and the first
 * columns.count columns get what lks_dummy_code and its kin (kernels/dummy_codes.h) give for `rows`
 * and `columns` of the whole tensor, so they do not depend on how it is split. */
typedef struct {
    lks_matrix target;
    int first_row;
    lks_range rows, columns; /* the columns start on a group, and on an even column */
    lks_dummy dummy;
} lks_fill_codes_args;

typedef struct {
    uint32_t index, value;
} lks_patch;

/* target[index] = value for each patch. The indices are distinct. */
typedef struct {
    void *target;
    int element_bytes; /* 2 or 4 */
    const lks_patch *patches;
    int count;
} lks_scatter_args;

/* output[i] = input[rows[i]] */
typedef struct {
    const lks_bf16 *input;
    const int32_t *rows;
    lks_bf16 *output; /* [count, width] */
    int count, width;
} lks_gather_args;

/* Looks tokens up in this rank's part of the table, and gives zeros for those outside it.
 * LKS_NO_TOKEN stands for last_tokens[slot], which the host has not seen yet. */
typedef struct {
    const int32_t *tokens, *slots; /* [count] */
    const int32_t *last_tokens;
    lks_matrix table;
    int first_token;  /* the id of the table's row 0 */
    lks_bf16 *output; /* [count, table.columns] */
    int count;
} lks_embed_args;

typedef enum {
    LKS_QUANTISE_NONE,
    LKS_QUANTISE_STATIC,    /* reads scales[0] */
    LKS_QUANTISE_PER_TOKEN, /* writes scales [tokens] */
    LKS_QUANTISE_PER_GROUP, /* writes scales [tokens, ceil(hidden / LKS_QUANTISATION_GROUP)] */
} lks_quantisation;

/* The scale for values whose largest magnitude, NaN aside, is `peak`. */
LKS_INLINE float lks_fp8_scale(float peak) {
    return fmaxf(peak, 1e-10f) * (1 / LKS_FP8_MAX);
}

/* Says whether activations are BF16 or FP8, and where the scales of FP8 ones are. A value x is kept
 * as FP8(x * (1 / scale)), after it has been rounded to BF16. */
typedef struct {
    lks_quantisation kind;
    float *scales;
} lks_scaling;

LKS_INLINE int lks_scales_for(lks_quantisation kind, int width) {
    if (kind == LKS_QUANTISE_PER_GROUP) {
        return (int)lks_divide_up(width, LKS_QUANTISATION_GROUP);
    }
    return kind == LKS_QUANTISE_PER_TOKEN;
}

typedef struct {
    const lks_bf16 *input; /* [tokens, width] */
    lks_fp8 *output;
    lks_scaling scaling;
    int tokens, width;
} lks_quantise_args;

/* x = residual = BF16(residual + input), and y = BF16(x * rsqrt(mean(x^2) + epsilon) * w), where
 * w = weight_offset + weight. The output is y in BF16 or, with quantisation, FP8(y * (1 / scale)).
 */
typedef struct {
    const lks_bf16 *input; /* [tokens, hidden] */
    lks_bf16 *residual;    /* [tokens, hidden] */
    bool starts_residual;  /* x = input, and the old residual is not read */
    const lks_bf16 *weight;
    float weight_offset, epsilon;
    void *output; /* [tokens, hidden]; a BF16 output may be the input */
    lks_quantisation quantisation;
    float *scales;
    int tokens, hidden;
} lks_add_norm_args;

/* How many scales the op writes for each token. */
LKS_INLINE int lks_scales_per_token(const lks_add_norm_args *args) {
    return lks_scales_for(args->quantisation, args->hidden);
}

typedef enum {
    LKS_GATE_NONE,
    LKS_GATE_SILU,
    LKS_GATE_GELU,      /* exact, with erf */
    LKS_GATE_GELU_TANH, /* the tanh approximation */
    LKS_GATE_CLAMPED,   /* g * sigmoid(1.702 g) * (u + 1), with g at most 7 and u within +-7 */
    LKS_GATE_SIGMOID,   /* only in the gate op */
} lks_gate_kind;

/* output = activation(input[:, :width]) * input[:, width:], or activation(input) * factors. */
typedef struct {
    const lks_bf16 *input;   /* [tokens, 2 * width]; with factors, [tokens, width] */
    const lks_bf16 *factors; /* NULL, or the first `width` columns of [tokens, factor_stride] */
    int factor_stride;
    /* With factors. Unless it is 0, the input is [tokens, it], and its first column gates all. */
    int broadcast_stride;
    const lks_bf16 *addend; /* NULL, or [tokens, width], added before rounding; may be the output */
    lks_bf16 *output;       /* [tokens, width]; with factors, it may be the input */
    lks_gate_kind kind;
    int tokens, width;
} lks_gate_args;

LKS_INLINE const lks_bf16 *lks_gate_row(const lks_gate_args *args, size_t token) {
    int stride = args->broadcast_stride ? args->broadcast_stride : args->width;
    return args->input + token * stride * (args->factors ? 1 : 2);
}

LKS_INLINE const lks_bf16 *lks_factor_row(const lks_gate_args *args, size_t token) {
    return args->factors ? args->factors + token * args->factor_stride
                         : lks_gate_row(args, token) + args->width;
}

/* output = (first_weight * first + second_weight * second) * scale[0], rounded once. */
typedef struct {
    const lks_bf16 *first, *second; /* [count]; the second may be NULL */
    float first_weight, second_weight;
    const lks_bf16 *scale; /* a weight of the model, or NULL for 1 */
    lks_bf16 *output;      /* may be either input */
    size_t count;          /* on CUDA, a multiple of 8 */
} lks_blend_args;

/* values = limit * tanh(values / limit) */
typedef struct {
    float *values;
    size_t count; /* a multiple of 4 */
    float limit;
} lks_cap_args;

/* output = input * weight^T + bias. With a gate, that product is rounded to BF16 and gated, and
 * half of weight.rows must be a multiple of LKS_MATRIX_ROW_ALIGNMENT.
 *
 * The input may be FP8 if the weight is, the device `multiplies_fp8`, and the columns are a
 * multiple of 16: by group for FP8_BLOCKS, and static or by token for FP8. A BF16 input suits any
 * weight. */
typedef struct {
    const void *input; /* [tokens, weight.columns] */
    lks_scaling input_scaling;
    lks_matrix weight;
    const lks_bf16 *bias; /* [weight.rows], or NULL; only with a BF16 output */
    lks_gate_kind gate;
    lks_bf16 *scratch;          /* [tokens, weight.rows]; only with a gate */
    void *output;               /* [tokens, weight.rows], or half as wide with a gate */
    lks_dtype output_dtype;     /* BF16 or F32 */
    lks_scaling output_scaling; /* makes it FP8 instead; only with a gate and a quantised weight */
    int tokens;
} lks_linear_args;

static inline lks_linear_args lks_before_gelu(const lks_linear_gelu_args *args) {
    lks_linear_args product = {.input = args->input,
                               .weight = args->weight,
                               .bias = args->bias,
                               .output = args->output,
                               .tokens = args->tokens};
    return product;
}

/* products += each token's adapter's B * BF16(scale * A * input), rounded to BF16. With a gate the
 * stack has two equal parts, and those sums go through the gate op to `gated` instead. */
typedef struct {
    const lks_bf16 *input; /* [tokens, columns] */
    lks_bf16 *products;    /* [tokens, rows]; undefined afterwards, with a gate */
    lks_adapted_stack stack;
    const lks_adapter_tile *tiles;
    int tile_count;
    lks_gate_kind gate;
    lks_bf16 *gated; /* [tokens, rows / 2] */
    void *scratch;
    int tokens, columns, rows;
} lks_adapt_args;

/* output = the sum of the terms, in the order of kernels/tree.h. */
typedef struct {
    const lks_bf16 *terms; /* [count, length] */
    lks_bf16 *output;      /* [length] */
    int count;             /* divides LKS_LEAVES */
    size_t length;
} lks_sum_tree_args;

/* A linear op for each weight, on the input's next weight.columns, and then the sum_tree op of
 * their BF16 outputs. The first has the bias. A weight may have no columns. FP8 input is scaled
 * statically or by group, and weights then start on a group. */
typedef struct {
    const void *input; /* [tokens, the weights' columns together] */
    lks_scaling input_scaling;
    const lks_matrix *weights; /* on the host; alike but for their columns */
    int count;
    const lks_bf16 *bias;
    lks_bf16 *scratch; /* [count, tokens, rows], unless the count is 1 */
    lks_bf16 *output;  /* [tokens, rows] */
    int tokens;
} lks_tree_linear_args;

/* For each query and key head: RMSNorm if there is a weight, then the rotation of elements i and
 * i + lks_rotary_pairs by the FP32 angle position * frequencies[i], times `magnitude`, rounded
 * once. Queries stay in place; keys and values go to the cache. */
typedef struct {
    lks_bf16 *qkv;                         /* [tokens, heads + 2 * kv_heads, head_dim] */
    const int32_t *positions, *slots;      /* [tokens] */
    const lks_bf16 *query_norm, *key_norm; /* [head_dim], or both NULL */
    bool norms_values;                     /* too, without a weight */
    bool queries_only;                     /* qkv has no other heads, and the cache is left alone */
    float norm_offset;                     /* added to the weights */
    float epsilon;
    /* The elements at a head's end that do not turn. On CUDA the pairs are then a multiple of 4, or
     * of 16 with an NVFP4 cache. */
    int unturned;
    const float *frequencies;       /* [lks_rotary_pairs] */
    const lks_rotary_place *places; /* [tokens], which the angles then follow; or NULL */
    lks_rotary_sections sections;
    float magnitude;
    lks_kv_cache cache;
    lks_attention_shape shape;
    int tokens;
} lks_rotate_args;

LKS_INLINE int lks_rotary_pairs(const lks_rotate_args *args) {
    return (args->shape.head_dim - args->unturned) / 2;
}

LKS_INLINE float lks_rotary_angle(const lks_rotate_args *args, int token, int pair) {
    int position = args->places ? args->places[token].axes[lks_rotary_axis(args->sections, pair)]
                                : args->positions[token];
    return (float)position * args->frequencies[pair];
}

/* The heads in a row of qkv. */
LKS_INLINE int lks_row_heads(lks_attention_shape shape, bool queries_only) {
    return shape.heads + (queries_only ? 0 : 2 * shape.kv_heads);
}

/* Causal attention of the items' queries over their sequences' pages, which already hold the
 * step's own tokens. Whatever else the pages hold, NaN included, has no effect. */
typedef struct {
    const lks_bf16 *qkv;       /* as in lks_rotate_args */
    bool queries_only;         /* likewise */
    void *output;              /* [tokens, heads, head_dim] */
    const float *output_scale; /* a static scale, which makes the output FP8; or NULL for BF16 */
    const lks_bf16 *sinks;     /* [heads], or NULL: one more score, unscaled, whose value is zero */
    lks_kv_cache cache;
    lks_attention_shape shape;
    float scale;
    int window; /* how many positions a token sees, itself included; 0 for all */
    const lks_attention_item *items;
    int count;
    /* Decode only. */
    int sequences; /* roughly how many the items have, by which a device may divide the work */
    void *scratch; /* zeroed once, and then left to this op */
} lks_attention_args;

/* Softmax over a token's logits, and the top_k likeliest experts, likeliest first and the lowest id
 * among equals. A token whose logits are not all finite still gets distinct, valid experts. */
typedef struct {
    const float *logits;           /* [tokens, stride] */
    const lks_bf16 *bias;          /* [experts], added to the logits; or NULL */
    const int32_t *slots;          /* [tokens] */
    int padding_slot;              /* tokens in this slot get LKS_NO_EXPERT, with weight 0 */
    lks_expert_route *routes;      /* [tokens, top_k] */
    bool renormalise;              /* so that a token's weights sum to 1 */
    float temperature;             /* divides the logits, unless it is 0 */
    const lks_bf16 *expert_scales; /* [experts], which multiply the final weights; or NULL */
    int tokens, experts, stride, top_k;
} lks_route_args;

/* output[t] = BF16(the sum, in the order of t's routes, of weight * expert(input[t])), over the
 * routes to experts that are held here. An expert is a gated linear op and then a linear op, each
 * with a BF16 output. A token with no such route gets zeros, and its input is not read. */
typedef struct {
    const void *input; /* [tokens, hidden] */
    /* If the input is FP8, so are the gated values, by the same kind of scaling. */
    lks_scaling input_scaling;
    const float *gated_scale;       /* theirs, if that kind is static */
    const lks_expert_route *routes; /* [tokens, top_k]; a token's experts are distinct */
    lks_bf16 *output;               /* [tokens, hidden] */
    lks_experts_shape shape;
    int first_expert; /* the id of the first of shape.experts */
    /* 0, or the number of experts on all ranks: the sum is then that of kernels/tree.h, and a leaf
     * has the routes to its lks_share of them. */
    int tree_experts;
    /* Of the first expert: [2 * width, hidden] and [hidden, width]. Each further one's follows at
     * lks_matrix_bytes, and is packed by itself. */
    lks_matrix gate_up, down;                 /* in one format */
    const lks_bf16 *gate_up_bias, *down_bias; /* [shape.experts, rows]; either may be NULL */
    lks_gate_kind gate;
    void *scratch;      /* lks_experts_scratch_bytes */
    uint32_t *counters; /* [shape.experts + 1]: zeroed once, and then left to this op */
    /* [shape.experts + 1], added to: each expert's tokens, and then how many experts had any. */
    uint64_t *tally;
} lks_experts_args;

typedef struct {
    int32_t source, target;
} lks_page_copy;

/* Copies whole pages in every layer. No target is also a source. */
typedef struct {
    void *pages; /* [layers] of layer_bytes, each [pages] of page_bytes */
    size_t layer_bytes, page_bytes;
    const lks_page_copy *copies;
    int layers, count;
} lks_copy_pages_args;

/* Answers each row as kernels/sampling.h defines. It may overwrite the logits. */
typedef struct {
    float *logits; /* [count, stride]; the stride is a multiple of 8 */
    const lks_sample_row *rows;
    const lks_logit_edit *edits;
    const uint16_t *histories; /* [slots, stride] */
    const uint32_t *masks;     /* [any, lks_mask_words] */
    const int32_t *row_masks;  /* [count]: which of them, for a row that is masked */
    lks_sample *samples;       /* [count] */
    int count, vocabulary, stride;
} lks_sample_args;

LKS_INLINE const uint32_t *lks_mask_of_row(const lks_sample_args *args, int row) {
    return args->masks + (size_t)args->row_masks[row] * lks_mask_words(args->vocabulary);
}

/* For each row that drew: sets its slot's last token and, if the row has penalties and the token is
 * not LKS_NO_TOKEN, counts the token in its history. */
typedef struct {
    const lks_sample_row *rows;
    const lks_sample *samples;
    int32_t *last_tokens; /* [slots] */
    uint16_t *histories;  /* [slots, stride] */
    int count, stride;
} lks_remember_args;

typedef struct {
    /* While loading. */
    void (*fill_dummy)(lks_device *, const lks_fill_dummy_args *);
    void (*fill_codes)(lks_device *, const lks_fill_codes_args *);
    void (*pack)(lks_device *, const lks_matrix *); /* in place, to the device's own layout */

    /* The forward pass. */
    void (*embed)(lks_device *, const lks_embed_args *);
    void (*add_norm)(lks_device *, const lks_add_norm_args *);
    void (*quantise)(lks_device *, const lks_quantise_args *);
    void (*linear)(lks_device *, const lks_linear_args *);
    void (*tree_linear)(lks_device *, const lks_tree_linear_args *);
    void (*adapt)(lks_device *, const lks_adapt_args *);
    void (*sum_tree)(lks_device *, const lks_sum_tree_args *);
    void (*gate)(lks_device *, const lks_gate_args *);
    void (*blend)(lks_device *, const lks_blend_args *);
    void (*cap)(lks_device *, const lks_cap_args *);
    void (*rotate)(lks_device *, const lks_rotate_args *);
    void (*decode_attention)(lks_device *, const lks_attention_args *);
    void (*prefill_attention)(lks_device *, const lks_attention_args *);
    void (*delta_rule)(lks_device *, const lks_delta_args *);
    void (*route)(lks_device *, const lks_route_args *);
    void (*experts)(lks_device *, const lks_experts_args *);
    void (*gather)(lks_device *, const lks_gather_args *);

    /* The image encoder. The first is called while loading, and may allocate and wait. */
    void (*expect_images)(lks_device *, lks_image_heads);
    void (*prepare_patches)(lks_device *, const lks_prepare_patches_args *);
    void (*layer_norm)(lks_device *, const lks_layer_norm_args *);
    void (*linear_gelu)(lks_device *, const lks_linear_gelu_args *);
    void (*rotate_patches)(lks_device *, const lks_rotate_patches_args *);
    void (*image_attention)(lks_device *, const lks_image_attention_args *);
    void (*move_rows)(lks_device *, const lks_move_rows_args *);

    /* Around them. */
    void (*scatter)(lks_device *, const lks_scatter_args *);
    void (*copy_pages)(lks_device *, const lks_copy_pages_args *);
    void (*sample)(lks_device *, const lks_sample_args *);
    void (*remember)(lks_device *, const lks_remember_args *);
} lks_ops;
