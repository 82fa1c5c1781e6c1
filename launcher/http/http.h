/* HTTP/1.1 on libevent, in a thread of its own. It knows no route. Other threads answer through
 * it and never wait for a client. */
#pragma once

#include "base/buffer.h"

enum {
    LKS_MAX_HEADER_BYTES = 64 << 10,
    LKS_MAX_BODY_BYTES = 64 << 20,
};

typedef struct lks_http lks_http;

/* One request, from its arrival until its answer has been sent or its client has gone. */
typedef struct lks_visit lks_visit;

/* It is valid only during `arrive`. */
typedef struct {
    bool reads, posts; /* the method is GET or HEAD; it is POST */
    const char *path;
    const char *authorization; /* "" without the header */
    const char *body;          /* NULL if it is longer than the limit */
    size_t body_length;
} lks_http_request;

/* Called on the HTTP thread. */
typedef struct {
    void *self;
    /* Every visit must be finished, now or later, even if its client hangs up. The result is the
     * visit's owner for the next two, or NULL if they are not wanted. */
    void *(*arrive)(void *self, lks_visit *visit, const lks_http_request *request);
    /* The client has gone, before the visit was finished. */
    void (*hang_up)(void *self, void *owner);
    /* The visit has been finished and is over. */
    void (*forget)(void *self, void *owner);
} lks_http_handlers;

/* Takes over a listening socket. */
lks_http *lks_http_start(int socket, const lks_http_handlers *handlers, lks_error *error);

/* For when other threads have finished all their visits. Clients have until `deadline` to read. */
void lks_http_stop(lks_http *http, double deadline);

/* The rest may be called on any thread, and copy their text. */

/* Finishes a visit with a whole answer. `type` is a string literal. */
void lks_visit_answer(lks_visit *visit, int status, const char *type, const char *body,
                      size_t length);

/* Or else the answer is a stream of server-sent events, each a line of `data`. */
void lks_visit_send_event(lks_visit *visit, const char *data, size_t length);
void lks_visit_finish_events(lks_visit *visit);
