/* The least time that a model's work can take on one device: for each kind of op, the larger of its
 * bytes over the read ceiling and its operations over the GEMM ceiling. Weights and the cache count
 * in their own formats, scales included. The ceiling is measured in BF16, and products with FP8
 * activations are taken to run at twice that. */
#pragma once

#include "launcher/bench/ceilings.h"
#include "rank/models/architecture.h"

typedef struct {
    const lks_architecture *architecture;
    lks_ceilings ceilings;
    lks_dtype cache_dtype;
    bool multiplies_fp8;
} lks_floor_basis;

/* One product with a matrix of [rows, columns]. */
double lks_product_floor(const lks_floor_basis *basis, lks_tensor_format format, double rows,
                         int columns, double tokens);

/* The matrix products of a step of `tokens`, of which `rows` are sampled from. Only the experts
 * that it touches are read: `touched_share` of those that uniform routing would. */
double lks_step_floor(const lks_floor_basis *basis, double tokens, double rows,
                      double touched_share);

/* The part of that which is the experts'. */
double lks_experts_floor(const lks_floor_basis *basis, double tokens, double touched_share);

/* One layer, with its router, when `touched` of its experts have tokens. */
double lks_expert_layer_floor(const lks_floor_basis *basis,
                              const lks_feed_forward_description *layer, double tokens,
                              double touched);

/* One sequence's attention: for its prompt, and for all the tokens that it then takes in. */
double lks_prefill_attention_floor(const lks_floor_basis *basis, int input_len);
double lks_decode_attention_floor(const lks_floor_basis *basis, int input_len, int output_len);

/* Whether the floor rests on the FP8 rate, which is not measured. */
bool lks_floor_has_fp8_products(const lks_floor_basis *basis);
