/* Nothing is sorted. Every filter keeps the logits from some floor up, and floors are found by
 * vector passes that count or weigh what lies above a value. NaN fails every comparison that keeps
 * a token, so it acts as -INFINITY without being replaced. */
#include "kernels/cpu/cpu.h"

#include <float.h>

enum {
    DRAW_BLOCK = 128
};

typedef struct {
    const lks_simd *simd;
    const float *logits;
    int count;
    float peak; /* the largest logit */
    float temperature;
} distribution;

/* The summed weight of the logits above `threshold`, where the peak weighs 1. */
static double mass_above(const distribution *row, float threshold) {
    return row->simd->mass_above(row->logits, row->count, threshold, row->peak, row->temperature);
}

/* Integers that are ordered as the floats are, with neighbouring floats 1 apart. */
static int64_t order_of(float value) {
    int64_t magnitude = lks_float_bits(fabsf(value));
    return value < 0 ? -magnitude : magnitude;
}

static float float_of(int64_t order) {
    return order < 0 ? -lks_float_from_bits(-order) : lks_float_from_bits(order);
}

/* Raises `floor` until each logit from it up has fewer than k above it. */
static float top_k_floor(const distribution *row, float floor, int k) {
    int64_t low = order_of(floor);
    int64_t high = order_of(row->peak);
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        int above = row->simd->count_above(row->logits, row->count, float_of(middle));
        if (above == k) {
            return float_of(middle + 1);
        }
        if (above < k) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    return float_of(low);
}

/* The winner among the logits from `floor` up. Starting from the likeliest token leaves most of the
 * others unable to win. The peak of a block shows that for all of it, or else says how small a
 * uniform number has to be before its logarithms are worth taking. */
static int draw(const distribution *row, float floor, uint64_t key, int likeliest) {
    int winner = likeliest;
    float best = lks_gumbel(lks_noise_uniform(key, likeliest));
    for (int first = 0; first < row->count; first += DRAW_BLOCK) {
        int end = (int)lks_min(first + DRAW_BLOCK, row->count);
        float block_peak = row->simd->largest(row->logits + first, end - first);
        float least_noise = best - (block_peak - row->peak) / row->temperature;
        if (block_peak < floor || least_noise > LKS_GUMBEL_MAX) {
            continue;
        }
        float largest_uniform = 1.001f * expf(-least_noise); /* with room for rounding */
        for (int token = first; token < end; token++) {
            float uniform = lks_noise_uniform(key, token);
            if (uniform <= largest_uniform && row->logits[token] >= floor) {
                float score =
                    (row->logits[token] - row->peak) / row->temperature + lks_gumbel(uniform);
                if (score > best || (score == best && token < winner)) {
                    best = score;
                    winner = token;
                }
            }
        }
    }
    return winner;
}

static int draw_filtered(const distribution *row, const lks_sample_row *request, int likeliest) {
    const lks_sampling *sampling = &request->sampling;
    float floor = -FLT_MAX;
    if (sampling->min_p > 0) {
        floor = fmaxf(floor, row->peak + row->temperature * logf(sampling->min_p));
    }
    if (sampling->top_k > 0 && sampling->top_k < row->count) {
        floor = top_k_floor(row, floor, sampling->top_k);
    }
    int token = draw(row, floor, request->noise_key, likeliest);
    if (sampling->top_p >= 1) {
        return token;
    }
    /* The edge of top_p is never needed: a winner inside it is also the winner among those inside,
     * and a winner outside it rules out itself and everything less likely. */
    double budget = sampling->top_p * mass_above(row, nextafterf(floor, -INFINITY));
    while (row->logits[token] < row->peak && mass_above(row, row->logits[token]) >= budget) {
        token = draw(row, nextafterf(row->logits[token], INFINITY), request->noise_key, likeliest);
    }
    return token;
}

static void apply_mask(float *logits, int count, const uint32_t *mask) {
    for (int first = 0; first < count; first += 32) {
        for (int token = first; token < lks_min(first + 32, count) && ~mask[first / 32]; token++) {
            logits[token] = lks_mask_allows(mask, token) ? logits[token] : -INFINITY;
        }
    }
}

/* The logits after edits, penalties and the mask. The raw ones are left as they are. */
static const float *adjust(lks_cpu_worker *worker, const lks_sample_args *args, int row,
                           const float *raw) {
    const lks_sample_row *request = &args->rows[row];
    bool penalised = lks_sampling_has_penalties(&request->sampling);
    if (!penalised && request->edits == 0 && !request->masked) {
        return raw;
    }
    size_t bytes = sizeof(float) * args->vocabulary;
    float *logits = memcpy(lks_cpu_reserve(&worker->scratch, bytes), raw, bytes);
    for (int i = request->first_edit; i < request->first_edit + request->edits; i++) {
        logits[args->edits[i].token] += args->edits[i].bias;
    }
    if (penalised) {
        const uint16_t *history = args->histories + (size_t)request->slot * args->stride;
        for (int token = 0; token < args->vocabulary; token++) {
            logits[token] = lks_penalise(&request->sampling, logits[token], history[token]);
        }
    }
    if (request->masked) {
        apply_mask(logits, args->vocabulary, lks_mask_of_row(args, row));
    }
    return logits;
}

static int choose_token(const lks_simd *simd, const float *logits, int count,
                        const lks_sample_row *request) {
    distribution row = {.simd = simd,
                        .logits = logits,
                        .count = count,
                        .peak = simd->largest(logits, count),
                        .temperature = request->sampling.temperature};
    if (!isfinite(row.peak)) {
        return LKS_NO_TOKEN;
    }
    int likeliest = 0;
    while (logits[likeliest] != row.peak) {
        likeliest++;
    }
    return row.temperature == 0 ? likeliest : draw_filtered(&row, request, likeliest);
}

/* Leaves the logits of the `wanted` likeliest tokens in top_logprobs. */
static void list_likeliest(const float *logits, int count, int wanted, lks_sample *sample) {
    for (int i = 0; i < LKS_MAX_TOP_LOGPROBS; i++) {
        sample->top_tokens[i] = LKS_NO_TOKEN;
        sample->top_logprobs[i] = -INFINITY;
    }
    for (int token = 0; wanted > 0 && token < count; token++) {
        if (logits[token] > sample->top_logprobs[wanted - 1]) {
            int place = wanted - 1;
            for (; place > 0 && logits[token] > sample->top_logprobs[place - 1]; place--) {
                sample->top_tokens[place] = sample->top_tokens[place - 1];
                sample->top_logprobs[place] = sample->top_logprobs[place - 1];
            }
            sample->top_tokens[place] = token;
            sample->top_logprobs[place] = logits[token];
        }
    }
}

static void score(const lks_simd *simd, const float *logits, int count, int alternatives,
                  lks_sample *sample) {
    float peak = simd->largest(logits, count);
    float log_total = (float)log(simd->mass_above(logits, count, -INFINITY, peak, 1));
    float logit = sample->token == LKS_NO_TOKEN ? NAN : logits[sample->token];
    logit = isnan(logit) ? -INFINITY : logit;
    sample->logprob = logit - peak - log_total;
    sample->rank = 1 + simd->count_above(logits, count, logit);
    list_likeliest(logits, count, alternatives, sample);
    for (int i = 0; i < alternatives; i++) {
        sample->top_logprobs[i] = sample->top_logprobs[i] - peak - log_total;
    }
}

static void sample_row(lks_cpu_worker *worker, const void *context, int index) {
    const lks_sample_args *args = context;
    const lks_sample_row *request = &args->rows[index];
    const float *raw = args->logits + (size_t)index * args->stride;
    lks_sample *sample = &args->samples[index];
    sample->token = request->forced_token;
    if (request->forced_token == LKS_NO_TOKEN) {
        const float *logits = adjust(worker, args, index, raw);
        sample->token = choose_token(worker->simd, logits, args->vocabulary, request);
    }
    if (request->logprobs >= 0) {
        score(worker->simd, raw, args->vocabulary, request->logprobs, sample);
    }
}

void lks_cpu_sample(lks_device *device, const lks_sample_args *args) {
    lks_cpu_run(device, sample_row, args, args->count, 3 * (int64_t)args->vocabulary);
}

void lks_cpu_remember(lks_device *device, const lks_remember_args *args) {
    (void)device;
    for (int i = 0; i < args->count; i++) {
        const lks_sample_row *row = &args->rows[i];
        int token = args->samples[i].token;
        if (row->forced_token != LKS_NO_TOKEN) {
            continue;
        }
        args->last_tokens[row->slot] = token;
        if (token != LKS_NO_TOKEN && lks_sampling_has_penalties(&row->sampling)) {
            uint16_t *history = &args->histories[(size_t)row->slot * args->stride + token];
            *history += (*history & LKS_HISTORY_COUNT) < LKS_HISTORY_COUNT;
        }
    }
}
