/* Writes a model file, streaming: memory use depends on the widest tensor, not on the model. */
#pragma once

#include "weights/assets.h"
#include "weights/checkpoint.h"
#include "weights/model_file.h"

typedef struct {
    const lks_assets *assets;
    const lks_tensor_specs *specs;
    /* Where the weights come from; with neither, they are the specs' dummy values. */
    const lks_checkpoint *checkpoint; /* matched to the specs */
    const lks_model_file *file;
    bool quantises; /* the specs that say FP8 are BF16 there */
} lks_model_contents;

/* `path` is either replaced by a whole file or left as it was, and nothing else is left behind.
 * The same contents give the same bytes. */
bool lks_model_file_write(const char *path, const lks_model_contents *contents, lks_error *error);
