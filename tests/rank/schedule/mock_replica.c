#include "tests/rank/schedule/mock_replica.h"

#include "base/memory.h"
#include "tests/testing.h"

typedef struct {
    uint64_t context; /* what the token that wrote it had seen, itself included */
    int32_t token;
    int step; /* that wrote it */
} cache_entry;

typedef struct {
    int32_t value;
    int step; /* that wrote it */
} stamped;

struct mock_replica {
    lks_capacity capacity;
    int table_width;
    int step;
    const bool *held;                    /* of the step that is running */
    cache_entry *cache;                  /* [groups, pages, LKS_PAGE_TOKENS] */
    stamped *tables;                     /* [groups, slots, table_width] */
    stamped *histories;                  /* [slots, MOCK_VOCABULARY] */
    stamped *last_tokens, *chunk_counts; /* [slots] */
    uint64_t *contexts;                  /* [step_tokens] */
    int32_t *tokens;                     /* the same */
    cache_entry *states;                 /* [states], each after the last token that it has seen */
    char *swap;
};

uint64_t mock_extend(uint64_t context, int32_t token) {
    return lks_random(context, (uint64_t)token + 1);
}

lks_sample mock_sample(uint64_t context, const lks_sample_row *row, const float *biases,
                       const uint16_t *history) {
    lks_sample sample = {.token = row->forced_token};
    if (row->logprobs >= 0) {
        sample.rank = (int32_t)(lks_random(context, (uint64_t)row->logprobs) >> 33);
    }
    if (row->forced_token != LKS_NO_TOKEN) {
        return sample;
    }
    uint64_t key = row->sampling.temperature > 0 ? context ^ row->noise_key : context;
    for (int token = 0; lks_sampling_has_penalties(&row->sampling) && token < MOCK_VOCABULARY;
         token++) {
        key = lks_random(key, history[token]);
    }
    float best = -INFINITY;
    for (int token = 0; token < MOCK_VOCABULARY; token++) {
        float logit = lks_noise_uniform(key, token) + biases[token];
        if (logit > best) {
            best = logit;
            sample.token = token;
        }
    }
    return sample;
}

mock_replica *mock_replica_create(const lks_capacity *capacity) {
    int table_width = (int)lks_divide_up(capacity->max_model_len, LKS_PAGE_TOKENS);
    mock_replica *replica = LKS_NEW(mock_replica, 1);
    *replica = (mock_replica){
        .capacity = *capacity,
        .table_width = table_width,
        .cache = LKS_NEW(cache_entry, capacity->group_count * capacity->pages * LKS_PAGE_TOKENS),
        .tables = LKS_NEW(stamped, capacity->group_count * capacity->slots * table_width),
        .histories = LKS_NEW(stamped, capacity->slots * MOCK_VOCABULARY),
        .last_tokens = LKS_NEW(stamped, capacity->slots),
        .chunk_counts = LKS_NEW(stamped, capacity->slots),
        .contexts = LKS_NEW(uint64_t, capacity->step_tokens),
        .tokens = LKS_NEW(int32_t, capacity->step_tokens),
        .states = LKS_NEW(cache_entry, capacity->states),
        .swap = LKS_NEW(char, capacity->swap.bytes),
    };
    return replica;
}

void mock_replica_destroy(mock_replica *replica) {
    free(replica->cache);
    free(replica->tables);
    free(replica->histories);
    free(replica->last_tokens);
    free(replica->chunk_counts);
    free(replica->contexts);
    free(replica->tokens);
    free(replica->states);
    free(replica->swap);
    free(replica);
}

static void write_once(const mock_replica *replica, stamped *target, int32_t value) {
    assert_int_not_equal(target->step, replica->step);
    *target = (stamped){.value = value, .step = replica->step};
}

static void update(const mock_replica *replica, stamped *table, int width, lks_slot_update change) {
    assert_in_range(change.slot, 0, replica->capacity.slots - 1);
    assert_in_range(change.index, 0, width - 1);
    write_once(replica, &table[change.slot * width + change.index], change.value);
}

static stamped *tables_of(const mock_replica *replica, int group) {
    return replica->tables + group * replica->capacity.slots * replica->table_width;
}

static void update_slots(mock_replica *replica, const lks_plan *plan) {
    for (size_t i = 0; i < plan->page_updates.count; i++) {
        lks_slot_update change = plan->page_updates.items[i];
        assert_in_range(change.group, 0, replica->capacity.group_count - 1);
        assert_in_range(change.value, 1, lks_pool_pages(&replica->capacity, change.group) - 1);
        update(replica, tables_of(replica, change.group), replica->table_width, change);
    }
    for (size_t i = 0; i < plan->cleared_histories.count; i++) {
        memset(replica->histories + plan->cleared_histories.items[i] * MOCK_VOCABULARY, 0,
               MOCK_VOCABULARY * sizeof(stamped));
    }
    for (size_t i = 0; i < plan->history_updates.count; i++) {
        update(replica, replica->histories, MOCK_VOCABULARY, plan->history_updates.items[i]);
    }
}

static cache_entry *page_at(const mock_replica *replica, int group, int page) {
    int index = group * replica->capacity.pages + page;
    if (!replica->held[index]) {
        fail_msg("page %d of group %d is used after it was freed", page, group);
    }
    return &replica->cache[index * LKS_PAGE_TOKENS];
}

static cache_entry *entry_at(const mock_replica *replica, int group, int slot, int position) {
    const stamped *table = tables_of(replica, group) + slot * replica->table_width;
    return page_at(replica, group, table[position / LKS_PAGE_TOKENS].value) +
           position % LKS_PAGE_TOKENS;
}

static void write_tokens(mock_replica *replica, const lks_plan *plan, int group) {
    size_t row = 0;
    for (size_t i = 0; i < plan->chunks.count; i++) {
        lks_chunk chunk = plan->chunks.items[i];
        assert_in_range(chunk.slot, 0, replica->capacity.slots - 1);
        assert_in_range(chunk.tokens, 1, replica->capacity.max_model_len - chunk.position);
        if (group == 0) {
            write_once(replica, &replica->chunk_counts[chunk.slot], 1);
        }
        for (int position = chunk.position; position < chunk.position + chunk.tokens; position++) {
            int32_t token = plan->tokens.items[row++];
            cache_entry *entry = entry_at(replica, group, chunk.slot, position);
            assert_int_not_equal(entry->step, replica->step);
            entry->step = replica->step;
            entry->token = token == LKS_NO_TOKEN ? replica->last_tokens[chunk.slot].value : token;
        }
    }
    assert_int_equal(row, plan->tokens.count);
}

/* As in a real model, an entry is only good after the very tokens that it was computed after. The
 * oldest entry in a window stands for all that came before it, and the groups must agree. */
static void attend(mock_replica *replica, const lks_plan *plan, int group) {
    int window = replica->capacity.groups[group].window;
    size_t row = 0;
    for (size_t i = 0; i < plan->chunks.count; i++) {
        lks_chunk chunk = plan->chunks.items[i];
        int position = window ? (int)lks_max(0, chunk.position - window + 1) : 0;
        uint64_t context = 0;
        if (position > 0) {
            context = entry_at(replica, group, chunk.slot, position++)->context;
        }
        for (; position < chunk.position + chunk.tokens; position++) {
            cache_entry *entry = entry_at(replica, group, chunk.slot, position);
            context = mock_extend(context, entry->token);
            if (position >= chunk.position) {
                assert_true(group == 0 || replica->contexts[row] == context);
                entry->context = context;
                replica->tokens[row] = entry->token;
                replica->contexts[row++] = context;
            } else if (entry->context != context) {
                fail_msg("slot %d reads a stranger's keys at position %d", chunk.slot, position);
            }
        }
    }
}

static void copy_pages(mock_replica *replica, const lks_plan *plan, int group) {
    const lks_page_copy *copies = plan->page_copies[group].items;
    size_t count = plan->page_copies[group].count;
    assert_in_range(count, 0, replica->capacity.slots);
    for (size_t i = 0; i < count; i++) {
        for (size_t other = 0; other < count; other++) {
            assert_int_not_equal(copies[i].target, copies[other].source);
        }
        memcpy(page_at(replica, group, copies[i].target), page_at(replica, group, copies[i].source),
               LKS_PAGE_TOKENS * sizeof(cache_entry));
    }
}

static cache_entry *state_at(const mock_replica *replica, int state) {
    assert_in_range(state, 0, replica->capacity.states - 1);
    return &replica->states[state];
}

/* A span must take its state to the very contexts that attention found. */
static void run_span(mock_replica *replica, const lks_plan *plan, const lks_delta_span *span) {
    for (size_t i = 0; i < plan->spans.count; i++) {
        const lks_delta_span *other = &plan->spans.items[i];
        assert_true(other == span || other->wave != span->wave ||
                    (other->source != span->target && other->target != span->target));
    }
    uint64_t context = span->source == LKS_NO_STATE ? 0 : state_at(replica, span->source)->context;
    for (int row = span->row; row < span->row + span->tokens; row++) {
        context = mock_extend(context, replica->tokens[row]);
        assert_true(context == replica->contexts[row]);
    }
    state_at(replica, span->target)->context = context;
}

static void recur(mock_replica *replica, const lks_plan *plan) {
    size_t rows = 0;
    for (int wave = 0; wave < LKS_MAX_DELTA_WAVES; wave++) {
        for (size_t i = 0; i < plan->spans.count; i++) {
            if (plan->spans.items[i].wave == wave) {
                run_span(replica, plan, &plan->spans.items[i]);
                rows += plan->spans.items[i].tokens;
            }
        }
    }
    assert_int_equal(rows, replica->capacity.states ? plan->tokens.count : 0);
    for (size_t i = 0; i < plan->page_copies[LKS_STATE_POOL].count; i++) {
        lks_page_copy copy = plan->page_copies[LKS_STATE_POOL].items[i];
        *state_at(replica, copy.target) = *state_at(replica, copy.source);
    }
}

/* Pages that go out have been freed by then, so they are not looked up in `held`. */
static void swap(mock_replica *replica, const lks_swap_moves *moves, bool out) {
    _Static_assert(MOCK_PAGE_BYTES == LKS_PAGE_TOKENS * sizeof(cache_entry), "a page must fit");
    for (size_t i = 0; i < moves->count; i++) {
        lks_swap_move move = moves->items[i];
        assert_in_range(move.offset, 0, replica->capacity.swap.bytes - MOCK_PAGE_BYTES);
        bool is_state = move.pool == LKS_STATE_POOL;
        int page = move.pool * replica->capacity.pages + move.page;
        void *kept =
            is_state ? state_at(replica, move.page) : &replica->cache[page * LKS_PAGE_TOKENS];
        void *saved = replica->swap + move.offset;
        memcpy(out ? saved : kept, out ? kept : saved,
               is_state ? sizeof(cache_entry) : MOCK_PAGE_BYTES);
    }
}

static lks_sample sample_row(mock_replica *replica, const lks_plan *plan, size_t index) {
    const lks_sample_row *row = &plan->rows.items[index];
    float biases[MOCK_VOCABULARY] = {0};
    for (int i = row->first_edit; i < row->first_edit + row->edits; i++) {
        assert_true(biases[plan->edits.items[i].token] == 0);
        biases[plan->edits.items[i].token] = plan->edits.items[i].bias;
    }
    stamped *kept = replica->histories + row->slot * MOCK_VOCABULARY;
    uint16_t history[MOCK_VOCABULARY];
    for (int token = 0; token < MOCK_VOCABULARY; token++) {
        history[token] = (uint16_t)kept[token].value;
    }
    assert_in_range(plan->sources.items[index], 0, plan->tokens.count - 1);
    lks_sample sample =
        mock_sample(replica->contexts[plan->sources.items[index]], row, biases, history);
    if (row->forced_token == LKS_NO_TOKEN) {
        write_once(replica, &replica->last_tokens[row->slot], sample.token);
        if (lks_sampling_has_penalties(&row->sampling) && sample.token != LKS_NO_TOKEN) {
            kept[sample.token].value++;
        }
    }
    return sample;
}

void mock_replica_run(mock_replica *replica, const lks_plan *plan, const bool *held,
                      lks_sample *samples) {
    lks_buffer message = {0};
    lks_plan received = {0};
    lks_plan_pack(plan, &message);
    lks_plan_unpack(&received, message.data);
    assert_in_range(received.tokens.count, 1, replica->capacity.step_tokens);
    assert_in_range(received.rows.count, 0, replica->capacity.step_rows);
    assert_int_equal(received.sources.count, received.rows.count);

    replica->step++;
    swap(replica, &received.swaps_out, true);
    swap(replica, &received.swaps_in, false);
    update_slots(replica, &received);
    replica->held = held;
    for (int group = 0; group < replica->capacity.group_count; group++) {
        write_tokens(replica, &received, group);
        attend(replica, &received, group);
        copy_pages(replica, &received, group);
    }
    recur(replica, &received);
    for (size_t i = 0; i < received.rows.count; i++) {
        samples[i] = sample_row(replica, &received, i);
    }
    lks_plan_free(&received);
    lks_buffer_free(&message);
}
