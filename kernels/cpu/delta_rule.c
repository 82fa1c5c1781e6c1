/* A task takes one value head through one span, token by token, so a token's result does not depend
 * on where its sequence was cut. */
#include "kernels/cpu/cpu.h"

typedef struct {
    const lks_delta_args *args;
    const lks_delta_span *spans;
} wave_job;

static void gather_taps(const lks_delta_args *args, int head, lks_bf16 *convolution) {
    int channels = lks_delta_head_channels(&args->shape);
    size_t taps = args->shape.taps;
    for (int index = 0; index < channels; index++) {
        size_t channel = lks_delta_channel(&args->shape, head, index);
        for (size_t tap = 0; tap < taps; tap++) {
            convolution[tap * channels + index] = args->weights.convolution[channel * taps + tap];
        }
    }
}

static void gather_inputs(const lks_delta_shape *shape, const lks_bf16 *row, int head,
                          lks_bf16 *inputs) {
    const int starts[] = {0, shape->key_dim, 2 * shape->key_dim, lks_delta_head_channels(shape)};
    for (int part = 0; part < 3; part++) {
        memcpy(inputs + starts[part], row + lks_delta_channel(shape, head, starts[part]),
               sizeof *inputs * (starts[part + 1] - starts[part]));
    }
}

/* Returns the head's record in the span's target, as the source has it. */
static char *start_record(const lks_delta_args *args, const lks_delta_span *span, int head) {
    char *record = lks_delta_record(args, span->target, head);
    size_t bytes = lks_delta_record_bytes(&args->shape);
    if (span->source == LKS_NO_STATE) {
        memset(record, 0, bytes);
    } else if (span->source != span->target) {
        memcpy(record, lks_delta_record(args, span->source, head), bytes);
    }
    return record;
}

static void run_head(lks_cpu_worker *worker, const void *context, int index) {
    const wave_job *job = context;
    const lks_delta_args *args = job->args;
    const lks_delta_shape *shape = &args->shape;
    const lks_delta_span *span = &job->spans[index / shape->value_heads];
    int head = index % shape->value_heads;
    if (span->tokens == 0) {
        return;
    }
    size_t channels = lks_delta_head_channels(shape);
    size_t window = shape->taps * channels;
    size_t kept_bytes = sizeof(lks_bf16) * (window - channels);
    float *convolved =
        lks_cpu_reserve(&worker->scratch, sizeof(float) * channels + 2 * sizeof(lks_bf16) * window);
    lks_bf16 *inputs = (lks_bf16 *)(convolved + channels);
    char *record = start_record(args, span, head);
    char *kept = record + lks_delta_memory_bytes(shape);
    memcpy(inputs, kept, kept_bytes);
    gather_taps(args, head, inputs + window);

    lks_simd_recurrence token = {.memory = (float *)record,
                                 .inputs = inputs,
                                 .convolution = inputs + window,
                                 .convolved = convolved,
                                 .norm = args->weights.norm,
                                 .key_dim = shape->key_dim,
                                 .value_dim = shape->value_dim,
                                 .taps = shape->taps,
                                 .epsilon = args->epsilon};
    for (size_t row = span->row; row < (size_t)span->row + span->tokens; row++) {
        const lks_bf16 *projected = args->projected + row * args->stride;
        gather_inputs(shape, projected, head, inputs + window - channels);
        token.z = projected + lks_delta_channels(shape) + (size_t)head * shape->value_dim;
        token.output = args->output + (row * shape->value_heads + head) * shape->value_dim;
        token.decay = expf(lks_delta_log_decay(args, row, head));
        token.strength = lks_delta_strength(args, row, head);
        worker->simd->recur(&token);
        memmove(inputs, inputs + channels, kept_bytes);
    }
    memcpy(kept, inputs, kept_bytes);
}

void lks_cpu_delta_rule(lks_device *device, const lks_delta_args *args) {
    for (int index = 0; index < args->work->wave_count; index++) {
        const lks_delta_wave *wave = &args->work->waves[index];
        int count = wave->short_count + wave->long_count;
        int64_t tokens = 0;
        for (int span = 0; span < count; span++) {
            tokens += wave->spans[span].tokens;
        }
        int64_t cycles = tokens * args->shape.key_dim * args->shape.value_dim / 2;
        lks_cpu_run(device, run_head, &(wave_job){args, wave->spans},
                    count * args->shape.value_heads, cycles / lks_max(count, 1));
    }
}
