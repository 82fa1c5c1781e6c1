#include "rank/steps.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "kernels/profile.h"
#include "rank/vision/image_staging.h"

enum {
    /* One more than can be in flight, to keep the end of the step before them. */
    FLIGHTS = LKS_STEPS_IN_FLIGHT + 1,
};

typedef struct {
    char *inputs; /* staging memory, as are the samples and the masks */
    lks_sample *samples;
    int32_t *row_masks;
    uint32_t *masks;
    lks_marker *start, *end;
} step_flight;

/* Two graphs, so that something made from the last token can arrive between them. */
typedef struct {
    int size;
    lks_graph *forward, *sample;
    const lks_sample *samples;
    lks_collective_counts counts;
} decode_graphs;

/* The newest step, between its forward pass and its sampling. */
typedef struct {
    const decode_graphs *graphs; /* or NULL, and then the next three count */
    lks_pass pass;
    lks_batch batch;
    float *logits;
    size_t rows;
} half_step;

struct lks_steps {
    lks_steps_setup setup;
    lks_device *device;
    step_flight flights[FLIGHTS];
    int64_t launched, sampled, collected;
    half_step newest;
    LKS_ARRAY(decode_graphs) graphs; /* by rising size */
    lks_step_seconds seconds;
    char *swap; /* staging memory */
};

static size_t mask_words(const lks_steps *steps) {
    return lks_mask_words(steps->setup.pass.model->architecture->vocabulary);
}

static void place_flight(const lks_steps *steps, step_flight *flight, lks_arena *memory) {
    size_t rows = steps->setup.capacity->step_rows;
    lks_arena_take(memory, steps->setup.staging_bytes);
    flight->samples = LKS_TAKE(memory, lks_sample, rows);
    flight->row_masks = LKS_TAKE(memory, int32_t, rows);
    flight->masks = LKS_TAKE(memory, uint32_t, rows * mask_words(steps));
}

lks_steps *lks_steps_create(const lks_steps_setup *setup, lks_error *error) {
    lks_steps *steps = LKS_NEW(lks_steps, 1);
    steps->setup = *setup;
    lks_device *device = steps->device = setup->pass.device;
    bool ok = true;
    for (step_flight *flight = steps->flights; flight < steps->flights + FLIGHTS; flight++) {
        lks_arena counted = {0};
        place_flight(steps, flight, &counted);
        flight->inputs = device->runtime->allocate_staging(device, counted.peak, error);
        place_flight(steps, flight, &(lks_arena){.base = flight->inputs, .capacity = counted.peak});
        flight->start = device->runtime->create_marker(device);
        flight->end = device->runtime->create_marker(device);
        ok = ok && flight->inputs;
    }
    if (ok && setup->swap_bytes > 0) {
        steps->swap = device->runtime->allocate_staging(device, setup->swap_bytes, error);
        ok = steps->swap ||
             LKS_FAIL(error, "cannot allocate %s of host memory for each rank; lower --swap-space",
                      lks_bytes((int64_t)setup->swap_bytes).text);
    }
    if (!ok) {
        lks_steps_destroy(steps);
        return NULL;
    }
    return steps;
}

static void drop_graphs(lks_steps *steps) {
    for (size_t i = 0; i < steps->graphs.count; i++) {
        steps->device->runtime->destroy_graph(steps->device, steps->graphs.items[i].forward);
        steps->device->runtime->destroy_graph(steps->device, steps->graphs.items[i].sample);
    }
    steps->graphs.count = 0;
}

void lks_steps_destroy(lks_steps *steps) {
    if (!steps) {
        return;
    }
    lks_device *device = steps->device;
    drop_graphs(steps);
    for (step_flight *flight = steps->flights; flight < steps->flights + FLIGHTS; flight++) {
        device->runtime->release_staging(device, flight->inputs);
        device->runtime->destroy_marker(device, flight->start);
        device->runtime->destroy_marker(device, flight->end);
    }
    device->runtime->release_staging(device, steps->swap);
    free(steps->graphs.items);
    free(steps);
}

/* The first size of the ladder that holds `count`. Its gaps stay within a tile of the matrix
 * kernels, so the padding costs next to nothing. */
static int pad(const lks_steps *steps, int count, int limit) {
    if (!steps->device->runtime->begin_graph || count <= 2) {
        return count;
    }
    int gap = count <= 8 ? 4 : count <= 32 ? 8 : count <= 64 ? 16 : count <= 256 ? 32 : 64;
    return (int)lks_min(lks_round_up(count, count <= 1024 ? gap : 128), limit);
}

static lks_stager new_stager(const lks_steps *steps, const step_flight *flight) {
    return (lks_stager){
        .state = steps->setup.pass.state,
        .history_stride = lks_logits_stride(&steps->setup.pass.model->shard),
        .device = steps->setup.staging,
        .host = {.base = flight->inputs, .capacity = steps->setup.staging_bytes},
    };
}

static void upload(lks_steps *steps, const lks_stager *stager) {
    lks_device_copy(steps->device, stager->device, stager->host.base, stager->host.used);
}

static bool peers_arrived(const lks_steps *steps, lks_error *error) {
    return lks_group_healthy(steps->setup.pass.group, error) &&
           lks_all2all_healthy(steps->setup.pass.all2all, error);
}

static bool rehearse_encoder(lks_steps *steps, lks_error *error) {
    const lks_weights *model = steps->setup.pass.model;
    int most = steps->setup.capacity->encoder_tokens;
    if (most > 0) {
        steps->device->ops->expect_images(steps->device, model->tower.shape);
    }
    bool ok = true;
    for (int size = 0; ok && size < most;) {
        size = lks_image_rung(size + 1, most);
        lks_stager stager = new_stager(steps, steps->flights);
        lks_image_batch batch = lks_stage_blank_images(&stager, &model->architecture->tower, size);
        upload(steps, &stager);
        lks_pass pass = steps->setup.pass;
        pass.rehearsal = true;
        lks_encode_images(&pass, &batch);
        ok = steps->device->runtime->finish(steps->device, error) && peers_arrived(steps, error);
    }
    return ok;
}

bool lks_steps_rehearse(lks_steps *steps, lks_error *error) {
    const lks_capacity *capacity = steps->setup.capacity;
    lks_collective_counts counts = *steps->setup.counts;
    bool ok = rehearse_encoder(steps, error);
    int largest = steps->device->runtime->begin_graph ? capacity->step_tokens : 1;
    for (int size = 0; ok && size < largest;) {
        size = pad(steps, size + 1, capacity->step_tokens);
        lks_stager stager = new_stager(steps, steps->flights);
        lks_step_size padding = {
            .tokens = size, .rows = (int)lks_min(size, capacity->step_rows), .most_tokens = size};
        lks_batch batch = lks_stage_batch(&stager, &(lks_plan){0}, padding);
        upload(steps, &stager);
        lks_pass pass = steps->setup.pass;
        pass.rehearsal = true;
        lks_sample_logits(&pass, &batch, lks_forward(&pass, &batch));
        ok = steps->device->runtime->finish(steps->device, error) && peers_arrived(steps, error);
    }
    *steps->setup.counts = counts;
    return ok;
}

static lks_step_size graph_size(int size) {
    return (lks_step_size){.tokens = size, .rows = size, .most_tokens = size, .fixed_grid = true};
}

static void replay_graph(lks_device *device, lks_graph *graph, const char *name) {
    LKS_SPAN(device, LKS_SPAN_GRAPH, name);
    device->runtime->replay(device, graph);
}

static bool capture_size(lks_steps *steps, int size, lks_error *error) {
    lks_device *device = steps->device;
    lks_stager stager = new_stager(steps, steps->flights);
    lks_batch batch = lks_stage_batch(&stager, &(lks_plan){0}, graph_size(size));
    lks_pass pass = steps->setup.pass;
    lks_collective_counts counts = *steps->setup.counts;
    *steps->setup.counts = (lks_collective_counts){0};

    decode_graphs graphs = {.size = size};
    device->runtime->begin_graph(device);
    float *logits = lks_forward(&pass, &batch);
    graphs.forward = device->runtime->end_graph(device, error);
    device->runtime->begin_graph(device);
    graphs.samples = lks_sample_logits(&pass, &batch, logits);
    graphs.sample = device->runtime->end_graph(device, error);

    graphs.counts = *steps->setup.counts;
    *steps->setup.counts = counts;
    LKS_PUSH(&steps->graphs, graphs);
    return graphs.forward && graphs.sample;
}

bool lks_steps_capture(lks_steps *steps, lks_error *error) {
    drop_graphs(steps);
    const lks_capacity *capacity = steps->setup.capacity;
    for (int size = 0; steps->device->runtime->begin_graph && size < capacity->slots;) {
        size = pad(steps, size + 1, capacity->step_rows);
        if (!capture_size(steps, size, error)) {
            return false;
        }
    }
    return steps->device->runtime->finish(steps->device, error);
}

static const decode_graphs *find_graphs(const lks_steps *steps, int size) {
    for (size_t i = 0; i < steps->graphs.count; i++) {
        if (steps->graphs.items[i].size >= size) {
            return &steps->graphs.items[i];
        }
    }
    return NULL;
}

/* Whether each sequence has one token, which is no image's, and none waits for another's state. */
static bool only_decodes(const lks_plan *plan) {
    bool decodes = plan->tokens.count == plan->chunks.count && plan->image_rows.count == 0;
    for (size_t i = 0; decodes && i < plan->spans.count; i++) {
        decodes = plan->spans.items[i].wave == 0;
    }
    return decodes;
}

/* Sets `graphs` to those that run the plan, or to NULL. Replicas that step together must agree on
 * most_tokens whichever of them replay, so it depends on nothing but the largest of their plans. */
static lks_step_size size_step(const lks_steps *steps, const lks_plan *plan,
                               const decode_graphs **graphs) {
    const lks_capacity *capacity = steps->setup.capacity;
    int largest = (int)lks_max(plan->largest_in_round, lks_plan_size(plan));
    const decode_graphs *fitting = find_graphs(steps, largest);
    int most_tokens = fitting ? fitting->size : pad(steps, largest, capacity->step_tokens);
    *graphs = only_decodes(plan) ? fitting : NULL;
    if (*graphs) {
        return graph_size(most_tokens);
    }
    return (lks_step_size){.tokens = pad(steps, (int)plan->tokens.count, most_tokens),
                           .rows = pad(steps, (int)plan->rows.count, capacity->step_rows),
                           .most_tokens = most_tokens};
}

typedef lks_scatter_args stage_updates(lks_stager *, const lks_slot_update *, int);

/* Applies, from the end, the updates that a step's block has no room for, and returns how many
 * are left. It makes the host wait, which only a wave of very long prompts brings about. */
static int apply_excess(lks_steps *steps, const step_flight *flight, stage_updates *stage,
                        const lks_slot_update *updates, size_t count) {
    for (; count > LKS_STAGED_PATCHES; count -= LKS_STAGED_PATCHES) {
        lks_stager stager = new_stager(steps, flight);
        lks_scatter_args scatter =
            stage(&stager, updates + count - LKS_STAGED_PATCHES, LKS_STAGED_PATCHES);
        upload(steps, &stager);
        steps->device->ops->scatter(steps->device, &scatter);
        steps->device->runtime->finish(steps->device, &(lks_error){{0}}); /* collect reports */
    }
    return (int)count;
}

/* Brings the device's tables and features up to date, and its staging block, whose contents it
 * describes. */
static lks_batch prepare(lks_steps *steps, const step_flight *flight, const lks_plan *plan,
                         lks_step_size size, lks_copy_pages_args *copies) {
    lks_device *device = steps->device;
    lks_stager stager = new_stager(steps, flight);
    for (size_t i = 0; i < plan->cleared_histories.count; i++) {
        size_t offset = (size_t)plan->cleared_histories.items[i] * stager.history_stride;
        device->runtime->zero(device, stager.state->histories + offset,
                              sizeof(uint16_t) * stager.history_stride);
    }
    int page_updates = apply_excess(steps, flight, lks_stage_page_updates, plan->page_updates.items,
                                    plan->page_updates.count);
    int history_updates = apply_excess(steps, flight, lks_stage_history_updates,
                                       plan->history_updates.items, plan->history_updates.count);

    lks_batch batch = lks_stage_batch(&stager, plan, size);
    lks_scatter_args pages =
        lks_stage_page_updates(&stager, plan->page_updates.items, page_updates);
    lks_scatter_args histories =
        lks_stage_history_updates(&stager, plan->history_updates.items, history_updates);
    for (int pool = 0; pool < LKS_POOLS; pool++) {
        copies[pool] = lks_stage_page_copies(&stager, plan, pool);
    }
    lks_pass pass = steps->setup.pass;
    int ladder_top = device->runtime->begin_graph ? steps->setup.capacity->encoder_tokens : 0;
    lks_image_batch images = lks_stage_images(&stager, pass.model, plan, ladder_top);
    upload(steps, &stager);
    device->ops->scatter(device, &pages);
    device->ops->scatter(device, &histories);
    lks_encode_images(&pass, &images);
    return batch;
}

static const lks_sample *replay_sampling(lks_steps *steps, const decode_graphs *graphs) {
    replay_graph(steps->device, graphs->sample, "sample_graph");
    lks_collective_counts *counts = steps->setup.counts;
    counts->one_shot += graphs->counts.one_shot;
    counts->two_shot += graphs->counts.two_shot;
    counts->library += graphs->counts.library;
    counts->all2all += graphs->counts.all2all;
    return graphs->samples;
}

static void sample_newest(lks_steps *steps) {
    half_step *step = &steps->newest;
    const step_flight *flight = &steps->flights[steps->sampled++ % FLIGHTS];
    const lks_sample *samples = step->graphs
                                    ? replay_sampling(steps, step->graphs)
                                    : lks_sample_logits(&step->pass, &step->batch, step->logits);
    lks_device_copy(steps->device, flight->samples, samples, sizeof *samples * step->rows);
    lks_profile_end_step(steps->device);
    steps->device->runtime->mark(steps->device, flight->end);
}

void lks_steps_launch(lks_steps *steps, const lks_plan *plan) {
    lks_device *device = steps->device;
    const step_flight *flight = &steps->flights[steps->launched++ % FLIGHTS];
    const decode_graphs *graphs = NULL;
    lks_step_size size = size_step(steps, plan, &graphs);

    device->runtime->mark(device, flight->start);
    lks_profile_begin_step(device, (int)plan->tokens.count, (int)plan->rows.count);
    const lks_cache *cache = &steps->setup.pass.state->cache;
    lks_cache_swap(cache, device, &plan->swaps_out, true, steps->swap);
    lks_cache_swap(cache, device, &plan->swaps_in, false, steps->swap);
    lks_copy_pages_args copies[LKS_POOLS];
    lks_batch batch = prepare(steps, flight, plan, size, copies);
    half_step *step = &steps->newest;
    *step = (half_step){graphs, steps->setup.pass, batch, .rows = plan->rows.count};
    if (graphs) {
        replay_graph(device, graphs->forward, "forward_graph");
    } else {
        step->logits = lks_forward(&step->pass, &step->batch);
    }
    for (int pool = 0; pool < LKS_POOLS; pool++) {
        device->ops->copy_pages(device, &copies[pool]);
    }
    if (!lks_plan_has_masks(plan)) {
        sample_newest(steps);
    }
}

void lks_steps_mask(lks_steps *steps, const lks_plan_masks *masks) {
    const step_flight *flight = &steps->flights[steps->sampled % FLIGHTS];
    const lks_state *state = steps->setup.pass.state;
    const int32_t *places = masks->places.items;
    size_t words = mask_words(steps);
    for (size_t first = 0, end = 0; first < masks->places.count; first = end) {
        do {
            end++;
        } while (end < masks->places.count && places[end] == places[end - 1] + 1);
        size_t bytes = (end - first) * words * sizeof(uint32_t);
        memcpy(flight->masks + first * words, masks->bits.items + first * words, bytes);
        lks_device_copy(steps->device, state->masks + places[first] * words,
                        flight->masks + first * words, bytes);
    }
    size_t bytes = masks->of_rows.count * sizeof(int32_t);
    memcpy(flight->row_masks, masks->of_rows.items, bytes);
    lks_device_copy(steps->device, state->row_masks, flight->row_masks, bytes);
    sample_newest(steps);
}

bool lks_steps_ready(lks_steps *steps) {
    return steps->collected < steps->sampled &&
           steps->device->runtime->reached(steps->device,
                                           steps->flights[steps->collected % FLIGHTS].end);
}

const lks_sample *lks_steps_collect(lks_steps *steps, double timeout, lks_error *error) {
    lks_device *device = steps->device;
    for (double start = lks_now(); !lks_steps_ready(steps); lks_back_off(lks_now() - start)) {
        if (lks_now() - start > timeout) {
            lks_error_set(error, "a step did not end within %.3g s (--stall-timeout)", timeout);
            return NULL;
        }
    }
    if (!device->runtime->healthy(device, error) || !peers_arrived(steps, error)) {
        return NULL;
    }
    lks_profile_collect_step(device);
    const step_flight *last = &steps->flights[(steps->collected + FLIGHTS - 1) % FLIGHTS];
    const step_flight *flight = &steps->flights[steps->collected % FLIGHTS];
    steps->seconds.busy += device->runtime->seconds_between(device, flight->start, flight->end);
    if (steps->collected++ > 0) {
        steps->seconds.idle += device->runtime->seconds_between(device, last->end, flight->start);
    }
    return flight->samples;
}

lks_step_seconds lks_steps_seconds(const lks_steps *steps) {
    return steps->seconds;
}
