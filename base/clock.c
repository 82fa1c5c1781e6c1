#include "base/clock.h"

#include <math.h>
#include <sched.h>
#include <time.h>

double lks_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

void lks_sleep(double seconds) {
    double whole = floor(seconds);
    struct timespec span = {.tv_sec = (time_t)whole, .tv_nsec = (long)(1e9 * (seconds - whole))};
    nanosleep(&span, NULL);
}

void lks_back_off(double waited) {
    if (waited < 500e-6) {
        sched_yield();
    } else {
        lks_sleep(fmin(waited / 64, 10e-3));
    }
}

lks_wait lks_wait_start(void) {
    return (lks_wait){.last_poll = lks_now()};
}

double lks_wait_seconds(lks_wait *wait) {
    double now = lks_now();
    wait->seconds += fmin(now - wait->last_poll, 1);
    wait->last_poll = now;
    return wait->seconds;
}
