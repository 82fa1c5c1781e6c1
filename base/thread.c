#include "base/thread.h"

#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/log.h"

/* Clusters often set an unlimited stack, under which a thread gets only 2 MiB. */
enum {
    STACK_BYTES = 16 << 20
};

pthread_t lks_thread_start(void *(*run)(void *), void *argument) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_t thread;
    int failure = pthread_create(&thread, &attributes, run, argument);
    pthread_attr_destroy(&attributes);
    if (failure) {
        lks_log("error: cannot start a thread: %s", strerror(failure));
        _exit(1);
    }
    return thread;
}

void lks_condition_init(pthread_cond_t *condition) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

void lks_condition_wait(pthread_cond_t *condition, pthread_mutex_t *lock, double deadline) {
    struct timespec until = {.tv_sec = (time_t)deadline};
    until.tv_nsec = (long)((deadline - (double)until.tv_sec) * 1e9);
    pthread_cond_timedwait(condition, lock, &until);
}
