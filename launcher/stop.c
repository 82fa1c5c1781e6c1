#include "launcher/stop.h"

#include <math.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/array.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/thread.h"
#include "launcher/commands.h"

enum {
    ASKED_TO_DRAIN = 1 << 0,
    ASKED_TO_STOP = 1 << 1,
};

/* mpirun kills its ranks a second after it has sent them SIGTERM. */
static const double stop_grace = 0.9;
/* For the last step, the manifest and leaving MPI, after a drain. */
static const double drain_grace = 2;

/* All that a signal touches. */
static struct {
    sigset_t awaited;
    atomic_int own, *_Atomic node;
    timer_t timer;
    double drain_timeout;
    const char *last_words;
    atomic_bool speaks, unshared;
    sem_t news; /* for the relay */
} signals;

/* Sets the timer, unless it is due sooner. */
static void exit_within(double seconds) {
    struct itimerspec timer = {0};
    timer_gettime(signals.timer, &timer);
    double left = (double)timer.it_value.tv_sec + 1e-9 * (double)timer.it_value.tv_nsec;
    if (left == 0 || seconds < left) {
        timer.it_value.tv_sec = (time_t)seconds;
        timer.it_value.tv_nsec = (long)(1e9 * (seconds - (double)timer.it_value.tv_sec));
        timer_settime(signals.timer, 0, &timer, NULL);
    }
}

static void on_timer(void) {
    const char *words = signals.last_words;
    ssize_t written = signals.speaks ? write(STDERR_FILENO, words, strlen(words)) : 0;
    (void)written;
    _exit(LKS_EXIT_STOPPED);
}

static void on_request(int number) {
    int asked = number == SIGUSR1 ? ASKED_TO_DRAIN : ASKED_TO_STOP;
    signals.own |= asked;
    *signals.node |= asked;
    sem_post(&signals.news);
    exit_within(number == SIGUSR1 ? signals.drain_timeout + drain_grace : stop_grace);
}

/* The signals are blocked and waited for. A handler would not last: on a machine with a GPU, the
 * libraries that are loaded later may install their own. */
static void *await_signals(void *argument) {
    for (int number = 0; sigwait(&signals.awaited, &number) == 0;) {
        number == SIGALRM ? on_timer() : on_request(number);
    }
    return argument;
}

lks_stop lks_stop_listen(double time_limit, double drain_timeout, const char *last_words) {
    sem_init(&signals.news, 0, 0);
    signals.last_words = last_words;
    signals.node = &signals.own;
    signals.drain_timeout = drain_timeout;
    timer_create(CLOCK_MONOTONIC, NULL, &signals.timer);
    const int numbers[] = {SIGALRM, SIGUSR1, SIGTERM, SIGINT};
    sigemptyset(&signals.awaited);
    for (size_t i = 0; i < LKS_LENGTH(numbers); i++) {
        sigaddset(&signals.awaited, numbers[i]);
    }
    pthread_sigmask(SIG_BLOCK, &signals.awaited, NULL);
    pthread_detach(lks_thread_start(await_signals, NULL));
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    return (lks_stop){
        .started = lks_now(), .time_limit = time_limit, .drain_timeout = drain_timeout};
}

/* A thread of its own tells rank 0, since the rank may be deep in a step, and a send may wait. */
static void *relay_signals(void *argument) {
    lks_stop *stop = argument;
    for (int told = 0; !signals.unshared; sem_wait(&signals.news)) {
        int asked = signals.own;
        if (asked != told) {
            MPI_Send(&asked, 1, MPI_INT, 0, 0, stop->ranks);
            stop->sent++;
            told = asked;
        }
    }
    return NULL;
}

static void start_relay(lks_stop *stop, const lks_world *world) {
    int threading = 0;
    MPI_Query_thread(&threading);
    MPI_Comm_dup(world->all, &stop->ranks);
    bool beside_rank_0 = lks_ranks_least(world->node, world->rank) == 0;
    stop->relays = !beside_rank_0 && threading == MPI_THREAD_MULTIPLE;
    if (stop->relays) {
        stop->relay = lks_thread_start(relay_signals, stop);
    }
}

static void receive_relayed(lks_stop *stop) {
    int asked = 0;
    MPI_Recv(&asked, 1, MPI_INT, MPI_ANY_SOURCE, 0, stop->ranks, MPI_STATUS_IGNORE);
    *signals.node |= asked;
    stop->received++;
}

/* MPI must not end with a message on its way. */
static void end_relay(lks_stop *stop) {
    if (stop->relays) {
        signals.unshared = true;
        sem_post(&signals.news);
        pthread_join(stop->relay, NULL);
    }
    int sent = 0; /* by all, on rank 0 */
    MPI_Reduce(&stop->sent, &sent, 1, MPI_INT, MPI_SUM, 0, stop->ranks);
    while (stop->received < sent) {
        receive_relayed(stop);
    }
    MPI_Comm_free(&stop->ranks);
}

void lks_stop_share(lks_stop *stop, const lks_world *world) {
    atomic_int *flag = NULL;
    MPI_Aint bytes = world->node_rank == 0 ? sizeof *flag : 0;
    int unit = 1;
    MPI_Win_allocate_shared(bytes, unit, MPI_INFO_NULL, world->node, &flag, &stop->window);
    MPI_Win_shared_query(stop->window, 0, &bytes, &unit, &flag);
    if (world->node_rank == 0) {
        *flag = 0;
    }
    MPI_Barrier(world->node);
    signals.node = flag;
    *flag |= signals.own;
    stop->ranks = MPI_COMM_NULL;
    if (world->nodes > 1) {
        start_relay(stop, world);
    }

    signals.speaks = world->rank == 0;
    if (world->rank == 0 && stop->time_limit > 0) {
        exit_within(fmax(0, stop->started + stop->time_limit - lks_now()) + drain_grace);
    }
}

void lks_stop_unshare(lks_stop *stop) {
    signals.speaks = false;
    if (stop->ranks != MPI_COMM_NULL) {
        end_relay(stop);
    }
    signals.node = &signals.own;
    MPI_Win_free(&stop->window);
}

static void start_drain(lks_stop *stop, const char *reason, double ends) {
    if (!stop->drain_ends) {
        lks_log("stopping for %s; running requests have %.3g s to finish", reason,
                fmax(0, ends - lks_now()));
    }
    if (!stop->drain_ends || ends < stop->drain_ends) {
        stop->reason = reason;
        stop->drain_ends = ends;
    }
}

lks_pipeline_order lks_stop_order(lks_stop *stop) {
    int relayed = 0;
    if (stop->ranks != MPI_COMM_NULL) {
        MPI_Iprobe(MPI_ANY_SOURCE, 0, stop->ranks, &relayed, MPI_STATUS_IGNORE);
    }
    if (relayed) {
        receive_relayed(stop);
    }
    int asked = *signals.node;
    if (asked & ASKED_TO_STOP) {
        stop->reason = "a signal";
        return LKS_PIPELINE_STOP;
    }
    double now = lks_now();
    if (asked & ASKED_TO_DRAIN) {
        start_drain(stop, "SIGUSR1", now + stop->drain_timeout);
    }
    /* The drain ends at the limit, and leaves most of a short limit for work. */
    double limit = stop->started + stop->time_limit;
    if (stop->time_limit > 0 && now >= limit - fmin(stop->drain_timeout, stop->time_limit / 4)) {
        start_drain(stop, "the time limit", limit);
    }
    if (!stop->drain_ends) {
        return LKS_PIPELINE_GO_ON;
    }
    return now < stop->drain_ends ? LKS_PIPELINE_DRAIN : LKS_PIPELINE_STOP;
}

void lks_stop_lift_limit(void) {
    if (!(signals.own & ASKED_TO_STOP)) {
        timer_settime(signals.timer, 0, &(struct itimerspec){0}, NULL);
    }
}
