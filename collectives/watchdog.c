#include "collectives/watchdog.h"

#include <math.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/thread.h"
#include "collectives/heartbeat.h"
#include "collectives/stopped_rank.h"

/* All in seconds. */
static const double ROUND = 0.2;
static const double SHORTEST_TIMEOUT = 1;
/* Limits are staggered by this, so that whoever knows most about a stall speaks first. */
static const double GRACE = 1;
/* Outside steps a short timeout would mistake a slow disk or launcher for a hang. */
static const double LEAST_PATIENCE = 30;

struct lks_watchdog {
    double timeout;
    char *job; /* the launcher's name for it, or NULL */
    clockid_t watched_clock;
    pthread_t thread;
    _Atomic lks_activity activity;
    atomic_bool progressed;

    pthread_mutex_t lock; /* of the rest */
    pthread_cond_t wake;
    bool stopping;
    bool connected;
    int rank, size;
    lks_heartbeat *heartbeat; /* NULL unless connected to others */
    struct timespec run_time; /* of the watched thread, at the last round */
    /* For how long each has been so. */
    lks_wait blocked, without_progress, unheard, unconnected;
};

static bool has_run(lks_watchdog *watchdog) {
    struct timespec before = watchdog->run_time;
    return clock_gettime(watchdog->watched_clock, &watchdog->run_time) != 0 ||
           watchdog->run_time.tv_sec != before.tv_sec ||
           watchdog->run_time.tv_nsec != before.tv_nsec;
}

static double seconds_without(lks_wait *wait, bool happened) {
    if (happened) {
        *wait = lks_wait_start();
    }
    return lks_wait_seconds(wait);
}

static bool check_own_thread(lks_watchdog *watchdog, lks_error *error) {
    /* In this order, a new activity is never judged by the time that the last one took. */
    lks_activity activity = watchdog->activity;
    bool progressed = atomic_exchange(&watchdog->progressed, false);
    double stuck = seconds_without(&watchdog->without_progress, progressed);
    double blocked = seconds_without(&watchdog->blocked, has_run(watchdog) || progressed);
    double timeout = watchdog->timeout;
    if (activity == LKS_AWAITING_FILES) {
        return true;
    }
    double limit = activity == LKS_PREPARING ? fmax(timeout, LEAST_PATIENCE) : timeout;
    if (blocked > limit) {
        return LKS_FAIL(error, "rank %d hangs: it has been blocked for %g seconds", watchdog->rank,
                        limit);
    }
    if (activity == LKS_STEPPING && stuck > timeout + GRACE) {
        return LKS_FAIL(error, "rank %d hangs: its step has made no progress for %g seconds",
                        watchdog->rank, timeout);
    }
    if (activity == LKS_IN_COLLECTIVE && stuck > timeout + 3 * GRACE) {
        return LKS_FAIL(error, "a collective has not ended in %g seconds, though every rank runs",
                        timeout);
    }
    return true;
}

static bool check_heartbeat(lks_watchdog *watchdog, lks_error *error) {
    bool heard = !watchdog->heartbeat || lks_heartbeat_exchange(watchdog->heartbeat);
    return seconds_without(&watchdog->unheard, heard) <= watchdog->timeout ||
           LKS_FAIL(error,
                    "rank %d has been silent for %g seconds: it is stopped, or its node is lost",
                    lks_heartbeat_source(watchdog->heartbeat), watchdog->timeout);
}

static bool check_start_and_end(lks_watchdog *watchdog, lks_error *error) {
    double waited = seconds_without(&watchdog->unconnected, watchdog->connected);
    if (waited <= watchdog->timeout) {
        return true;
    }
    const char *when = watchdog->size ? "ends" : "starts";
    int stopped = watchdog->job ? lks_stopped_rank(watchdog->job) : -1;
    if (stopped >= 0) {
        return LKS_FAIL(error, "rank %d is stopped, and the job has waited %g seconds as MPI %s",
                        stopped, watchdog->timeout, when);
    }
    double limit = fmax(watchdog->timeout, LEAST_PATIENCE) + 3 * GRACE;
    return waited <= limit ||
           LKS_FAIL(error, "some rank has kept the job waiting for %g seconds as MPI %s", limit,
                    when);
}

static void *watch(void *argument) {
    lks_watchdog *watchdog = argument;
    pthread_mutex_lock(&watchdog->lock);
    while (!watchdog->stopping) {
        lks_error error;
        if (!check_start_and_end(watchdog, &error) || !check_heartbeat(watchdog, &error) ||
            (watchdog->connected && !check_own_thread(watchdog, &error))) {
            lks_log("error: %s (--stall-timeout sets the limit)", error.message);
            if (watchdog->heartbeat) {
                MPI_Abort(MPI_COMM_WORLD, 1);
            }
            _exit(1);
        }
        lks_condition_wait(&watchdog->wake, &watchdog->lock, lks_now() + ROUND);
    }
    pthread_mutex_unlock(&watchdog->lock);
    return NULL;
}

lks_watchdog *lks_watchdog_start(double timeout) {
    lks_watchdog *watchdog = LKS_NEW(lks_watchdog, 1);
    watchdog->timeout = fmax(timeout, SHORTEST_TIMEOUT);
    const char *job = getenv("PMIX_NAMESPACE");
    watchdog->job = job ? lks_format("%s", job) : NULL;
    watchdog->unconnected = lks_wait_start();
    pthread_getcpuclockid(pthread_self(), &watchdog->watched_clock);
    pthread_mutex_init(&watchdog->lock, NULL);
    lks_condition_init(&watchdog->wake);
    watchdog->thread = lks_thread_start(watch, watchdog);
    return watchdog;
}

void lks_watchdog_stop(lks_watchdog *watchdog) {
    pthread_mutex_lock(&watchdog->lock);
    watchdog->stopping = true;
    pthread_cond_signal(&watchdog->wake);
    pthread_mutex_unlock(&watchdog->lock);
    pthread_join(watchdog->thread, NULL);
    pthread_cond_destroy(&watchdog->wake);
    pthread_mutex_destroy(&watchdog->lock);
    free(watchdog->job);
    free(watchdog);
}

void lks_watchdog_connect(lks_watchdog *watchdog, MPI_Comm ranks) {
    lks_heartbeat *heartbeat = lks_heartbeat_open(ranks);
    pthread_mutex_lock(&watchdog->lock);
    MPI_Comm_rank(ranks, &watchdog->rank);
    MPI_Comm_size(ranks, &watchdog->size);
    watchdog->heartbeat = heartbeat;
    watchdog->connected = true;
    watchdog->progressed = true;
    watchdog->unheard = watchdog->unconnected = lks_wait_start();
    pthread_mutex_unlock(&watchdog->lock);
}

void lks_watchdog_disconnect(lks_watchdog *watchdog) {
    pthread_mutex_lock(&watchdog->lock);
    lks_heartbeat *heartbeat = watchdog->heartbeat;
    watchdog->heartbeat = NULL;
    watchdog->connected = false;
    pthread_mutex_unlock(&watchdog->lock);
    lks_heartbeat_close(heartbeat);
}

lks_activity lks_watchdog_expect(lks_watchdog *watchdog, lks_activity activity) {
    lks_watchdog_note_progress(watchdog);
    return watchdog ? atomic_exchange(&watchdog->activity, activity) : activity;
}

void lks_watchdog_note_progress(lks_watchdog *watchdog) {
    if (watchdog) {
        atomic_store_explicit(&watchdog->progressed, true, memory_order_relaxed);
    }
}
