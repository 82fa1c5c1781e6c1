#include "launcher/api/intake.h"

#include <sched.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/thread.h"

/* The look-ahead: calls that have been read and not taken. */
enum {
    MOST_CALLS = 16384,
    MOST_BYTES = 512 << 20,   /* the call that passes this is still read */
    JSON_BYTES_PER_BYTE = 16, /* what a list of token ids takes as a tree, for its text */
    MOST_UNPARSED = 256,
    MOST_TEXT_WORKERS = 4,
    MOST_WORKERS = 16, /* where there are images to decode */
};

struct lks_intake {
    const lks_api *api;
    lks_source source;
    pthread_t reader, workers[MOST_WORKERS];
    int worker_count;
    double head_start_ends;

    pthread_mutex_t lock; /* for all that follows */
    pthread_cond_t has_room, has_work, has_ready;
    /* Call i is at i % MOST_CALLS, and taken <= ordered <= parsed <= claimed <= arrived. Those
     * before `parsed` belong to the thread that takes them. */
    lks_exchange *ring[MOST_CALLS];
    size_t taken, ordered, parsed, claimed, arrived;
    size_t bytes; /* of those in the ring */
    lks_source_status status;
    lks_error error;
    bool stopping;
};

static lks_exchange **slot(lks_intake *intake, size_t call) {
    return &intake->ring[call % MOST_CALLS];
}

static bool is_filled_to(const lks_intake *intake, double share) {
    return (double)(intake->arrived - intake->taken) >= share * MOST_CALLS ||
           (double)intake->bytes >= share * MOST_BYTES;
}

static bool is_nearly_full(const lks_intake *intake) {
    return is_filled_to(intake, 0.95);
}

/* A short call may name large images, so parsing too waits for others to be taken. */
static bool is_overfull(const lks_intake *intake) {
    return intake->bytes / 2 >= MOST_BYTES && intake->taken < intake->parsed;
}

/* It waits until there is room for many calls at once. */
static void wake_reader(lks_intake *intake) {
    if (!is_nearly_full(intake) && intake->arrived - intake->claimed <= MOST_UNPARSED / 2) {
        pthread_cond_signal(&intake->has_room);
    }
}

/* The more calls are ordered together the better, so they gather for as long as that is free. */
static bool can_take(const lks_intake *intake, bool starving) {
    if (intake->taken < intake->ordered) {
        return true;
    }
    bool no_more = intake->status != LKS_SOURCE_ARRIVED || is_nearly_full(intake);
    bool gathered = (no_more && intake->parsed == intake->arrived) || is_overfull(intake);
    return intake->taken < intake->parsed &&
           (gathered || (starving && lks_now() >= intake->head_start_ends));
}

/* Called and left with the lock held, as is the next. */
static void read_one(lks_intake *intake) {
    pthread_mutex_unlock(&intake->lock);
    lks_exchange *exchange = LKS_NEW(lks_exchange, 1);
    lks_error error;
    lks_source_status status = intake->source.next(intake->source.self, &exchange->arrival, &error);
    pthread_mutex_lock(&intake->lock);
    if (status == LKS_SOURCE_ARRIVED) {
        *slot(intake, intake->arrived++) = exchange;
        exchange->bytes = exchange->arrival.bytes * JSON_BYTES_PER_BYTE;
        intake->bytes += exchange->bytes;
        pthread_cond_signal(&intake->has_work);
        return;
    }
    lks_exchange_destroy(exchange);
    if (status == LKS_SOURCE_FAILED) {
        intake->error = error;
    }
    intake->status = intake->stopping ? LKS_SOURCE_ENDED : status;
    pthread_cond_signal(&intake->has_ready);
}

/* Moves a call ahead of those still being parsed, one of which may be compiling a schema. */
static void overtake(lks_intake *intake, lks_exchange *exchange) {
    size_t call = intake->parsed;
    while (*slot(intake, call) != exchange) {
        call++;
    }
    *slot(intake, call) = *slot(intake, intake->parsed);
    *slot(intake, intake->parsed) = exchange;
}

static void parse_one(lks_intake *intake) {
    lks_exchange *exchange = *slot(intake, intake->claimed++);
    pthread_mutex_unlock(&intake->lock);
    lks_arrival *arrival = &exchange->arrival;
    if (!arrival->refusal.code) {
        lks_request_parse(intake->api, &arrival->call, &exchange->request, &arrival->refusal);
    }
    json_decref(arrival->call.body);
    arrival->call.body = NULL;
    exchange->key = lks_order_key_of(&exchange->request);
    size_t bytes = lks_exchange_bytes(exchange);
    pthread_mutex_lock(&intake->lock);
    intake->bytes += bytes - exchange->bytes;
    exchange->bytes = bytes;
    exchange->parsed = true;
    if (intake->source.impatient) {
        overtake(intake, exchange);
    }
    while (intake->parsed < intake->claimed && (*slot(intake, intake->parsed))->parsed) {
        intake->parsed++;
    }
    wake_reader(intake);
    if (can_take(intake, true)) {
        pthread_cond_signal(&intake->has_ready);
    }
}

static void *run_reader(void *argument) {
    lks_intake *intake = argument;
    pthread_mutex_lock(&intake->lock);
    while (!intake->stopping && intake->status == LKS_SOURCE_ARRIVED) {
        if (is_filled_to(intake, 1) || intake->arrived - intake->claimed >= MOST_UNPARSED) {
            pthread_cond_wait(&intake->has_room, &intake->lock);
        } else {
            read_one(intake);
        }
    }
    pthread_mutex_unlock(&intake->lock);
    return NULL;
}

static void *run_worker(void *argument) {
    lks_intake *intake = argument;
    pthread_mutex_lock(&intake->lock);
    while (!intake->stopping) {
        if (intake->claimed == intake->arrived || is_overfull(intake)) {
            pthread_cond_wait(&intake->has_work, &intake->lock);
        } else {
            parse_one(intake);
        }
    }
    pthread_mutex_unlock(&intake->lock);
    return NULL;
}

/* One for each core that the step loop leaves. */
static int count_workers(int least, int most) {
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) != 0) {
        return most;
    }
    return (int)lks_max(least, lks_min(CPU_COUNT(&cores) - 1, most));
}

lks_intake *lks_intake_start(const lks_api *api, const lks_source *source) {
    lks_intake *intake = LKS_NEW(lks_intake, 1);
    intake->api = api;
    intake->source = *source;
    intake->status = LKS_SOURCE_ARRIVED;
    intake->head_start_ends = lks_now() + source->head_start;
    intake->worker_count =
        count_workers(source->impatient ? 2 : 1, api->images ? MOST_WORKERS : MOST_TEXT_WORKERS);
    pthread_mutex_init(&intake->lock, NULL);
    lks_condition_init(&intake->has_room);
    lks_condition_init(&intake->has_work);
    lks_condition_init(&intake->has_ready);
    intake->reader = lks_thread_start(run_reader, intake);
    for (int i = 0; i < intake->worker_count; i++) {
        intake->workers[i] = lks_thread_start(run_worker, intake);
    }
    return intake;
}

static bool is_exhausted(const lks_intake *intake) {
    return intake->status != LKS_SOURCE_ARRIVED && intake->taken == intake->arrived;
}

/* Orders all that has been parsed. Called and left with the lock held. */
static void start_round(lks_intake *intake) {
    size_t count = intake->parsed - intake->taken;
    intake->ordered = intake->parsed;
    pthread_mutex_unlock(&intake->lock);
    lks_exchange **round = LKS_NEW(lks_exchange *, count);
    lks_order_key *keys = LKS_NEW(lks_order_key, count);
    size_t *order = LKS_NEW(size_t, count);
    for (size_t i = 0; i < count; i++) {
        round[i] = *slot(intake, intake->taken + i);
        keys[i] = round[i]->key;
    }
    lks_order_choose(keys, count, order);
    for (size_t i = 0; i < count; i++) {
        *slot(intake, intake->taken + i) = round[order[i]];
    }
    free(order);
    free(keys);
    free(round);
    pthread_mutex_lock(&intake->lock);
}

lks_exchange *lks_intake_take(lks_intake *intake, bool starving) {
    lks_exchange *exchange = NULL;
    pthread_mutex_lock(&intake->lock);
    if (can_take(intake, starving)) {
        if (intake->taken == intake->ordered) {
            start_round(intake);
        }
        if (is_overfull(intake)) {
            pthread_cond_broadcast(&intake->has_work);
        }
        exchange = *slot(intake, intake->taken++);
        intake->bytes -= exchange->bytes;
        wake_reader(intake);
    }
    pthread_mutex_unlock(&intake->lock);
    return exchange;
}

void lks_intake_wait(lks_intake *intake, double deadline) {
    pthread_mutex_lock(&intake->lock);
    if (!can_take(intake, true) && !is_exhausted(intake)) {
        lks_condition_wait(&intake->has_ready, &intake->lock, deadline);
    }
    pthread_mutex_unlock(&intake->lock);
}

bool lks_intake_exhausted(lks_intake *intake) {
    pthread_mutex_lock(&intake->lock);
    bool exhausted = is_exhausted(intake);
    pthread_mutex_unlock(&intake->lock);
    return exhausted;
}

bool lks_intake_stop(lks_intake *intake, const lks_sink *sink, lks_error *error) {
    pthread_mutex_lock(&intake->lock);
    intake->stopping = true;
    pthread_cond_broadcast(&intake->has_room);
    pthread_cond_broadcast(&intake->has_work);
    pthread_mutex_unlock(&intake->lock);
    if (intake->source.interrupt) {
        intake->source.interrupt(intake->source.self);
    }
    pthread_join(intake->reader, NULL);
    for (int i = 0; i < intake->worker_count; i++) {
        pthread_join(intake->workers[i], NULL);
    }
    for (size_t i = intake->taken; i < intake->arrived; i++) {
        lks_exchange_drop(*slot(intake, i), sink);
    }
    bool failed = intake->status == LKS_SOURCE_FAILED;
    if (failed) {
        *error = intake->error;
    }
    pthread_cond_destroy(&intake->has_room);
    pthread_cond_destroy(&intake->has_work);
    pthread_cond_destroy(&intake->has_ready);
    pthread_mutex_destroy(&intake->lock);
    free(intake);
    return !failed;
}
