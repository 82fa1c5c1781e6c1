/* The server as the pipeline's source and sink. */
#include <malloc.h>
#include <string.h>
#include <time.h>

#include "base/clock.h"
#include "launcher/api/chunks.h"
#include "launcher/api/reply.h"
#include "launcher/http/server.h"

/* How long after the last request the heap's free memory goes back to the system. */
#define TRIM_SECONDS 1.0

static lks_source_status next_arrival(void *self, lks_arrival *arrival, lks_error *error) {
    (void)error;
    lks_errand *errand = lks_errands_take(&((lks_server *)self)->completions);
    if (!errand) {
        return LKS_SOURCE_ENDED;
    }
    arrival->owner = errand;
    arrival->bytes = errand->body_length;
    arrival->call = (lks_call){
        .route = errand->kind == LKS_ERRAND_CHAT ? LKS_ROUTE_CHAT : LKS_ROUTE_COMPLETIONS,
        .body = lks_errand_parse(errand, &arrival->refusal),
        .key = errand->key,
        .key_length = strlen(errand->key),
    };
    if (arrival->call.body) {
        lks_streaming_take(arrival->call.body, &arrival->streaming, &arrival->refusal);
    }
    return LKS_SOURCE_ARRIVED;
}

static void take_no_more(void *self) {
    lks_server *server = self;
    pthread_mutex_lock(&server->lock);
    server->stopping = true;
    pthread_mutex_unlock(&server->lock);
    lks_errands_close(&server->completions);
}

/* ---- Clients that go ---- */

/* With the lock held. */
static void list_unwanted(lks_server *server, const lks_errand *errand) {
    for (size_t i = 0; errand->abandoned && i < errand->generations; i++) {
        LKS_PUSH(&server->unwanted, errand->first_generation + (int64_t)i);
    }
}

/* The same, and on the step loop. */
static void cancel_unwanted(lks_server *server) {
    for (size_t i = 0; i < server->unwanted.count; i++) {
        lks_engine_cancel(server->engine, server->unwanted.items[i], LKS_ALL_CHOICES);
    }
    server->unwanted.count = 0;
}

void lks_server_abandon(lks_server *server, lks_errand *errand) {
    pthread_mutex_lock(&server->lock);
    errand->abandoned = true;
    server->metrics.abandoned++;
    list_unwanted(server, errand);
    pthread_mutex_unlock(&server->lock);
}

static void note_submission(void *self, void *owner, int64_t first, size_t count) {
    lks_server *server = self;
    lks_errand *errand = owner;
    pthread_mutex_lock(&server->lock);
    errand->first_generation = first;
    errand->generations = count;
    list_unwanted(server, errand);
    cancel_unwanted(server);
    pthread_mutex_unlock(&server->lock);
}

/* ---- Answers ---- */

/* The status waits for the first chunk, so that an error before it can still have its own. */
static void send_chunk(void *self, void *owner, const lks_buffer *json) {
    lks_server *server = self;
    lks_errand *errand = owner;
    if (!errand->streaming) {
        errand->streaming = true;
        pthread_mutex_lock(&server->lock);
        server->metrics.statuses[200]++;
        lks_latencies_add(&server->metrics.first_chunk, lks_now() - errand->arrived);
        pthread_mutex_unlock(&server->lock);
    }
    lks_visit_send_event(errand->visit, json->data, json->length);
}

static void finish(lks_server *server, const lks_errand *errand, const lks_reply *reply) {
    if (!errand->streaming) {
        lks_server_answer(server, errand->visit, reply->status, reply->body, reply->body_length);
        return;
    }
    if (reply->body_length > 0) {
        lks_visit_send_event(errand->visit, reply->body, reply->body_length);
    }
    lks_visit_send_event(errand->visit, "[DONE]", strlen("[DONE]"));
    lks_visit_finish_events(errand->visit);
}

static bool send_reply(void *self, void *owner, const lks_reply *reply, lks_error *error) {
    (void)error;
    lks_server *server = self;
    const lks_errand *errand = owner;
    pthread_mutex_lock(&server->lock);
    if (!reply->refusal && !errand->abandoned) {
        lks_latencies_add(&server->metrics.whole, lks_now() - errand->arrived);
    }
    pthread_mutex_unlock(&server->lock);
    finish(server, errand, reply);
    return true;
}

static void turn_away(void *server, void *errand) {
    lks_buffer json = {0};
    lks_reply reply = lks_refusal_reply(&lks_server_stopping, 503, &json);
    finish(server, errand, &reply);
    lks_buffer_free(&json);
}

/* ---- The step loop ---- */

static void trim_when_idle(lks_server *server, bool idle) {
    if (!idle) {
        server->trim_at = lks_now() + TRIM_SECONDS;
    } else if (server->trim_at > 0 && lks_now() >= server->trim_at) {
        server->trim_at = 0;
        malloc_trim(0);
    }
}

static lks_pipeline_order between_steps(void *self) {
    lks_server *server = self;
    if (!server->api->settings.deterministic) {
        server->api->settings.clock = time(NULL);
    }
    pthread_mutex_lock(&server->lock);
    cancel_unwanted(server);
    server->metrics.engine = lks_engine_count(server->engine);
    bool idle = server->metrics.open == 0 && !lks_engine_busy(server->engine);
    pthread_mutex_unlock(&server->lock);
    trim_when_idle(server, idle);

    /* A drain ends the source instead, so that all that was taken is answered. */
    lks_pipeline_order order = lks_stop_order(server->setup.stop);
    if (order != LKS_PIPELINE_GO_ON) {
        take_no_more(server);
    }
    return order == LKS_PIPELINE_STOP && !idle ? order : LKS_PIPELINE_GO_ON;
}

lks_pipeline_outcome lks_server_complete(lks_server *server, lks_error *error) {
    lks_pipeline pipeline = {
        .api = server->api,
        .engine = server->engine,
        .watchdog = server->setup.world->watchdog,
        .source = {.self = server,
                   .next = next_arrival,
                   .interrupt = take_no_more,
                   .submitted = note_submission,
                   .impatient = true},
        .sink = {.self = server, .chunk = send_chunk, .reply = send_reply, .drop = turn_away},
        .between_steps = between_steps,
        .self = server,
    };
    lks_pipeline_outcome outcome = lks_pipeline_run(&pipeline, error);
    for (lks_errand *errand; (errand = lks_errands_take(&server->completions));) {
        turn_away(server, errand);
    }
    return outcome;
}
