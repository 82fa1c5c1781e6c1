#include "rank/vision/encoder.h"

static const float NORM_EPSILON = 1e-6f;

typedef struct {
    lks_pass *pass;
    const lks_image_batch *batch;
    const lks_tower *tower;
    const lks_tower_weights *weights;
    int patches;                          /* with padding */
    lks_bf16 *residual, *normed, *update; /* [patches, hidden] */
    bool updated;                         /* the update has yet to be added to the residual */
} encoding;

/* The store has a plane for each merger. */
static lks_bf16 *store_plane(const lks_pass *pass, int merger) {
    size_t plane = (size_t)pass->state->feature_rows * pass->model->architecture->hidden;
    return pass->state->features + merger * plane;
}

static void project(const encoding *self, const lks_affine *affine, const lks_bf16 *input, int rows,
                    lks_bf16 *output) {
    lks_linear_args linear = {.input = input,
                              .weight = affine->weight,
                              .bias = affine->bias,
                              .output = output,
                              .tokens = rows};
    LKS_RUN(self->pass, linear, &linear);
}

/* Brings the residual up to date, and norms it in rows as wide as the norm's weight. */
static void normalise(encoding *self, const lks_affine *norm) {
    int width = norm->weight.columns;
    lks_layer_norm_args args = {.input = self->updated ? self->update : NULL,
                                .residual = self->residual,
                                .output = self->normed,
                                .weight = norm->weight.data,
                                .bias = norm->bias,
                                .epsilon = NORM_EPSILON,
                                .rows = self->patches / (width / self->tower->hidden),
                                .width = width};
    LKS_RUN(self->pass, layer_norm, &args);
    self->updated = false;
}

static void finish_update(encoding *self) {
    if (self->weights->summed) {
        lks_allreduce_values(self->pass->group, self->update,
                             (size_t)self->patches * self->tower->hidden);
    }
    lks_group_note_progress(self->pass->group);
    self->updated = true;
}

static void embed(encoding *self) {
    const lks_tower *tower = self->tower;
    const lks_affine *patches = &self->weights->patches;
    lks_prepare_patches_args args = {
        .pixels = self->batch->pixels,
        .places = self->batch->places,
        .values = LKS_TAKE(&self->pass->workspace, lks_bf16,
                           (size_t)self->patches * patches->weight.columns),
        .table = self->weights->positions,
        .positions = self->residual,
        .patches = self->patches,
        .frames = tower->frames,
        .area = tower->patch_side * tower->patch_side,
        .table_side = tower->table_side,
        .hidden = tower->hidden,
    };
    memcpy(args.mean, tower->mean, sizeof args.mean);
    memcpy(args.deviation, tower->deviation, sizeof args.deviation);
    LKS_RUN(self->pass, prepare_patches, &args);
    project(self, patches, args.values, self->patches, self->update);
    self->updated = true;
}

/* Norms the residual, and returns room for its product into the stage. */
static lks_bf16 *enter(encoding *self, const lks_tower_stage *stage, int rows) {
    normalise(self, &stage->norm);
    return LKS_TAKE(&self->pass->workspace, lks_bf16, (size_t)rows * stage->in.weight.rows);
}

static void attend(encoding *self, const lks_tower_stage *stage) {
    const lks_image_batch *batch = self->batch;
    int token_patches = lks_tower_token_patches(self->tower);
    lks_rotate_patches_args rotation = {.qkv = enter(self, stage, self->patches),
                                        .places = batch->places,
                                        .theta = self->tower->theta,
                                        .shape = self->weights->shape,
                                        .patches = self->patches};
    project(self, &stage->in, self->normed, self->patches, rotation.qkv);
    LKS_RUN(self->pass, rotate_patches, &rotation);
    lks_image_attention_args attention = {
        .qkv = rotation.qkv,
        .output = self->normed, /* where rows of padding then stay finite */
        .starts = batch->starts,
        .scratch = lks_arena_take(&self->pass->workspace, LKS_IMAGE_ATTENTION_SCRATCH_BYTES),
        .shape = self->weights->shape,
        .images = batch->images,
        .patches = batch->own.count * token_patches,
        .longest = batch->longest * token_patches,
    };
    LKS_RUN(self->pass, image_attention, &attention);
    project(self, &stage->out, attention.output, self->patches, self->update);
    finish_update(self);
}

static void feed_forward(encoding *self, const lks_tower_stage *stage, bool exact, int rows,
                         lks_bf16 *output) {
    lks_linear_gelu_args inward = {.input = self->normed,
                                   .weight = stage->in.weight,
                                   .bias = stage->in.bias,
                                   .output = enter(self, stage, rows),
                                   .exact = exact,
                                   .tokens = rows};
    LKS_RUN(self->pass, linear_gelu, &inward);
    project(self, &stage->out, inward.output, rows, output);
}

static void zero_rows(const encoding *self, lks_bf16 *features, int first, int end) {
    lks_device *device = self->pass->device;
    size_t width = self->tower->output;
    if (device && first < end) {
        device->runtime->zero(device, features + first * width,
                              sizeof *features * width * (end - first));
    }
}

/* A rank's term of the features is zero for the images that it does not see, so one sum serves
 * both ways of splitting the work. */
static void merge(encoding *self, int merger) {
    const lks_image_batch *batch = self->batch;
    size_t width = self->tower->output;
    size_t room = batch->all_tokens + lks_image_ladder_gap(batch->all_tokens);
    lks_bf16 *features = LKS_TAKE(&self->pass->shared, lks_bf16, room * width);
    feed_forward(self, &self->weights->mergers[merger], true, batch->padded,
                 features + batch->own.first * width);
    zero_rows(self, features, 0, batch->own.first);
    zero_rows(self, features, batch->own.first + batch->own.count, batch->all_tokens);
    lks_allreduce_values(self->pass->group, features, batch->all_tokens * width);
    lks_move_rows_args keep = {.source = features,
                               .target = store_plane(self->pass, merger),
                               .moves = batch->moves,
                               .count = batch->all_tokens,
                               .width = (int)width};
    LKS_RUN(self->pass, move_rows, &keep);
}

static encoding start(lks_pass *pass, const lks_image_batch *batch) {
    const lks_tower *tower = &pass->model->architecture->tower;
    encoding self = {.pass = pass,
                     .batch = batch,
                     .tower = tower,
                     .weights = &pass->model->tower,
                     .patches = batch->padded * lks_tower_token_patches(tower)};
    size_t values = (size_t)self.patches * tower->hidden;
    self.residual = LKS_TAKE(&pass->workspace, lks_bf16, values);
    self.normed = LKS_TAKE(&pass->workspace, lks_bf16, values);
    self.update = LKS_TAKE(self.weights->summed ? &pass->shared : &pass->workspace, lks_bf16,
                           lks_round_up((int64_t)values, tower->output));
    return self;
}

typedef struct {
    size_t workspace, shared;
} arena_marks;

static void rewind_to(lks_pass *pass, arena_marks marks) {
    pass->workspace.used = marks.workspace;
    pass->shared.used = marks.shared;
}

void lks_encode_images(lks_pass *pass, const lks_image_batch *batch) {
    if (batch->all_tokens == 0) {
        return;
    }
    arena_marks outside = {pass->workspace.used, pass->shared.used};
    encoding self = start(pass, batch);
    arena_marks between_stages = {pass->workspace.used, pass->shared.used};
    const lks_tower *tower = self.tower;
    embed(&self);
    for (int block = 0, taps = 0; block < (pass->rehearsal ? 1 : tower->blocks); block++) {
        const lks_tower_block *weights = &self.weights->blocks[block];
        rewind_to(pass, between_stages);
        attend(&self, &weights->attention);
        rewind_to(pass, between_stages);
        feed_forward(&self, &weights->feed_forward, tower->exact_gelu, self.patches, self.update);
        finish_update(&self);
        if (taps < tower->tap_count && tower->taps[taps] == block) {
            rewind_to(pass, between_stages);
            merge(&self, ++taps);
        }
    }
    rewind_to(pass, between_stages);
    merge(&self, 0);
    rewind_to(pass, outside);
}

static lks_move_rows_args fetch(const lks_pass *pass, const lks_batch *batch, int merger) {
    return (lks_move_rows_args){.source = store_plane(pass, merger),
                                .moves = batch->image_rows,
                                .count = batch->image_tokens,
                                .width = pass->model->architecture->hidden};
}

/* Only the rank that holds the placeholder's embedding has a term that is not zero. */
void lks_embed_images(lks_pass *pass, const lks_batch *batch, lks_stream *stream) {
    const lks_shard *shard = &pass->model->shard;
    int32_t placeholder = pass->model->architecture->tower.image_token;
    if (batch->image_tokens > 0 && placeholder / shard->vocabulary_stride == shard->rank) {
        lks_move_rows_args replace = fetch(pass, batch, 0);
        replace.target = stream->partial;
        LKS_RUN(pass, move_rows, &replace);
    }
}

void lks_add_image_features(lks_pass *pass, const lks_batch *batch, lks_stream *stream, int layer) {
    if (batch->image_tokens > 0 && layer < pass->model->architecture->tower.tap_count) {
        lks_move_rows_args add = fetch(pass, batch, 1 + layer);
        add.target = stream->residual;
        add.adds = true;
        LKS_RUN(pass, move_rows, &add);
    }
}
