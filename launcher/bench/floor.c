#include "launcher/bench/floor.h"

#include "moe_ep/load.h"

enum {
    FP8_SPEEDUP = 2, /* of tensor cores, by their makers' figures */
};

static bool runs_in_fp8(const lks_floor_basis *basis, lks_tensor_format format) {
    return basis->multiplies_fp8 && format.activations != LKS_QUANTISE_NONE;
}

double lks_product_floor(const lks_floor_basis *basis, lks_tensor_format format, double rows,
                         int columns, double tokens) {
    double bytes = 0;
    for (lks_plane plane = 0; plane < LKS_PLANES; plane++) {
        bytes += rows * (double)lks_plane_bytes(format, plane, columns);
    }
    double operations =
        2 * rows * columns * tokens / (runs_in_fp8(basis, format) ? FP8_SPEEDUP : 1);
    return tokens > 0 ? lks_floor_seconds(&basis->ceilings, bytes, operations) : 0;
}

/* Of `count` gated feed-forwards that take `tokens` each. */
static double gated_floor(const lks_floor_basis *basis, const lks_feed_forward_description *layer,
                          double count, double tokens) {
    int hidden = basis->architecture->hidden;
    return lks_product_floor(basis, layer->gate_up_format, count * 2 * layer->width, hidden,
                             tokens) +
           lks_product_floor(basis, layer->down_format, count * hidden, layer->width, tokens);
}

double lks_expert_layer_floor(const lks_floor_basis *basis,
                              const lks_feed_forward_description *layer, double tokens,
                              double touched) {
    lks_tensor_format router = {.dtype = LKS_BF16};
    return lks_product_floor(basis, router, layer->experts, basis->architecture->hidden, tokens) +
           gated_floor(basis, layer, touched, tokens * layer->top_k / touched);
}

double lks_experts_floor(const lks_floor_basis *basis, double tokens, double touched_share) {
    double seconds = 0;
    for (int i = 0; tokens > 0 && i < basis->architecture->layer_count; i++) {
        const lks_feed_forward_description *layer = &basis->architecture->layers[i].feed_forward;
        if (layer->experts) {
            double touched =
                touched_share * lks_uniformly_touched(layer->experts, layer->top_k, tokens);
            touched =
                fmin(fmax(touched, layer->top_k), fmin(layer->experts, tokens * layer->top_k));
            seconds += gated_floor(basis, layer, touched, tokens * layer->top_k / touched);
        }
    }
    return seconds;
}

/* Its products, and the state of each of `rows` sequences, read and written. */
static double delta_floor(const lks_floor_basis *basis, const lks_delta_description *delta,
                          double tokens, double rows) {
    const lks_delta_shape *shape = &delta->shape;
    int hidden = basis->architecture->hidden;
    int values = shape->value_heads * shape->value_dim;
    return lks_product_floor(basis, delta->input_format, lks_delta_channels(shape) + values, hidden,
                             tokens) +
           lks_product_floor(basis, (lks_tensor_format){0}, 2 * shape->value_heads, hidden,
                             tokens) +
           lks_product_floor(basis, delta->output_format, hidden, values, tokens) +
           lks_floor_seconds(&basis->ceilings, 2 * rows * (double)lks_delta_state_bytes(shape), 0);
}

double lks_step_floor(const lks_floor_basis *basis, double tokens, double rows,
                      double touched_share) {
    const lks_architecture *architecture = basis->architecture;
    int hidden = architecture->hidden;
    double seconds =
        lks_product_floor(basis, architecture->head_format, architecture->vocabulary, hidden, rows);
    for (int i = 0; i < architecture->layer_count; i++) {
        const lks_attention_description *attention = &architecture->layers[i].attention;
        int queries = attention->heads * attention->head_dim;
        int gates = attention->gated ? queries : 0;
        int keys = attention->borrows ? 0 : attention->kv_heads * attention->head_dim;
        int values = attention->keys_as_values ? 0 : keys;
        seconds += lks_product_floor(basis, attention->qkv_format, queries + gates + keys + values,
                                     hidden, tokens);
        seconds += lks_product_floor(basis, attention->output_format, hidden, queries, tokens);
        const lks_layer_description *layer = &architecture->layers[i];
        seconds += delta_floor(basis, &layer->delta, tokens, rows);
        seconds += gated_floor(basis, lks_dense_of(layer), 1, tokens);
        /* The router, and the three products that make and use the layer's own input. */
        int plain_rows = layer->feed_forward.experts + 3 * architecture->layer_inputs.width;
        seconds += lks_product_floor(basis, (lks_tensor_format){0}, plain_rows, hidden, tokens);
    }
    return seconds + lks_experts_floor(basis, tokens, touched_share);
}

/* Of the tokens at positions [first, end). A prompt's tokens share their reads. */
static double attention_floor(const lks_floor_basis *basis, int first, int end, bool together) {
    const lks_architecture *architecture = basis->architecture;
    double seconds = 0;
    for (int i = 0; i < architecture->layer_count; i++) {
        const lks_attention_description *attention = &architecture->layers[i].attention;
        double pairs = 0;
        for (int position = first; position < end; position++) {
            pairs += attention->window ? fmin(position + 1, attention->window) : position + 1;
        }
        double token_bytes = 2.0 * attention->kv_heads *
                             lks_kv_block_bytes(basis->cache_dtype, attention->head_dim) /
                             LKS_PAGE_TOKENS;
        seconds += lks_floor_seconds(&basis->ceilings, token_bytes * (together ? end : pairs),
                                     4 * pairs * attention->heads * attention->head_dim);
    }
    return seconds;
}

double lks_prefill_attention_floor(const lks_floor_basis *basis, int input_len) {
    return attention_floor(basis, 0, input_len, true);
}

double lks_decode_attention_floor(const lks_floor_basis *basis, int input_len, int output_len) {
    return attention_floor(basis, input_len, input_len + output_len - 1, false);
}

bool lks_floor_has_fp8_products(const lks_floor_basis *basis) {
    bool any = runs_in_fp8(basis, basis->architecture->head_format);
    for (int i = 0; i < basis->architecture->layer_count; i++) {
        const lks_layer_description *layer = &basis->architecture->layers[i];
        any |= runs_in_fp8(basis, layer->attention.qkv_format) ||
               runs_in_fp8(basis, layer->attention.output_format) ||
               runs_in_fp8(basis, layer->delta.input_format) ||
               runs_in_fp8(basis, layer->feed_forward.gate_up_format) ||
               runs_in_fp8(basis, layer->feed_forward.down_format);
    }
    return any;
}
