#include "rank/staging.h"

/* How many kinds need work items: up to the last that the model has. */
static int attention_kinds(const lks_state *state) {
    int kinds = LKS_ATTENTION_KINDS;
    while (kinds > 0 && state->attention[kinds - 1].head_dim == 0) {
        kinds--;
    }
    return kinds;
}

static bool has_states(const lks_state *state) {
    return state->cache.groups[LKS_STATE_POOL].layers > 0;
}

/* Few tokens take small tiles, and so may need more of them. */
static int most_adapter_tiles(const lks_state *state, int step_tokens) {
    int few = (int)lks_min(step_tokens, LKS_FEW_ADAPTED_TOKENS);
    return state->adapters ? (int)lks_max(lks_adapter_tiles_limit(few, state->adapters),
                                          lks_adapter_tiles_limit(step_tokens, state->adapters))
                           : 0;
}

size_t lks_staging_bytes(const lks_capacity *capacity, const lks_state *state) {
    lks_arena block = {0};
    for (int list = 0; list < 3; list++) {
        LKS_TAKE(&block, int32_t, capacity->step_tokens);
    }
    for (int kind = 0; kind < attention_kinds(state); kind++) {
        LKS_TAKE(&block, lks_attention_item,
                 lks_decode_items_limit(&state->attention[kind], capacity->step_tokens));
        LKS_TAKE(&block, lks_attention_item, capacity->step_tokens);
    }
    LKS_TAKE(&block, lks_adapter_tile, most_adapter_tiles(state, capacity->step_tokens));
    if (state->feature_rows) {
        LKS_TAKE(&block, lks_rotary_place, capacity->step_tokens);
        LKS_TAKE(&block, lks_row_move, capacity->step_tokens);
    }
    LKS_TAKE(&block, int32_t, capacity->step_rows);
    LKS_TAKE(&block, lks_sample_row, capacity->step_rows);
    LKS_TAKE(&block, lks_logit_edit, (size_t)capacity->slots * LKS_MAX_LOGIT_EDITS);
    LKS_TAKE(&block, lks_patch, LKS_STAGED_PATCHES);
    LKS_TAKE(&block, lks_patch, LKS_STAGED_PATCHES);
    LKS_TAKE(&block, lks_delta_span, has_states(state) ? capacity->step_tokens : 0);
    for (int pool = 0; pool < LKS_POOLS; pool++) {
        LKS_TAKE(&block, lks_page_copy, capacity->slots);
    }
    return block.peak;
}

/* Stages `bytes` of a list in room for `room`, and returns the host's copy. */
static void *stage_list(lks_stager *stager, const void *items, size_t bytes, size_t room) {
    char *staged = lks_arena_take(&stager->host, room);
    if (bytes) {
        memcpy(staged, items, bytes);
    }
    memset(staged + bytes, 0, room - bytes);
    return staged;
}

#define STAGE(stager, array, room)                                                                 \
    stage_list((stager), (array).items, (array).count *LKS_ITEM_BYTES(&(array)),                   \
               (room)*LKS_ITEM_BYTES(&(array)))

static void stage_tokens(lks_stager *stager, const lks_plan *plan, lks_batch *batch) {
    batch->ids = lks_staged_at(stager, STAGE(stager, plan->tokens, batch->tokens));
    int32_t *positions = LKS_TAKE(&stager->host, int32_t, batch->tokens);
    int32_t *slots = LKS_TAKE(&stager->host, int32_t, batch->tokens);
    int row = 0;
    for (size_t i = 0; i < plan->chunks.count; i++) {
        const lks_chunk *chunk = &plan->chunks.items[i];
        for (int token = 0; token < chunk->tokens; token++, row++) {
            positions[row] = chunk->position + token;
            slots[row] = chunk->slot;
        }
    }
    for (; row < batch->tokens; row++) {
        positions[row] = 0;
        slots[row] = stager->state->padding_slot;
    }
    batch->positions = lks_staged_at(stager, positions);
    batch->slots = lks_staged_at(stager, slots);
    if (stager->state->feature_rows) {
        batch->places = lks_staged_at(stager, STAGE(stager, plan->places, batch->tokens));
    }
}

static void stage_decode_items(lks_stager *stager, const lks_plan *plan, bool fixed_grid, int kind,
                               lks_batch *batch) {
    const lks_attention_shape *shape = &stager->state->attention[kind];
    int chunks = (int)plan->chunks.count;
    int limit = lks_decode_items_limit(shape, fixed_grid ? batch->tokens : chunks);
    lks_attention_item *items = LKS_TAKE(&stager->host, lks_attention_item, limit);
    int count = lks_plan_decode(shape, plan->chunks.items, chunks, items);
    memset(items + count, 0, (limit - count) * sizeof *items);
    batch->attention[kind].decode_items = lks_staged_at(stager, items);
    batch->attention[kind].decode_count = fixed_grid ? limit : count;
    batch->attention[kind].decoded_sequences = fixed_grid ? batch->tokens : count;
}

static void stage_prefill_items(lks_stager *stager, const lks_plan *plan, int kind,
                                lks_batch *batch) {
    size_t before = stager->host.used;
    lks_attention_item *items = LKS_TAKE(&stager->host, lks_attention_item, plan->tokens.count);
    batch->attention[kind].prefill_items = lks_staged_at(stager, items);
    batch->attention[kind].prefill_count = lks_plan_prefill(
        &stager->state->attention[kind], plan->chunks.items, (int)plan->chunks.count, items);
    stager->host.used = before; /* keep only what was written */
    LKS_TAKE(&stager->host, lks_attention_item, batch->attention[kind].prefill_count);
}

/* In a fixed grid, all spans are short and in the first wave. */
static void stage_spans(lks_stager *stager, const lks_plan *plan, bool fixed_grid,
                        lks_batch *batch) {
    int count = (int)plan->spans.count;
    int room = fixed_grid ? batch->tokens : count;
    lks_delta_span *spans = stage_list(stager, NULL, 0, sizeof *spans * room);
    const lks_delta_span *staged = lks_staged_at(stager, spans);
    batch->delta = lks_plan_delta(plan->spans.items, count, stager->state->cache.token_by_token,
                                  spans, staged);
    if (fixed_grid) {
        batch->delta =
            (lks_delta_work){.waves = {{.spans = staged, .short_count = room}}, .wave_count = 1};
    }
}

static void stage_adapter_tiles(lks_stager *stager, const lks_plan *plan, bool fixed_grid,
                                lks_batch *batch) {
    lks_adapter_step step = {.chunks = plan->chunks.items,
                             .chunk_adapters = plan->adapters.items,
                             .chunk_count = (int)plan->chunks.count,
                             .tokens = batch->tokens,
                             .adapters = stager->state->adapters};
    int limit = lks_adapter_tiles_limit(step.tokens, step.adapters);
    lks_adapter_tile *tiles = stage_list(stager, NULL, 0, sizeof *tiles * limit);
    int count = lks_plan_adapter_tiles(&step, tiles);
    batch->adapter_tiles = lks_staged_at(stager, tiles);
    batch->adapter_tile_count = fixed_grid ? limit : count;
}

static void stage_rows(lks_stager *stager, const lks_plan *plan, lks_batch *batch) {
    batch->sources = lks_staged_at(stager, STAGE(stager, plan->sources, batch->rows));
    lks_sample_row *rows = STAGE(stager, plan->rows, batch->rows);
    for (int row = (int)plan->rows.count; row < batch->rows; row++) {
        rows[row] = (lks_sample_row){.sampling = {.top_p = 1, .repetition_penalty = 1},
                                     .slot = stager->state->padding_slot,
                                     .forced_token = 0,
                                     .logprobs = -1};
    }
    batch->sample_rows = lks_staged_at(stager, rows);
    batch->edits = lks_staged_at(stager, STAGE(stager, plan->edits, plan->edits.count));
}

lks_batch lks_stage_batch(lks_stager *stager, const lks_plan *plan, lks_step_size size) {
    lks_batch batch = {.tokens = size.tokens, .most_tokens = size.most_tokens, .rows = size.rows};
    stage_tokens(stager, plan, &batch);
    for (int kind = 0; kind < attention_kinds(stager->state); kind++) {
        stage_decode_items(stager, plan, size.fixed_grid, kind, &batch);
    }
    if (has_states(stager->state)) {
        stage_spans(stager, plan, size.fixed_grid, &batch);
    }
    if (stager->state->adapters > 0) {
        stage_adapter_tiles(stager, plan, size.fixed_grid, &batch);
    }
    stage_rows(stager, plan, &batch); /* ends with the first list of varying length */
    for (int kind = 0; kind < attention_kinds(stager->state); kind++) {
        stage_prefill_items(stager, plan, kind, &batch);
    }
    batch.image_tokens = (int)plan->image_rows.count;
    batch.image_rows = lks_staged_at(stager, STAGE(stager, plan->image_rows, batch.image_tokens));
    return batch;
}

static const lks_patch *stage_patches(lks_stager *stager, const lks_slot_update *updates, int count,
                                      int stride) {
    lks_patch *patches = LKS_TAKE(&stager->host, lks_patch, count);
    for (int i = 0; i < count; i++) {
        uint32_t row = updates[i].group * stager->state->cache.table_rows + updates[i].slot;
        patches[i] =
            (lks_patch){.index = row * stride + updates[i].index, .value = updates[i].value};
    }
    return lks_staged_at(stager, patches);
}

lks_scatter_args lks_stage_page_updates(lks_stager *stager, const lks_slot_update *updates,
                                        int count) {
    return (lks_scatter_args){
        .target = stager->state->cache.page_tables,
        .element_bytes = sizeof *stager->state->cache.page_tables,
        .patches = stage_patches(stager, updates, count, stager->state->cache.table_width),
        .count = count,
    };
}

lks_scatter_args lks_stage_history_updates(lks_stager *stager, const lks_slot_update *updates,
                                           int count) {
    return (lks_scatter_args){
        .target = stager->state->histories,
        .element_bytes = sizeof *stager->state->histories,
        .patches = stage_patches(stager, updates, count, stager->history_stride),
        .count = count,
    };
}

lks_copy_pages_args lks_stage_page_copies(lks_stager *stager, const lks_plan *plan, int group) {
    const lks_cache *cache = &stager->state->cache;
    size_t count = plan->page_copies[group].count;
    return (lks_copy_pages_args){
        .pages = cache->groups[group].pages,
        .layer_bytes = cache->groups[group].layer_bytes,
        .page_bytes = cache->groups[group].page_bytes,
        .layers = cache->groups[group].layers,
        .copies = lks_staged_at(stager, STAGE(stager, plan->page_copies[group], count)),
        .count = (int)count,
    };
}
