#include "moe_ep/load.h"

#include "base/memory.h"

double lks_uniformly_touched(int experts, int top_k, double tokens) {
    return experts * (1 - pow(1 - (double)top_k / experts, tokens));
}

lks_expert_load lks_expert_load_create(int layers, int experts, int top_k, int ranks) {
    return (lks_expert_load){
        .layers = layers,
        .experts = experts,
        .top_k = top_k,
        .ranks = ranks,
        .tokens = LKS_NEW(int64_t, (size_t)layers * experts),
        .rank_routes = LKS_NEW(int64_t, ranks),
    };
}

void lks_expert_load_free(lks_expert_load *load) {
    free(load->tokens);
    free(load->rank_routes);
}

void lks_expert_load_note_step(lks_expert_load *load, int64_t tokens) {
    if (load->experts > 0) {
        load->steps++;
        load->uniform_touched += lks_uniformly_touched(load->experts, load->top_k, (double)tokens);
    }
}

void lks_expert_load_clear(lks_expert_load *load) {
    memset(load->tokens, 0, sizeof *load->tokens * load->layers * load->experts);
    memset(load->rank_routes, 0, sizeof *load->rank_routes * load->ranks);
    load->touched = 0;
}

void lks_expert_load_add(lks_expert_load *load, int rank, const lks_expert_placement *placement,
                         const uint64_t *tallies) {
    /* All ranks of a group see the same tokens, so one speaks for it. */
    bool speaks = placement->part == placement->spread.split - 1;
    lks_range held = placement->held;
    for (int layer = 0; layer < load->layers; layer++, tallies += held.count + 1) {
        int64_t *tokens = load->tokens + (size_t)layer * load->experts + held.first;
        for (int i = 0; i < held.count; i++) {
            load->rank_routes[rank] += (int64_t)tallies[i];
            tokens[i] += speaks ? (int64_t)tallies[i] : 0;
        }
        load->touched += speaks ? (int64_t)tallies[held.count] : 0;
    }
}

lks_expert_balance lks_expert_load_balance(const lks_expert_load *load) {
    if (load->steps == 0) {
        return (lks_expert_balance){NAN, NAN, NAN};
    }
    int64_t total = 0, most = 0;
    for (int rank = 0; rank < load->ranks; rank++) {
        total += load->rank_routes[rank];
        most = lks_max(most, load->rank_routes[rank]);
    }
    return (lks_expert_balance){
        .rank_imbalance = (double)most * load->ranks / (double)total,
        .touched = (double)load->touched / (double)(load->steps * load->layers),
        .touched_if_uniform = load->uniform_touched / (double)load->steps,
    };
}
