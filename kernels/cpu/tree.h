/* The sum of kernels/tree.h, for the CPU's ops and collectives. */
#pragma once

#include "kernels/formats.h"
#include "kernels/tree.h"

/* Adds `count` arrays of `length`, where `count` divides LKS_LEAVES. A NULL term is zeros, and
 * `sums` may be one of the terms. */
void lks_cpu_add_in_tree(lks_bf16 *sums, const lks_bf16 *const *terms, int count, size_t length);
