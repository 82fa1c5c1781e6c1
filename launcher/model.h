/* Opens what `--model M` names: a model file (told by its content), a checkpoint folder, or a hub
 * name that is already in the Hugging Face cache. When weights are wanted, the last two are
 * converted into $LOCKSTEP_CACHE on first use. Otherwise M may also be a config.json. */
#pragma once

#include "collectives/world.h"
#include "rank/models/architecture.h"
#include "weights/model_file.h"
#include "weights/scheme.h"

typedef enum {
    LKS_WEIGHTS_STORED, /* the model's own */
    LKS_WEIGHTS_DUMMY,  /* the ranks make them from each tensor's spec */
    LKS_WEIGHTS_NONE,   /* the caller only describes the model or checks requests */
    LKS_WEIGHTS_SOURCE, /* the caller converts the model's own, and no format is known before */
} lks_weights_wanted;

typedef LKS_ARRAY(const char *) lks_arguments;

typedef struct {
    const char *model;
    lks_weights_wanted weights;
    const char *tokenizer;   /* NULL, or a folder or hub name whose tokenizer and template to use */
    lks_method quantization; /* as --quantization asks */
    const char *processor_settings; /* --mm-processor-kwargs, or NULL */
    lks_arguments adapters;         /* each NAME=DIR; borrowed */
    int max_lora_rank;
} lks_model_options;

typedef struct {
    char *name;        /* M, as the user gave it */
    char *folder;      /* the checkpoint folder that M names, or NULL */
    lks_assets assets; /* only config.json is sure to be there */
    lks_architecture architecture;
    lks_scheme scheme;
    bool quantises;       /* M's own weights are BF16, and are wanted in FP8 */
    lks_model_file *file; /* the stored weights; with LKS_WEIGHTS_SOURCE, M if it is a model file */
    /* 32 hexadecimal digits that depend on the contents of `assets` and of `file`'s weights alone,
     * and so are the same for a folder, a copy of it and its converted file. Without a file, they
     * depend on --quantization where that chooses the format. */
    char fingerprint[33];
} lks_model;

/* On failure `model` is left zeroed, which lks_model_close accepts. */
bool lks_model_open(const lks_model_options *options, lks_model *model, lks_error *error);

/* Collective. One rank converts while the others wait. Either all ranks hold the same model, or all
 * fail with the same error. */
bool lks_model_open_together(const lks_world *world, const lks_model_options *options,
                             lks_model *model, lks_error *error);

void lks_model_close(lks_model *model);
