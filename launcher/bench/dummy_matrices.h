/* Weights for timing ops with. */
#pragma once

#include "base/arena.h"
#include "kernels/device.h"
#include "rank/models/architecture.h"

/* The first of `count`, which follow each other. */
lks_matrix lks_take_matrices(lks_arena *memory, lks_tensor_format format, int count, int rows,
                             int columns);

lks_dummy lks_dummy_of(uint64_t key, float variance);

/* Fills and packs them, so that a product's outputs deviate as its inputs do. */
void lks_fill_matrices(lks_device *device, lks_matrix matrix, int count, uint64_t key);
