#include "rank/schedule/router.h"

#include "base/memory.h"

enum {
    /* Computing a prefix again is work lost to the whole job, while waiting for the replica that
     * has it only moves work in time. So a token spared outweighs this many tokens of imbalance. */
    PREFIX_WEIGHT = 8,
    /* All replicas wait out the fullest step of a round, while a difference in load costs only if
     * it lasts. So a token in the round counts this many times more. */
    ROUND_WEIGHT = 4,
    /* max_tokens is often far above the answer's length, so it counts as no more than this. */
    OUTPUT_LOAD_LIMIT = 256,
    /* For each replica. It bounds the queue's memory when prompts are very long. */
    QUEUED_TOKEN_LIMIT = 4 << 20,
    PIXEL_BYTES_PER_TOKEN = 128, /* as images count against that */
};

typedef struct {
    lks_scheduler *scheduler;
    /* A sketch of the prefixes sent here, planned yet or not. It has an entry for each page, and
     * new names overwrite old ones, so it forgets at about the pace of the cache. */
    uint64_t *seen;
    /* In the round being planned, for replicas that step together. */
    int64_t planned_tokens;
    bool has_room;
} replica_state;

struct lks_router {
    lks_capacity capacity;
    lks_ledger ledger;
    lks_queue queue;
    int64_t queued_tokens; /* queued_size of each sequence in the queue */
    replica_state *replicas;
    int replica_count;
    bool follows_prefixes, keeps_snapshots;
    LKS_ARRAY(lks_prefix) prefixes; /* of the request being routed */
};

lks_router *lks_router_create(const lks_capacity *capacity, int replicas, bool prefix_caching) {
    lks_router *router = LKS_NEW(lks_router, 1);
    router->capacity = *capacity;
    router->replicas = LKS_NEW(replica_state, replicas);
    router->replica_count = replicas;
    router->follows_prefixes = prefix_caching && replicas > 1;
    router->keeps_snapshots = prefix_caching && capacity->states > 0;
    lks_queue_init(&router->queue);
    for (int i = 0; i < replicas; i++) {
        router->replicas[i] = (replica_state){
            .scheduler = lks_scheduler_create(capacity, prefix_caching, &router->ledger),
            .seen = router->follows_prefixes ? LKS_NEW(uint64_t, capacity->pages) : NULL,
        };
    }
    return router;
}

void lks_router_destroy(lks_router *router) {
    for (int i = 0; i < router->replica_count; i++) {
        lks_scheduler_destroy(router->replicas[i].scheduler);
        free(router->replicas[i].seen);
    }
    lks_ledger_free(&router->ledger);
    free(router->prefixes.items);
    free(router->replicas);
    free(router);
}

lks_ledger *lks_router_ledger(lks_router *router) {
    return &router->ledger;
}

lks_scheduler *lks_router_scheduler(lks_router *router, int replica) {
    return router->replicas[replica].scheduler;
}

lks_scheduler_counts lks_router_count(const lks_router *router) {
    lks_scheduler_counts total = {.waiting = router->queue.count};
    for (int i = 0; i < router->replica_count; i++) {
        lks_scheduler_counts counts = lks_scheduler_count(router->replicas[i].scheduler);
        total.waiting += counts.waiting;
        total.running += counts.running;
        total.free_pages += counts.free_pages;
        total.load += counts.load;
    }
    return total;
}

/* Sequences are counted rather than a step's tokens: with prefix hits, one step can fill every slot
 * however long the prompts are. */
bool lks_router_has_room(const lks_router *router) {
    int64_t replicas = router->replica_count;
    return router->queue.count < replicas * router->capacity.slots &&
           router->queued_tokens < replicas * QUEUED_TOKEN_LIMIT;
}

static int64_t queued_size(const lks_generation *generation) {
    size_t pixels = lks_prompt_images_bytes(&generation->images) / generation->choices;
    return generation->prompt_tokens + (int64_t)(pixels / PIXEL_BYTES_PER_TOKEN);
}

void lks_router_submit(lks_router *router, const lks_generation *generation) {
    lks_request *request = lks_ledger_open(&router->ledger, generation);
    if (generation->max_tokens == 0 && !lks_sequence_scoring(&request->sequences[0])) {
        lks_ledger_start(&router->ledger, request, 0);
        lks_ledger_finish(&router->ledger, &request->sequences[0], LKS_FINISH_LENGTH);
        return;
    }
    if (router->keeps_snapshots) {
        lks_demand_add(&router->ledger.demand, request);
    }
    int runners = generation->max_tokens > 0 ? generation->choices : 1;
    for (int choice = 0; choice < runners; choice++) {
        lks_queue_append(&router->queue, &request->sequences[choice]);
        router->queued_tokens += queued_size(generation);
    }
}

static void cancel_sequence(lks_router *router, lks_sequence *sequence) {
    const lks_request *request = sequence->request;
    if (request->replica != LKS_NO_REPLICA) {
        lks_scheduler_finish(router->replicas[request->replica].scheduler, sequence,
                             LKS_FINISH_CANCELLED);
        return;
    }
    if (sequence->queue) {
        router->queued_tokens -= queued_size(&request->generation);
    }
    lks_ledger_finish(&router->ledger, sequence, LKS_FINISH_CANCELLED);
}

void lks_router_cancel(lks_router *router, int64_t id, int choice) {
    lks_request *request = lks_ledger_find(&router->ledger, id);
    if (!request) {
        return;
    }
    request->holders++;
    /* Choice 0 goes last, since its end can finish the others in the ordinary way. */
    for (int i = request->generation.choices - 1; i >= 0; i--) {
        if ((choice == LKS_ALL_CHOICES || choice == i) && !request->sequences[i].finished) {
            cancel_sequence(router, &request->sequences[i]);
        }
    }
    lks_ledger_release(request);
}

static void name_prefixes(lks_router *router, const lks_generation *generation) {
    int pages = router->follows_prefixes ? generation->prompt_tokens / LKS_PAGE_TOKENS : 0;
    lks_prefix prefix = lks_empty_prefix(generation->adapter);
    router->prefixes.count = 0;
    for (int page = 0; page < pages; page++) {
        prefix = lks_name_page(&generation->images, prefix, page,
                               generation->prompt + page * LKS_PAGE_TOKENS);
        LKS_PUSH(&router->prefixes, prefix);
    }
}

static uint64_t *sketch_entry(const lks_router *router, int replica, lks_prefix prefix) {
    return &router->replicas[replica].seen[prefix.low % (uint64_t)router->capacity.pages];
}

/* The prompt tokens that a replica is likely to have cached when it comes to the request. */
static int likely_hits(const lks_router *router, int replica) {
    for (int pages = (int)router->prefixes.count; pages > 0; pages--) {
        lks_prefix prefix = router->prefixes.items[pages - 1];
        if (*sketch_entry(router, replica, prefix) == prefix.high) {
            return pages * LKS_PAGE_TOKENS;
        }
    }
    return 0;
}

/* Among equals the asking replica is chosen, since it can start at once. */
static int choose_replica(const lks_router *router, int asking, bool can_hit) {
    int best = asking;
    int64_t best_cost = INT64_MAX;
    for (int i = 0; i < router->replica_count; i++) {
        int replica = (asking + i) % router->replica_count;
        int64_t spared = can_hit ? likely_hits(router, replica) : 0;
        int64_t load = lks_scheduler_count(router->replicas[replica].scheduler).load +
                       ROUND_WEIGHT * router->replicas[replica].planned_tokens;
        if (load - PREFIX_WEIGHT * spared < best_cost) {
            best = replica;
            best_cost = load - PREFIX_WEIGHT * spared;
        }
    }
    return best;
}

/* Hands every choice of the oldest request to one replica, and returns which. */
static int route_oldest(lks_router *router, int asking) {
    lks_sequence *sequence = lks_queue_first(&router->queue);
    lks_request *request = sequence->request;
    const lks_generation *generation = &request->generation;
    bool can_hit = !lks_sequence_scoring(sequence);
    name_prefixes(router, generation);
    int replica = choose_replica(router, asking, can_hit);
    request->replica = replica;
    sequence->load = generation->prompt_tokens - (can_hit ? likely_hits(router, replica) : 0);
    for (size_t i = 0; i < router->prefixes.count; i++) {
        *sketch_entry(router, replica, router->prefixes.items[i]) = router->prefixes.items[i].high;
    }
    while (sequence && sequence->request == request) {
        sequence->load += lks_min(generation->max_tokens, OUTPUT_LOAD_LIMIT);
        router->queued_tokens -= queued_size(generation);
        lks_scheduler_add(router->replicas[replica].scheduler, sequence);
        sequence = lks_queue_first(&router->queue);
    }
    return replica;
}

void lks_router_plan(lks_router *router, int replica, lks_step *step) {
    lks_scheduler *scheduler = router->replicas[replica].scheduler;
    lks_scheduler_continue(scheduler, step);
    while (lks_scheduler_admit(scheduler, step) && router->queue.count > 0) {
        route_oldest(router, replica);
    }
}

static void fill_step(replica_state *replica, lks_step *step) {
    replica->has_room = lks_scheduler_admit(replica->scheduler, step);
    replica->planned_tokens = (int64_t)step->plan.tokens.count;
}

/* Among the replicas whose step has room. */
static int emptiest_replica(const lks_router *router) {
    const replica_state *replicas = router->replicas;
    int best = LKS_NO_REPLICA;
    for (int i = 0; i < router->replica_count; i++) {
        if (replicas[i].has_room && (best == LKS_NO_REPLICA ||
                                     replicas[i].planned_tokens < replicas[best].planned_tokens)) {
            best = i;
        }
    }
    return best;
}

bool lks_router_plan_round(lks_router *router, lks_step *const *steps) {
    for (int i = 0; i < router->replica_count; i++) {
        lks_scheduler_continue(router->replicas[i].scheduler, steps[i]);
        fill_step(&router->replicas[i], steps[i]);
    }
    for (int asking;
         router->queue.count > 0 && (asking = emptiest_replica(router)) != LKS_NO_REPLICA;) {
        int chosen = route_oldest(router, asking);
        if (router->replicas[chosen].has_room) {
            fill_step(&router->replicas[chosen], steps[chosen]);
        }
    }
    int largest = 0;
    for (int i = 0; i < router->replica_count; i++) {
        largest = (int)lks_max(largest, lks_plan_size(&steps[i]->plan));
    }
    for (int i = 0; i < router->replica_count; i++) {
        steps[i]->plan.largest_in_round = largest;
    }
    return largest > 0;
}
