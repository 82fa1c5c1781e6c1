/* CUDA's table of ops, and the choice between kernels where an op has several. */
#include "kernels/cuda/blas.h"
#include "kernels/cuda/products.h"

enum {
    /* Up to here the narrow kernel reads BF16 weights faster than cuBLASLt does. */
    MOST_NARROW_TOKENS = 16,
    /* Beyond these, wide tiles are enough to occupy the multiprocessors. */
    MOST_NARROW_PACKED_TOKENS = 64,
    MOST_NARROW_ROUTES = 128,
    MOST_HOPPER_HEAD_DIM = 256,
};

/* Only a static scale is known while a product is being stored. */
static bool is_dynamic(lks_scaling scaling) {
    return scaling.kind == LKS_QUANTISE_PER_TOKEN || scaling.kind == LKS_QUANTISE_PER_GROUP;
}

/* For a dense product's tokens, or as many routes as an expert is likely to have at most. Smaller
 * tiles leave more of shared memory to the weights. */
static int choose_tile(const lks_matrix *weight, int64_t routes, bool narrow) {
    if (narrow) {
        return routes <= LKS_NARROW_TILE ? LKS_NARROW_TILE : 2 * LKS_NARROW_TILE;
    }
    int tile = lks_is_quantised(weight->dtype) ? LKS_LEAST_PACKED_TILE : LKS_WIDE_TILE;
    while (tile < routes && tile < LKS_WIDE_TILE) {
        tile *= 2;
    }
    return tile;
}

static void multiply_wide(lks_device *device, const lks_products *products) {
    if (lks_is_quantised(products->at[0].weight.dtype)) {
        lks_cuda_wide_packed_product(device, products);
    } else {
        lks_cuda_wide_bf16_product(device, products);
    }
}

/* Runs a product into its output or, to quantise that by dynamic scales, through `scratch`. */
static void multiply(lks_device *device, lks_product_args product, bool narrow, lks_scaling scaling,
                     lks_bf16 *scratch) {
    lks_quantise_args quantise = {.input = scratch,
                                  .output = product.output,
                                  .scaling = scaling,
                                  .tokens = product.tokens * product.routes_per_input,
                                  .width = product.weight.rows / 2};
    product.input_width = product.weight.columns;
    product.planes = lks_matrix_planes(&product.weight);
    if (is_dynamic(scaling)) {
        product.output = scratch;
        product.output_dtype = LKS_BF16;
    } else if (scaling.kind == LKS_QUANTISE_STATIC) {
        product.output_dtype = LKS_FP8;
        product.output_scale = scaling.scales;
    }
    if (product.sums) {
        lks_cuda_finish_product(device, &product);
    } else if (narrow && product.tokens <= LKS_STREAMED_TOKENS && lks_cuda(device)->hopper) {
        lks_cuda_streamed_product(device, &product);
    } else if (narrow) {
        lks_cuda_narrow_product(device, &product);
    } else {
        multiply_wide(device, &(lks_products){{product}, 1});
    }
    if (is_dynamic(scaling)) {
        lks_cuda_quantise(device, &quantise);
    }
}

static bool multiply_through_blas(lks_device *device, const lks_linear_args *args) {
    lks_linear_args product = *args;
    product.output = args->gate ? args->scratch : args->output;
    product.output_dtype = args->gate ? LKS_BF16 : args->output_dtype;
    if (!lks_blas_multiply(device, &product, false)) {
        return false;
    }
    if (args->output_scaling.kind) {
        lks_quantise_args quantise = {.input = args->scratch,
                                      .output = args->output,
                                      .scaling = args->output_scaling,
                                      .tokens = args->tokens,
                                      .width = args->weight.rows / 2};
        lks_cuda_gate_and_quantise(device, &quantise, args->gate);
    } else if (args->gate) {
        lks_gate_args gate = {.input = args->scratch,
                              .output = args->output,
                              .kind = args->gate,
                              .tokens = args->tokens,
                              .width = args->weight.rows / 2};
        lks_cuda_gate(device, &gate);
    }
    return true;
}

static bool is_small(const lks_linear_args *args) {
    return args->tokens <= MOST_NARROW_TOKENS || args->weight.rows == 0 ||
           args->weight.columns == 0;
}

/* Each kernel adds in an order of its own, so a deterministic device keeps to the wide ones. */
static void linear(lks_device *device, const lks_linear_args *args) {
    bool few = is_small(args);
    bool suits_blas = !few && !device->deterministic;
    const float *sums = suits_blas ? lks_blas_sum_codes(device, args) : NULL;
    if (suits_blas && !sums && multiply_through_blas(device, args)) {
        return;
    }
    few |= lks_is_quantised(args->weight.dtype) && args->tokens <= MOST_NARROW_PACKED_TOKENS;
    bool narrow = few && !device->deterministic;
    lks_product_args product = {.input = args->input,
                                .input_scaling = args->input_scaling,
                                .tokens = args->tokens,
                                .routes_per_input = 1,
                                .weight = args->weight,
                                .bias = args->bias,
                                .gate = args->gate,
                                .output = args->output,
                                .output_dtype = args->output_dtype,
                                .tile_routes = choose_tile(&args->weight, args->tokens, narrow),
                                .sums = sums};
    multiply(device, product, narrow, args->output_scaling, args->scratch);
}

static void linear_gelu(lks_device *device, const lks_linear_gelu_args *args) {
    lks_linear_args product = lks_before_gelu(args);
    bool fuses = !args->exact && !is_small(&product) && !device->deterministic;
    if (!fuses || !lks_blas_multiply(device, &product, true)) {
        linear(device, &product);
        lks_cuda_gelu(device, args);
    }
}

static void tree_linear(lks_device *device, const lks_tree_linear_args *args) {
    size_t length = (size_t)args->tokens * args->weights[0].rows;
    size_t value_bytes = args->input_scaling.kind ? sizeof(lks_fp8) : sizeof(lks_bf16);
    int width = 0;
    for (int i = 0; i < args->count; i++) {
        width += args->weights[i].columns;
    }
    lks_products leaves = {.count = args->count};
    for (int i = 0, first = 0; i < args->count; first += args->weights[i++].columns) {
        leaves.at[i] = (lks_product_args){
            .input = (const char *)args->input + first * value_bytes,
            .input_scaling = args->input_scaling,
            .input_width = width,
            .tokens = args->tokens,
            .routes_per_input = 1,
            .weight = args->weights[i],
            .planes = lks_matrix_planes(&args->weights[i]),
            .bias = i == 0 ? args->bias : NULL,
            .output = args->count == 1 ? args->output : args->scratch + i * length,
            .tile_routes = choose_tile(&args->weights[i], args->tokens, false),
        };
        if (args->input_scaling.kind == LKS_QUANTISE_PER_GROUP) {
            leaves.at[i].input_scaling.scales += first / LKS_QUANTISATION_GROUP;
        }
    }
    multiply_wide(device, &leaves);
    if (args->count > 1) {
        lks_cuda_sum_tree(device,
                          &(lks_sum_tree_args){args->scratch, args->output, args->count, length});
    }
}

static void decode_attention(lks_device *device, const lks_attention_args *args) {
    (device->deterministic ? lks_cuda_decode_as_prefill : lks_cuda_decode_attention)(device, args);
}

static void prefill_attention(lks_device *device, const lks_attention_args *args) {
    bool suits_hopper = lks_cuda(device)->hopper && !device->deterministic &&
                        args->shape.head_dim <= MOST_HOPPER_HEAD_DIM && lks_cuda_reads_runs(args);
    (suits_hopper ? lks_cuda_hopper_attention : lks_cuda_prefill_attention)(device, args);
}

static void multiply_experts(lks_device *device, const lks_experts_args *args,
                             const lks_experts_scratch *scratch, int tile_routes) {
    bool narrow = tile_routes == LKS_NARROW_TILE;
    lks_quantisation kind = args->input_scaling.kind;
    lks_scaling gated_scaling = {kind, kind == LKS_QUANTISE_STATIC ? (float *)args->gated_scale
                                                                   : scratch->gated_scales};
    lks_product_args first = {
        .input = args->input,
        .input_scaling = args->input_scaling,
        .tokens = args->shape.tokens,
        .routes_per_input = args->shape.top_k,
        .weight = args->gate_up,
        .bias = args->gate_up_bias,
        .gate = args->gate,
        .output = kind ? (void *)scratch->gated_codes : scratch->gated,
        .held = {args->first_expert, args->shape.experts},
        .sorted = *scratch,
        .tile_routes = tile_routes,
        .most_tiles = lks_expert_tiles_limit(&args->shape, tile_routes),
    };
    if (narrow && args->shape.tokens == 1) {
        first.lone_routes = args->routes;
        first.most_tiles = args->shape.top_k;
    }
    lks_product_args second = first;
    second.input = first.output;
    second.input_scaling = args->shape.width > 0 ? gated_scaling : (lks_scaling){0};
    second.routes_per_input = 1;
    second.weight = args->down;
    second.bias = args->down_bias;
    second.gate = LKS_GATE_NONE;
    second.output = scratch->results;
    if (args->shape.width > 0) {
        multiply(device, first, narrow, gated_scaling, scratch->gated);
    } else {
        lks_cuda(device)->fence_next = true; /* the second product expects the tiles to be there */
    }
    multiply(device, second, narrow, (lks_scaling){0}, NULL);
}

static void experts(lks_device *device, const lks_experts_args *args) {
    const lks_experts_shape *shape = &args->shape;
    lks_arena memory = {.base = args->scratch, .capacity = lks_experts_scratch_bytes(shape)};
    lks_experts_scratch scratch = lks_experts_scratch_take(shape, &memory);
    int64_t routes = shape->tokens * lks_min(shape->top_k, shape->experts);
    bool narrow = !args->tree_experts && routes <= MOST_NARROW_ROUTES;
    int64_t likely = lks_min(shape->tokens, 8 + 2 * routes / lks_max(1, shape->experts));
    int tile_routes = narrow ? LKS_NARROW_TILE : choose_tile(&args->gate_up, likely, false);
    if (!narrow || shape->tokens > 1) {
        lks_cuda_sort_routes(device, args, &scratch, tile_routes);
    }
    if (shape->experts > 0) {
        multiply_experts(device, args, &scratch, tile_routes);
    }
    (args->tree_experts ? lks_cuda_sum_routes_in_tree : lks_cuda_sum_routes)(device, args,
                                                                             scratch.results);
}

const lks_ops *lks_cuda_ops(void) {
    static const lks_ops ops = {
        .fill_dummy = lks_cuda_fill_dummy,
        .fill_codes = lks_cuda_fill_codes,
        .pack = lks_cuda_pack,
        .embed = lks_cuda_embed,
        .add_norm = lks_cuda_add_norm,
        .quantise = lks_cuda_quantise,
        .linear = linear,
        .tree_linear = tree_linear,
        .adapt = lks_cuda_adapt,
        .sum_tree = lks_cuda_sum_tree,
        .gate = lks_cuda_gate,
        .blend = lks_cuda_blend,
        .cap = lks_cuda_cap,
        .rotate = lks_cuda_rotate,
        .decode_attention = decode_attention,
        .prefill_attention = prefill_attention,
        .delta_rule = lks_cuda_delta_rule,
        .route = lks_cuda_route,
        .experts = experts,
        .gather = lks_cuda_gather,
        .expect_images = lks_cuda_expect_images,
        .prepare_patches = lks_cuda_prepare_patches,
        .layer_norm = lks_cuda_layer_norm,
        .linear_gelu = linear_gelu,
        .rotate_patches = lks_cuda_rotate_patches,
        .image_attention = lks_cuda_image_attention,
        .move_rows = lks_cuda_move_rows,
        .scatter = lks_cuda_scatter,
        .copy_pages = lks_cuda_copy_pages,
        .sample = lks_cuda_sample,
        .remember = lks_cuda_remember,
    };
    return &ops;
}
