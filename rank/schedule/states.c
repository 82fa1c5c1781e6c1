#include "rank/schedule/states.h"

#include "base/memory.h"

enum {
    /* A later prompt may share all of this one but its question. So snapshots are also left this
     * many pages before a long prompt's end, and then ever further back by this factor. */
    NEAREST_CHECKPOINT = 16,
    CHECKPOINT_FACTOR = 8,
    /* Guesses leave the later waves to snapshots that are known to be needed. */
    GUESSED_WAVES = LKS_MAX_DELTA_WAVES / 2,
};

typedef enum {
    UNWANTED,
    GUESSED,
    NEEDED,
} snapshot_worth;

void lks_states_init(lks_states *states, int count, const lks_demand *demand) {
    *states = (lks_states){.demand = demand, .ready = LKS_NEW(uint8_t, 1 + count)};
    lks_pages_init(&states->pool, 1 + count);
}

void lks_states_free(lks_states *states) {
    lks_pages_free(&states->pool);
    free(states->pinned.items);
    free(states->ready);
}

void lks_states_start_plan(lks_states *states) {
    for (size_t i = 0; i < states->pinned.count; i++) {
        states->ready[states->pinned.items[i]] = 0;
        lks_pages_release(&states->pool, &states->pinned.items[i], 1);
    }
    states->pinned.count = 0;
    states->too_deep = false;
}

int lks_states_find(const lks_states *states, lks_prefix name) {
    return lks_prefix_cache_find(states->pool.prefixes, name);
}

void lks_states_take_hit(lks_states *states, lks_sequence *sequence) {
    sequence->snapshot = lks_states_find(states, sequence->prefix);
    if (sequence->snapshot) {
        lks_pages_share(&states->pool, sequence->snapshot);
    }
}

/* Sends the snapshots that requests wait for to the back of the line for eviction. Returns false if
 * there are no others. */
static bool spare_awaited(lks_states *states) {
    lks_pages *pool = &states->pool;
    for (int left = pool->unused; left > 0; left--) {
        int32_t state = lks_pages_next(pool);
        if (!lks_prefix_cache_holds(pool->prefixes, state) ||
            lks_demand_for(states->demand, lks_prefix_cache_name(pool->prefixes, state)) == 0) {
            return true;
        }
        lks_pages_share(pool, state);
        lks_pages_release(pool, &state, 1);
    }
    return false;
}

void lks_states_seat(lks_states *states, lks_sequence *sequence) {
    spare_awaited(states);
    sequence->state = lks_pages_take(&states->pool);
}

static void let_go(lks_states *states, int32_t *state) {
    if (*state) {
        lks_pages_release(&states->pool, state, 1);
        *state = LKS_DUMMY_PAGE;
    }
}

void lks_states_release(lks_states *states, lks_sequence *sequence) {
    let_go(states, &sequence->state);
    let_go(states, &sequence->snapshot);
}

static bool is_checkpoint(int page, int last_page) {
    int64_t distance = NEAREST_CHECKPOINT;
    while (distance < last_page - page) {
        distance *= CHECKPOINT_FACTOR;
    }
    return distance == last_page - page && distance <= page;
}

/* Of a snapshot after `page` pages of the sequence's prompt. */
static snapshot_worth worth_of(const lks_states *states, const lks_sequence *sequence, int page) {
    const lks_request *request = sequence->request;
    int prompt_tokens = request->generation.prompt_tokens;
    int waiting = lks_demand_for(states->demand, request->names[page]);
    if (waiting > 0 && page < prompt_tokens / LKS_PAGE_TOKENS) {
        waiting -= lks_demand_for(states->demand, request->names[page + 1]);
    }
    if (waiting > 0 || page == sequence->branch_page) {
        return NEEDED;
    }
    int repeated = (prompt_tokens - 1) / LKS_PAGE_TOKENS; /* where the same prompt would hit */
    return page == repeated || is_checkpoint(page, repeated) ? GUESSED : UNWANTED;
}

/* Returns a named state for a span of `wave` to end in after `page` pages, or none. */
static int take_snapshot(lks_states *states, const lks_sequence *sequence, int page, int wave,
                         int reserved) {
    lks_pages *pool = &states->pool;
    lks_prefix name = sequence->request->names[page];
    snapshot_worth worth = worth_of(states, sequence, page);
    if (worth == UNWANTED || pool->unused == 0 || lks_states_find(states, name)) {
        return LKS_DUMMY_PAGE;
    }
    bool evicts_awaited = !spare_awaited(states);
    if (worth == GUESSED && (evicts_awaited || pool->unused <= reserved || wave >= GUESSED_WAVES)) {
        return LKS_DUMMY_PAGE;
    }
    int snapshot = lks_pages_take(pool);
    lks_prefix_cache_add(pool->prefixes, name, snapshot);
    states->ready[snapshot] = (uint8_t)(wave + 1);
    return snapshot;
}

/* Adds a span from position `start` to `end`, which leaves the sequence in its own state. */
static lks_delta_span *add_span(lks_states *states, lks_step *step, lks_sequence *sequence,
                                int start, int end) {
    lks_delta_span span = {
        .row = (int32_t)step->plan.tokens.count + start - sequence->computed,
        .tokens = end - start,
        .source = start > 0 ? lks_state_of_page(lks_current_state(sequence)) : LKS_NO_STATE,
        .target = lks_state_of_page(sequence->state),
        .wave = states->ready[sequence->snapshot],
    };
    if (sequence->snapshot) {
        LKS_PUSH(&states->pinned, sequence->snapshot); /* which takes over its use */
        sequence->snapshot = LKS_DUMMY_PAGE;
    }
    LKS_PUSH(&step->plan.spans, span);
    return &step->plan.spans.items[step->plan.spans.count - 1];
}

int lks_states_plan(lks_states *states, lks_step *step, lks_sequence *sequence, int end,
                    int reserved) {
    const lks_request *request = sequence->request;
    int last_page = (int)lks_min(end, request->generation.prompt_tokens) / LKS_PAGE_TOKENS;
    int start = sequence->computed;
    for (int page = start / LKS_PAGE_TOKENS + 1; request->names && page <= last_page; page++) {
        int wave = states->ready[sequence->snapshot];
        int snapshot = take_snapshot(states, sequence, page, wave, reserved);
        if (!snapshot) {
            continue;
        }
        add_span(states, step, sequence, start, page * LKS_PAGE_TOKENS)->target =
            lks_state_of_page(snapshot);
        start = page * LKS_PAGE_TOKENS;
        LKS_PUSH(&states->pinned, snapshot);
        lks_pages_share(&states->pool, snapshot);
        sequence->snapshot = snapshot;
        if (wave + 1 == LKS_MAX_DELTA_WAVES) {
            states->too_deep = true;
            return start;
        }
    }
    if (start < end) {
        add_span(states, step, sequence, start, end);
    }
    return end;
}
