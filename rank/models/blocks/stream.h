/* What flows between the blocks of the forward pass, and the products that all blocks make. */
#pragma once

#include "rank/models/forward.h"

/* Queues an op, except in a dry run. */
#define LKS_RUN(pass, op, ...)                                                                     \
    ((pass)->device ? (pass)->device->ops->op((pass)->device, __VA_ARGS__) : (void)0)

#define LKS_UNQUANTISED ((lks_scaling){.kind = LKS_QUANTISE_NONE})

/* [tokens, width] values, in BF16 or in FP8 with their scales. */
typedef struct {
    void *values;
    lks_scaling scaling;
} lks_activations;

/* What has yet to be added to the residual. */
typedef enum {
    LKS_PENDING_TERMS,  /* the sum of the ranks' `partial` */
    LKS_PENDING_RESULT, /* `result`, which is the same on all ranks */
    LKS_PENDING_NOTHING,
} lks_pending;

/* Each is [tokens, hidden]. A block reads `normed` and writes this rank's term of its result to
 * `partial`. Once terms have been joined, the residual may be kept up only for the rank's share of
 * the tokens; a model that norms its blocks' results never joins any, and so may read it. */
typedef struct {
    lks_activations normed;
    lks_bf16 *partial, *residual;
    lks_bf16 *result; /* in a model with post_norms */
    const lks_bf16 *layer_inputs;
    lks_pending pending;
    float *normed_scales; /* room for any kind */
    bool started;
} lks_stream;

/* Takes a stream's memory from the pass's arenas. */
lks_stream lks_take_stream(lks_pass *pass, const lks_batch *batch);

/* This rank's term of the tokens' rows in a table that is split by vocabulary. */
void lks_look_up(lks_pass *pass, const lks_batch *batch, lks_matrix table, lks_bf16 *output);

/* Adds what is pending to the residual, and norms that as the next block wants it. */
void lks_join(lks_pass *pass, const lks_batch *batch, lks_stream *stream, const lks_bf16 *weight,
              lks_scaling wanted);

/* Adds what is pending, which is not terms, and multiplies the residual by `scale` unless that is
 * NULL. */
void lks_settle(lks_pass *pass, const lks_batch *batch, lks_stream *stream, const lks_bf16 *scale);

/* Norms what is pending. */
void lks_post_norm(lks_pass *pass, const lks_batch *batch, lks_stream *stream,
                   const lks_bf16 *weight);

/* The norm of the sum of the ranks' terms, in shared memory. */
void lks_sum_normed(lks_pass *pass, const lks_batch *batch, const lks_stream *stream,
                    const lks_bf16 *weight, lks_bf16 *output);

/* The norm of [tokens, hidden] values, which may be written over them. */
void lks_normalise(lks_pass *pass, const lks_batch *batch, lks_bf16 *input, const lks_bf16 *weight,
                   lks_bf16 *output);

/* Room for a product's input, as it wants it. */
lks_activations lks_take_input(lks_pass *pass, lks_scaling wanted, size_t tokens, int width);

/* The product's arguments, but for its output. Quantises the input if the product wants that and
 * the op that made it could not. */
lks_linear_args lks_product(lks_pass *pass, const lks_projection *projection, lks_activations input,
                            int tokens);

/* The output may be FP8 only if the weight is quantised and no adapter changes it. */
void lks_project_gated(lks_pass *pass, const lks_batch *batch, const lks_projection *projection,
                       lks_activations input, lks_gate_kind gate, lks_activations output);

void lks_project(lks_pass *pass, const lks_batch *batch, const lks_projection *projection,
                 lks_activations input, lks_bf16 *output);
