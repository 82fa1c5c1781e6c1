/* Decides what becomes of each HTTP request, and answers those that need no engine. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "launcher/api/reply.h"
#include "launcher/http/lookups.h"
#include "launcher/http/server.h"

enum {
    MOST_OPEN_BYTES = 1 << 30 /* in the bodies of open requests */
};

const lks_refusal lks_server_stopping = {"server_stopping", {"the server is stopping"}};

static void answer(lks_server *server, lks_visit *visit, int status, const char *type,
                   const char *body, size_t length) {
    pthread_mutex_lock(&server->lock);
    server->metrics.statuses[status]++;
    pthread_mutex_unlock(&server->lock);
    lks_visit_answer(visit, status, type, body, length);
}

void lks_server_answer(lks_server *server, lks_visit *visit, int status, const char *json,
                       size_t length) {
    answer(server, visit, status, "application/json", json, length);
}

void lks_server_refuse(lks_server *server, lks_visit *visit, int status,
                       const lks_refusal *refusal) {
    lks_buffer json = {0};
    lks_refusal_reply(refusal, status, &json);
    lks_server_answer(server, visit, status, json.data, json.length);
    lks_buffer_free(&json);
}

/* ---- Routes ---- */

static void get_health(lks_server *server, lks_visit *visit, lks_buffer *json) {
    pthread_mutex_lock(&server->lock);
    bool stopping = server->stopping;
    pthread_mutex_unlock(&server->lock);
    if (stopping) {
        lks_server_refuse(server, visit, 503, &lks_server_stopping);
        return;
    }
    lks_buffer_append_string(json, "{\"status\":\"ok\"}");
    lks_server_answer(server, visit, 200, json->data, json->length);
}

static void get_metrics(lks_server *server, lks_visit *visit, lks_buffer *text) {
    pthread_mutex_lock(&server->lock);
    lks_metrics metrics = server->metrics;
    pthread_mutex_unlock(&server->lock);
    lks_metrics_write(&metrics, text);
    answer(server, visit, 200, "text/plain; version=0.0.4", text->data, text->length);
}

static void get_models(lks_server *server, lks_visit *visit, lks_buffer *json) {
    const lks_options *options = server->setup.options;
    lks_lookup_models(server->api, options->tokenizer ? options->tokenizer : options->model, json);
    lks_server_answer(server, visit, 200, json->data, json->length);
}

static void get_tokenizer(lks_server *server, lks_visit *visit, lks_buffer *json) {
    lks_lookup_tokenizer(server->api, &server->setup.model->assets, json);
    lks_server_answer(server, visit, 200, json->data, json->length);
}

typedef struct {
    const char *path;
    void (*get)(lks_server *server, lks_visit *visit, lks_buffer *scratch); /* NULL for a POST */
    lks_errand_kind errand;                                                 /* of a POST */
    bool keyless;
} route;

static const route routes[] = {
    {"/v1/completions", .errand = LKS_ERRAND_COMPLETE},
    {"/v1/chat/completions", .errand = LKS_ERRAND_CHAT},
    {"/tokenize", .errand = LKS_ERRAND_TOKENIZE},
    {"/detokenize", .errand = LKS_ERRAND_DETOKENIZE},
    {"/v1/models", .get = get_models},
    {"/tokenizer_info", .get = get_tokenizer},
    {"/metrics", .get = get_metrics},
    {"/health", .get = get_health, .keyless = true},
};

static const route *find_route(const char *path) {
    for (size_t i = 0; i < LKS_LENGTH(routes); i++) {
        if (strcmp(path, routes[i].path) == 0) {
            return &routes[i];
        }
    }
    return NULL;
}

void *lks_server_look_up(void *argument) {
    lks_server *server = argument;
    for (lks_errand *errand; (errand = lks_errands_take(&server->lookups));) {
        lks_refusal refusal;
        lks_buffer json = {0};
        json_t *body = lks_errand_parse(errand, &refusal);
        if (body && (errand->kind == LKS_ERRAND_TOKENIZE
                         ? lks_lookup_tokens(server->api, body, &json, &refusal)
                         : lks_lookup_text(server->api, body, &json, &refusal))) {
            lks_server_answer(server, errand->visit, 200, json.data, json.length);
        } else {
            lks_server_refuse(server, errand->visit, 400, &refusal);
        }
        json_decref(body);
        lks_buffer_free(&json);
    }
    return NULL;
}

/* ---- The door ---- */

/* The time that it takes depends on the length of what was sent, and not on how much is right. */
static bool bears_key(const char *authorization, const char *key) {
    static const char scheme[] = "Bearer ";
    if (strncasecmp(authorization, scheme, strlen(scheme)) != 0) {
        return false;
    }
    const char *given = authorization + strlen(scheme);
    size_t given_length = strlen(given);
    size_t key_length = strlen(key);
    volatile size_t difference = given_length ^ key_length;
    for (size_t i = 0; i < given_length; i++) {
        difference |= (unsigned char)(given[i] ^ key[i % key_length]);
    }
    return difference == 0;
}

/* Fills a refusal, and is its status. */
#define TURN_AWAY(status, ...) ((void)LKS_REFUSE(__VA_ARGS__), status)

/* Returns 0 for a request that may go on to its route. */
static int screen(const lks_server *server, const route *to, const lks_http_request *request,
                  lks_refusal *refusal) {
    if (server->api_key && !(to && to->keyless) &&
        !bears_key(request->authorization, server->api_key)) {
        return TURN_AWAY(401, refusal, "invalid_api_key",
                         "the API key is wrong or missing; send `Authorization: Bearer KEY`");
    }
    if (!to) {
        return TURN_AWAY(404, refusal, "unknown_url", "\"%.200s\" is not served; try %s or %s",
                         request->path, lks_route_url(false), lks_route_url(true));
    }
    if (!(to->get ? request->reads : request->posts)) {
        return TURN_AWAY(405, refusal, "method_not_allowed", "%s takes %s", to->path,
                         to->get ? "GET" : "POST");
    }
    if (!request->body) {
        return TURN_AWAY(
            413, refusal, "request_too_large", "the body has %s bytes, but the limit is %s",
            lks_count((int64_t)request->body_length).text, lks_count(LKS_MAX_BODY_BYTES).text);
    }
    int most = server->setup.options->max_open_requests;
    if (!to->get && (server->metrics.open >= most ||
                     server->open_bytes + request->body_length > MOST_OPEN_BYTES)) {
        return TURN_AWAY(429, refusal, "queue_full",
                         "%s requests with %s are open, and the limits are %s "
                         "(--max-open-requests) and %s; try again soon",
                         lks_count(server->metrics.open).text,
                         lks_bytes((int64_t)server->open_bytes).text, lks_count(most).text,
                         lks_bytes(MOST_OPEN_BYTES).text);
    }
    return 0;
}

static lks_errand *open_errand(lks_server *server, lks_errand_kind kind, lks_visit *visit,
                               const lks_http_request *request) {
    lks_errand *errand = LKS_NEW(lks_errand, 1);
    *errand = (lks_errand){
        .kind = kind,
        .visit = visit,
        .body = lks_duplicate(request->body, request->body_length),
        .body_length = request->body_length,
        .arrived = lks_now(),
    };
    bool generates = kind == LKS_ERRAND_COMPLETE || kind == LKS_ERRAND_CHAT;
    snprintf(errand->key, sizeof errand->key, "%" PRId64, server->errands += generates);
    server->open_bytes += errand->body_length;
    pthread_mutex_lock(&server->lock);
    server->metrics.open++;
    pthread_mutex_unlock(&server->lock);
    if (!lks_errands_put(generates ? &server->completions : &server->lookups, errand)) {
        lks_server_refuse(server, visit, 503, &lks_server_stopping);
    }
    return errand;
}

static void forget_errand(void *self, void *owner) {
    lks_server *server = self;
    lks_errand *errand = owner;
    server->open_bytes -= errand->body_length;
    pthread_mutex_lock(&server->lock);
    server->metrics.open--;
    pthread_mutex_unlock(&server->lock);
    free(errand->body);
    free(errand);
}

static void *arrive(void *self, lks_visit *visit, const lks_http_request *request) {
    lks_server *server = self;
    const route *to = find_route(request->path);
    lks_refusal refusal;
    int status = screen(server, to, request, &refusal);
    if (status) {
        lks_server_refuse(server, visit, status, &refusal);
        return NULL;
    }
    if (!to->get) {
        return open_errand(server, to->errand, visit, request);
    }
    lks_buffer scratch = {0};
    to->get(server, visit, &scratch);
    lks_buffer_free(&scratch);
    return NULL;
}

static void hang_up(void *server, void *errand) {
    lks_server_abandon(server, errand);
}

lks_http_handlers lks_server_handlers(lks_server *server) {
    return (lks_http_handlers){server, arrive, hang_up, forget_errand};
}
