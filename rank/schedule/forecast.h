/* Predicts whether the running sequences, and one more, will outgrow the cache.
 *
 * Reserving max_tokens for everyone would starve a job with a huge limit and short answers, and
 * reserving nothing makes a saturated job preempt without end. So each sequence is given a likely
 * length, drawn from those of recent answers, and the forecast follows the pages that the batch
 * will take and give back, in each group, until all have ended. */
#pragma once

#include "rank/schedule/pools.h"

typedef struct lks_forecast lks_forecast;

/* The pools must outlive it. */
lks_forecast *lks_forecast_create(const lks_pools *pools);
void lks_forecast_destroy(lks_forecast *forecast);

/* What it learns from: a sequence that has ended, and a cache that ran out. */
void lks_forecast_note_finish(lks_forecast *forecast, const lks_sequence *sequence,
                              lks_finish finish);
void lks_forecast_note_preemption(lks_forecast *forecast);

/* Starts again from these sequences, in time linear in their number. */
void lks_forecast_reset(lks_forecast *forecast, const lks_queue *running);

/* Adds a sequence that has been seated. */
void lks_forecast_add(lks_forecast *forecast, const lks_sequence *sequence);

/* Whether a waiting sequence, which has its shared pages, and `forks` forks of it can be seated. */
bool lks_forecast_fits(lks_forecast *forecast, const lks_sequence *sequence, int forks);
