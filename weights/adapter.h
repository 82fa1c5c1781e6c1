/* A LoRA adapter as PEFT saves it: for some modules of a model, two thin matrices whose product,
 * times a scale, is added to the module's weight. It is read without the model. */
#pragma once

#include "weights/safetensors.h"

enum {
    LKS_MAX_ADAPTERS = 4096
};

typedef struct {
    /* From "layers." on, which is the same however a checkpoint nests its language model; in full
     * for what is not in that model's layers. */
    char *name;
    int rank, rows, columns;
    float scale; /* 0 for a module that changes nothing */
    /* [rank, columns] and [rows, rank]. */
    const lks_safetensor *a, *b;
} lks_adapter_module;

typedef struct {
    char *name;
    char *path; /* of the weights */
    lks_safetensors tensors;
    LKS_ARRAY(lks_adapter_module) modules; /* sorted by name */
    uint64_t digest;                       /* of its name, and of the scales and values that run */
} lks_adapter;

/* A request's adapter is a number: 0 for the base model, and i + 1 for items[i]. */
typedef LKS_ARRAY(lks_adapter) lks_adapters;

/* Reads all of the adapter in `folder`, which may be a hub name in the local cache, and keeps where
 * its values lie. It refuses what is more than plain LoRA, or has a rank above `most_rank`. The
 * caller frees `adapter` either way. */
bool lks_adapter_read(const char *name, const char *folder, int most_rank, lks_adapter *adapter,
                      lks_error *error);
void lks_adapter_free(lks_adapter *adapter);

/* The module for the tensor `weight`, such as model.layers.0.mlp.up_proj.weight; or NULL.
 */
const lks_adapter_module *lks_adapter_find(const lks_adapter *adapter, const char *weight);
