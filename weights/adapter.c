#include "weights/adapter.h"

#include <unistd.h>
#include <xxhash.h>

#include "base/file.h"
#include "base/memory.h"
#include "weights/adapter_config.h"
#include "weights/hub.h"

#define WRAPPER "base_model.model."
#define FACTOR ".lora_" /* and then A or B */

enum {
    MAX_CONFIG_BYTES = 16 << 20,
    MAX_SIDE = 1 << 20,     /* of a matrix; more than any model's */
    PIECE_VALUES = 1 << 16, /* read at a time */
    BF16_EXPONENT = 0x7F80,
};

/* `text` past `start`, or all of it if it starts otherwise. */
static const char *skip(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0 ? text + strlen(start) : text;
}

/* As lks_adapter_module.name, or NULL for what is not in the layers. */
static const char *module_key(const char *name) {
    const char *key = skip(skip(skip(name, "model."), "language_model."), "model.");
    return skip(key, "layers.") != key ? key : NULL;
}

static lks_adapter_config *read_config(const char *folder, lks_error *error) {
    char *path = lks_format("%s/adapter_config.json", folder);
    lks_buffer text = {0};
    lks_adapter_config *config = lks_file_read(path, MAX_CONFIG_BYTES, &text, error)
                                     ? lks_adapter_config_parse(&text, error)
                                     : NULL;
    lks_buffer_free(&text);
    free(path);
    return config;
}

static bool list_tensors(const char *folder, lks_adapter *adapter, lks_error *error) {
    adapter->path = lks_format("%s/adapter_model.safetensors", folder);
    char *pickle = lks_format("%s/adapter_model.bin", folder);
    bool pickled = access(adapter->path, F_OK) != 0 && access(pickle, F_OK) == 0;
    free(pickle);
    if (pickled) {
        return LKS_FAIL(error, "adapter_model.bin is a pickle, which lockstep does not read; save "
                               "the adapter again as adapter_model.safetensors");
    }
    bool ok = lks_safetensors_list(adapter->path, &adapter->tensors, error);
    lks_safetensors_sort(&adapter->tensors);
    return ok;
}

/* Where FACTOR stands in the name of an A or a B, or NULL for any other tensor. */
static const char *find_factor(const char *name) {
    const char *factor = strstr(name, FACTOR);
    const char *letter = factor ? factor + strlen(FACTOR) : "";
    bool plain = (*letter == 'A' || *letter == 'B') &&
                 (strcmp(letter + 1, ".weight") == 0 || strcmp(letter + 1, ".default.weight") == 0);
    return plain ? factor : NULL;
}

/* Checks one of a module's two tensors, and finds the other. */
static const lks_safetensor *find_partner(const lks_adapter *adapter, const lks_safetensor *tensor,
                                          lks_error *error) {
    const char *factor = find_factor(tensor->name);
    if (!factor) {
        lks_error_set(error,
                      "%s is not supported: an adapter may hold only lora_A and lora_B weights, on "
                      "attention and dense MLP projections",
                      tensor->name);
        return NULL;
    }
    if (!lks_safetensor_is_real(tensor) || tensor->dimensions != 2 || tensor->bytes == 0 ||
        lks_max(tensor->shape[0], tensor->shape[1]) > MAX_SIDE) {
        lks_error_set(error, "%s is not a matrix of F32, F16 or BF16 values that fits a projection",
                      tensor->name);
        return NULL;
    }
    char *name = lks_format("%s", tensor->name);
    name[factor - tensor->name + strlen(FACTOR)] ^= 'A' ^ 'B';
    const lks_safetensor *partner = lks_safetensors_find(&adapter->tensors, name);
    if (!partner) {
        lks_error_set(error, "%s is missing", name);
    }
    free(name);
    return partner;
}

/* Adds the values to the digest, and says whether any is not zero. */
static bool scan(const lks_safetensor *tensor, uint64_t *digest, bool *any, lks_error *error) {
    int64_t total = lks_safetensor_elements(tensor);
    lks_bf16 *values = LKS_NEW(lks_bf16, lks_min(total, PIECE_VALUES));
    bool ok = true;
    *any = false;
    for (int64_t first = 0; ok && first < total; first += PIECE_VALUES) {
        int count = (int)lks_min(PIECE_VALUES, total - first);
        ok = lks_safetensor_read(tensor, (lks_runs){first, count, 1, count}, LKS_AS_BF16, values,
                                 error);
        int largest = 0;
#pragma omp simd reduction(max : largest)
        for (int i = 0; i < count; i++) {
            largest = largest > (values[i] & 0x7FFF) ? largest : values[i] & 0x7FFF;
        }
        ok = ok && (largest < BF16_EXPONENT ||
                    LKS_FAIL(error, "%s holds values that are not finite", tensor->name));
        *any |= largest > 0;
        *digest = XXH3_64bits_withSeed(values, sizeof *values * count, *digest);
    }
    free(values);
    return ok;
}

static bool check_rank(const char *name, const lks_adapter_module *module,
                       lks_module_setting setting, int most_rank, lks_error *error) {
    if (module->b->shape[1] != module->rank) {
        return LKS_FAIL(error, "the rank of %s is %d in lora_A but %d in lora_B", name,
                        module->rank, (int)module->b->shape[1]);
    }
    if (setting.targeted && setting.rank != module->rank) {
        return LKS_FAIL(error, "the rank of %s is %d, but adapter_config.json says %d", name,
                        module->rank, setting.rank);
    }
    return module->rank <= most_rank ||
           LKS_FAIL(error, "the rank of %s is %d, above the limit of %d (--max-lora-rank)", name,
                    module->rank, most_rank);
}

static bool add_module(lks_adapter *adapter, const lks_adapter_config *config, int most_rank,
                       lks_adapter_module module, lks_error *error) {
    const char *start = skip(module.a->name, WRAPPER);
    char *name = lks_duplicate(start, find_factor(start) - start);
    const char *key = module_key(name) ? module_key(name) : name;
    lks_module_setting setting = lks_adapter_config_module(config, name);
    module.rank = (int)module.a->shape[0];
    module.columns = (int)module.a->shape[1];
    module.rows = (int)module.b->shape[0];
    uint64_t digest = XXH3_64bits_withSeed(key, strlen(key), lks_float_bits(setting.scale));
    bool any_a = false, any_b = false;
    bool ok = check_rank(name, &module, setting, most_rank, error) &&
              scan(module.a, &digest, &any_a, error) && scan(module.b, &digest, &any_b, error);
    if (ok && setting.targeted && any_a && any_b) {
        module.scale = setting.scale;
        adapter->digest += digest;
    }
    if (ok) {
        module.name = lks_format("%s", key);
        LKS_PUSH(&adapter->modules, module);
    }
    free(name);
    return ok;
}

static int by_name(const void *a, const void *b) {
    return strcmp(((const lks_adapter_module *)a)->name, ((const lks_adapter_module *)b)->name);
}

static bool read_modules(lks_adapter *adapter, const lks_adapter_config *config, int most_rank,
                         lks_error *error) {
    /* Sorted by name, so an A comes before its B, and both have been checked by then. */
    for (size_t i = 0; i < adapter->tensors.count; i++) {
        const lks_safetensor *tensor = &adapter->tensors.items[i];
        const lks_safetensor *partner = find_partner(adapter, tensor, error);
        lks_adapter_module pair = {.a = partner, .b = tensor};
        if (!partner ||
            (partner < tensor && !add_module(adapter, config, most_rank, pair, error))) {
            return false;
        }
    }
    LKS_RESERVE(&adapter->modules, 1); /* qsort takes no NULL */
    qsort(adapter->modules.items, adapter->modules.count, sizeof(lks_adapter_module), by_name);
    for (size_t i = 1; i < adapter->modules.count; i++) {
        const lks_adapter_module *module = &adapter->modules.items[i];
        if (strcmp(module[-1].name, module->name) == 0) {
            return LKS_FAIL(error, "%s and %s are for the same module", module[-1].a->name,
                            module->a->name);
        }
    }
    return adapter->modules.count > 0 || LKS_FAIL(error, "%s holds no weights", adapter->path);
}

bool lks_adapter_read(const char *name, const char *folder, int most_rank, lks_adapter *adapter,
                      lks_error *error) {
    *adapter = (lks_adapter){.name = lks_format("%s", name)};
    char *place = lks_hub_resolve(folder, error);
    lks_adapter_config *config = place ? read_config(place, error) : NULL;
    bool ok = config && list_tensors(place, adapter, error) &&
              read_modules(adapter, config, most_rank, error);
    adapter->digest = XXH3_64bits_withSeed(name, strlen(name), adapter->digest);
    lks_adapter_config_free(config);
    free(place);
    return ok;
}

void lks_adapter_free(lks_adapter *adapter) {
    for (size_t i = 0; i < adapter->modules.count; i++) {
        free(adapter->modules.items[i].name);
    }
    free(adapter->modules.items);
    lks_safetensors_free(&adapter->tensors);
    free(adapter->path);
    free(adapter->name);
    *adapter = (lks_adapter){0};
}

const lks_adapter_module *lks_adapter_find(const lks_adapter *adapter, const char *weight) {
    const char *key = module_key(weight);
    if (!key) {
        return NULL;
    }
    lks_adapter_module wanted = {.name = lks_duplicate(key, strrchr(key, '.') - key)};
    const lks_adapter_module *found =
        bsearch(&wanted, adapter->modules.items, adapter->modules.count, sizeof wanted, by_name);
    free(wanted.name);
    return found;
}
