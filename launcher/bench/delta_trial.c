#include "launcher/bench/delta_trial.h"

#include "base/memory.h"

enum {
    /* A run passes through the states of several layers, so that no cache holds them. */
    GPU_LAYERS = 32,
    MOST_STATES = 256,
    CHECKED_TOKENS = 2 * LKS_DELTA_TILE,
    REPEATS = 5,
};

/* Of a token's output, in the root mean square. */
static const double TOLERANCE = 0.05;

typedef struct {
    lks_device *device;
    lks_delta_trial trial;
    int layers;
    void *memory;
    lks_delta_args args;
    lks_delta_work work;
} rig;

static lks_bf16 *dummy(const rig *self, lks_arena *memory, int rows, int columns, float mean) {
    lks_bf16 *values = LKS_TAKE(memory, lks_bf16, (size_t)rows * columns);
    if (memory->base) {
        lks_fill_rows(self->device, values, rows, columns,
                      (lks_dummy){.key = (uint64_t)columns, .mean = mean, .spread = 1});
    }
    return values;
}

/* Returns the place of the spans. `memory` may only count. */
static lks_delta_span *place(rig *self, lks_arena *memory) {
    lks_delta_shape shape = self->trial.shape;
    int rows = self->trial.sequences * self->trial.tokens;
    int values = shape.value_heads * shape.value_dim;
    lks_delta_args *args = &self->args;
    *args = (lks_delta_args){.stride = lks_delta_channels(&shape) + values,
                             .gate_stride = 2 * shape.value_heads,
                             .epsilon = 1e-6f,
                             .shape = shape,
                             .work = &self->work};
    args->projected = dummy(self, memory, rows, args->stride, 0);
    args->b = dummy(self, memory, rows, args->gate_stride, 0);
    args->a = args->b + shape.value_heads;
    args->weights.convolution = dummy(self, memory, lks_delta_channels(&shape), shape.taps, 0);
    args->weights.log_rates = dummy(self, memory, 1, shape.value_heads, -2);
    args->weights.step_biases = dummy(self, memory, 1, shape.value_heads, 0);
    args->weights.norm = dummy(self, memory, 1, shape.value_dim, 1);
    args->output = LKS_TAKE(memory, lks_bf16, (size_t)rows * values);
    args->states = lks_arena_take(memory, lks_delta_state_bytes(&shape) * self->trial.sequences *
                                              self->layers);
    args->scratch = lks_delta_scratch_take(&shape, rows, memory);
    return LKS_TAKE(memory, lks_delta_span, self->trial.sequences);
}

static bool set_up(rig *self, lks_error *error) {
    lks_arena memory = {0};
    place(self, &memory);
    self->memory = self->device->runtime->allocate(self->device, memory.peak, error);
    if (!self->memory) {
        return false;
    }
    memory = (lks_arena){.base = self->memory, .capacity = memory.peak};
    lks_delta_span *on_device = place(self, &memory);
    int count = self->trial.sequences;
    int tokens = self->trial.tokens;
    lks_delta_span *spans = LKS_NEW(lks_delta_span, 2 * (size_t)count);
    for (int i = 0; i < count; i++) {
        spans[i] = (lks_delta_span){.row = i * tokens,
                                    .tokens = tokens,
                                    .source = tokens > 1 ? LKS_NO_STATE : i,
                                    .target = i};
    }
    self->work = lks_plan_delta(spans, count, false, spans + count, on_device);
    lks_device_copy(self->device, on_device, spans + count, sizeof *spans * count);
    bool ok = self->device->runtime->finish(self->device, error);
    free(spans);
    return ok;
}

static void queue_layers(void *context) {
    const rig *self = context;
    lks_delta_args args = self->args;
    for (int layer = 0; layer < self->layers; layer++) {
        self->device->ops->delta_rule(self->device, &args);
        args.states = lks_delta_record(&args, self->trial.sequences, 0);
    }
}

static int count_wrong(const lks_bf16 *found, const lks_bf16 *expected, int tokens, size_t width) {
    int wrong = 0;
    for (int token = 0; token < tokens; token++) {
        double errors = 0;
        double squares = 0;
        for (size_t i = token * width; i < (token + 1) * width; i++) {
            double value = lks_from_bf16(expected[i]);
            errors += pow(lks_from_bf16(found[i]) - value, 2);
            squares += value * value;
        }
        wrong += !(errors <= TOLERANCE * TOLERANCE * squares);
    }
    return wrong;
}

/* Runs the first sequence's first tokens on the CPU, as often as the timed work has run. */
static bool check(const rig *timed, int *wrong, lks_error *error) {
    rig oracle = {.device = lks_cpu_open(1), .trial = timed->trial, .layers = 1};
    oracle.trial.sequences = 1;
    oracle.trial.tokens = (int)lks_min(timed->trial.tokens, CHECKED_TOKENS);
    size_t width = (size_t)timed->trial.shape.value_heads * timed->trial.shape.value_dim;
    lks_bf16 *found = LKS_NEW(lks_bf16, oracle.trial.tokens * width);
    lks_device_copy(timed->device, found, timed->args.output,
                    sizeof *found * oracle.trial.tokens * width);
    bool ok = timed->device->runtime->finish(timed->device, error) && set_up(&oracle, error);
    for (int run = 0; ok && run < (oracle.trial.tokens > 1 ? 1 : 1 + REPEATS); run++) {
        queue_layers(&oracle);
    }
    *wrong = ok ? count_wrong(found, oracle.args.output, oracle.trial.tokens, width) : 0;
    free(found);
    oracle.device->runtime->release(oracle.device, oracle.memory);
    oracle.device->runtime->close(oracle.device);
    return ok;
}

bool lks_delta_trial_run(lks_device *device, lks_delta_trial trial, lks_delta_timing *timing,
                         lks_error *error) {
    rig self = {.device = device, .trial = trial, .layers = 1};
    if (device->kind == LKS_DEVICE_CUDA && trial.tokens == 1) {
        self.layers = (int)lks_min(GPU_LAYERS, lks_divide_up(MOST_STATES, trial.sequences));
    }
    bool ok = set_up(&self, error);
    if (ok) {
        lks_timed_work work = {.queue = queue_layers, .context = &self, .repeats = REPEATS};
        timing->seconds = lks_time_work(device, &work);
        timing->seconds.median /= self.layers;
        ok = check(&self, &timing->wrong, error);
    }
    device->runtime->release(device, self.memory);
    return ok;
}
