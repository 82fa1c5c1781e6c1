#include "moe_ep/layer.h"

/* Returns the routes of some of the step's tokens. */
static const lks_expert_route *route(const lks_expert_layer *layer, const lks_expert_step *step,
                                     lks_range tokens) {
    size_t count = tokens.count;
    const lks_bf16 *input = step->router_input ? step->router_input : step->input;
    lks_linear_args logits = {
        .input = input + (size_t)tokens.first * layer->router.columns,
        .weight = layer->router,
        .output = LKS_TAKE(step->workspace, float, count * layer->router.rows),
        .output_dtype = LKS_F32,
        .tokens = tokens.count,
    };
    lks_route_args choice = {
        .logits = logits.output,
        .bias = layer->router_bias,
        .slots = step->slots + tokens.first,
        .padding_slot = step->padding_slot,
        .routes = LKS_TAKE(step->workspace, lks_expert_route, count * layer->top_k),
        .renormalise = layer->renormalise,
        .temperature = layer->temperature,
        .expert_scales = layer->expert_scales,
        .tokens = tokens.count,
        .experts = layer->placement.spread.experts,
        .stride = layer->router.rows,
        .top_k = layer->top_k,
    };
    if (step->device) {
        step->device->ops->linear(step->device, &logits);
        step->device->ops->route(step->device, &choice);
    }
    return choice.routes;
}

/* Returns some of the step's tokens as the experts want them, with their routes. */
static lks_routed_rows prepare(const lks_expert_layer *layer, const lks_expert_step *step,
                               lks_range tokens) {
    int hidden = layer->router.columns;
    size_t count = tokens.count, offset = (size_t)tokens.first * hidden;
    lks_routed_rows rows = {.values = step->input + offset,
                            .scaling = layer->input,
                            .routes = route(layer, step, tokens),
                            .results = step->partial + offset,
                            .count = tokens.count};
    if (!layer->input.kind) {
        return rows;
    }
    size_t scales = lks_scales_for(layer->input.kind, hidden);
    if (scales > 0) {
        rows.scaling.scales = LKS_TAKE(step->workspace, float, count *scales);
    }
    lks_quantise_args quantise = {.input = rows.values,
                                  .output = LKS_TAKE(step->workspace, lks_fp8, count * hidden),
                                  .scaling = rows.scaling,
                                  .tokens = tokens.count,
                                  .width = hidden};
    if (step->device) {
        step->device->ops->quantise(step->device, &quantise);
    }
    rows.values = quantise.output;
    return rows;
}

static void apply_experts(const lks_expert_layer *layer, const lks_expert_step *step,
                          lks_routed_rows rows) {
    lks_experts_args experts = {
        .input = rows.values,
        .input_scaling = rows.scaling,
        .gated_scale = layer->gated_scale,
        .routes = rows.routes,
        .output = rows.results,
        .shape = {.tokens = rows.count,
                  .top_k = layer->top_k,
                  .experts = layer->placement.held.count,
                  .hidden = layer->router.columns,
                  .width = layer->down.columns,
                  .fp8 = rows.scaling.kind != LKS_QUANTISE_NONE},
        .first_expert = layer->placement.held.first,
        .tree_experts = layer->placement.in_tree ? layer->placement.spread.experts : 0,
        .gate_up = layer->gate_up,
        .down = layer->down,
        .gate_up_bias = layer->gate_up_bias,
        .down_bias = layer->down_bias,
        .gate = layer->gate,
        .counters = step->counters,
        .tally = step->tally,
    };
    experts.scratch = lks_arena_take(step->workspace, lks_experts_scratch_bytes(&experts.shape));
    if (step->device) {
        step->device->ops->experts(step->device, &experts);
    }
}

/* The ranks of a replica have the same tokens, so each sends only its own share of them, and the
 * allreduce that follows the block gives all the others' results. */
static void visit_experts(const lks_expert_layer *layer, const lks_expert_step *step) {
    lks_expert_spread spread = layer->placement.spread;
    lks_all2all_size size = {.ranks = spread.groups * spread.split,
                             .hidden = layer->router.columns,
                             .top_k = layer->top_k,
                             .capacity = step->capacity};
    lks_routed_rows own = prepare(layer, step, step->own);
    lks_journey journey = {
        .input = own.values,
        .scaling = own.scaling,
        .routes = own.routes,
        .output = own.results,
        .spread = spread,
        .tokens = step->own.count,
        .capacity = step->capacity,
    };
    if (step->device && step->own.count < step->tokens) {
        step->device->runtime->zero(step->device, step->partial,
                                    sizeof(lks_bf16) * step->tokens * size.hidden);
    }
    size_t routed = step->workspace->used;
    journey.scratch = lks_arena_take(step->workspace, lks_all2all_scratch_bytes(size));
    step->workspace->used = routed; /* the experts' scratch may lie over it */
    apply_experts(layer, step, lks_dispatch(step->all2all, &journey));
    lks_combine(step->all2all, &journey);
}

void lks_run_expert_layer(const lks_expert_layer *layer, const lks_expert_step *step) {
    if (layer->placement.dispatches) {
        visit_experts(layer, step);
    } else {
        apply_experts(layer, step, prepare(layer, step, (lks_range){0, step->tokens}));
    }
}
