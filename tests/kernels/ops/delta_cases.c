#include "tests/kernels/ops/harness.h"

enum {
    STATES = 8,
    IDLE_ROWS = 2, /* at the end, in no span */
};

/* Of a value's size. One of q, k and v may round the other way, and in tiles every operand is BF16.
 */
static const double STEP_TOLERANCE = 0x1p-7;
static const double TILE_TOLERANCE = 0x1p-5;

/* Everything on the host. The states follow the spans as they are checked. */
typedef struct {
    op_test *test;
    lks_delta_args args;
    const lks_bf16 *actual;
    double tolerance;
} reference;

static double silu(double x) {
    return x / (1 + exp(-x));
}

/* Shifts a token's inputs into those kept, and gives its q, k and v. */
static void convolve(const lks_delta_args *args, size_t row, int head, lks_bf16 *kept,
                     double *convolved) {
    int channels = lks_delta_head_channels(&args->shape);
    int taps = args->shape.taps;
    for (int index = 0; index < channels; index++) {
        int channel = lks_delta_channel(&args->shape, head, index);
        double sum = 0;
        for (int tap = 0; tap < taps; tap++) {
            lks_bf16 input = tap + 1 < taps ? kept[tap * channels + index]
                                            : args->projected[row * args->stride + channel];
            sum += (double)lks_from_bf16(input) *
                   lks_from_bf16(args->weights.convolution[channel * taps + tap]);
            if (tap > 0) {
                kept[(tap - 1) * channels + index] = input;
            }
        }
        convolved[index] = lks_from_bf16(lks_to_bf16((float)silu(sum)));
    }
}

static double sum_of_squares(const double *values, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) {
        sum += values[i] * values[i];
    }
    return sum;
}

/* Leaves o in the place of v. */
static void recur(const lks_delta_args *args, size_t row, int head, float *memory,
                  double *convolved) {
    int keys = args->shape.key_dim;
    int values = args->shape.value_dim;
    const double *query = convolved;
    const double *key = query + keys;
    double query_length = sqrt(keys * (sum_of_squares(query, keys) + 1e-6));
    double key_length = sqrt(sum_of_squares(key, keys) + 1e-6);
    size_t gate = row * args->gate_stride + head;
    double step =
        (double)lks_from_bf16(args->a[gate]) + lks_from_bf16(args->weights.step_biases[head]);
    double log_rate = lks_from_bf16(args->weights.log_rates[head]);
    double decay = exp(-exp(log_rate) * log1p(exp(step)));
    double strength = 1 / (1 + exp(-(double)lks_from_bf16(args->b[gate])));
    for (int column = 0; column < values; column++) {
        double error = convolved[2 * keys + column];
        for (int i = 0; i < keys; i++) {
            error -= decay * memory[i * values + column] * key[i] / key_length;
        }
        double read = 0;
        for (int i = 0; i < keys; i++) {
            double updated =
                decay * memory[i * values + column] + strength * error * key[i] / key_length;
            memory[i * values + column] = (float)updated;
            read += updated * query[i] / query_length;
        }
        convolved[2 * keys + column] = read;
    }
}

static void check_output(const reference *self, size_t row, int head, const double *read) {
    const lks_delta_args *args = &self->args;
    int values = args->shape.value_dim;
    double root = sqrt(sum_of_squares(read, values) / values + args->epsilon);
    const lks_bf16 *z = args->projected + row * args->stride + lks_delta_channels(&args->shape);
    for (int i = 0; i < values; i++) {
        int column = head * values + i;
        double gate = lks_from_bf16(args->weights.norm[i]) * silu(lks_from_bf16(z[column]));
        double slack = self->tolerance * (1 + fabs(read[i] / root)) * fabs(gate);
        expect_bf16(self->test, "output", row, column,
                    self->actual[row * args->shape.value_heads * values + column],
                    around(read[i] / root * gate, slack));
    }
}

static void follow_span(const reference *self, const lks_delta_span *span) {
    const lks_delta_shape *shape = &self->args.shape;
    double *convolved = HOST(self->test, double, lks_delta_head_channels(shape));
    for (int head = 0; span->tokens > 0 && head < shape->value_heads; head++) {
        char *record = lks_delta_record(&self->args, span->target, head);
        if (span->source == LKS_NO_STATE) {
            memset(record, 0, lks_delta_record_bytes(shape));
        } else {
            memmove(record, lks_delta_record(&self->args, span->source, head),
                    lks_delta_record_bytes(shape));
        }
        for (int row = span->row; row < span->row + span->tokens; row++) {
            convolve(&self->args, row, head, (lks_bf16 *)(record + lks_delta_memory_bytes(shape)),
                     convolved);
            recur(&self->args, row, head, (float *)record, convolved);
            check_output(self, row, head, convolved + 2 * shape->key_dim);
        }
    }
}

static void check_states(const reference *self, const char *actual) {
    const lks_delta_shape *shape = &self->args.shape;
    size_t count = (size_t)shape->key_dim * shape->value_dim;
    size_t kept = sizeof(lks_bf16) * (shape->taps - 1) * lks_delta_head_channels(shape);
    for (int record = 0; record < STATES * shape->value_heads; record++) {
        const float *expected = (const float *)lks_delta_record(&self->args, 0, record);
        const float *found = (const float *)(actual + record * lks_delta_record_bytes(shape));
        double peak = 0;
        for (size_t i = 0; i < count; i++) {
            peak = fmax(peak, fabsf(expected[i]));
        }
        for (size_t i = 0; i < count; i++) {
            expect_within(self->test, "memory", record, i, found[i],
                          around(expected[i], self->tolerance * peak));
        }
        expect(self->test, memcmp(found + count, expected + count, kept) == 0,
               "record %d keeps the wrong inputs", record);
    }
}

/* Heads that share a key head keep the same inputs of it, as they do in any state that the op made.
 */
static void *random_states(op_test *test, const lks_delta_shape *shape) {
    char *states = HOST(test, char, STATES *lks_delta_state_bytes(shape));
    size_t count = (size_t)shape->key_dim * shape->value_dim;
    int channels = lks_delta_head_channels(shape);
    int kept = shape->taps - 1;
    const lks_bf16 *inputs = NULL;
    for (int record = 0; record < STATES * shape->value_heads; record++) {
        float *memory = (float *)(states + record * lks_delta_record_bytes(shape));
        const lks_bf16 *values = random_bf16(test, count, 0, 0.3f);
        for (size_t i = 0; i < count; i++) {
            memory[i] = lks_from_bf16(values[i]);
        }
        int head = record % shape->value_heads;
        inputs = head ? inputs : random_bf16(test, kept * lks_delta_channels(shape), 0, 2);
        for (int i = 0; i < kept * channels; i++) {
            int channel = lks_delta_channel(shape, head, i % channels);
            ((lks_bf16 *)(memory + count))[i] = inputs[channel * kept + i / channels];
        }
    }
    return states;
}

/* Some heads forget within a token, and others remember for hundreds. */
static lks_delta_args random_args(op_test *test, lks_delta_shape shape, size_t rows) {
    int stride = lks_delta_channels(&shape) + shape.value_heads * shape.value_dim + 8;
    int gate_stride = 2 * shape.value_heads + 1;
    lks_bf16 *gates = random_bf16(test, rows * gate_stride, 0, 3);
    lks_bf16 *log_rates = HOST(test, lks_bf16, shape.value_heads);
    for (int head = 0; head < shape.value_heads; head++) {
        log_rates[head] = lks_to_bf16((float)(head % 4 * 3 - 6));
    }
    return (lks_delta_args){
        .projected = random_bf16(test, rows * stride, 0, 2),
        .stride = stride,
        .b = gates,
        .a = gates + shape.value_heads,
        .gate_stride = gate_stride,
        .weights = {.convolution =
                        random_bf16(test, (size_t)lks_delta_channels(&shape) * shape.taps, 0, 1),
                    .log_rates = log_rates,
                    .step_biases = random_bf16(test, shape.value_heads, 0, 1),
                    .norm = random_bf16(test, shape.value_dim, 1, 0.5f)},
        .epsilon = 1 / (float)(shape.key_dim * shape.key_dim), /* as large as o often is */
        .states = random_states(test, &shape),
        .shape = shape,
    };
}

static lks_delta_args upload(op_test *test, lks_delta_args args, size_t rows) {
    const lks_delta_shape *shape = &args.shape;
    lks_delta_weights *weights = &args.weights;
    args.projected = INPUT(test, args.projected, rows * args.stride);
    args.b = INPUT(test, args.b, rows * args.gate_stride);
    args.a = args.b + shape->value_heads;
    weights->convolution =
        INPUT(test, weights->convolution, lks_delta_channels(shape) * shape->taps);
    weights->log_rates = INPUT(test, weights->log_rates, shape->value_heads);
    weights->step_biases = INPUT(test, weights->step_biases, shape->value_heads);
    weights->norm = INPUT(test, weights->norm, shape->value_dim);
    args.states = device_state(test, args.states, STATES * lks_delta_state_bytes(shape));
    args.output =
        device_output(test, sizeof(lks_bf16) * rows * shape->value_heads * shape->value_dim);
    lks_arena scratch = {0};
    lks_delta_scratch_take(shape, (int)rows, &scratch);
    scratch = (lks_arena){.base = device_output(test, scratch.peak), .capacity = scratch.peak};
    args.scratch = lks_delta_scratch_take(shape, (int)rows, &scratch);
    return args;
}

/* The spans come in the order of their waves, and without their rows. */
static void check_delta(op_test *test, lks_delta_shape shape, const lks_delta_span *given,
                        int count, bool token_by_token) {
    size_t scope =
        begin_case(test, "delta_rule heads=%d/%d dims=%d/%d taps=%d first=%d by_token=%d",
                   shape.key_heads, shape.value_heads, shape.key_dim, shape.value_dim, shape.taps,
                   given[0].tokens, token_by_token);
    lks_delta_span *spans = HOST(test, lks_delta_span, count);
    lks_delta_span *ordered = HOST(test, lks_delta_span, count);
    int rows = 0;
    for (int i = 0; i < count; rows += spans[i++].tokens) {
        spans[i] = given[i];
        spans[i].row = rows;
    }
    lks_plan_delta(spans, count, token_by_token, ordered, ordered);
    lks_delta_work work =
        lks_plan_delta(spans, count, token_by_token, ordered, INPUT(test, ordered, count));
    reference self = {.test = test, .args = random_args(test, shape, rows + IDLE_ROWS)};
    lks_delta_args args = upload(test, self.args, rows + IDLE_ROWS);
    args.work = &work;
    test->device->ops->delta_rule(test->device, &args);

    bool tiled = test->device->kind == LKS_DEVICE_CUDA && work.waves[0].tiles > 0;
    self.tolerance = tiled ? TILE_TOLERANCE : STEP_TOLERANCE;
    self.actual = download(test, args.output);
    for (int i = 0; i < count; i++) {
        follow_span(&self, &spans[i]);
    }
    check_states(&self, download(test, args.states));
    size_t width = (size_t)shape.value_heads * shape.value_dim;
    for (size_t i = rows * width; i < (rows + IDLE_ROWS) * width; i++) {
        expect(test, self.actual[i] == UINT16_MAX, "a row outside the spans was written");
    }
    end_case(test, scope);
}

void delta_rule_cases(op_test *test) {
    static const lks_delta_shape shapes[] = {
        {1, 2, 128, 128, 4}, {2, 4, 24, 40, 4}, {1, 3, 16, 8, 2},
        {2, 2, 8, 16, 1},    {1, 4, 19, 7, 5},  {0, 0, 16, 16, 4},
    };
    static const lks_delta_span decode[] = {
        {.tokens = 1, .source = 3, .target = 3},
        {.tokens = 1, .source = LKS_NO_STATE, .target = 1},
        {.tokens = 2, .source = 5, .target = 2},
        {.tokens = 4, .source = 5, .target = 7},
        {.tokens = 0},
    };
    /* State 4 is a snapshot, from which two go on. */
    static const lks_delta_span prefill[] = {
        {.tokens = 2 * LKS_DELTA_TILE + 5, .source = 3, .target = 3},
        {.tokens = 1, .source = 0, .target = 0},
        {.tokens = LKS_DELTA_TILE, .source = LKS_NO_STATE, .target = 4},
        {.tokens = 5, .source = 4, .target = 1, .wave = 1},
        {.tokens = 3, .source = 4, .target = 6, .wave = 1},
    };
    for (size_t i = 0; i < LKS_LENGTH(shapes); i++) {
        if (takes_size(test, shapes[i].key_dim)) {
            check_delta(test, shapes[i], decode, LKS_LENGTH(decode), false);
            check_delta(test, shapes[i], prefill, LKS_LENGTH(prefill), false);
        }
    }
    check_delta(test, shapes[2], prefill, LKS_LENGTH(prefill), true);
    if (test->large) {
        const lks_delta_span longest = {.tokens = 1000, .source = 2, .target = 2};
        check_delta(test, (lks_delta_shape){4, 12, 128, 128, 4}, &longest, 1, false);
    }
}
