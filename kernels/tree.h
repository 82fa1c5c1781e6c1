/* The one order in which --deterministic adds whatever ranks may divide.
 *
 * Such a sum is cut into LKS_LEAVES parts, whatever the number of ranks. Each is summed in FP32 and
 * rounded to BF16. Neighbours are then added in pairs, and so are their sums, each rounded to BF16:
 *
 *     ((0 + 1) + (2 + 3)) + ((4 + 5) + (6 + 7))
 *
 * One of 1, 2, 4 or 8 ranks has a whole subtree, so its term is a node, and travels as BF16 without
 * loss. Adding zero is exact, so absent leaves may be left out or taken as zeros. */
#pragma once

#include <stdbool.h>

#include "base/numbers.h"

enum {
    LKS_LEAVES = 8
};

static inline bool lks_ranks_fit_tree(int ranks) {
    return LKS_LEAVES % ranks == 0;
}

/* The leaf whose lks_share of `total` things has thing `index`. */
LKS_INLINE int lks_leaf_of(int index, int total) {
    return (LKS_LEAVES * (index + 1) - 1) / total;
}
