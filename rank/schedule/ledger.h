/* The job's open requests, and what has happened to them. It owns the requests, and all replicas
 * write to the one ledger. A zeroed ledger is empty and ready. */
#pragma once

#include "rank/schedule/demand.h"

typedef struct {
    void *open;        /* the requests with unfinished choices, by id */
    lks_events outbox; /* not yet delivered */
    lks_demand demand; /* a request leaves it when it starts or ends */
    int64_t prompt_tokens, cached_tokens, generated_tokens, preemptions, swaps;
    int64_t encoded_images;
} lks_ledger;

/* Drops the open requests. No row may be in flight. */
void lks_ledger_free(lks_ledger *ledger);

lks_request *lks_ledger_open(lks_ledger *ledger, const lks_generation *generation);

/* NULL once every choice has finished. */
lks_request *lks_ledger_find(const lks_ledger *ledger, int64_t id);

/* Counts a request's prompt, the first time that it is called for the request. */
void lks_ledger_start(lks_ledger *ledger, lks_request *request, int cached_tokens);

/* Posts a token or a prompt score, and the sample with it if log-probabilities were asked for. */
void lks_ledger_post(lks_ledger *ledger, const lks_sequence *sequence, const lks_sample_row *row,
                     const lks_sample *sample);

/* Posts the end of a sequence that holds no slot, and takes it out of its queue. This may free the
 * request, unless the caller is among its holders. */
void lks_ledger_finish(lks_ledger *ledger, lks_sequence *sequence, lks_finish finish);

/* Removes a holder, and frees the request with the last. */
void lks_ledger_release(lks_request *request);

/* Moves what has been posted to the end of `events`. */
void lks_ledger_deliver(lks_ledger *ledger, lks_events *events);
