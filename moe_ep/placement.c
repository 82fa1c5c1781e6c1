#include "moe_ep/placement.h"

lks_expert_placement lks_place_experts(int experts, int groups, int tp, int rank, int ranks,
                                       bool in_tree) {
    lks_expert_spread spread = {.experts = experts, .groups = 1, .split = tp};
    if (groups) {
        spread = (lks_expert_spread){experts, .groups = groups, .split = ranks / groups};
    } else if (in_tree) {
        spread = (lks_expert_spread){experts, .groups = tp, .split = 1};
    }
    rank %= spread.groups * spread.split;
    return (lks_expert_placement){
        .spread = spread,
        .rank = rank,
        .dispatches = groups > 0,
        .in_tree = in_tree,
        .held = lks_experts_of(spread, rank),
        .part = rank % spread.split,
    };
}
