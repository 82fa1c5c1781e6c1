#include "tests/kernels/ops/sample_reference.h"

#include "base/memory.h"
#include "kernels/random.h"

#define ROUNDING 0x1p-22  /* relative, for a few FP32 operations */
#define SUM_ROUNDING 1e-5 /* relative, for a sum of a vocabulary's exponentials */

static int descending(const void *left, const void *right) {
    float a = *(const float *)left;
    float b = *(const float *)right;
    return (a < b) - (a > b);
}

/* The lowest of the sorted logits, from `floor` up, whose likelier ones weigh under p of them. */
static double top_p_floor(const float *sorted, int count, double floor, double temperature,
                          double p) {
    double total = 0;
    for (int i = 0; i < count && sorted[i] >= floor; i++) {
        total += exp(((double)sorted[i] - sorted[0]) / temperature);
    }
    int last = 0;
    for (double mass = 1; mass < p * total && last + 1 < count && sorted[last + 1] >= floor;) {
        mass += exp(((double)sorted[++last] - sorted[0]) / temperature);
    }
    return sorted[last];
}

/* Division by the temperature can make a tie of two neighbouring floats. */
static double with_near_ties(double floor) {
    return floor - ROUNDING * fabs(floor);
}

survivors find_survivors(const float *logits, int count, const lks_sampling *sampling) {
    double temperature = sampling->temperature;
    survivors kept = {-INFINITY, -INFINITY, -INFINITY};
    for (int token = 0; token < count; token++) {
        kept.peak = logits[token] > kept.peak ? logits[token] : kept.peak;
    }
    if (sampling->min_p > 0) {
        double floor = kept.peak + temperature * log((double)sampling->min_p);
        double slack = ROUNDING * (fabs(kept.peak) + fabs(floor) + temperature);
        kept.sure = fmin(floor + slack, kept.peak);
        kept.possible = floor - slack;
    }
    if (sampling->top_k == 0 && sampling->top_p == 1) {
        return kept;
    }
    float *sorted = lks_duplicate(logits, sizeof *logits * count);
    qsort(sorted, count, sizeof *sorted, descending);
    if (sampling->top_k > 0 && sampling->top_k <= count) {
        kept.sure = fmax(kept.sure, sorted[sampling->top_k - 1]);
        kept.possible = fmax(kept.possible, with_near_ties(sorted[sampling->top_k - 1]));
    }
    if (sampling->top_p < 1) {
        double p = sampling->top_p;
        kept.sure = top_p_floor(sorted, count, kept.sure, temperature, p * (1 - SUM_ROUNDING));
        kept.possible = with_near_ties(
            top_p_floor(sorted, count, kept.possible, temperature, p * (1 + SUM_ROUNDING)));
    }
    free(sorted);
    return kept;
}

static double score_of(const reference_draw *draw, const float *logits, const lks_sample_row *row,
                       int token) {
    double uniform = lks_noise_uniform(row->noise_key, token);
    return (logits[token] - draw->kept.peak) / row->sampling.temperature - log(-log1p(-uniform));
}

reference_draw draw_by_reference(const float *logits, int count, const lks_sample_row *row) {
    reference_draw draw = {.score = -INFINITY};
    for (int token = 1; token < count; token++) {
        draw.winner = logits[token] > logits[draw.winner] ? token : draw.winner;
    }
    if (!isfinite(logits[draw.winner])) {
        draw.winner = LKS_NO_TOKEN;
    }
    if (draw.winner == LKS_NO_TOKEN || row->sampling.temperature == 0) {
        return draw;
    }
    draw.kept = find_survivors(logits, count, &row->sampling);
    for (int token = 0; token < count; token++) {
        if (logits[token] >= draw.kept.sure) {
            double score = score_of(&draw, logits, row, token);
            draw.winner = score > draw.score ? token : draw.winner;
            draw.score = fmax(score, draw.score);
        }
    }
    return draw;
}

bool may_be_drawn(const reference_draw *draw, const float *logits, int count,
                  const lks_sample_row *row, int token) {
    if (draw->winner == LKS_NO_TOKEN || row->sampling.temperature == 0) {
        return token == draw->winner;
    }
    if (token < 0 || token >= count || logits[token] < draw->kept.possible) {
        return false;
    }
    double largest_term = fabs(draw->kept.peak) / row->sampling.temperature + LKS_GUMBEL_MAX;
    return score_of(draw, logits, row, token) >= draw->score - 2 * ROUNDING * largest_term;
}
