/* A request that the HTTP thread passes on because it takes time, and a queue for such. */
#pragma once

#include <pthread.h>
#include <sys/queue.h>

#include "launcher/api/call.h"
#include "launcher/http/http.h"

typedef enum {
    LKS_ERRAND_COMPLETE,
    LKS_ERRAND_CHAT,
    LKS_ERRAND_TOKENIZE,
    LKS_ERRAND_DETOKENIZE,
} lks_errand_kind;

/* It belongs to its visit, and so may be gone as soon as that has been finished. */
typedef struct lks_errand {
    lks_errand_kind kind;
    lks_visit *visit;
    char *body; /* until it is parsed */
    size_t body_length;
    double arrived;
    char key[24];   /* its number among the server's */
    bool streaming; /* an event has been sent */
    STAILQ_ENTRY(lks_errand) link;

    /* Under the server's lock. */
    bool abandoned;
    int64_t first_generation;
    size_t generations; /* 0 until they have been submitted */
} lks_errand;

/* Parses the body and frees its text. NULL is a refusal. */
json_t *lks_errand_parse(lks_errand *errand, lks_refusal *refusal);

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    STAILQ_HEAD(, lks_errand) waiting;
    bool closed;
} lks_errands;

void lks_errands_init(lks_errands *errands);
void lks_errands_free(lks_errands *errands);

/* False once the queue has been closed. */
bool lks_errands_put(lks_errands *errands, lks_errand *errand);

/* Waits for the oldest. NULL when the queue is closed and empty. */
lks_errand *lks_errands_take(lks_errands *errands);

void lks_errands_close(lks_errands *errands);
