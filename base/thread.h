/* What POSIX threads leave to the caller. Lock, signal and join with the pthread calls. */
#pragma once

#include <pthread.h>

/* Starts a thread with a large stack, whatever `ulimit -s` says. Like memory, a thread that cannot
 * be had is a fault and ends the process. */
pthread_t lks_thread_start(void *(*run)(void *), void *argument);

/* Prepares a condition that can be waited for with a deadline. */
void lks_condition_init(pthread_cond_t *condition);

/* As pthread_cond_wait, but returns at `deadline` on the clock of lks_now at the latest. */
void lks_condition_wait(pthread_cond_t *condition, pthread_mutex_t *lock, double deadline);
