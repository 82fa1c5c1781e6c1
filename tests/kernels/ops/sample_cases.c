#include "tests/kernels/ops/harness.h"

#include <stdlib.h>

#include "tests/kernels/ops/sample_reference.h"

typedef enum {
    SMOOTH,    /* a bell, with a few tokens far above it */
    TIED,      /* few distinct values, and both zeros */
    FLAT,      /* all nearly equal, so that filters keep very many */
    EDGES,     /* the luckiest token is the last that the filters keep, or the first they drop */
    ADJUSTED,  /* edits and penalties */
    FORCED,    /* every other row scores a given token */
    FORBIDDEN, /* most or all logits are -INFINITY, or are made so by edits */
    DAMAGED,   /* NaN and +INFINITY */
    MASKED,    /* two rows in three have a mask, which allows most tokens, a few, or none */
    LOGIT_KINDS,
} logit_kind;

static const char *const kind_names[] = {"smooth", "tied",      "flat",    "edges", "adjusted",
                                         "forced", "forbidden", "damaged", "masked"};

enum {
    MASKS = 7
};

/* The op's arguments as host arrays. */
typedef struct {
    float *logits;
    lks_sample_row *rows;
    lks_logit_edit *edits;
    uint16_t *histories;
    uint32_t *masks;
    int32_t *row_masks;
    int count, vocabulary, stride, edit_count;
} request;

#define ONE_OF(test, choices) (choices)[random_below(&(test)->random, LKS_LENGTH(choices))]

/* Rows take the eight combinations of filters in turn, and then one is greedy. */
static lks_sampling choose_sampling(op_test *test, int row) {
    static const float temperatures[] = {0.01f, 0.3f, 0.7f, 1, 1, 1.5f, 2, 20};
    static const float min_ps[] = {0.001f, 0.05f, 0.3f, 1};
    static const int top_ks[] = {1, 2, 3, 5, 20, 50, 300, 1500, 70000, 1000000};
    static const float top_ps[] = {1e-6f, 0.1f, 0.5f, 0.8f, 0.9f, 0.95f, 0.999f};
    int filters = row % 9;
    return (lks_sampling){.temperature = filters == 8 ? 0 : ONE_OF(test, temperatures),
                          .min_p = filters & 1 ? ONE_OF(test, min_ps) : 0,
                          .top_k = filters & 2 ? ONE_OF(test, top_ks) : 0,
                          .top_p = filters & 4 ? ONE_OF(test, top_ps) : 1,
                          .repetition_penalty = 1};
}

static float make_logit(test_random *random, logit_kind kind, int row, int vocabulary) {
    uint64_t bits = random_bits(random);
    float bell = (float)((int)(bits & 0xFFFFF) - (int)(bits >> 20 & 0xFFFFF)) * 0x1p-20f;
    bool rare = (int)(bits >> 40) % vocabulary < 3;
    switch (kind) {
    case TIED:
        return roundf(bell * (row % 4));
    case FLAT:
        return 0.01f * bell - 7;
    case EDGES:
        return 3 * bell + (rare ? 2 : 0);
    case FORBIDDEN:
        return row % 5 == 0 || (row % 5 < 3 && !rare) ? -INFINITY : 4 * bell;
    case DAMAGED:
        return row % 7 == 0 || bits >> 62 == 0 ? NAN : row % 7 == 1 && rare ? INFINITY : 4 * bell;
    default:
        return 6 * bell + (rare ? 9 : 0) + 20 * (row % 3 - 1);
    }
}

/* A wrong floor only shows when the token at it would win, which is too rare to leave to chance. */
static void move_luckiest_to_edge(float *logits, int count, const lks_sample_row *row,
                                  bool inside) {
    survivors kept = find_survivors(logits, count, &row->sampling);
    int luckiest = 0;
    int edge = -1;
    for (int token = 0; token < count; token++) {
        if (lks_noise_uniform(row->noise_key, token) <
            lks_noise_uniform(row->noise_key, luckiest)) {
            luckiest = token;
        }
        bool on_this_side = inside ? logits[token] >= kept.sure : logits[token] < kept.possible;
        if (on_this_side && (edge < 0 || (logits[token] < logits[edge]) == inside)) {
            edge = token;
        }
    }
    if (edge >= 0) {
        float logit = logits[edge];
        logits[edge] = logits[luckiest];
        logits[luckiest] = logit;
    }
}

static void add_edits(op_test *test, request *work, lks_sample_row *row, bool forbid_all) {
    static const int counts[] = {0, 1, 4, 300, LKS_MAX_LOGIT_EDITS};
    row->first_edit = work->edit_count;
    row->edits = lks_min(ONE_OF(test, counts), work->vocabulary);
    int start = random_below(&test->random, work->vocabulary);
    for (int i = 0; i < row->edits; i++) {
        work->edits[work->edit_count++] = (lks_logit_edit){
            .token = (start + 11 * i) % work->vocabulary, /* 11 divides no vocabulary here */
            .bias = forbid_all || i % 3 == 1 ? -INFINITY : random_between(&test->random, -12, 12)};
    }
}

static void add_penalties(op_test *test, const request *work, lks_sample_row *row) {
    static const uint16_t seen[] = {0, 0, 0, 1, 2, 7, 0x8000, 0x8000, 0x8001, 0x8003};
    static const float repetitions[] = {1, 1, 0.8f, 1.3f};
    static const float penalties[] = {0, 0, -0.5f, 1.25f};
    row->sampling.repetition_penalty = ONE_OF(test, repetitions);
    row->sampling.frequency_penalty = ONE_OF(test, penalties);
    row->sampling.presence_penalty = ONE_OF(test, penalties);
    for (int token = 0; token < work->vocabulary; token++) {
        work->histories[(size_t)row->slot * work->stride + token] = ONE_OF(test, seen);
    }
}

static request empty_request(op_test *test, int count, int vocabulary) {
    request work = {.count = count, .vocabulary = vocabulary};
    work.stride = lks_round_up(vocabulary, 8) + (count % 2 ? 24 : 0);
    work.logits = HOST(test, float, (size_t)count *work.stride);
    work.histories = HOST(test, uint16_t, (size_t)count * work.stride);
    work.rows = HOST(test, lks_sample_row, count);
    work.edits = HOST(test, lks_logit_edit, count * lks_min(vocabulary, LKS_MAX_LOGIT_EDITS));
    work.masks = HOST(test, uint32_t, (size_t)MASKS * lks_mask_words(vocabulary));
    work.row_masks = HOST(test, int32_t, count);
    for (int row = 0; row < count; row++) {
        for (int token = vocabulary; token < work.stride; token++) {
            work.logits[(size_t)row * work.stride + token] = 1000; /* wins if it is ever read */
        }
    }
    return work;
}

static void add_masks(op_test *test, const request *work) {
    static const int percents[MASKS] = {0, 1, 5, 30, 70, 99, 100};
    for (int mask = 0; mask < MASKS; mask++) {
        for (int token = 0; token < work->vocabulary; token++) {
            if (random_below(&test->random, 100) < percents[mask]) {
                lks_mask_allow(work->masks + mask * lks_mask_words(work->vocabulary), token);
            }
        }
    }
    for (int row = 0; row < work->count; row++) {
        work->rows[row].masked = random_below(&test->random, 3) > 0;
        work->row_masks[row] = random_below(&test->random, MASKS);
    }
}

static request make_request(op_test *test, logit_kind kind, int count, int vocabulary) {
    static const int alternatives[] = {-1, -1, 0, 1, 5, LKS_MAX_TOP_LOGPROBS};
    request work = empty_request(test, count, vocabulary);
    int32_t *slots = shuffled(test, count);
    for (int i = 0; i < count; i++) {
        lks_sample_row *row = &work.rows[i];
        *row = (lks_sample_row){.slot = slots[i], .forced_token = LKS_NO_TOKEN};
        row->sampling = choose_sampling(test, i);
        row->logprobs = kind == DAMAGED ? -1 : ONE_OF(test, alternatives);
        row->noise_key = random_bits(&test->random);
        if (kind == ADJUSTED || kind == FORCED || kind == FORBIDDEN || (kind == MASKED && i % 2)) {
            add_edits(test, &work, row, kind == FORBIDDEN);
            add_penalties(test, &work, row);
        }
        if (kind == FORCED && i % 2 == 0) {
            row->forced_token = random_below(&test->random, vocabulary);
            row->logprobs = lks_max(row->logprobs, 0);
        }
    }
    if (kind == MASKED) {
        add_masks(test, &work);
    }
#pragma omp parallel for schedule(dynamic) if (test->large)
    for (int i = 0; i < count; i++) {
        float *logits = work.logits + (size_t)i * work.stride;
        test_random random = {.key = work.rows[i].noise_key};
        for (int token = 0; token < vocabulary; token++) {
            logits[token] = make_logit(&random, kind, i, vocabulary);
        }
        if (kind == EDGES && work.rows[i].sampling.temperature > 0) {
            move_luckiest_to_edge(logits, vocabulary, &work.rows[i], i % 2);
        }
    }
    return work;
}

static const lks_sample *run_sample(op_test *test, const request *work) {
    size_t elements = (size_t)work->count * work->stride;
    size_t words = (size_t)MASKS * lks_mask_words(work->vocabulary);
    lks_sample_args args = {.logits = STATE(test, work->logits, elements),
                            .rows = INPUT(test, work->rows, work->count),
                            .edits = INPUT(test, work->edits, work->edit_count),
                            .histories = INPUT(test, work->histories, elements),
                            .masks = INPUT(test, work->masks, words),
                            .row_masks = INPUT(test, work->row_masks, work->count),
                            .samples = device_output(test, sizeof(lks_sample) * work->count),
                            .count = work->count,
                            .vocabulary = work->vocabulary,
                            .stride = work->stride};
    test->device->ops->sample(test->device, &args);
    return download(test, args.samples);
}

static const lks_sample *run_on_cpu(op_test *test, const request *work) {
    op_test other = {.device = lks_cpu_open(1), .title = "CPU"};
    size_t scope = begin_case(&other, "%s", test->label);
    lks_sample *samples = HOST(test, lks_sample, work->count);
    memcpy(samples, run_sample(&other, work), sizeof *samples * work->count);
    end_case(&other, scope);
    test->failures += other.failures;
    free(other.buffers.items);
    other.device->runtime->close(other.device);
    return samples;
}

static void adjust(const request *work, int index, float *logits) {
    const lks_sample_row *row = &work->rows[index];
    const uint16_t *history = work->histories + (size_t)row->slot * work->stride;
    const uint32_t *mask = work->masks + work->row_masks[index] * lks_mask_words(work->vocabulary);
    memcpy(logits, work->logits + (size_t)index * work->stride, sizeof(float) * work->vocabulary);
    for (int i = row->first_edit; i < row->first_edit + row->edits; i++) {
        logits[work->edits[i].token] += work->edits[i].bias;
    }
    for (int token = 0; token < work->vocabulary; token++) {
        float logit = lks_penalise(&row->sampling, logits[token], history[token]);
        bool forbidden = row->masked && !lks_mask_allows(mask, token);
        logits[token] = isnan(logit) || forbidden ? -INFINITY : logit;
    }
}

static void check_logprobs(op_test *test, const request *work, int index,
                           const lks_sample *sample) {
    const float *logits = work->logits + (size_t)index * work->stride;
    double total = 0;
    int rank = 1;
    for (int token = 0; token < work->vocabulary; token++) {
        total += exp((double)logits[token]);
        rank += logits[token] > logits[sample->token];
    }
    const double slack = 3e-5;
    expect_within(test, "logprob", index, 0, sample->logprob,
                  around(logits[sample->token] - log(total), slack));
    expect_within(test, "rank", index, 0, sample->rank, around(rank, 0));

    int previous = -1;
    float ceiling = INFINITY;
    for (int place = 0; place < work->rows[index].logprobs; place++) {
        int next = LKS_NO_TOKEN;
        float best = -INFINITY;
        for (int token = 0; token < work->vocabulary; token++) {
            float logit = logits[token];
            if (logit > best && (logit < ceiling || (logit == ceiling && token > previous))) {
                next = token;
                best = logit;
            }
        }
        expect_within(test, "top_tokens", index, place, sample->top_tokens[place], around(next, 0));
        if (next != LKS_NO_TOKEN) {
            expect_within(test, "top_logprobs", index, place, sample->top_logprobs[place],
                          around(best - log(total), slack));
        }
        previous = next;
        ceiling = best;
    }
}

static void check_token(op_test *test, const request *work, int index, const char *whose, int token,
                        const reference_draw *draw, const float *logits) {
    const lks_sample_row *row = &work->rows[index];
    bool right = row->forced_token == LKS_NO_TOKEN
                     ? may_be_drawn(draw, logits, work->vocabulary, row, token)
                     : token == row->forced_token;
    expect(test, right,
           "row %d (temperature=%g min_p=%g top_k=%d top_p=%g edits=%d penalties=%d forced=%d): %s "
           "token is %d (logit %.9g), not %d (logit %.9g); the peak is %.9g and the floor %.9g",
           index, row->sampling.temperature, row->sampling.min_p, row->sampling.top_k,
           row->sampling.top_p, row->edits, lks_sampling_has_penalties(&row->sampling),
           row->forced_token, whose, token,
           token >= 0 && token < work->vocabulary ? logits[token] : NAN, draw->winner,
           draw->winner >= 0 ? logits[draw->winner] : NAN, draw->kept.peak, draw->kept.sure);
}

static void check_sample(op_test *test, logit_kind kind, int count, int vocabulary) {
    size_t scope =
        begin_case(test, "sample %s count=%d vocabulary=%d", kind_names[kind], count, vocabulary);
    request work = make_request(test, kind, count, vocabulary);
    const lks_sample *samples = run_sample(test, &work);
    const lks_sample *on_cpu =
        test->device->kind == LKS_DEVICE_CPU ? samples : run_on_cpu(test, &work);
    float *adjusted = HOST(test, float, (size_t)count *vocabulary);
    reference_draw *draws = HOST(test, reference_draw, count);
#pragma omp parallel for schedule(dynamic) if (test->large)
    for (int i = 0; i < count; i++) {
        adjust(&work, i, adjusted + (size_t)i * vocabulary);
        draws[i] = draw_by_reference(adjusted + (size_t)i * vocabulary, vocabulary, &work.rows[i]);
    }
    for (int i = 0; i < count; i++) {
        const float *logits = adjusted + (size_t)i * vocabulary;
        check_token(test, &work, i, "the", samples[i].token, &draws[i], logits);
        if (on_cpu[i].token != samples[i].token) { /* then rounding must explain both */
            check_token(test, &work, i, "the CPU's", on_cpu[i].token, &draws[i], logits);
        }
        if (!test->failed && work.rows[i].logprobs >= 0 && samples[i].token != LKS_NO_TOKEN) {
            check_logprobs(test, &work, i, &samples[i]);
        }
    }
    end_case(test, scope);
}

/* A row is a whole block, which is slow under the sanitizer and on the emulator. */
static int rows_for(const op_test *test, int rows) {
    return test->large || test->device->kind == LKS_DEVICE_CPU ? rows : lks_max(rows / 20, 72);
}

/* Independent of the reference: the draws of one seed, and of many, follow the softmax. */
static void check_distribution(op_test *test, bool one_seed) {
    enum {
        VOCABULARY = 40,
        KEPT = 20,
    };
    int draws = rows_for(test, 20000);
    size_t scope = begin_case(test, "sample distribution one_seed=%d", one_seed);
    lks_sampling sampling = {
        .temperature = 0.7f, .top_k = KEPT, .top_p = 1, .repetition_penalty = 1};
    request work = empty_request(test, draws, VOCABULARY);
    for (int i = 0; i < draws; i++) {
        work.rows[i] = (lks_sample_row){
            .sampling = sampling,
            .forced_token = LKS_NO_TOKEN,
            .logprobs = -1,
            .noise_key = one_seed ? lks_noise_key(7, i) : lks_noise_key(i, 7),
        };
        for (int token = 0; token < VOCABULARY; token++) {
            work.logits[i * work.stride + token] = -0.125f * token;
        }
    }
    const lks_sample *samples = run_sample(test, &work);
    int counts[KEPT] = {0};
    for (int i = 0; i < draws; i++) {
        expect_within(test, "token", i, 0, samples[i].token, (interval){0, KEPT - 1});
        counts[(unsigned)samples[i].token % KEPT]++;
    }
    double ratio = exp(-0.125 / sampling.temperature);
    double chi_squared = 0;
    for (int token = 0; token < KEPT; token++) {
        double expected = draws * pow(ratio, token) * (1 - ratio) / (1 - pow(ratio, KEPT));
        chi_squared += pow(counts[token] - expected, 2) / expected;
    }
    /* The 0.1% and 99.9% points for 19 degrees of freedom. */
    expect_within(test, "chi_squared", 0, 0, chi_squared, (interval){5.41, 43.82});
    end_case(test, scope);
}

void sample_cases(op_test *test) {
    check_sample(test, SMOOTH, 0, 301);
    check_sample(test, SMOOTH, 9, 1);
    for (int kind = 0; kind < LOGIT_KINDS; kind++) {
        check_sample(test, kind, rows_for(test, 500), 5);
        check_sample(test, kind, rows_for(test, 301), 301);
        check_sample(test, kind, 18, 5003);
        if (test->large || kind == EDGES) {
            check_sample(test, kind, !test->large ? 9 : kind == EDGES ? 72 : 27, 128256);
        }
    }
    check_sample(test, SMOOTH, 1, 128256);
    if (test->large) {
        check_sample(test, ADJUSTED, 9, 262147);
    }
    check_distribution(test, true);
    check_distribution(test, false);
}
