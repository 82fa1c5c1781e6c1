/* Time, in seconds. */
#pragma once

/* A monotonic clock with an arbitrary origin. */
double lks_now(void);

void lks_sleep(double seconds);

/* Waits a little between two polls of something that has been awaited for `waited` seconds: it
 * yields the core at first and then sleeps, for a small share of the wait so far. */
void lks_back_off(double waited);

/* How long something has been polled for. A gap between polls counts as a second at most: the time
 * that this process spent suspended or at other work is not the fault of what it waits for. */
typedef struct {
    double last_poll, seconds;
} lks_wait;

lks_wait lks_wait_start(void);
double lks_wait_seconds(lks_wait *wait);
