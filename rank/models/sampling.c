/* What follows the forward pass: each rank samples its share of the rows. */
#include "rank/models/blocks/stream.h"

/* Trades this rank's columns of every row for every column of its own rows. */
static float *collect_own_rows(lks_pass *pass, int rows, float *columns) {
    const lks_shard *shard = &pass->model->shard;
    if (shard->ranks == 1) {
        return columns;
    }
    size_t values = lks_divide_up(rows, shard->ranks) * lks_logits_stride(shard);
    lks_deal_args deal = {
        .columns = columns,
        .rows = LKS_TAKE(&pass->shared, float, values),
        .scratch = LKS_TAKE(&pass->workspace, float, values),
        .count = rows,
        .bytes = sizeof(float) * shard->vocabulary_stride,
    };
    lks_deal_rows(pass->group, &deal);
    return deal.rows;
}

const lks_sample *lks_sample_logits(lks_pass *pass, const lks_batch *batch, float *logits) {
    const lks_shard *shard = &pass->model->shard;
    lks_range own = lks_share(batch->rows, shard->rank, shard->ranks);
    lks_sample *samples = LKS_TAKE(&pass->shared, lks_sample, batch->rows);
    lks_sample_args sample = {
        .logits = collect_own_rows(pass, batch->rows, logits),
        .rows = batch->sample_rows + own.first,
        .edits = batch->edits,
        .histories = pass->state->histories,
        .masks = pass->state->masks,
        .row_masks = pass->state->row_masks + own.first,
        .samples = samples + own.first,
        .count = own.count,
        .vocabulary = pass->model->architecture->vocabulary,
        .stride = lks_logits_stride(shard),
    };
    LKS_RUN(pass, sample, &sample);
    lks_all_gather(pass->group, samples, batch->rows, sizeof *samples);

    lks_remember_args remember = {
        .rows = batch->sample_rows,
        .samples = samples,
        .last_tokens = pass->state->last_tokens,
        .histories = pass->state->histories,
        .count = batch->rows,
        .stride = sample.stride,
    };
    LKS_RUN(pass, remember, &remember);
    return samples;
}
