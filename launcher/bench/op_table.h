/* The first table of bench kernels: a model's dense ops at its own shapes, against their floors. */
#pragma once

#include "launcher/bench/floor.h"

/* No case has more than `most_tokens` in its step. */
bool lks_report_ops(const lks_bench *bench, lks_device *device, const lks_floor_basis *floor,
                    int most_tokens, lks_error *error);
