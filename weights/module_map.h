/* Maps modules, such as model.layers.0.mlp.up_proj, to numbers by the patterns of a quantisation's
 * settings. "re:" starts a regular expression that must match at the start of the name. Any other
 * pattern is a glob that must match whole, consecutive parts of it: "mlp.gate" matches neither
 * mlp.gate_proj nor shared_mlp.gate. A zeroed map is empty and ready. */
#pragma once

#include <jansson.h>

#include "base/array.h"
#include "base/error.h"

typedef struct lks_module_pattern lks_module_pattern;

typedef struct {
    json_t *names; /* the plain ones, of which there may be one for every module */
    LKS_ARRAY(lks_module_pattern) patterns;
} lks_module_map;

/* `value` is not negative. Fails for a regular expression that is not valid. */
bool lks_module_map_add(lks_module_map *map, const char *pattern, int value, lks_error *error);

/* The value of the longest plain name that matches, else of the first other pattern, else -1. */
int lks_module_map_find(const lks_module_map *map, const char *module);

void lks_module_map_free(lks_module_map *map);
