#include "kernels/cpu/cpu.h"

/* Sorts the experts with the largest logits into `routes`, with those logits as their weights. The
 * first top_k fill the places whatever their logits, so NaN cannot leave one empty. */
static void choose(const lks_route_args *args, const float *logits, lks_expert_route *routes) {
    for (int expert = 0; expert < args->experts; expert++) {
        int place = (int)lks_min(expert, args->top_k);
        for (; place > 0 && logits[expert] > routes[place - 1].weight; place--) {
            if (place < args->top_k) {
                routes[place] = routes[place - 1];
            }
        }
        if (place < args->top_k) {
            routes[place] = (lks_expert_route){.expert = expert, .weight = logits[expert]};
        }
    }
}

static void route_token(lks_cpu_worker *worker, const void *context, int token) {
    const lks_route_args *args = context;
    lks_expert_route *routes = args->routes + (size_t)token * args->top_k;
    if (args->slots[token] == args->padding_slot) {
        for (int place = 0; place < args->top_k; place++) {
            routes[place] = (lks_expert_route){.expert = LKS_NO_EXPERT};
        }
        return;
    }
    const float *logits = args->logits + (size_t)token * args->stride;
    float biased[LKS_MAX_EXPERTS];
    if (args->bias) {
        for (int expert = 0; expert < args->experts; expert++) {
            biased[expert] = logits[expert] + lks_from_bf16(args->bias[expert]);
        }
        logits = biased;
    }
    choose(args, logits, routes);
    float peak = routes[0].weight, total = 0;
    float temperature = args->temperature > 0 ? args->temperature : 1;
    for (int place = 0; place < args->top_k; place++) {
        routes[place].weight = expf((routes[place].weight - peak) / temperature);
        total += routes[place].weight;
    }
    if (!args->renormalise) {
        total =
            (float)worker->simd->mass_above(logits, args->experts, -INFINITY, peak, temperature);
    }
    for (int place = 0; place < args->top_k; place++) {
        routes[place].weight /= total;
        if (args->expert_scales) {
            routes[place].weight *= lks_from_bf16(args->expert_scales[routes[place].expert]);
        }
    }
}

void lks_cpu_route(lks_device *device, const lks_route_args *args) {
    lks_cpu_run(device, route_token, args, args->tokens, 10 * (int64_t)args->experts);
}
