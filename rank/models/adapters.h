/* LoRA adapters against a model: whether they fit it, and how a rank's parts of them are filled. */
#pragma once

#include "kernels/device.h"
#include "rank/models/architecture.h"

/* Whether adapters may change such a tensor. */
bool lks_role_is_adaptable(lks_tensor_role role);

/* Refuses a module that the model lacks, has in another shape, or cannot adapt. */
bool lks_adapter_fits(const lks_adapter *adapter, const lks_architecture *architecture,
                      lks_error *error);

/* A slice of an A or a B, and the rows of a matrix on the device that it fills. */
typedef struct {
    const lks_safetensor *source;
    lks_slice slice;
    lks_matrix target;
    int first_row;
} lks_adapter_piece;

/* An entry of lks_adapted_stack.loras. */
typedef struct {
    lks_lora *target;
    lks_lora value;
} lks_adapter_entry;

typedef struct {
    LKS_ARRAY(lks_adapter_piece) pieces;
    LKS_ARRAY(lks_adapter_entry) entries;
} lks_adapter_places;

/* Comes before the matrices are packed. */
bool lks_adapters_load(const lks_adapter_places *places, lks_device *device, lks_error *error);
