#include "launcher/plan/estimate.h"

#include "launcher/bench/floor.h"

/* Each function gives one rank's seconds, for a step of `tokens` in its replica. */

static double products(const lks_floor_basis *basis, lks_layout layout, double tokens,
                       double rows) {
    double whole = lks_step_floor(basis, tokens, rows, 1);
    double own_experts = lks_experts_floor(basis, tokens, 1);
    /* One copy of the experts serves all replicas, and so is read once for all of their tokens. */
    int sharers = layout.ep ? layout.dp : 1;
    double experts = lks_experts_floor(basis, tokens * sharers, 1) / sharers;
    return (whole - own_experts + experts) / layout.tp;
}

static double collectives(const lks_architecture *architecture, const lks_card *card,
                          lks_layout layout, double tokens) {
    double ranks = layout.tp * layout.dp;
    double share = sizeof(lks_bf16) * tokens * architecture->hidden / layout.tp;
    double allreduce = 2 * share * (layout.tp - 1);
    double bytes = 0;
    for (int i = 0; i < architecture->layer_count; i++) {
        const lks_feed_forward_description *layer = &architecture->layers[i].feed_forward;
        if (layout.ep && layer->experts) {
            /* A token goes to every rank of each group that it needs, and comes back. */
            double reached = fmin(layer->top_k, layout.ep) / layout.ep * (ranks - 1);
            bytes += allreduce + 2 * share * reached;
        } else {
            bytes += 2 * allreduce;
        }
    }
    return bytes / card->link;
}

/* For one request, from start to end. Ranks that keep the same KV head each read all of it. */
static double attention(const lks_floor_basis *basis, lks_layout layout,
                        lks_request_lengths lengths) {
    double readers =
        fmax(1, fmin(layout.tp, lks_architecture_attention(basis->architecture, 0).kv_heads));
    return lks_prefill_attention_floor(basis, lengths.input_len) / layout.tp +
           lks_decode_attention_floor(basis, lengths.input_len, lengths.output_len) / readers;
}

lks_estimate lks_estimate_speed(const lks_architecture *architecture, const lks_card *card,
                                const lks_job_plan *plan, lks_request_lengths lengths) {
    const lks_capacity *capacity = &plan->capacity;
    int64_t length = (int64_t)lengths.input_len + lengths.output_len;
    if (length > capacity->max_model_len) {
        return (lks_estimate){.sequences = NAN, .tokens_per_second = NAN};
    }
    /* In a steady job, every step takes in as much prompt as its output tokens stand for. */
    double tokens_per_row = (double)(length - 1) / lengths.output_len;
    double rows =
        fmin(lks_sequences_at_once(capacity, (int)length), capacity->step_tokens / tokens_per_row);
    double tokens = rows * tokens_per_row;

    lks_layout layout = plan->layout;
    lks_floor_basis basis = {
        .architecture = architecture,
        .ceilings = {.read.median = card->read, .multiply.median = card->multiply},
        .cache_dtype = plan->cache_dtype,
        .multiplies_fp8 = card->size.multiplies_fp8,
    };
    double step = products(&basis, layout, tokens, rows) +
                  collectives(architecture, card, layout, tokens) +
                  attention(&basis, layout, lengths) * rows / lengths.output_len;
    return (lks_estimate){.sequences = ceil(rows) * layout.dp,
                          .tokens_per_second = rows * layout.dp / step};
}
