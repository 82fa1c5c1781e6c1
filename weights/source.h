/* One tensor as a checkpoint has it, in any published layout, and its reading into the planes of
 * kernels/matrix.h. docs/quantisation.md lists the layouts. */
#pragma once

#include "weights/safetensors.h"
#include "weights/scheme.h"

typedef struct {
    /* As published, but with INT4's groups already cut to a size that the kernels take. */
    lks_tensor_format format;
    const lks_safetensor *values;
    const lks_safetensor *scales;     /* of groups or blocks */
    const lks_safetensor *zeros;      /* INT4's, unless it is symmetric */
    const lks_safetensor *row_scales; /* or one for all rows */
    int published_group;              /* INT4's */
    bool is_stack;                    /* `values` is the spec's stack */
    bool is_awq;                      /* transposed, with the nibbles of a word out of order */
    bool divides;                     /* by the row's scale */
} lks_source;

typedef struct {
    const char *folder;
    lks_safetensors tensors; /* sorted by name */
    bool *used;              /* one for each */
    const lks_scheme *scheme;
} lks_catalogue;

/* Finds what a BF16 spec describes and marks it used, and gives the spec its format and its scales.
 * A part that is missing, or has a shape or dtype of no known layout, is an error that names it. */
bool lks_source_find(lks_catalogue *catalogue, lks_tensor_spec *spec, lks_source *source,
                     lks_error *error);

/* Reads whole rows of a plane that the spec's format has, without padding. */
bool lks_source_read(const lks_source *source, const lks_tensor_spec *spec, lks_plane plane,
                     lks_range rows, void *target, lks_error *error);
