#include "rank/models/blocks/placer.h"

enum {
    FP8_COLUMN_MULTIPLE = 16, /* that a product with FP8 activations needs */
};

static bool describe(const lks_placer *placer, lks_tensor_role role, lks_tensor_spec *spec) {
    lks_tensor_id id = {.role = role, .layer = placer->layer, .expert = placer->expert};
    return lks_architecture_tensor(placer->model->architecture, id, spec);
}

void lks_add_piece(lks_placer *placer, lks_tensor_role role, lks_slice slice, lks_matrix target,
                   int first_row) {
    lks_piece piece = {.slice = slice, .target = target, .first_row = first_row};
    if (slice.rows.count > 0 && slice.columns.count > 0 && describe(placer, role, &piece.spec)) {
        LKS_PUSH(&placer->model->pieces, piece);
    }
}

int lks_stack_height(const lks_part *parts, int count) {
    int total = 0;
    for (int i = 0; i < count; i++) {
        total += (int)lks_max(parts[i].outputs.count, parts[i].padded);
    }
    return total;
}

lks_matrix lks_nth_matrix(lks_matrix first, int index) {
    first.data = (char *)first.data + index * lks_matrix_bytes(&first);
    return first;
}

lks_matrix lks_new_matrices(lks_placer *placer, lks_tensor_format format, int count, int rows,
                            int columns) {
    lks_matrix first = {
        .dtype = format.dtype, .rows = rows, .columns = columns, .group = format.group};
    first.data = lks_arena_take(placer->memory, count * lks_matrix_bytes(&first));
    for (int i = 0; i < count; i++) {
        LKS_PUSH(&placer->model->matrices, lks_nth_matrix(first, i));
    }
    return first;
}

lks_scaling lks_input_scaling(lks_placer *placer, lks_tensor_format format, int columns) {
    if (!placer->multiplies_fp8 || columns % FP8_COLUMN_MULTIPLE != 0) {
        return (lks_scaling){.kind = LKS_QUANTISE_NONE};
    }
    lks_scaling scaling = {.kind = format.activations};
    if (scaling.kind == LKS_QUANTISE_STATIC) {
        scaling.scales = LKS_TAKE(placer->memory, float, 1);
        LKS_PUSH(&placer->model->scales, ((lks_static_scale){scaling.scales, format.input_scale}));
    }
    return scaling;
}

void lks_add_rows(lks_placer *placer, lks_matrix matrix, const lks_part *parts, int count) {
    for (int i = 0; i < count; i++) {
        lks_add_piece(placer, parts[i].role, (lks_slice){parts[i].outputs, {0, matrix.columns}},
                      matrix, lks_stack_height(parts, i));
    }
}

lks_projection lks_stack_rows(lks_placer *placer, lks_tensor_format format, const lks_part *parts,
                              int count) {
    int hidden = placer->model->architecture->hidden;
    lks_projection stack = {
        .weight = lks_new_matrices(placer, format, 1, lks_stack_height(parts, count), hidden)};
    stack.input = lks_input_scaling(placer, format, hidden);
    lks_add_rows(placer, stack.weight, parts, count);
    lks_place_adapters(placer, &stack, parts, count, (lks_range){0, hidden});
    return stack;
}

lks_matrix lks_plain_rows(lks_placer *placer, lks_part rows) {
    return lks_stack_rows(placer, (lks_tensor_format){.dtype = LKS_BF16}, &rows, 1).weight;
}

void lks_add_elements(lks_placer *placer, lks_bf16 *vector, const lks_part *parts, int count) {
    for (int i = 0; i < count; i++) {
        lks_matrix target = {.rows = 1, .columns = parts[i].outputs.count};
        target.data = vector + lks_stack_height(parts, i);
        lks_add_piece(placer, parts[i].role, (lks_slice){{0, 1}, parts[i].outputs}, target, 0);
    }
}

lks_bf16 *lks_stack_vectors(lks_placer *placer, const lks_part *parts, int count) {
    lks_tensor_spec spec;
    if (!describe(placer, parts[0].role, &spec)) {
        return NULL;
    }
    lks_bf16 *vector = LKS_TAKE(placer->memory, lks_bf16, lks_stack_height(parts, count));
    lks_add_elements(placer, vector, parts, count);
    return vector;
}

lks_bf16 *lks_whole_vector(lks_placer *placer, lks_tensor_role role, int length) {
    return lks_stack_vectors(placer, &(lks_part){.role = role, .outputs = {0, length}}, 1);
}

static int padded_inputs(const lks_cut *cut, const lks_shard *shard) {
    return (int)lks_round_up(cut->inputs_of(shard, cut->description).count, cut->multiple);
}

static lks_matrix place_columns(lks_placer *placer, lks_tensor_format format, const lks_cut *cut,
                                const lks_shard *shard) {
    int hidden = placer->model->architecture->hidden;
    lks_matrix matrix = lks_new_matrices(placer, format, 1, hidden, padded_inputs(cut, shard));
    lks_slice slice = {{0, hidden}, cut->inputs_of(shard, cut->description)};
    lks_add_piece(placer, cut->role, slice, matrix, 0);
    return matrix;
}

/* Whether the input is quantised must not depend on which leaves a rank has, and nor must a scale,
 * as one for each token would. */
static lks_projection place_leaves(lks_placer *placer, lks_tensor_format format,
                                   const lks_cut *cut) {
    const lks_shard *shard = &placer->model->shard;
    lks_projection part = {0};
    bool quantises = format.activations != LKS_QUANTISE_PER_TOKEN;
    for (int index = 0; index < LKS_LEAVES; index++) {
        lks_shard leaf = lks_leaf_shard(placer->model->architecture, index);
        quantises &= padded_inputs(cut, &leaf) % FP8_COLUMN_MULTIPLE == 0;
        if (index * shard->ranks / LKS_LEAVES == shard->rank) {
            part.leaves[part.leaf_count++] = place_columns(placer, format, cut, &leaf);
        }
    }
    part.weight = part.leaves[0];
    part.weight.data = NULL;
    part.weight.columns = padded_inputs(cut, shard);
    if (quantises) {
        part.input = lks_input_scaling(placer, format, part.weight.columns);
    }
    return part;
}

lks_projection lks_cut_columns(lks_placer *placer, lks_tensor_format format, lks_cut cut) {
    const lks_shard *shard = &placer->model->shard;
    if (padded_inputs(&cut, shard) == 0) {
        format = (lks_tensor_format){.dtype = LKS_BF16}; /* there is nothing to scale */
    }
    if (shard->in_tree) {
        return place_leaves(placer, format, &cut);
    }
    lks_projection part = {.weight = place_columns(placer, format, &cut, shard)};
    part.input = lks_input_scaling(placer, format, part.weight.columns);
    lks_part whole = {.role = cut.role, .outputs = {0, part.weight.rows}};
    lks_place_adapters(placer, &part, &whole, 1, cut.inputs_of(shard, cut.description));
    return part;
}

lks_bf16 *lks_summed_bias(lks_placer *placer, lks_tensor_role role) {
    const lks_weights *model = placer->model;
    return model->shard.rank == 0 ? lks_whole_vector(placer, role, model->architecture->hidden)
                                  : NULL;
}
