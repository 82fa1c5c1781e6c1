/* Gives each layer a narrow input of its own, which is made from the token and its embedding. Ranks
 * split its table by vocabulary. The products are small, and each rank makes them whole. */
#include "rank/models/blocks/blocks.h"

static lks_projection whole_matrix(lks_placer *placer, lks_part rows, int columns) {
    lks_matrix matrix =
        lks_new_matrices(placer, (lks_tensor_format){0}, 1, lks_stack_height(&rows, 1), columns);
    lks_add_rows(placer, matrix, &rows, 1);
    return (lks_projection){.weight = matrix};
}

lks_layer_input_sources lks_place_layer_input_sources(lks_placer *placer) {
    const lks_architecture *architecture = placer->model->architecture;
    const lks_shard *shard = &placer->model->shard;
    int width = architecture->layer_inputs.width, all = architecture->layer_count * width;
    lks_part table = {LKS_TENSOR_LAYER_EMBEDDING, shard->vocabulary, shard->vocabulary_stride};
    lks_part projection = {.role = LKS_TENSOR_LAYER_PROJECTION, .outputs = {0, all}};
    lks_layer_input_sources sources;
    sources.table = whole_matrix(placer, table, all).weight;
    sources.projection = whole_matrix(placer, projection, architecture->hidden);
    sources.norm = lks_whole_vector(placer, LKS_TENSOR_LAYER_PROJECTION_NORM, width);
    return sources;
}

lks_layer_input_weights lks_place_layer_input(lks_placer *placer) {
    int hidden = placer->model->architecture->hidden;
    int width = placer->model->architecture->layer_inputs.width;
    lks_layer_input_weights weights;
    weights.gate = whole_matrix(placer, (lks_part){LKS_TENSOR_INPUT_GATE, {0, width}, 0}, hidden);
    weights.output =
        whole_matrix(placer, (lks_part){LKS_TENSOR_INPUT_OUTPUT, {0, hidden}, 0}, width);
    weights.post_norm = lks_whole_vector(placer, LKS_TENSOR_INPUT_POST_NORM, hidden);
    return weights;
}

/* Returns the tokens' rows of the table. The ranks' terms are summed in runs as long as the hidden
 * state, since that is what an allreduce takes. */
static lks_bf16 *look_up(lks_pass *pass, const lks_batch *batch, lks_matrix table) {
    int hidden = pass->model->architecture->hidden;
    size_t runs = lks_divide_up(table.columns, hidden), run = (size_t)batch->tokens * hidden;
    lks_bf16 *rows = LKS_TAKE(&pass->shared, lks_bf16, runs * run);
    lks_look_up(pass, batch, table, rows);
    for (size_t i = 0; i < runs; i++) {
        lks_allreduce(pass->group, rows + i * run, batch->tokens);
    }
    return rows;
}

const lks_bf16 *lks_make_layer_inputs(lks_pass *pass, const lks_batch *batch,
                                      const lks_stream *stream) {
    const lks_architecture *architecture = pass->model->architecture;
    const lks_layer_input_sources *sources = &pass->model->layer_inputs;
    int width = architecture->layer_inputs.width;
    size_t count = (size_t)batch->tokens * sources->table.columns;
    lks_bf16 *inputs = LKS_TAKE(&pass->workspace, lks_bf16, count);
    lks_project(pass, batch, &sources->projection, (lks_activations){.values = stream->residual},
                inputs);
    /* To divide the projection by sqrt(hidden) before its norm is to scale that norm's epsilon. */
    lks_add_norm_args norm = {.input = inputs,
                              .residual = inputs,
                              .starts_residual = true,
                              .weight = sources->norm,
                              .epsilon = architecture->norm_epsilon * (float)architecture->hidden,
                              .output = inputs,
                              .tokens = batch->tokens * architecture->layer_count,
                              .hidden = width};
    LKS_RUN(pass, add_norm, &norm);
    lks_blend_args blend = {.first = look_up(pass, batch, sources->table),
                            .first_weight = lks_embedding_scale(width) * (float)M_SQRT1_2,
                            .second = inputs,
                            .second_weight = (float)M_SQRT1_2,
                            .output = inputs,
                            .count = count};
    LKS_RUN(pass, blend, &blend);
    return inputs;
}

void lks_add_layer_input(lks_pass *pass, const lks_batch *batch, lks_stream *stream, int layer) {
    const lks_architecture *architecture = pass->model->architecture;
    const lks_layer_input_weights *weights = &pass->model->layers[layer].input;
    int width = architecture->layer_inputs.width;
    lks_bf16 *gated = LKS_TAKE(&pass->workspace, lks_bf16, (size_t)batch->tokens * width);
    lks_settle(pass, batch, stream, NULL);
    lks_project(pass, batch, &weights->gate, (lks_activations){.values = stream->residual}, gated);
    lks_gate_args gate = {.input = gated,
                          .factors = stream->layer_inputs + (size_t)layer * width,
                          .factor_stride = architecture->layer_count * width,
                          .output = gated,
                          .kind = architecture->layers[layer].feed_forward.gate,
                          .tokens = batch->tokens,
                          .width = width};
    LKS_RUN(pass, gate, &gate);
    lks_project(pass, batch, &weights->output, (lks_activations){.values = gated}, stream->result);
    lks_normalise(pass, batch, stream->result, weights->post_norm, stream->result);
    stream->pending = LKS_PENDING_RESULT;
}
