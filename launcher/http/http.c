#include "launcher/http/http.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <math.h>
#include <stdatomic.h>
#include <string.h>
#include <strings.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/array.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/thread.h"

enum {
    /* libevent itself refuses what is longer than this, and not in JSON. */
    MOST_BYTES_READ = 2 * LKS_MAX_BODY_BYTES,
    MOST_UNREAD_EVENT_BYTES = 32 << 20,
    SILENT_SECONDS = 300, /* for a client that should be writing or reading */
};

/* Part of an answer, on its way to the HTTP thread. */
typedef struct {
    lks_visit *visit;
    enum {
        WHOLE,
        EVENT,
        END_OF_EVENTS
    } kind;
    int status;
    const char *type;
    char *text;
    size_t length;
} message;

typedef LKS_ARRAY(message) message_list;

struct lks_http {
    lks_http_handlers handlers;
    struct event_base *base;
    struct evhttp *server;
    struct event *mail; /* on an eventfd */
    pthread_t thread;
    int visits;
    _Atomic double deadline; /* 0 until it is to stop */

    pthread_mutex_t lock; /* of the outbox */
    message_list outbox;
};

/* Other threads read only `http`. */
struct lks_visit {
    lks_http *http;
    void *owner;
    struct evhttp_request *request; /* NULL once it has been answered or the client has gone */
    struct event *watch;
    bool streaming, finished;
};

static struct timeval span_of(double seconds) {
    long long microseconds = llround(1e6 * fmax(seconds, 0));
    return (struct timeval){microseconds / 1000000, microseconds % 1000000};
}

/* ---- The end of a visit ---- */

static void forget(lks_visit *visit) {
    lks_http *http = visit->http;
    if (visit->owner) {
        http->handlers.forget(http->handlers.self, visit->owner);
    }
    free(visit);
    if (--http->visits == 0 && http->deadline > 0) {
        event_base_loopexit(http->base, NULL);
    }
}

static void part_with_client(lks_visit *visit) {
    const lks_http_handlers *handlers = &visit->http->handlers;
    visit->request = NULL;
    event_free(visit->watch);
    if (visit->finished) {
        forget(visit);
    } else if (visit->owner) {
        handlers->hang_up(handlers->self, visit->owner);
    }
}

static void on_sent(struct evhttp_request *request, void *visit) {
    evhttp_connection_set_closecb(evhttp_request_get_connection(request), NULL, NULL);
    part_with_client(visit);
}

/* After a failed write, libevent leaves an unfinished request to us. */
static void on_close(struct evhttp_connection *connection, void *argument) {
    (void)connection;
    lks_visit *visit = argument;
    if (!evhttp_request_get_connection(visit->request)) {
        evhttp_request_free(visit->request);
    }
    part_with_client(visit);
}

static void disconnect(const lks_visit *visit) {
    evhttp_connection_free(evhttp_request_get_connection(visit->request));
}

/* libevent reads nothing while a request awaits its answer, and so would not see the client go. */
static void on_readable(evutil_socket_t socket, short what, void *argument) {
    (void)what;
    lks_visit *visit = argument;
    char next = 0;
    ssize_t count = recv(socket, &next, 1, MSG_PEEK);
    if (count > 0) {
        event_del(visit->watch); /* a further request, which waits its turn */
    } else if (count == 0 || (errno != EAGAIN && errno != EINTR)) {
        disconnect(visit);
    }
}

/* ---- Arrivals ---- */

static struct bufferevent *channel_of(struct evhttp_request *request) {
    return evhttp_connection_get_bufferevent(evhttp_request_get_connection(request));
}

static lks_http_request describe(struct evhttp_request *request) {
    enum evhttp_cmd_type method = evhttp_request_get_command(request);
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    const char *authorization =
        evhttp_find_header(evhttp_request_get_input_headers(request), "Authorization");
    struct evbuffer *body = evhttp_request_get_input_buffer(request);
    lks_http_request description = {
        .reads = method == EVHTTP_REQ_GET || method == EVHTTP_REQ_HEAD,
        .posts = method == EVHTTP_REQ_POST,
        .path = path ? path : "",
        .authorization = authorization ? authorization : "",
        .body_length = evbuffer_get_length(body),
    };
    if (description.body_length <= LKS_MAX_BODY_BYTES) {
        description.body = description.body_length > 0 ? (char *)evbuffer_pullup(body, -1) : "";
    }
    return description;
}

static void on_request(struct evhttp_request *request, void *argument) {
    lks_http *http = argument;
    lks_visit *visit = LKS_NEW(lks_visit, 1);
    *visit = (lks_visit){.http = http, .request = request};
    http->visits++;
    visit->watch = event_new(http->base, bufferevent_getfd(channel_of(request)),
                             EV_READ | EV_PERSIST, on_readable, visit);
    event_add(visit->watch, NULL);
    evhttp_connection_set_closecb(evhttp_request_get_connection(request), on_close, visit);
    evhttp_request_set_on_complete_cb(request, on_sent, visit);
    lks_http_request description = describe(request);
    visit->owner = http->handlers.arrive(http->handlers.self, visit, &description);
    evbuffer_drain(evhttp_request_get_input_buffer(request), description.body_length);
}

static void resume_accepting(evutil_socket_t unused, short what, void *listener) {
    (void)unused;
    (void)what;
    evconnlistener_enable(listener);
}

/* Out of descriptors, it would fail again at once. The clients wait in the kernel's queue. */
static void on_accept_error(struct evconnlistener *listener, void *unused) {
    (void)unused;
    lks_log("cannot accept a connection: %s; trying again in a second", strerror(errno));
    struct timeval pause = span_of(1);
    evconnlistener_disable(listener);
    event_base_once(evconnlistener_get_base(listener), -1, EV_TIMEOUT, resume_accepting, listener,
                    &pause);
}

/* ---- Answers ---- */

static void send_whole(struct evhttp_request *request, const message *answer) {
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
    evhttp_add_header(headers, "Content-Type", answer->type);
    if (answer->status == 401) {
        evhttp_add_header(headers, "WWW-Authenticate", "Bearer");
    } else if (answer->status == 429) {
        evhttp_add_header(headers, "Retry-After", "1");
    }
    if (evhttp_request_get_command(request) != EVHTTP_REQ_HEAD) {
        evbuffer_add(evhttp_request_get_output_buffer(request), answer->text, answer->length);
    }
    /* libevent has no phrase for 429. */
    evhttp_send_reply(request, answer->status, answer->status == 429 ? "Too Many Requests" : NULL,
                      NULL);
}

static void start_events(struct evhttp_request *request) {
    struct evkeyvalq *asked = evhttp_request_get_input_headers(request);
    const char *connection = evhttp_find_header(asked, "Connection");
    if (connection && strcasecmp(connection, "keep-alive") == 0) {
        evhttp_remove_header(asked, "Connection"); /* in HTTP/1.0, only closing ends a stream */
    }
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
    evhttp_add_header(headers, "Content-Type", "text/event-stream");
    evhttp_add_header(headers, "Cache-Control", "no-cache");
    evhttp_send_reply_start(request, HTTP_OK, NULL);
}

static void send_event(lks_visit *visit, const message *event) {
    struct evhttp_request *request = visit->request;
    if (evbuffer_get_length(bufferevent_get_output(channel_of(request))) >
        MOST_UNREAD_EVENT_BYTES) {
        disconnect(visit);
        return;
    }
    if (!visit->streaming) {
        visit->streaming = true;
        start_events(request);
    }
    struct evbuffer *chunk = evhttp_request_get_output_buffer(request);
    evbuffer_add(chunk, "data: ", strlen("data: "));
    evbuffer_add(chunk, event->text, event->length);
    evbuffer_add(chunk, "\n\n", strlen("\n\n"));
    evhttp_send_reply_chunk(request, chunk);
}

/* The visit may be gone afterwards. */
static void deliver(const message *next) {
    lks_visit *visit = next->visit;
    visit->finished = next->kind != EVENT;
    if (!visit->request) {
        if (visit->finished) {
            forget(visit);
        }
    } else if (next->kind == EVENT) {
        send_event(visit, next);
    } else {
        event_del(visit->watch);
        if (next->kind == WHOLE) {
            send_whole(visit->request, next);
        } else {
            evhttp_send_reply_end(visit->request);
        }
    }
}

static void deliver_outbox(lks_http *http) {
    pthread_mutex_lock(&http->lock);
    message_list messages = http->outbox;
    http->outbox = (message_list){0};
    pthread_mutex_unlock(&http->lock);
    for (size_t i = 0; i < messages.count; i++) {
        deliver(&messages.items[i]);
        free(messages.items[i].text);
    }
    free(messages.items);
}

static void on_mail(evutil_socket_t bell, short what, void *argument) {
    (void)what;
    lks_http *http = argument;
    eventfd_read(bell, &(eventfd_t){0});
    deliver_outbox(http);
    if (http->deadline > 0) {
        struct timeval left = span_of(http->visits > 0 ? http->deadline - lks_now() : 0);
        event_base_loopexit(http->base, &left);
    }
}

static void post(message next) {
    lks_http *http = next.visit->http;
    pthread_mutex_lock(&http->lock);
    bool first = http->outbox.count == 0;
    LKS_PUSH(&http->outbox, next);
    pthread_mutex_unlock(&http->lock);
    if (first) {
        eventfd_write(event_get_fd(http->mail), 1);
    }
}

void lks_visit_answer(lks_visit *visit, int status, const char *type, const char *body,
                      size_t length) {
    post((message){visit, WHOLE, status, type, lks_duplicate(body, length), length});
}

void lks_visit_send_event(lks_visit *visit, const char *data, size_t length) {
    post((message){visit, EVENT, .text = lks_duplicate(data, length), .length = length});
}

void lks_visit_finish_events(lks_visit *visit) {
    post((message){.visit = visit, .kind = END_OF_EVENTS});
}

/* ---- The thread ---- */

static void *run_loop(void *argument) {
    lks_http *http = argument;
    event_base_dispatch(http->base);
    deliver_outbox(http); /* to those who came in the last turn */
    return NULL;
}

lks_http *lks_http_start(int socket, const lks_http_handlers *handlers, lks_error *error) {
    int bell = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    struct event_base *base = bell < 0 ? NULL : event_base_new();
    if (!base) {
        lks_error_set(error, "cannot start the HTTP server: %s", strerror(errno));
        close(bell);
        close(socket);
        return NULL;
    }
    lks_http *http = LKS_NEW(lks_http, 1);
    http->handlers = *handlers;
    http->base = base;
    http->server = evhttp_new(base);
    http->mail = event_new(base, bell, EV_READ | EV_PERSIST, on_mail, http);
    pthread_mutex_init(&http->lock, NULL);
    event_add(http->mail, NULL);
    evhttp_set_allowed_methods(http->server, UINT16_MAX);
    evhttp_set_max_headers_size(http->server, LKS_MAX_HEADER_BYTES);
    evhttp_set_max_body_size(http->server, MOST_BYTES_READ);
    evhttp_set_timeout(http->server, SILENT_SECONDS);
    evhttp_set_gencb(http->server, on_request, http);
    struct evhttp_bound_socket *bound = evhttp_accept_socket_with_handle(http->server, socket);
    evconnlistener_set_error_cb(evhttp_bound_socket_get_listener(bound), on_accept_error);
    http->thread = lks_thread_start(run_loop, http);
    return http;
}

void lks_http_stop(lks_http *http, double deadline) {
    int bell = event_get_fd(http->mail);
    http->deadline = deadline;
    eventfd_write(bell, 1);
    pthread_join(http->thread, NULL);
    evhttp_free(http->server);
    event_free(http->mail);
    event_base_free(http->base);
    close(bell);
    pthread_mutex_destroy(&http->lock);
    free(http);
}
