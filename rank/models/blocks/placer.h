/* How a block gives its weights their places, and says which slices of which tensors fill them. */
#pragma once

#include "rank/models/weights.h"

typedef struct {
    lks_weights *model;
    lks_arena *memory;
    bool multiplies_fp8;
    int layer, expert; /* whose tensors the roles name */
} lks_placer;

/* Some of a tensor's outputs: rows of a matrix, or elements of a vector. */
typedef struct {
    lks_tensor_role role;
    lks_range outputs;
    int padded; /* how many it takes up in the stack, if more than it has */
} lks_part;

typedef LKS_ARRAY(lks_part) lks_parts;

/* Matrices that read the hidden state, one under the other. */
lks_projection lks_stack_rows(lks_placer *placer, lks_tensor_format format, const lks_part *parts,
                              int count);
lks_matrix lks_plain_rows(lks_placer *placer, lks_part rows);

/* How a matrix that writes the hidden state is split: which of its inputs any shard has. */
typedef struct {
    lks_tensor_role role;
    lks_range (*inputs_of)(const lks_shard *shard, const void *description);
    const void *description; /* of the block */
    int multiple;            /* that a shard's inputs are padded to */
} lks_cut;

/* This rank's part of it, for lks_project. */
lks_projection lks_cut_columns(lks_placer *placer, lks_tensor_format format, lks_cut cut);

/* Each is NULL if the model has no such tensor, and the last on all ranks but the first. */
lks_bf16 *lks_stack_vectors(lks_placer *placer, const lks_part *parts, int count);
lks_bf16 *lks_whole_vector(lks_placer *placer, lks_tensor_role role, int length);
lks_bf16 *lks_summed_bias(lks_placer *placer, lks_tensor_role role);

/* The steps that those are made of. */

int lks_stack_height(const lks_part *parts, int count);

/* Returns the first of `count` that follow each other. */
lks_matrix lks_new_matrices(lks_placer *placer, lks_tensor_format format, int count, int rows,
                            int columns);
lks_matrix lks_nth_matrix(lks_matrix first, int index);
lks_scaling lks_input_scaling(lks_placer *placer, lks_tensor_format format, int columns);

/* For a projection whose rows are the parts, and whose first columns are their tensors' `inputs`.
 */
void lks_place_adapters(lks_placer *placer, lks_projection *projection, const lks_part *parts,
                        int count, lks_range inputs);

void lks_add_piece(lks_placer *placer, lks_tensor_role role, lks_slice slice, lks_matrix target,
                   int first_row);
void lks_add_rows(lks_placer *placer, lks_matrix matrix, const lks_part *parts, int count);
void lks_add_elements(lks_placer *placer, lks_bf16 *vector, const lks_part *parts, int count);
