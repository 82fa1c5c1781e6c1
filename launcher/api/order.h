/* Chooses the order in which requests that are all at hand go to the engine. Those with a prefix in
 * common come together, while the cache still has it, and long ones come first, so that the job
 * does not end on a few of them. Where neither matters, the order stays as it was. */
#pragma once

#include "launcher/api/request.h"

/* What the order depends on, so that choosing it touches no tokens. free(pages) releases it. */
typedef struct {
    uint64_t *pages; /* for each full page of the first prompt, a hash of the prefix up to there */
    size_t page_count;
    int length_class; /* how long it may run; each class is twice the one before */
} lks_order_key;

/* A refused request, which has no prompts, comes before all others. */
lks_order_key lks_order_key_of(const lks_request *request);

/* Fills `order` with the indices of `keys`, from the first to run to the last. */
void lks_order_choose(const lks_order_key *keys, size_t count, size_t *order);
