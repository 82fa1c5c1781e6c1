/* A team of threads that help the caller with an op's tasks.
 *
 * The caller waits only for tasks that a helper has taken, never for a helper to turn up. OpenMP's
 * barrier waits for every thread, which on a busy machine costs a time slice for each op. */
#include "kernels/cpu/cpu.h"

#include <pthread.h>
#include <stdatomic.h>

#include "base/clock.h"
#include "base/memory.h"

enum {
    CACHE_LINE = 64,
    /* In cycles. Sharing work takes a few thousand, and moves data between cores. */
    MIN_SHARED_COST = 30000,
    /* In cycles. Tasks are taken in runs of about this much, so that taking them costs little. */
    RUN_COST = 10000,
};

/* Longer than the gap between two ops of a step, and far shorter than a time slice. */
#define SPIN_SECONDS 200e-6

typedef struct {
    lks_cpu_worker worker;
    lks_cpu_team *team;
    pthread_t thread;
} member;

struct lks_cpu_team {
    member *members; /* the first is the caller */
    int size;

    /* Only a thread that holds unfinished tasks may read these three. */
    lks_cpu_task *task;
    const void *context;
    int count;
    atomic_int run_length, untaken, unfinished;

    pthread_mutex_t lock;
    pthread_cond_t wake;
    atomic_int sleepers;
    bool stopping;
};

void *lks_cpu_reserve(lks_cpu_scratch *scratch, size_t bytes) {
    if (scratch->bytes < bytes + CACHE_LINE) {
        free(scratch->memory);
        scratch->bytes = bytes + CACHE_LINE;
        scratch->memory = lks_allocate(scratch->bytes, 1);
    }
    return scratch->memory + -(uintptr_t)scratch->memory % CACHE_LINE;
}

/* A thread that stalls before its exchange may take tasks of a later op, which is just as good. */
static void take_tasks(member *self) {
    lks_cpu_team *team = self->team;
    for (int left = team->untaken; left > 0; left = team->untaken) {
        int taken = (int)lks_min(left, team->run_length);
        if (atomic_compare_exchange_weak(&team->untaken, &left, left - taken)) {
            for (int i = 0; i < taken; i++) {
                team->task(&self->worker, team->context, team->count - left + i);
            }
            team->unfinished -= taken;
        }
    }
}

/* Returns false when the team is stopping. */
static bool await_tasks(lks_cpu_team *team) {
    for (double start = lks_now(); lks_now() - start < SPIN_SECONDS;) {
        if (team->untaken > 0) {
            return true;
        }
    }
    pthread_mutex_lock(&team->lock);
    team->sleepers++;
    if (team->untaken == 0 && !team->stopping) {
        pthread_cond_wait(&team->wake, &team->lock);
    }
    team->sleepers--;
    bool stopping = team->stopping;
    pthread_mutex_unlock(&team->lock);
    return !stopping;
}

static void *help(void *argument) {
    member *self = argument;
    while (await_tasks(self->team)) {
        take_tasks(self);
    }
    return NULL;
}

static void wake_helpers(lks_cpu_team *team, bool to_stop) {
    pthread_mutex_lock(&team->lock);
    team->stopping = to_stop;
    pthread_mutex_unlock(&team->lock);
    pthread_cond_broadcast(&team->wake);
}

lks_cpu_team *lks_cpu_team_start(int threads, const lks_simd *simd) {
    lks_cpu_team *team = LKS_NEW(lks_cpu_team, 1);
    team->members = LKS_NEW(member, threads);
    pthread_mutex_init(&team->lock, NULL);
    pthread_cond_init(&team->wake, NULL);
    for (; team->size < threads; team->size++) {
        member *next = &team->members[team->size];
        *next = (member){.worker = {.simd = simd}, .team = team};
        if (team->size > 0 && pthread_create(&next->thread, NULL, help, next) != 0) {
            break;
        }
    }
    return team;
}

void lks_cpu_team_stop(lks_cpu_team *team) {
    wake_helpers(team, true);
    for (int i = 0; i < team->size; i++) {
        if (i > 0) {
            pthread_join(team->members[i].thread, NULL);
        }
        free(team->members[i].worker.scratch.memory);
    }
    pthread_cond_destroy(&team->wake);
    pthread_mutex_destroy(&team->lock);
    free(team->members);
    free(team);
}

void lks_cpu_run(lks_device *device, lks_cpu_task *task, const void *context, int count,
                 int64_t cost) {
    lks_cpu_team *team = ((lks_cpu *)device)->team;
    if (team->size == 1 || count == 1 || count * cost < MIN_SHARED_COST) {
        for (int index = 0; index < count; index++) {
            task(&team->members[0].worker, context, index);
        }
        return;
    }
    team->task = task;
    team->context = context;
    team->count = count;
    team->run_length = (int)lks_divide_up(RUN_COST, cost);
    team->unfinished = count;
    team->untaken = count;
    if (team->sleepers > 0) {
        wake_helpers(team, false);
    }
    take_tasks(&team->members[0]);
    for (double start = lks_now(); team->unfinished > 0;) {
        double waited = lks_now() - start;
        if (waited > SPIN_SECONDS) {
            lks_back_off(waited);
        }
    }
}
