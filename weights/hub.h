/* Finds models in the cache that Hugging Face's own client fills. Nothing is downloaded.
 * The caller frees the strings. */
#pragma once

#include "base/error.h"

/* The cache's folder, from $HF_HUB_CACHE, $HF_HOME, $XDG_CACHE_HOME or the home folder. */
char *lks_hub_cache(void);

/* `name` itself if there is such a file or folder, else the snapshot of the hub model of that name.
 * Returns NULL if there is neither. */
char *lks_hub_resolve(const char *name, lks_error *error);
