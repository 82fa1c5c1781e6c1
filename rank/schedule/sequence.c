#include "rank/schedule/sequence.h"

#include <math.h>

#include "base/memory.h"
#include "kernels/attention_work.h"

static void *copy_items(const void *items, int count, size_t item_bytes) {
    return count > 0 ? lks_duplicate(items, count * item_bytes) : NULL;
}

static int compare_edits(const void *left, const void *right) {
    return ((const lks_logit_edit *)left)->token - ((const lks_logit_edit *)right)->token;
}

/* A row's edits must be for distinct tokens, and a stop token may be biased or listed twice. */
static void merge_early_edits(lks_request *request) {
    const lks_generation *generation = &request->generation;
    int count = generation->bias_count + generation->stop_token_count;
    lks_logit_edit *edits = LKS_NEW(lks_logit_edit, count);
    for (int i = 0; i < generation->bias_count; i++) {
        edits[i] = generation->biases[i];
    }
    for (int i = 0; i < generation->stop_token_count; i++) {
        edits[generation->bias_count + i] =
            (lks_logit_edit){.token = generation->stop_tokens[i], .bias = -INFINITY};
    }
    qsort(edits, count, sizeof *edits, compare_edits);
    int distinct = 0;
    for (int i = 0; i < count; i++) {
        if (distinct > 0 && edits[distinct - 1].token == edits[i].token) {
            edits[distinct - 1].bias = -INFINITY;
        } else {
            edits[distinct++] = edits[i];
        }
    }
    request->early_edits = edits;
    request->early_edit_count = distinct;
}

lks_request *lks_request_create(const lks_generation *generation) {
    int choices = generation->choices;
    lks_request *request = lks_allocate(1, sizeof *request + choices * sizeof(lks_sequence));
    request->replica = LKS_NO_REPLICA;
    request->unfinished = choices;
    request->holders = choices;

    lks_generation *copy = &request->generation;
    *copy = *generation;
    copy->prompt = copy_items(copy->prompt, copy->prompt_tokens, sizeof(int32_t));
    copy->images = lks_prompt_images_copy(&generation->images);
    copy->stop_tokens = copy_items(copy->stop_tokens, copy->stop_token_count, sizeof(int32_t));
    copy->biases = copy_items(copy->biases, copy->bias_count, sizeof(lks_logit_edit));
    if (generation->min_tokens > 0) {
        merge_early_edits(request);
    }
    for (int choice = 0; choice < choices; choice++) {
        request->sequences[choice] =
            (lks_sequence){.request = request, .choice = choice, .slot = LKS_NO_SLOT};
    }
    return request;
}

void lks_request_destroy(lks_request *request) {
    for (int choice = 0; choice < request->generation.choices; choice++) {
        if (request->sequences[choice].cursor) {
            request->generation.constraint.close(request->sequences[choice].cursor);
        }
        free(request->sequences[choice].output.items);
        for (int group = 0; group < LKS_MAX_CACHE_GROUPS; group++) {
            free(request->sequences[choice].holdings[group].pages.items);
        }
    }
    free((void *)request->generation.prompt);
    free((void *)request->generation.stop_tokens);
    free((void *)request->generation.biases);
    lks_prompt_images_free(&request->generation.images);
    free(request->names);
    free(request->early_edits);
    free(request);
}

bool lks_sequence_scoring(const lks_sequence *sequence) {
    const lks_generation *generation = &sequence->request->generation;
    return generation->prompt_logprobs >= 0 && sequence->choice == 0 &&
           sequence->scored < generation->prompt_tokens - 1;
}

int lks_sequence_first_row(const lks_sequence *sequence) {
    return lks_sequence_scoring(sequence) ? sequence->scored : lks_sequence_length(sequence) - 1;
}

lks_prefix lks_sequence_extend_prefix(const lks_sequence *sequence, lks_prefix before, int page) {
    int32_t tokens[LKS_PAGE_TOKENS];
    for (int i = 0; i < LKS_PAGE_TOKENS; i++) {
        tokens[i] = lks_sequence_token(sequence, page * LKS_PAGE_TOKENS + i);
    }
    const lks_generation *generation = &sequence->request->generation;
    before = page > 0 ? before : lks_empty_prefix(generation->adapter);
    return lks_name_page(&generation->images, before, page, tokens);
}

void lks_queue_init(lks_queue *queue) {
    TAILQ_INIT(&queue->list);
    queue->count = 0;
}

static void enter(lks_queue *queue, lks_sequence *sequence) {
    lks_queue_leave(sequence);
    sequence->queue = queue;
    queue->count++;
}

void lks_queue_append(lks_queue *queue, lks_sequence *sequence) {
    enter(queue, sequence);
    TAILQ_INSERT_TAIL(&queue->list, sequence, neighbours);
}

void lks_queue_prepend(lks_queue *queue, lks_sequence *sequence) {
    enter(queue, sequence);
    TAILQ_INSERT_HEAD(&queue->list, sequence, neighbours);
}

void lks_queue_leave(lks_sequence *sequence) {
    if (sequence->queue) {
        TAILQ_REMOVE(&sequence->queue->list, sequence, neighbours);
        sequence->queue->count--;
        sequence->queue = NULL;
    }
}
