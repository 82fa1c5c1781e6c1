/* The names, shapes and dummy values of a tower's tensors. */
#include <stdio.h>
#include <xxhash.h>

#include "rank/models/architecture.h"

typedef struct {
    const char *name;
    int outputs, inputs; /* a norm has no inputs */
    int column_block;
} module_description;

static module_description describe(const lks_tower *tower, lks_tower_module module, int index) {
    int hidden = tower->hidden, merged = hidden * lks_tower_token_patches(tower);
    int patch = LKS_CHANNELS * tower->frames * tower->patch_side * tower->patch_side;
    const module_description modules[LKS_TOWER_MODULES] = {
        [LKS_TOWER_PATCHES] = {"patch_embed.proj", hidden, patch, 0},
        [LKS_TOWER_POSITIONS] = {"pos_embed", tower->table_side * tower->table_side, hidden, 0},
        [LKS_TOWER_ATTENTION_NORM] = {"norm1", hidden, 0, 0},
        [LKS_TOWER_QKV] = {"attn.qkv", 3 * hidden, hidden, 0},
        [LKS_TOWER_OUTPUT] = {"attn.proj", hidden, hidden, lks_tower_head_dim(tower)},
        [LKS_TOWER_FEED_FORWARD_NORM] = {"norm2", hidden, 0, 0},
        [LKS_TOWER_UP] = {"mlp.linear_fc1", tower->width, hidden, 0},
        [LKS_TOWER_DOWN] = {"mlp.linear_fc2", hidden, tower->width, LKS_WIDTH_BLOCK},
        /* The last merger norms each patch, and the others a token's patches together. */
        [LKS_TOWER_MERGER_NORM] = {"norm", index ? merged : hidden, 0, 0},
        [LKS_TOWER_MERGER_UP] = {"linear_fc1", merged, merged, 0},
        [LKS_TOWER_MERGER_DOWN] = {"linear_fc2", tower->output, merged, LKS_WIDTH_BLOCK},
    };
    return modules[module];
}

static lks_tensor_spec named(lks_tensor_spec spec, lks_tower_module module, int index,
                             const char *name, const char *ending) {
    char owner[48] = "";
    if (module >= LKS_TOWER_MERGER_NORM && index == 0) {
        snprintf(owner, sizeof owner, "merger.");
    } else if (module >= LKS_TOWER_MERGER_NORM) {
        snprintf(owner, sizeof owner, "deepstack_merger_list.%d.", index - 1);
    } else if (module >= LKS_TOWER_ATTENTION_NORM) {
        snprintf(owner, sizeof owner, "blocks.%d.", index);
    }
    snprintf(spec.name, sizeof spec.name, "model.visual.%s%s.%s", owner, name, ending);
    spec.dummy.key = XXH3_64bits(spec.name, strlen(spec.name));
    return spec;
}

static lks_tensor_spec vector(int length, float mean) {
    return (lks_tensor_spec){
        .rows = 1, .columns = length, .is_vector = true, .dummy = {.mean = mean, .spread = 0.1f}};
}

lks_tensor_spec lks_tower_weight(const lks_tower *tower, lks_tower_module module, int index) {
    module_description found = describe(tower, module, index);
    lks_tensor_spec spec = vector(found.outputs, 1);
    if (found.inputs > 0) {
        spec = (lks_tensor_spec){.rows = found.outputs,
                                 .columns = found.inputs,
                                 .flattened = module == LKS_TOWER_PATCHES,
                                 .column_block = found.column_block,
                                 .dummy = {.spread = sqrtf(3 / (float)found.inputs)}};
    }
    return named(spec, module, index, found.name, "weight");
}

lks_tensor_spec lks_tower_bias(const lks_tower *tower, lks_tower_module module, int index) {
    module_description found = describe(tower, module, index);
    return named(vector(found.outputs, 0), module, index, found.name, "bias");
}

static void append(const lks_tower *tower, lks_tower_module first, lks_tower_module last, int count,
                   lks_tensor_specs *specs) {
    for (int index = 0; index < count; index++) {
        for (lks_tower_module module = first; module <= last; module++) {
            LKS_PUSH(specs, lks_tower_weight(tower, module, index));
            if (module != LKS_TOWER_POSITIONS) {
                LKS_PUSH(specs, lks_tower_bias(tower, module, index));
            }
        }
    }
}

void lks_tower_tensors(const lks_tower *tower, lks_tensor_specs *specs) {
    if (tower->blocks > 0) {
        append(tower, LKS_TOWER_PATCHES, LKS_TOWER_POSITIONS, 1, specs);
        append(tower, LKS_TOWER_ATTENTION_NORM, LKS_TOWER_DOWN, tower->blocks, specs);
        append(tower, LKS_TOWER_MERGER_NORM, LKS_TOWER_MERGER_DOWN, 1 + tower->tap_count, specs);
    }
}
