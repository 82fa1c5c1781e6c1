#include "rank/models/adapters.h"

#include "base/memory.h"

static const lks_tensor_role adaptable[] = {LKS_TENSOR_QUERY,  LKS_TENSOR_KEY,  LKS_TENSOR_VALUE,
                                            LKS_TENSOR_OUTPUT, LKS_TENSOR_GATE, LKS_TENSOR_UP,
                                            LKS_TENSOR_DOWN};

bool lks_role_is_adaptable(lks_tensor_role role) {
    for (size_t i = 0; i < LKS_LENGTH(adaptable); i++) {
        if (adaptable[i] == role) {
            return true;
        }
    }
    return false;
}

/* Marks, in `used`, the modules that change the layer's tensors. */
static bool fits_layer(const lks_adapter *adapter, const lks_architecture *architecture, int layer,
                       bool *used, lks_error *error) {
    for (size_t i = 0; i < LKS_LENGTH(adaptable); i++) {
        lks_tensor_spec spec;
        lks_tensor_id id = {.role = adaptable[i], .layer = layer};
        const lks_adapter_module *module = lks_architecture_tensor(architecture, id, &spec)
                                               ? lks_adapter_find(adapter, spec.name)
                                               : NULL;
        if (!module) {
            continue;
        }
        if (module->rows != spec.rows || module->columns != spec.columns) {
            return LKS_FAIL(
                error,
                "%s is for a matrix of %d x %d, but the model's is %d x %d; the adapter "
                "was made for another model",
                module->name, module->rows, module->columns, spec.rows, spec.columns);
        }
        used[module - adapter->modules.items] = true;
    }
    return true;
}

/* A module that changes nothing may be anywhere: training on text leaves a vision tower's so. */
bool lks_adapter_fits(const lks_adapter *adapter, const lks_architecture *architecture,
                      lks_error *error) {
    bool *used = LKS_NEW(bool, adapter->modules.count);
    bool ok = true;
    for (int layer = 0; ok && layer < architecture->layer_count; layer++) {
        ok = fits_layer(adapter, architecture, layer, used, error);
    }
    for (size_t i = 0; ok && i < adapter->modules.count; i++) {
        ok = used[i] || adapter->modules.items[i].scale == 0 ||
             LKS_FAIL(error,
                      "%s is not one of this %s model's attention or dense MLP projections, and "
                      "only those can be adapted",
                      adapter->modules.items[i].name, architecture->model_type);
    }
    free(used);
    return ok;
}

static bool load_piece(const lks_adapter_piece *piece, lks_device *device, lks_error *error) {
    lks_range rows = piece->slice.rows, columns = piece->slice.columns;
    int64_t stride = piece->source->shape[1];
    lks_runs runs = {rows.first * stride + columns.first, stride, rows.count, columns.count};
    if (columns.count == stride) { /* a B, whose rows are short */
        runs = (lks_runs){runs.first, 0, 1, rows.count * columns.count};
    }
    lks_bf16 *values = LKS_NEW(lks_bf16, (size_t)rows.count * columns.count);
    lks_copy_args copy = {
        .target = (lks_bf16 *)piece->target.data + (size_t)piece->first_row * piece->target.columns,
        .source = values,
        .bytes = sizeof *values * columns.count,
        .rows = rows.count,
        .target_stride = sizeof *values * piece->target.columns,
        .source_stride = sizeof *values * columns.count,
    };
    bool ok = lks_safetensor_read(piece->source, runs, LKS_AS_BF16, values, error);
    if (ok) {
        device->runtime->copy(device, &copy);
        ok = device->runtime->finish(device, error);
    }
    free(values);
    return ok;
}

bool lks_adapters_load(const lks_adapter_places *places, lks_device *device, lks_error *error) {
    for (size_t i = 0; i < places->entries.count; i++) {
        const lks_adapter_entry *entry = &places->entries.items[i];
        lks_device_copy(device, entry->target, &entry->value, sizeof entry->value);
    }
    bool ok = true;
    for (size_t i = 0; ok && i < places->pieces.count; i++) {
        ok = load_piece(&places->pieces.items[i], device, error);
    }
    return ok;
}
