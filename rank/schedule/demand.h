/* Counts, for every prefix, the requests that have not started and could begin after it. A prompt
 * that is being computed learns from this where later ones will branch off. A zeroed one is empty.
 */
#pragma once

#include "rank/schedule/sequence.h"

typedef struct {
    void *prefixes; /* a tree of counts, by name */
    int choices;    /* of all those requests */
} lks_demand;

void lks_demand_free(lks_demand *demand);

/* Gives a new request the names of its pages, and counts it. */
void lks_demand_add(lks_demand *demand, lks_request *request);

/* Stops counting a request. One that is not counted is left alone. */
void lks_demand_withdraw(lks_demand *demand, lks_request *request);

int lks_demand_for(const lks_demand *demand, lks_prefix prefix);
