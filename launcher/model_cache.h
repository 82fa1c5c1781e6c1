/* Checkpoints converted on first use, in $LOCKSTEP_CACHE or else beside the Hugging Face cache.
 *
 * A file is named LABEL-PLACE-STATE.h5, where PLACE is a hash of the checkpoint's real path, and of
 * whether it is quantised on the way, and STATE changes with any of its files. A conversion removes
 * those of the same place before it. */
#pragma once

#include "launcher/model.h"

/* Opens the conversion of the model's folder or file, making it if need be.
 * Of jobs that start together one converts and the others wait. Where the file system has no locks
 * several may convert, to the same bytes. */
lks_model_file *lks_model_cache_open(lks_model *model, lks_error *error);
