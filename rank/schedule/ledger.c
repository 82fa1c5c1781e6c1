#include "rank/schedule/ledger.h"

#include <search.h>
#include <stdlib.h>

/* The tree's keys are generations, each of which is the first member of its request. */
static int compare_ids(const void *left, const void *right) {
    int64_t a = ((const lks_generation *)left)->id;
    int64_t b = ((const lks_generation *)right)->id;
    return (a > b) - (a < b);
}

static void destroy_request(void *request) {
    lks_request_destroy(request);
}

void lks_ledger_free(lks_ledger *ledger) {
    tdestroy(ledger->open, destroy_request);
    lks_demand_free(&ledger->demand);
    free(ledger->outbox.events.items);
    free(ledger->outbox.scores.items);
}

lks_request *lks_ledger_open(lks_ledger *ledger, const lks_generation *generation) {
    lks_request *request = lks_request_create(generation);
    tsearch(request, &ledger->open, compare_ids);
    return request;
}

lks_request *lks_ledger_find(const lks_ledger *ledger, int64_t id) {
    lks_request **node = tfind(&(lks_generation){.id = id}, &ledger->open, compare_ids);
    return node ? *node : NULL;
}

void lks_ledger_start(lks_ledger *ledger, lks_request *request, int cached_tokens) {
    if (!request->started) {
        request->started = true;
        lks_demand_withdraw(&ledger->demand, request);
        request->cached_tokens = cached_tokens;
        ledger->prompt_tokens += request->generation.prompt_tokens;
        ledger->cached_tokens += cached_tokens;
    }
}

void lks_ledger_post(lks_ledger *ledger, const lks_sequence *sequence, const lks_sample_row *row,
                     const lks_sample *sample) {
    bool drawn = row->forced_token == LKS_NO_TOKEN;
    lks_event event = {
        .owner = sequence->request->generation.owner,
        .kind = drawn ? LKS_EVENT_TOKEN : LKS_EVENT_PROMPT_SCORE,
        .choice = sequence->choice,
        .token = drawn ? sample->token : row->forced_token,
        .score = -1,
    };
    if (row->logprobs >= 0) {
        event.score = (int)ledger->outbox.scores.count;
        LKS_PUSH(&ledger->outbox.scores, *sample);
    }
    LKS_PUSH(&ledger->outbox.events, event);
    ledger->generated_tokens += drawn;
}

static void post_finish(lks_ledger *ledger, lks_sequence *sequence, lks_finish finish) {
    lks_request *request = sequence->request;
    lks_queue_leave(sequence);
    sequence->finished = true;
    request->unfinished--;
    request->holders--;
    lks_event event = {
        .owner = request->generation.owner,
        .kind = LKS_EVENT_FINISH,
        .choice = sequence->choice,
        .token = LKS_NO_TOKEN,
        .score = -1,
        .finish = finish,
        .cached_tokens = request->cached_tokens,
    };
    LKS_PUSH(&ledger->outbox.events, event);
}

void lks_ledger_finish(lks_ledger *ledger, lks_sequence *sequence, lks_finish finish) {
    lks_request *request = sequence->request;
    request->holders++;
    post_finish(ledger, sequence, finish);
    /* With nothing to generate, the other choices never run: they only await the scores. */
    if (request->generation.max_tokens == 0 && sequence->choice == 0) {
        for (int choice = 1; choice < request->generation.choices; choice++) {
            if (!request->sequences[choice].finished) {
                post_finish(ledger, &request->sequences[choice], LKS_FINISH_LENGTH);
            }
        }
    }
    if (request->unfinished == 0) {
        tdelete(request, &ledger->open, compare_ids);
        lks_demand_withdraw(&ledger->demand, request);
    }
    lks_ledger_release(request);
}

void lks_ledger_release(lks_request *request) {
    if (--request->holders == 0) {
        lks_request_destroy(request);
    }
}

void lks_ledger_deliver(lks_ledger *ledger, lks_events *events) {
    lks_events *outbox = &ledger->outbox;
    for (size_t i = 0; i < outbox->events.count; i++) {
        if (outbox->events.items[i].score >= 0) {
            outbox->events.items[i].score += (int)events->scores.count;
        }
    }
    LKS_APPEND(&events->events, outbox->events.items, outbox->events.count);
    LKS_APPEND(&events->scores, outbox->scores.items, outbox->scores.count);
    outbox->events.count = 0;
    outbox->scores.count = 0;
}
