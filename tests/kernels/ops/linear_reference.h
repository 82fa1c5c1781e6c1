/* Where the results of a product and of a gate may lie. */
#pragma once

#include "tests/kernels/ops/format_reference.h"

/* The error of a sum, as a share of its terms' magnitudes. */
double sum_precision(lks_quantisation input);

/* Of one of the input rows and a row of weights, with bias[0] unless that is NULL. */
interval sum_of_products(const float *weights, const input_rows *input, size_t row,
                         const lks_bf16 *bias);
interval gated(lks_gate_kind kind, interval gate, interval up);

/* sum + factor * term, with the slack that sum_of_products gives a term. */
static inline interval add_scaled(interval sum, double factor, interval term) {
    double middle = factor * (term.low + term.high) / 2;
    double slack = fabs(factor) * (term.high - term.low) / 2;
    slack += 0x1p-17 * (fabs(middle) + slack);
    return (interval){sum.low + middle - slack, sum.high + middle + slack};
}
