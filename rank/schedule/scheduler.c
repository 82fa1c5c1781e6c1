#include "rank/schedule/scheduler.h"

#include "base/memory.h"
#include "rank/schedule/feature_store.h"
#include "rank/schedule/forecast.h"
#include "rank/schedule/swap.h"

enum {
    /* A prompt waits until its choices can fork together, but not for more than this share of the
     * slots, which stand idle meanwhile. */
    FORK_SLOT_DIVISOR = 4,
};

/* Admission stops at the first prompt that a step cannot finish. So only the newest running
 * sequence can be part-way through its prompt, and all the others need one token a step. */
struct lks_scheduler {
    lks_capacity capacity;
    lks_ledger *ledger;
    lks_pools pools;
    lks_swap swap;
    lks_forecast *forecast;
    lks_feature_store *features;
    lks_queue waiting, running; /* oldest first */
    LKS_ARRAY(int) free_slots;
    int64_t load;

    /* Of the plan being made. */
    bool admitting;
    bool forecast_current;
};

lks_scheduler *lks_scheduler_create(const lks_capacity *capacity, bool prefix_caching,
                                    lks_ledger *ledger) {
    lks_scheduler *scheduler = LKS_NEW(lks_scheduler, 1);
    scheduler->capacity = *capacity;
    scheduler->ledger = ledger;
    lks_pools_init(&scheduler->pools, &scheduler->capacity, prefix_caching, &ledger->demand);
    scheduler->forecast = lks_forecast_create(&scheduler->pools);
    scheduler->features = lks_feature_store_create(capacity);
    lks_queue_init(&scheduler->waiting);
    lks_queue_init(&scheduler->running);
    for (int slot = capacity->slots - 1; slot >= 0; slot--) {
        LKS_PUSH(&scheduler->free_slots, slot);
    }
    return scheduler;
}

void lks_scheduler_destroy(lks_scheduler *scheduler) {
    lks_forecast_destroy(scheduler->forecast);
    lks_pools_free(&scheduler->pools);
    lks_feature_store_destroy(scheduler->features);
    lks_swap_free(&scheduler->swap);
    free(scheduler->free_slots.items);
    free(scheduler);
}

lks_scheduler_counts lks_scheduler_count(const lks_scheduler *scheduler) {
    return (lks_scheduler_counts){
        .waiting = scheduler->waiting.count,
        .running = scheduler->running.count,
        .free_pages = lks_pools_unused(&scheduler->pools),
        .load = scheduler->load,
    };
}

const lks_pools *lks_scheduler_pools(const lks_scheduler *scheduler) {
    return &scheduler->pools;
}

void lks_scheduler_add(lks_scheduler *scheduler, lks_sequence *sequence) {
    lks_queue_append(&scheduler->waiting, sequence);
    scheduler->load += sequence->load;
}

/* ---- Pages and slots ---- */

/* Gives a waiting sequence a slot, and the pages that it lacks to start. */
static void seat(lks_scheduler *scheduler, lks_step *step, lks_sequence *sequence) {
    lks_pools_seat(&scheduler->pools, sequence);
    sequence->slot = scheduler->free_slots.items[--scheduler->free_slots.count];
    lks_queue_append(&scheduler->running, sequence);
    lks_forecast_add(scheduler->forecast, sequence);
    lks_step_seat(step, sequence);
    if (sequence->swapped_tokens) {
        lks_swap_in(&scheduler->swap, &scheduler->capacity, step, sequence);
    }
}

static void unseat(lks_scheduler *scheduler, lks_sequence *sequence) {
    lks_pools_release(&scheduler->pools, sequence);
    LKS_PUSH(&scheduler->free_slots, sequence->slot);
    sequence->slot = LKS_NO_SLOT;
    lks_queue_leave(sequence);
}

/* ---- Planning ---- */

static int tokens_left(const lks_scheduler *scheduler, const lks_step *step) {
    return scheduler->capacity.step_tokens - (int)step->plan.tokens.count;
}

static int rows_left(const lks_scheduler *scheduler, const lks_step *step) {
    return scheduler->capacity.step_rows - (int)step->plan.rows.count;
}

/* How far towards `end` the step has room for the sequence's images. */
static int image_reach(const lks_scheduler *scheduler, const lks_sequence *sequence, int end) {
    return lks_feature_store_reach(scheduler->features, &sequence->request->generation.images,
                                   sequence->computed, end);
}

/* Whether a sequence, with its forks, can have its pages now and is likely to keep them. */
static bool cache_admits(lks_scheduler *scheduler, const lks_sequence *sequence, int forks) {
    if (!scheduler->forecast_current) {
        lks_forecast_reset(scheduler->forecast, &scheduler->running);
        scheduler->forecast_current = true;
    }
    bool has_states = !scheduler->capacity.states || scheduler->pools.states.pool.unused > forks;
    return scheduler->running.count == 0 ||
           (has_states && lks_forecast_fits(scheduler->forecast, sequence, forks));
}

/* Whether `other` is a choice of the same request that has only the prompt so far. */
static bool can_fork(const lks_sequence *sequence, const lks_sequence *other) {
    return other && other->request == sequence->request && lks_sequence_drawn(other) == 0;
}

/* Copies what they cannot share: the state, and the partial page. */
static void copy_to_fork(const lks_scheduler *scheduler, lks_step *step, const lks_sequence *parent,
                         const lks_sequence *child) {
    if (scheduler->capacity.states) {
        lks_page_copy copy = {.source = lks_state_of_page(lks_current_state(parent)),
                              .target = lks_state_of_page(child->state)};
        LKS_PUSH(&step->plan.page_copies[LKS_STATE_POOL], copy);
    }
    if (parent->computed % LKS_PAGE_TOKENS == 0) {
        return;
    }
    int index = parent->computed / LKS_PAGE_TOKENS;
    for (int group = 0; group < scheduler->capacity.group_count; group++) {
        lks_page_copy copy = {.source = parent->holdings[group].pages.items[index],
                              .target = child->holdings[group].pages.items[index]};
        LKS_PUSH(&step->plan.page_copies[group], copy);
    }
}

/* Starts the choices that wait behind `parent`, whose prompt the step has just completed. Those
 * that find no room stay in the queue, and the first of them will be a parent in its turn. */
static void fork_choices(lks_scheduler *scheduler, lks_step *step, const lks_sequence *parent) {
    for (;;) {
        lks_sequence *child = lks_queue_first(&scheduler->waiting);
        if (!can_fork(parent, child) || scheduler->free_slots.count == 0 ||
            rows_left(scheduler, step) == 0) {
            return;
        }
        lks_pools_inherit(&scheduler->pools, child, parent);
        if (!cache_admits(scheduler, child, 0)) {
            lks_pools_release(&scheduler->pools, child);
            return;
        }
        seat(scheduler, step, child);
        copy_to_fork(scheduler, step, parent, child);
        lks_step_draw(step, child);
    }
}

/* As lks_states_plan. Snapshots that nobody waits for take no state that a request could run in. */
static int plan_spans(lks_scheduler *scheduler, lks_step *step, lks_sequence *sequence, int end) {
    lks_states *states = &scheduler->pools.states;
    int newcomers = (int)lks_min((int64_t)scheduler->free_slots.count,
                                 scheduler->ledger->demand.choices + scheduler->waiting.count);
    end = lks_states_plan(states, step, sequence, end, newcomers);
    scheduler->admitting &= !states->too_deep;
    return end;
}

/* Plans as much of a running sequence as the step and the pools have room for. */
static void plan_chunk(lks_scheduler *scheduler, lks_step *step, lks_sequence *sequence) {
    int length = lks_sequence_length(sequence);
    int end = (int)lks_min(length, sequence->computed + tokens_left(scheduler, step));
    end = (int)lks_min(end, lks_sequence_first_row(sequence) + rows_left(scheduler, step));
    end = (int)lks_min(end, lks_pools_reach(&scheduler->pools, sequence));
    end = image_reach(scheduler, sequence, end);
    if (scheduler->capacity.states) {
        end = plan_spans(scheduler, step, sequence, end);
    }
    lks_pools_extend(&scheduler->pools, step, sequence, end);
    lks_step_compute(step, sequence, end - sequence->computed);
    scheduler->ledger->encoded_images += lks_feature_store_serve(
        scheduler->features, &sequence->request->generation.images, &step->plan);
    lks_pools_name(&scheduler->pools, sequence);
    if (end < length) {
        scheduler->admitting = false;
    } else if (sequence->request->generation.max_tokens > 0) {
        lks_step_draw(step, sequence);
        if (lks_sequence_drawn(sequence) == 1) {
            fork_choices(scheduler, step, sequence);
        }
    }
}

/* Takes back the pages that windows have passed. A sequence whose last row is in flight needs only
 * its sample, so others can have its whole place. */
static void reclaim(lks_scheduler *scheduler) {
    lks_sequence *next = lks_queue_first(&scheduler->running);
    while (next) {
        lks_sequence *sequence = next;
        next = lks_queue_next(sequence);
        if (lks_sequence_drawn(sequence) == sequence->request->generation.max_tokens &&
            !lks_sequence_scoring(sequence)) {
            unseat(scheduler, sequence);
        } else {
            lks_pools_slide(&scheduler->pools, sequence);
        }
    }
}

/* Preempts until the sequence's next token can have its pages, and returns false if the sequence
 * itself had to give way. Admission stops for this step, so whoever is preempted has its sample
 * back before it runs again. */
static bool make_room(lks_scheduler *scheduler, lks_step *step, const lks_sequence *sequence) {
    while (lks_pools_reach(&scheduler->pools, sequence) == sequence->computed) {
        lks_sequence *newest = lks_queue_last(&scheduler->running);
        scheduler->ledger->swaps +=
            lks_swap_out(&scheduler->swap, &scheduler->capacity, step, newest);
        unseat(scheduler, newest);
        lks_queue_prepend(&scheduler->waiting, newest);
        lks_forecast_note_preemption(scheduler->forecast);
        scheduler->ledger->preemptions++;
        scheduler->admitting = false;
        if (newest == sequence) {
            return false;
        }
    }
    return true;
}

void lks_scheduler_continue(lks_scheduler *scheduler, lks_step *step) {
    scheduler->admitting = true;
    scheduler->forecast_current = false;
    lks_states_start_plan(&scheduler->pools.states);
    lks_feature_store_start(scheduler->features);
    reclaim(scheduler);
    lks_sequence *sequence = lks_queue_first(&scheduler->running);
    while (sequence) {
        if (!make_room(scheduler, step, sequence)) {
            return;
        }
        /* Read first: forks join the end of the queue, and have their row already. */
        lks_sequence *next = lks_queue_next(sequence);
        plan_chunk(scheduler, step, sequence);
        sequence = next;
    }
}

static int count_awaited_forks(const lks_scheduler *scheduler, const lks_sequence *sequence) {
    int limit = lks_sequence_drawn(sequence)
                    ? 0
                    : lks_running_limit(&scheduler->capacity) / FORK_SLOT_DIVISOR;
    int forks = 0;
    const lks_sequence *other = lks_queue_next(sequence);
    while (forks < limit && can_fork(sequence, other)) {
        forks++;
        other = lks_queue_next(other);
    }
    return forks;
}

static bool try_to_seat(lks_scheduler *scheduler, lks_step *step, lks_sequence *sequence) {
    int forks = count_awaited_forks(scheduler, sequence);
    if ((int)scheduler->free_slots.count < 1 + forks) {
        return false;
    }
    if (sequence->swapped_tokens) {
        lks_pools_resume(&scheduler->pools, sequence);
    } else {
        lks_pools_take_hits(&scheduler->pools, sequence);
    }
    if (image_reach(scheduler, sequence, sequence->computed + 1) == sequence->computed ||
        !cache_admits(scheduler, sequence, forks)) {
        lks_pools_release(&scheduler->pools, sequence);
        return false;
    }
    lks_ledger_start(scheduler->ledger, sequence->request, sequence->computed);
    seat(scheduler, step, sequence);
    return true;
}

bool lks_scheduler_admit(lks_scheduler *scheduler, lks_step *step) {
    while (scheduler->admitting && scheduler->free_slots.count > 0 &&
           tokens_left(scheduler, step) > 0 && rows_left(scheduler, step) > 0) {
        lks_sequence *sequence = lks_queue_first(&scheduler->waiting);
        if (!sequence) {
            return true;
        }
        if (!try_to_seat(scheduler, step, sequence)) {
            return false;
        }
        plan_chunk(scheduler, step, sequence);
    }
    return false;
}

/* ---- Results ---- */

void lks_scheduler_finish(lks_scheduler *scheduler, lks_sequence *sequence, lks_finish finish) {
    if (sequence->slot != LKS_NO_SLOT) {
        unseat(scheduler, sequence);
    }
    lks_swap_forget(&scheduler->swap, sequence);
    scheduler->load -= sequence->load;
    lks_forecast_note_finish(scheduler->forecast, sequence, finish);
    lks_ledger_finish(scheduler->ledger, sequence, finish);
}

static bool is_stop_token(const lks_generation *generation, int32_t token) {
    for (int i = 0; i < generation->stop_token_count; i++) {
        if (generation->stop_tokens[i] == token) {
            return true;
        }
    }
    return false;
}

static void accept_token(lks_scheduler *scheduler, lks_sequence *sequence,
                         const lks_sample_row *row, const lks_sample *sample) {
    const lks_generation *generation = &sequence->request->generation;
    if (sample->token == LKS_NO_TOKEN) {
        lks_scheduler_finish(scheduler, sequence, LKS_FINISH_NO_TOKEN);
        return;
    }
    sequence->pending--;
    LKS_PUSH(&sequence->output, sample->token);
    lks_pools_name(&scheduler->pools, sequence);
    lks_ledger_post(scheduler->ledger, sequence, row, sample);
    if (is_stop_token(generation, sample->token)) {
        lks_scheduler_finish(scheduler, sequence, LKS_FINISH_STOP);
    } else if ((int)sequence->output.count == generation->max_tokens) {
        lks_scheduler_finish(scheduler, sequence, LKS_FINISH_LENGTH);
    }
}

static void accept_score(lks_scheduler *scheduler, lks_sequence *sequence,
                         const lks_sample_row *row, const lks_sample *sample) {
    const lks_generation *generation = &sequence->request->generation;
    lks_ledger_post(scheduler->ledger, sequence, row, sample);
    if (++sequence->scores_posted == generation->prompt_tokens - 1 && generation->max_tokens == 0) {
        lks_scheduler_finish(scheduler, sequence, LKS_FINISH_LENGTH);
    }
}

void lks_scheduler_advance(lks_scheduler *scheduler, lks_step *step, const lks_sample *samples) {
    for (size_t i = 0; i < step->askers.count; i++) {
        lks_sequence *sequence = step->askers.items[i];
        const lks_sample_row *row = &step->plan.rows.items[i];
        if (sequence->finished) {
            continue;
        }
        if (row->forced_token == LKS_NO_TOKEN) {
            accept_token(scheduler, sequence, row, &samples[i]);
        } else {
            accept_score(scheduler, sequence, row, &samples[i]);
        }
    }
    lks_step_clear(step);
}
