/* The weights of a Hugging Face checkpoint folder: model.safetensors, else the shards that
 * model.safetensors.index.json lists, else all of its safetensors files. */
#pragma once

#include "weights/scheme.h"

typedef struct lks_checkpoint lks_checkpoint;

/* Finds the files, and opens none of those that hold weights. */
lks_checkpoint *lks_checkpoint_open(const char *folder, lks_error *error);
void lks_checkpoint_close(lks_checkpoint *checkpoint);

/* A hash of the files' names, sizes and times, which changes when any of them is written. */
uint64_t lks_checkpoint_stamp(const lks_checkpoint *checkpoint);

/* Reads the headers, once, finds the tensor that each BF16 spec describes, and gives the spec the
 * format and the scales that it has there. One that is missing or has another shape or an
 * unreadable dtype is an error that names it. Tensors that no spec asks for get a warning. */
bool lks_checkpoint_match(lks_checkpoint *checkpoint, const lks_scheme *scheme,
                          lks_tensor_specs *specs, lks_error *error);

/* Reads whole rows of one plane of the tensor that `spec`, number `index` of them, was matched to.
 */
bool lks_checkpoint_read(const lks_checkpoint *checkpoint, size_t index,
                         const lks_tensor_spec *spec, lks_plane plane, lks_range rows, void *target,
                         lks_error *error);
