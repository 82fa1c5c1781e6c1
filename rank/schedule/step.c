#include "rank/schedule/step.h"

#include <stdlib.h>

#include "rank/schedule/ledger.h"

void lks_step_clear(lks_step *step) {
    for (size_t i = 0; i < step->askers.count; i++) {
        lks_ledger_release(step->askers.items[i]->request);
    }
    step->askers.count = 0;
    lks_plan_clear(&step->plan);
}

void lks_step_free(lks_step *step) {
    lks_step_clear(step);
    lks_plan_free(&step->plan);
    free(step->askers.items);
    free(step->tally.items);
}

static void write_history(lks_step *step, const lks_sequence *sequence) {
    int known = lks_sequence_known(sequence);
    for (int position = 0; position < known; position++) {
        int32_t token = lks_sequence_token(sequence, position);
        while (step->tally.count <= (size_t)token) {
            LKS_PUSH(&step->tally, 0);
        }
        uint16_t *tally = &step->tally.items[token];
        if (position < sequence->request->generation.prompt_tokens) {
            *tally = LKS_HISTORY_IN_PROMPT;
        } else if ((*tally & LKS_HISTORY_COUNT) < LKS_HISTORY_COUNT) {
            ++*tally;
        }
    }
    LKS_PUSH(&step->plan.cleared_histories, sequence->slot);
    for (int position = 0; position < known; position++) {
        int32_t token = lks_sequence_token(sequence, position);
        uint16_t *tally = &step->tally.items[token];
        if (*tally != 0) {
            lks_slot_update update = {.slot = sequence->slot, .index = token, .value = *tally};
            LKS_PUSH(&step->plan.history_updates, update);
            *tally = 0;
        }
    }
}

static void write_page(lks_step *step, const lks_sequence *sequence, int group, size_t index) {
    lks_slot_update update = {
        .slot = sequence->slot,
        .index = (int32_t)index,
        .value = sequence->holdings[group].pages.items[index],
        .group = group,
    };
    LKS_PUSH(&step->plan.page_updates, update);
}

void lks_step_seat(lks_step *step, const lks_sequence *sequence) {
    for (int group = 0; group < LKS_MAX_CACHE_GROUPS; group++) {
        const lks_holding *holding = &sequence->holdings[group];
        for (size_t index = holding->first; index < holding->pages.count; index++) {
            write_page(step, sequence, group, index);
        }
    }
    if (lks_sampling_has_penalties(&sequence->request->generation.sampling)) {
        write_history(step, sequence);
    }
}

void lks_step_add_page(lks_step *step, lks_sequence *sequence, int group, int page) {
    lks_tokens *pages = &sequence->holdings[group].pages;
    LKS_PUSH(pages, page);
    write_page(step, sequence, group, pages->count - 1);
}

/* The row reads the logits of the last position added to the step. */
static void add_row(lks_step *step, lks_sequence *sequence, const lks_sample_row *row) {
    LKS_PUSH(&step->plan.sources, (int32_t)step->plan.tokens.count - 1);
    LKS_PUSH(&step->plan.rows, *row);
    LKS_PUSH(&step->askers, sequence);
    sequence->request->holders++;
}

static void score_next_token(lks_step *step, lks_sequence *sequence) {
    const lks_generation *generation = &sequence->request->generation;
    lks_sample_row row = {
        .sampling = {.top_p = 1, .repetition_penalty = 1},
        .slot = sequence->slot,
        .forced_token = generation->prompt[++sequence->scored],
        .logprobs = generation->prompt_logprobs,
    };
    add_row(step, sequence, &row);
}

void lks_step_compute(lks_step *step, lks_sequence *sequence, int tokens) {
    lks_chunk chunk = {.slot = sequence->slot, .position = sequence->computed, .tokens = tokens};
    LKS_PUSH(&step->plan.chunks, chunk);
    LKS_PUSH(&step->plan.adapters, sequence->request->generation.adapter);
    for (int position = chunk.position; position < chunk.position + tokens; position++) {
        LKS_PUSH(&step->plan.tokens, lks_sequence_token(sequence, position));
        if (position == sequence->scored && lks_sequence_scoring(sequence)) {
            score_next_token(step, sequence);
        }
    }
    sequence->computed += tokens;
}

void lks_step_draw(lks_step *step, lks_sequence *sequence) {
    const lks_request *request = sequence->request;
    const lks_generation *generation = &request->generation;
    bool early = lks_sequence_drawn(sequence) < generation->min_tokens;
    lks_sample_row row = {
        .sampling = generation->sampling,
        .slot = sequence->slot,
        .forced_token = LKS_NO_TOKEN,
        .logprobs = generation->logprobs,
        .first_edit = (int32_t)step->plan.edits.count,
        .edits = early ? request->early_edit_count : generation->bias_count,
        .masked = generation->constraint.self != NULL,
        .noise_key = lks_noise_key(generation->seed + sequence->choice, sequence->computed),
    };
    LKS_APPEND(&step->plan.edits, early ? request->early_edits : generation->biases, row.edits);
    add_row(step, sequence, &row);
    sequence->pending++;
}
