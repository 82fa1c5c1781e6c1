#include "launcher/api/writer.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/thread.h"
#include "launcher/api/reply.h"

/* Bounds memory under a slow sink, and the time that it takes to stop. */
enum {
    BACKLOG_EVENTS = 1 << 16,
    BACKLOG_EXCHANGES = 1 << 12,
};

#define FLUSH_SECONDS 0.5

struct lks_writer {
    const lks_api *api;
    lks_sink sink;
    pthread_t thread;

    /* The thread's own, while it runs. */
    LIST_HEAD(, lks_exchange) open;
    lks_buffer body;
    double next_flush;
    bool sink_failed;
    lks_error error;

    pthread_mutex_t lock; /* for all that follows */
    pthread_cond_t has_work, caught_up;
    lks_delivery inbox;
    lks_cancellations cancellations;
    bool stopping, failed;
};

static bool is_empty(const lks_delivery *delivery) {
    return delivery->exchanges.count == 0 && delivery->events.events.count == 0;
}

static void clear(lks_delivery *delivery) {
    delivery->exchanges.count = 0;
    delivery->events.events.count = 0;
    delivery->events.scores.count = 0;
}

void lks_delivery_free(lks_delivery *delivery) {
    free(delivery->exchanges.items);
    free(delivery->events.events.items);
    free(delivery->events.scores.items);
}

static void flush(lks_writer *writer) {
    writer->next_flush = lks_now() + FLUSH_SECONDS;
    if (writer->sink.flush && !writer->sink_failed) {
        writer->sink_failed = !writer->sink.flush(writer->sink.self, &writer->error);
    }
}

static void flush_if_due(lks_writer *writer) {
    if (lks_now() >= writer->next_flush) {
        flush(writer);
    }
}

static lks_reply write_reply(const lks_exchange *exchange, lks_buffer *body) {
    if (!exchange->response) {
        return lks_refusal_reply(&exchange->arrival.refusal, 400, body);
    }
    return exchange->chunks ? lks_chunks_reply(exchange->chunks, body)
                            : lks_response_reply(exchange->response, body);
}

static void send_reply(lks_writer *writer, lks_exchange *exchange) {
    if (writer->sink_failed) {
        return;
    }
    lks_reply reply = write_reply(exchange, &writer->body);
    writer->sink_failed =
        !writer->sink.reply(writer->sink.self, exchange->arrival.owner, &reply, &writer->error);
    LIST_REMOVE(exchange, link);
    lks_exchange_destroy(exchange);
    flush_if_due(writer);
}

static void open_exchange(lks_writer *writer, lks_exchange *exchange) {
    LIST_INSERT_HEAD(&writer->open, exchange, link);
    if (exchange->arrival.refusal.code) {
        send_reply(writer, exchange);
        return;
    }
    exchange->response = lks_response_create(writer->api, &exchange->request);
    if (exchange->arrival.streaming.on) {
        exchange->chunks = lks_chunks_create(exchange->response, exchange->arrival.streaming);
    }
}

/* A choice's last token and its end go in one chunk: clients time the gaps between chunks. */
static void send_chunk(lks_writer *writer, const lks_event *event, const lks_event *next) {
    const lks_ticket *ticket = event->owner;
    const lks_exchange *exchange = ticket->exchange;
    size_t index = ticket->prompt * exchange->request.choices + event->choice;
    bool ends_next = next && next->owner == ticket && next->choice == event->choice &&
                     next->kind == LKS_EVENT_FINISH;
    if (!ends_next && !writer->sink_failed &&
        lks_chunks_next(exchange->chunks, index, event->kind == LKS_EVENT_FINISH, &writer->body)) {
        writer->sink.chunk(writer->sink.self, exchange->arrival.owner, &writer->body);
    }
}

static void take_event(lks_writer *writer, const lks_events *events, size_t index) {
    const lks_event *event = &events->events.items[index];
    const lks_ticket *ticket = event->owner;
    lks_response_progress progress =
        lks_response_add(ticket->exchange->response, ticket->prompt, event, events->scores.items);
    if (ticket->exchange->chunks) {
        send_chunk(writer, event, index + 1 < events->events.count ? event + 1 : NULL);
    }
    if (progress == LKS_RESPONSE_STOPPED) {
        pthread_mutex_lock(&writer->lock);
        LKS_PUSH(&writer->cancellations, (lks_cancellation){ticket->id, event->choice});
        pthread_mutex_unlock(&writer->lock);
    } else if (progress == LKS_RESPONSE_COMPLETE) {
        send_reply(writer, ticket->exchange);
    }
}

/* Swaps the empty `work` for the inbox, once that has something or a flush is due. Returns false if
 * nothing more will come. */
static bool fetch(lks_writer *writer, lks_delivery *work) {
    pthread_mutex_lock(&writer->lock);
    writer->failed = writer->sink_failed;
    if (is_empty(&writer->inbox) && !writer->stopping) {
        lks_condition_wait(&writer->has_work, &writer->lock, writer->next_flush);
    }
    lks_delivery empty = *work;
    *work = writer->inbox;
    writer->inbox = empty;
    bool more = !writer->stopping;
    pthread_cond_signal(&writer->caught_up);
    pthread_mutex_unlock(&writer->lock);
    return more;
}

static void *run_writer(void *argument) {
    lks_writer *writer = argument;
    lks_delivery work = {0};
    for (bool more = true; more; clear(&work)) {
        flush_if_due(writer);
        more = fetch(writer, &work);
        for (size_t i = 0; i < work.exchanges.count; i++) {
            open_exchange(writer, work.exchanges.items[i]);
        }
        for (size_t i = 0; i < work.events.events.count; i++) {
            take_event(writer, &work.events, i);
        }
    }
    flush(writer);
    lks_delivery_free(&work);
    return NULL;
}

lks_writer *lks_writer_start(const lks_api *api, const lks_sink *sink) {
    lks_writer *writer = LKS_NEW(lks_writer, 1);
    writer->api = api;
    writer->sink = *sink;
    writer->next_flush = lks_now() + FLUSH_SECONDS;
    pthread_mutex_init(&writer->lock, NULL);
    lks_condition_init(&writer->has_work);
    lks_condition_init(&writer->caught_up);
    writer->thread = lks_thread_start(run_writer, writer);
    return writer;
}

static void move_delivery(lks_delivery *from, lks_delivery *to) {
    for (size_t i = 0; i < from->events.events.count; i++) {
        lks_event *event = &from->events.events.items[i];
        if (event->score >= 0) {
            event->score += (int)to->events.scores.count;
        }
    }
    LKS_APPEND(&to->exchanges, from->exchanges.items, from->exchanges.count);
    LKS_APPEND(&to->events.events, from->events.events.items, from->events.events.count);
    LKS_APPEND(&to->events.scores, from->events.scores.items, from->events.scores.count);
    clear(from);
}

static bool is_behind(const lks_writer *writer) {
    return writer->inbox.events.events.count >= BACKLOG_EVENTS ||
           writer->inbox.exchanges.count >= BACKLOG_EXCHANGES;
}

lks_writer_state lks_writer_trade(lks_writer *writer, lks_delivery *delivery,
                                  lks_cancellations *cancellations, double deadline) {
    pthread_mutex_lock(&writer->lock);
    if (!is_empty(delivery)) {
        move_delivery(delivery, &writer->inbox);
        pthread_cond_signal(&writer->has_work);
    }
    if (is_behind(writer)) {
        lks_condition_wait(&writer->caught_up, &writer->lock, deadline);
    }
    LKS_APPEND(cancellations, writer->cancellations.items, writer->cancellations.count);
    writer->cancellations.count = 0;
    lks_writer_state state = is_behind(writer) ? LKS_WRITER_BEHIND : LKS_WRITER_READY;
    if (writer->failed) {
        state = LKS_WRITER_FAILED;
    }
    pthread_mutex_unlock(&writer->lock);
    return state;
}

bool lks_writer_stop(lks_writer *writer, lks_error *error) {
    pthread_mutex_lock(&writer->lock);
    writer->stopping = true;
    pthread_cond_signal(&writer->has_work);
    pthread_mutex_unlock(&writer->lock);
    pthread_join(writer->thread, NULL);
    for (lks_exchange *next = LIST_FIRST(&writer->open); next;) {
        lks_exchange *exchange = next;
        next = LIST_NEXT(exchange, link);
        lks_exchange_drop(exchange, &writer->sink);
    }
    bool failed = writer->sink_failed;
    if (failed) {
        *error = writer->error;
    }
    lks_delivery_free(&writer->inbox);
    free(writer->cancellations.items);
    lks_buffer_free(&writer->body);
    pthread_cond_destroy(&writer->has_work);
    pthread_cond_destroy(&writer->caught_up);
    pthread_mutex_destroy(&writer->lock);
    free(writer);
    return !failed;
}
