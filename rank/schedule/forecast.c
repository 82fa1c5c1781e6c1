#include "rank/schedule/forecast.h"

#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "kernels/random.h"

enum {
    REMEMBERED_LENGTHS = 256,
    /* An answer longer than any remembered is expected to double, and to take this many more. */
    UNKNOWN_LENGTH = 128,
    /* Answers may end sooner than forecast, so until the cache has once run out it is overbooked by
     * this much. Losing that bet costs about one full step of recomputing. */
    OVERBOOKED_PAGES = 8192 / LKS_PAGE_TOKENS,
};

/* Period k holds the sequences that end within k * k steps and in no earlier period, so the near
 * future is seen sharply and the far future cheaply. */
typedef struct {
    int64_t sequences;
    int64_t growth[LKS_MAX_CACHE_GROUPS]; /* pages that they will yet take */
    int64_t owned[LKS_MAX_CACHE_GROUPS];  /* pages that they have now, and will give back */
} period;

struct lks_forecast {
    const lks_pools *pools;
    int lengths[REMEMBERED_LENGTHS]; /* ascending */
    int length_count;
    uint64_t finishes;
    bool cancels; /* whether the submitter has been seen to end answers itself */
    int overbooked_pages;

    period *periods;
    int period_count; /* those that may not be empty */
    period all;       /* their sum */
};

static int period_of(int steps) {
    return (int)ceil(sqrt(steps));
}

lks_forecast *lks_forecast_create(const lks_pools *pools) {
    lks_forecast *forecast = LKS_NEW(lks_forecast, 1);
    forecast->pools = pools;
    forecast->periods = LKS_NEW(period, period_of(pools->capacity->max_model_len) + 1);
    forecast->overbooked_pages = OVERBOOKED_PAGES;
    return forecast;
}

void lks_forecast_destroy(lks_forecast *forecast) {
    free(forecast->periods);
    free(forecast);
}

static int count_lengths_below(const lks_forecast *forecast, int length) {
    int low = 0;
    int high = forecast->length_count;
    while (low < high) {
        int middle = (low + high) / 2;
        if (forecast->lengths[middle] < length) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

void lks_forecast_note_finish(lks_forecast *forecast, const lks_sequence *sequence,
                              lks_finish finish) {
    int length = (int)sequence->output.count;
    if (length == 0) {
        return;
    }
    forecast->cancels |= finish == LKS_FINISH_CANCELLED;
    int *lengths = forecast->lengths;
    if (forecast->length_count == REMEMBERED_LENGTHS) {
        int dropped = (int)(lks_random_mix(forecast->finishes++) % REMEMBERED_LENGTHS);
        forecast->length_count--;
        memmove(lengths + dropped, lengths + dropped + 1,
                (forecast->length_count - dropped) * sizeof *lengths);
    }
    int place = count_lengths_below(forecast, length);
    memmove(lengths + place + 1, lengths + place,
            (forecast->length_count - place) * sizeof *lengths);
    lengths[place] = length;
    forecast->length_count++;
}

void lks_forecast_note_preemption(lks_forecast *forecast) {
    forecast->overbooked_pages = 0;
}

/* Each sequence keeps its own quantile of the remembered answers that got as far as it has, so that
 * the batch as a whole has their spread. */
static int likely_output(const lks_forecast *forecast, const lks_sequence *sequence) {
    const lks_generation *generation = &sequence->request->generation;
    if (generation->stop_token_count == 0 && !forecast->cancels) {
        return generation->max_tokens;
    }
    int reached = (int)lks_max(lks_sequence_drawn(sequence), generation->min_tokens);
    int shorter = count_lengths_below(forecast, reached);
    uint64_t candidates = (uint64_t)(forecast->length_count - shorter);
    uint64_t quantile = lks_random((uint64_t)generation->id, (uint64_t)sequence->choice) >> 32;
    int64_t likely = candidates > 0 ? forecast->lengths[shorter + (quantile * candidates >> 32)]
                                    : 2 * (int64_t)reached + UNKNOWN_LENGTH;
    return (int)lks_min(likely, generation->max_tokens);
}

/* Adds `copies` sequences like this one, or takes them away again if that is negative. */
static void book(lks_forecast *forecast, const lks_sequence *sequence, int shared_pages,
                 int64_t copies) {
    const lks_capacity *capacity = forecast->pools->capacity;
    int steps = (int)lks_max(0, likely_output(forecast, sequence) - lks_sequence_drawn(sequence));
    int final_pages = lks_pages_for(lks_sequence_length(sequence) + steps - 1);
    int index = period_of(steps);
    period *last = &forecast->periods[index];
    for (int group = 0; group < capacity->group_count; group++) {
        const lks_holding *holding = &sequence->holdings[group];
        int end = sequence->slot == LKS_NO_SLOT
                      ? lks_pools_pages_to_seat(forecast->pools, sequence, group)
                      : (int)holding->pages.count;
        int64_t owned = lks_max(0, end - lks_max(holding->first, shared_pages));
        int64_t most =
            lks_min(final_pages - shared_pages, lks_most_pages_seen(capacity->groups[group]));
        int64_t growth = copies * lks_max(0, most - owned);
        last->owned[group] += copies * owned;
        last->growth[group] += growth;
        forecast->all.growth[group] += growth;
    }
    last->sequences += copies;
    forecast->all.sequences += copies;
    forecast->period_count = (int)lks_max(forecast->period_count, index + 1);
}

void lks_forecast_add(lks_forecast *forecast, const lks_sequence *sequence) {
    book(forecast, sequence, sequence->shared_pages, 1);
}

void lks_forecast_reset(lks_forecast *forecast, const lks_queue *running) {
    memset(forecast->periods, 0, forecast->period_count * sizeof(period));
    forecast->period_count = 0;
    forecast->all = (period){0};
    for (lks_sequence *each = lks_queue_first(running); each; each = lks_queue_next(each)) {
        lks_forecast_add(forecast, each);
    }
}

/* The most pages of a group that will be in use beyond those in use now. A sequence takes a page
 * for each page of steps, until it ends or its window is full. */
static int64_t peak_growth(const lks_forecast *forecast, int group) {
    int64_t peak = 0;
    int64_t survivors = forecast->all.sequences;
    int64_t their_growth = forecast->all.growth[group];
    int64_t returned = 0;
    for (int k = 0; k < forecast->period_count; k++) {
        const period *ending = &forecast->periods[k];
        survivors -= ending->sequences;
        their_growth -= ending->growth[group];
        int64_t grown =
            lks_min(their_growth, survivors * lks_divide_up((int64_t)k * k, LKS_PAGE_TOKENS));
        peak = lks_max(peak, grown + ending->growth[group] - returned);
        returned += ending->owned[group];
    }
    return peak;
}

bool lks_forecast_fits(lks_forecast *forecast, const lks_sequence *sequence, int forks) {
    const lks_pools *pools = forecast->pools;
    int full_pages = lks_sequence_length(sequence) / LKS_PAGE_TOKENS;
    book(forecast, sequence, sequence->shared_pages, 1);
    book(forecast, sequence, full_pages, forks);
    bool fits = true;
    for (int group = 0; fits && group < pools->capacity->group_count; group++) {
        int missing = lks_pools_pages_to_seat(pools, sequence, group) -
                      (int)sequence->holdings[group].pages.count;
        int spare = pools->groups[group].unused - missing - forks;
        fits = spare >= 0 && peak_growth(forecast, group) <= spare + forecast->overbooked_pages;
    }
    book(forecast, sequence, sequence->shared_pages, -1);
    book(forecast, sequence, full_pages, -forks);
    return fits;
}
