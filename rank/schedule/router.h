/* The job's one queue, and the schedulers of all its replicas.
 *
 * A request stays in the queue until some replica has room in a step. It then goes to the replica
 * with the least work, unless another has seen its prefix and is not too much busier. */
#pragma once

#include "rank/schedule/scheduler.h"

typedef struct lks_router lks_router;

lks_router *lks_router_create(const lks_capacity *capacity, int replicas, bool prefix_caching);

/* Every step must have been cleared. */
void lks_router_destroy(lks_router *router);

lks_ledger *lks_router_ledger(lks_router *router);
lks_scheduler *lks_router_scheduler(lks_router *router, int replica);

/* Over the queue and all replicas. */
lks_scheduler_counts lks_router_count(const lks_router *router);

/* As the engine's calls of the same names. */
bool lks_router_has_room(const lks_router *router);
void lks_router_submit(lks_router *router, const lks_generation *generation);
void lks_router_cancel(lks_router *router, int64_t id, int choice);

/* Plans a replica's next step into an empty `step`. It stays empty if there is nothing to run. */
void lks_router_plan(lks_router *router, int replica, lks_step *step);

/* The same for all replicas at once, when they step together and so go at the pace of the fullest.
 * Requests lean to the steps with the fewest tokens. Returns false if all stay empty. */
bool lks_router_plan_round(lks_router *router, lks_step *const *steps);
