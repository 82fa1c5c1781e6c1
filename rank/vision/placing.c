/* Gives the tower's weights their places, as rank/models/blocks does for the language model's. */
#include "base/memory.h"
#include "rank/vision/encoder.h"

typedef struct {
    lks_placer *placer;
    const lks_tower *tower;
    int part, parts; /* of the ranks that split the weights */
    int index;       /* of the block or the merger */
} tower_placer;

static void add_piece(const tower_placer *self, lks_tensor_spec spec, lks_slice slice,
                      lks_matrix target, int first_row) {
    if (slice.rows.count > 0 && slice.columns.count > 0) {
        LKS_PUSH(
            &self->placer->model->pieces,
            (lks_piece){.spec = spec, .slice = slice, .target = target, .first_row = first_row});
    }
}

/* All of a tensor, in its plain layout. */
static lks_matrix place_whole(const tower_placer *self, lks_tensor_spec spec) {
    lks_matrix target = {.rows = spec.rows, .columns = spec.columns};
    target.data = LKS_TAKE(self->placer->memory, lks_bf16, (size_t)spec.rows * spec.columns);
    add_piece(self, spec, (lks_slice){{0, spec.rows}, {0, spec.columns}}, target, 0);
    return target;
}

static lks_affine place_norm(const tower_placer *self, lks_tower_module module) {
    lks_matrix weight = place_whole(self, lks_tower_weight(self->tower, module, self->index));
    return (lks_affine){weight,
                        place_whole(self, lks_tower_bias(self->tower, module, self->index)).data};
}

/* The module's outputs are in `stacks` equal parts. Of each, this takes `rows`, in room for
 * `padded`. */
static lks_affine place_rows(const tower_placer *self, lks_tower_module module, int stacks,
                             lks_range rows, int padded) {
    lks_tensor_spec weight = lks_tower_weight(self->tower, module, self->index);
    lks_tensor_spec bias = lks_tower_bias(self->tower, module, self->index);
    lks_affine placed;
    placed.weight =
        lks_new_matrices(self->placer, weight.format, 1, stacks * padded, weight.columns);
    placed.bias = LKS_TAKE(self->placer->memory, lks_bf16, stacks * padded);
    for (int i = 0; i < stacks; i++, rows.first += weight.rows / stacks) {
        lks_matrix elements = {
            .data = placed.bias + (size_t)i * padded, .rows = 1, .columns = rows.count};
        add_piece(self, weight, (lks_slice){rows, {0, weight.columns}}, placed.weight, i * padded);
        add_piece(self, bias, (lks_slice){{0, 1}, rows}, elements, 0);
    }
    return placed;
}

static lks_affine place_columns(const tower_placer *self, lks_tower_module module,
                                lks_range columns, int padded) {
    lks_tensor_spec weight = lks_tower_weight(self->tower, module, self->index);
    lks_affine placed = {lks_new_matrices(self->placer, weight.format, 1, weight.rows, padded),
                         NULL};
    add_piece(self, weight, (lks_slice){{0, weight.rows}, columns}, placed.weight, 0);
    if (self->part == 0) {
        placed.bias = place_whole(self, lks_tower_bias(self->tower, module, self->index)).data;
    }
    return placed;
}

/* A stage's three modules follow each other. Ranks cut where the last is stored in blocks. */
static lks_tower_stage place_stage(const tower_placer *self, lks_tower_module norm) {
    lks_tensor_spec out = lks_tower_weight(self->tower, norm + 2, self->index);
    int unit = out.column_block;
    lks_range units = lks_share((int)lks_divide_up(out.columns, unit), self->part, self->parts);
    lks_range own = {units.first * unit,
                     (int)lks_min((int64_t)units.count * unit, out.columns - units.first * unit)};
    bool attends = norm == LKS_TOWER_ATTENTION_NORM;
    int padded = (int)lks_round_up(own.count, attends ? 1 : LKS_MATRIX_ROW_ALIGNMENT);
    lks_tower_stage stage;
    stage.norm = place_norm(self, norm);
    stage.in = place_rows(self, norm + 1, attends ? 3 : 1, own, padded);
    stage.out = place_columns(self, norm + 2, own, padded);
    return stage;
}

lks_tower_weights lks_place_tower(lks_placer *placer) {
    const lks_tower *tower = &placer->model->architecture->tower;
    const lks_shard *shard = &placer->model->shard;
    if (tower->blocks == 0) {
        return (lks_tower_weights){0};
    }
    bool summed = shard->tower_split == LKS_TOWER_BY_WEIGHTS;
    tower_placer self = {placer, tower, summed ? shard->rank : 0, summed ? shard->ranks : 1, 0};
    lks_tower_weights weights = {
        .summed = summed,
        .shape = {lks_share(tower->heads, self.part, self.parts).count, lks_tower_head_dim(tower)},
        .blocks = LKS_NEW(lks_tower_block, tower->blocks),
    };
    weights.patches =
        place_rows(&self, LKS_TOWER_PATCHES, 1, (lks_range){0, tower->hidden}, tower->hidden);
    weights.positions = place_whole(&self, lks_tower_weight(tower, LKS_TOWER_POSITIONS, 0)).data;
    for (self.index = 0; self.index < tower->blocks; self.index++) {
        weights.blocks[self.index].attention = place_stage(&self, LKS_TOWER_ATTENTION_NORM);
        weights.blocks[self.index].feed_forward = place_stage(&self, LKS_TOWER_FEED_FORWARD_NORM);
    }
    for (self.index = 0; self.index <= tower->tap_count; self.index++) {
        weights.mergers[self.index] = place_stage(&self, LKS_TOWER_MERGER_NORM);
    }
    return weights;
}
