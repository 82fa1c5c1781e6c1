#include "launcher/http/errand.h"

#include <stdlib.h>

json_t *lks_errand_parse(lks_errand *errand, lks_refusal *refusal) {
    json_error_t cause;
    json_t *body =
        json_loadb(errand->body, errand->body_length, JSON_ALLOW_NUL | JSON_DECODE_ANY, &cause);
    free(errand->body);
    errand->body = NULL;
    if (!body) {
        refusal->code = "invalid_json";
        lks_error_set(&refusal->error, "invalid JSON at byte %d of the body: %s", cause.position,
                      cause.text);
    }
    return body;
}

void lks_errands_init(lks_errands *errands) {
    pthread_mutex_init(&errands->lock, NULL);
    pthread_cond_init(&errands->changed, NULL);
    STAILQ_INIT(&errands->waiting);
    errands->closed = false;
}

void lks_errands_free(lks_errands *errands) {
    pthread_cond_destroy(&errands->changed);
    pthread_mutex_destroy(&errands->lock);
}

bool lks_errands_put(lks_errands *errands, lks_errand *errand) {
    pthread_mutex_lock(&errands->lock);
    bool open = !errands->closed;
    if (open) {
        STAILQ_INSERT_TAIL(&errands->waiting, errand, link);
        pthread_cond_signal(&errands->changed);
    }
    pthread_mutex_unlock(&errands->lock);
    return open;
}

lks_errand *lks_errands_take(lks_errands *errands) {
    pthread_mutex_lock(&errands->lock);
    while (STAILQ_EMPTY(&errands->waiting) && !errands->closed) {
        pthread_cond_wait(&errands->changed, &errands->lock);
    }
    lks_errand *oldest = STAILQ_FIRST(&errands->waiting);
    if (oldest) {
        STAILQ_REMOVE_HEAD(&errands->waiting, link);
    }
    pthread_mutex_unlock(&errands->lock);
    return oldest;
}

void lks_errands_close(lks_errands *errands) {
    pthread_mutex_lock(&errands->lock);
    errands->closed = true;
    pthread_cond_broadcast(&errands->changed);
    pthread_mutex_unlock(&errands->lock);
}
