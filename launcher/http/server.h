/* The service behind `lockstep serve`, and what its files share.
 *
 *   HTTP thread (routes.c)      pipeline's threads (completions.c)
 *   check the key and limits -> parse, tokenize -> step -> chunks and replies -> HTTP thread
 *                            -> a thread for /tokenize and /detokenize        -> HTTP thread */
#pragma once

#include "launcher/http/errand.h"
#include "launcher/http/listener.h"
#include "launcher/http/metrics.h"
#include "launcher/service.h"

extern const lks_service lks_http_service;

typedef struct {
    lks_service_setup setup;
    lks_api *api;
    const char *api_key; /* NULL if none is needed */
    lks_listener listener;
    lks_engine *engine;
    lks_errands completions, lookups;
    size_t open_bytes; /* the HTTP thread's, as is the next */
    int64_t errands;
    double trim_at; /* the step loop's: when to give memory back, or 0 */

    pthread_mutex_t lock; /* for all that follows */
    lks_metrics metrics;
    LKS_ARRAY(int64_t) unwanted; /* generations whose clients have gone */
    bool stopping;
} lks_server;

/* routes.c */

lks_http_handlers lks_server_handlers(lks_server *server);

/* The thread that answers the `lookups` of a server, until they are closed. */
void *lks_server_look_up(void *argument);

/* On any thread. They finish the visit. */
void lks_server_answer(lks_server *server, lks_visit *visit, int status, const char *json,
                       size_t length);
void lks_server_refuse(lks_server *server, lks_visit *visit, int status,
                       const lks_refusal *refusal);

extern const lks_refusal lks_server_stopping;

/* completions.c */

/* Answers `completions` until a stop has drained or ended them. */
lks_pipeline_outcome lks_server_complete(lks_server *server, lks_error *error);

/* On any thread: has the errand's generations cancelled before the next step. */
void lks_server_abandon(lks_server *server, lks_errand *errand);
