/* A timed run is several passes, each with its own tokens and the next copy of the weights, so that
 * a pass finds as little in the caches as a model's layer does. */
#include "launcher/bench/experts_trial.h"

#include <omp.h>

#include "base/memory.h"
#include "launcher/bench/dummy_matrices.h"

enum {
    MOST_PASSES = 32,
    SAMPLED_TOKENS = 16,
    REPEATS = 5,
    NO_SLOT = -1,
};

/* Inputs deviate by 1, and few gated values pass 16. */
static const float static_scale = 16 / LKS_FP8_MAX;

typedef struct {
    lks_matrix router, gate_up, down;
} layer_weights;

/* The layer on one device. */
typedef struct {
    lks_experts_trial_setup setup;
    lks_arena memory;
    lks_quantisation activations;
    int copies, rows;
    layer_weights weights[MOST_PASSES];
    lks_bf16 *input;         /* [rows, hidden] */
    lks_expert_route *dealt; /* [rows, top_k] */
    lks_bf16 *biases;        /* as many as the largest bias has; they all read these */
    lks_fp8 *codes;          /* of a pass's input, if the experts take FP8 */
    int32_t *slots;
    float *logits;
    lks_expert_route *chosen;
    lks_experts_args experts; /* what all passes share */
} placed_layer;

struct lks_experts_trial {
    placed_layer timed, reference;
    int tokens, passes;
    bool balanced;
};

/* Short passes need more company to outweigh the start of a run. */
static int count_passes(const lks_device *device, int tokens) {
    if (device->kind == LKS_DEVICE_CPU) {
        return 2;
    }
    return tokens < SAMPLED_TOKENS ? MOST_PASSES : 4;
}

static int bias_width(const placed_layer *self) {
    return (int)lks_max(self->weights[0].gate_up.rows, self->weights[0].down.rows);
}

static void take_experts_buffers(placed_layer *self) {
    const lks_feed_forward_description *layer = &self->setup.layer;
    lks_arena *memory = &self->memory;
    size_t hidden = self->setup.hidden, tokens = self->setup.max_tokens;
    lks_experts_args *experts = &self->experts;
    experts->shape = (lks_experts_shape){.tokens = (int)tokens,
                                         .top_k = layer->top_k,
                                         .experts = layer->experts,
                                         .hidden = (int)hidden,
                                         .width = self->weights[0].down.columns,
                                         .fp8 = self->activations != LKS_QUANTISE_NONE};
    size_t scales = tokens * lks_scales_for(self->activations, (int)hidden);
    experts->input_scaling = (lks_scaling){self->activations, LKS_TAKE(memory, float, 1 + scales)};
    experts->gated_scale = experts->input_scaling.scales;
    experts->gate_up_bias = experts->down_bias = layer->bias ? self->biases : NULL;
    experts->gate = layer->gate;
    experts->output = LKS_TAKE(memory, lks_bf16, tokens * hidden);
    experts->scratch = lks_arena_take(memory, lks_experts_scratch_bytes(&experts->shape));
    experts->counters = LKS_TAKE(memory, uint32_t, layer->experts + 1);
    experts->tally = LKS_TAKE(memory, uint64_t, layer->experts + 1);
}

static void take_buffers(placed_layer *self) {
    const lks_feed_forward_description *layer = &self->setup.layer;
    lks_arena *memory = &self->memory;
    int hidden = self->setup.hidden, tokens = self->setup.max_tokens;
    int width = (int)lks_round_up(layer->width, LKS_MATRIX_ROW_ALIGNMENT);
    int stride = (int)lks_round_up(layer->experts, LKS_MATRIX_ROW_ALIGNMENT);
    for (int copy = 0; copy < self->copies; copy++) {
        self->weights[copy].router =
            lks_take_matrices(memory, (lks_tensor_format){.dtype = LKS_BF16}, 1, stride, hidden);
        self->weights[copy].gate_up =
            lks_take_matrices(memory, layer->gate_up_format, layer->experts, 2 * width, hidden);
        self->weights[copy].down =
            lks_take_matrices(memory, layer->down_format, layer->experts, hidden, width);
    }
    self->input = LKS_TAKE(memory, lks_bf16, (size_t)self->rows * hidden);
    self->dealt = LKS_TAKE(memory, lks_expert_route, (size_t)self->rows * layer->top_k);
    self->slots = LKS_TAKE(memory, int32_t, tokens);
    self->logits = LKS_TAKE(memory, float, (size_t)tokens *stride);
    self->chosen = LKS_TAKE(memory, lks_expert_route, (size_t)tokens * layer->top_k);
    self->biases = LKS_TAKE(memory, lks_bf16, (size_t)layer->experts * bias_width(self));
    self->codes = LKS_TAKE(memory, lks_fp8, self->activations ? (size_t)tokens * hidden : 0);
    take_experts_buffers(self);
}

static bool deal_routes(const placed_layer *self, lks_error *error) {
    const lks_feed_forward_description *layer = &self->setup.layer;
    lks_device *device = self->setup.device;
    size_t count = (size_t)self->rows * layer->top_k;
    lks_expert_route *routes = LKS_NEW(lks_expert_route, count);
    for (size_t i = 0; i < count; i++) {
        routes[i] = (lks_expert_route){.expert = (int32_t)(i % layer->experts),
                                       .weight = 1 / (float)layer->top_k};
    }
    lks_device_copy(device, self->dealt, routes, sizeof *routes * count);
    bool ok = device->runtime->finish(device, error);
    free(routes);
    return ok;
}

static bool place(placed_layer *self, lks_error *error) {
    lks_device *device = self->setup.device;
    take_buffers(self);
    size_t bytes = self->memory.peak;
    self->memory =
        (lks_arena){.base = device->runtime->allocate(device, bytes, error), .capacity = bytes};
    if (!self->memory.base) {
        return false;
    }
    take_buffers(self);
    for (int copy = 0; copy < self->copies; copy++) {
        const layer_weights *weights = &self->weights[copy];
        lks_fill_matrices(device, weights->router, 1, lks_random(copy, 0));
        lks_fill_matrices(device, weights->gate_up, self->setup.layer.experts, lks_random(copy, 1));
        lks_fill_matrices(device, weights->down, self->setup.layer.experts, lks_random(copy, 2));
    }
    lks_fill_rows(device, self->input, self->rows, self->setup.hidden, lks_dummy_of(0, 1));
    lks_fill_rows(device, self->biases, self->setup.layer.experts, bias_width(self),
                  lks_dummy_of(1, 0.01f));
    lks_device_copy(device, self->experts.input_scaling.scales, &static_scale, sizeof static_scale);
    return deal_routes(self, error);
}

static int64_t count_layer_bytes(const lks_experts_trial_setup *setup) {
    const lks_feed_forward_description *layer = &setup->layer;
    lks_arena memory = {0};
    lks_take_matrices(&memory, layer->gate_up_format, layer->experts, 2 * layer->width,
                      setup->hidden);
    lks_take_matrices(&memory, layer->down_format, layer->experts, setup->hidden, layer->width);
    return (int64_t)memory.peak;
}

lks_quantisation lks_experts_trial_activations(const lks_experts_trial_setup *setup) {
    bool fp8 = setup->device->multiplies_fp8 && setup->hidden % 16 == 0;
    return fp8 ? setup->layer.gate_up_format.activations : LKS_QUANTISE_NONE;
}

lks_experts_trial *lks_experts_trial_open(const lks_experts_trial_setup *setup, lks_error *error) {
    lks_quantisation activations = lks_experts_trial_activations(setup);
    int64_t uncached_bytes = setup->device->kind == LKS_DEVICE_CUDA ? 4LL << 30 : 1 << 30;
    int most_passes = count_passes(setup->device, 1);
    lks_experts_trial *trial = LKS_NEW(lks_experts_trial, 1);
    trial->timed = (placed_layer){
        .setup = *setup,
        .activations = activations,
        .copies =
            (int)lks_min(lks_divide_up(uncached_bytes, count_layer_bytes(setup)), most_passes),
        .rows = count_passes(setup->device, setup->max_tokens) * setup->max_tokens +
                most_passes * SAMPLED_TOKENS,
    };
    trial->reference = (placed_layer){
        .setup = *setup, .activations = activations, .copies = 1, .rows = SAMPLED_TOKENS};
    trial->reference.setup.device = lks_cpu_open(omp_get_max_threads());
    trial->reference.setup.max_tokens = SAMPLED_TOKENS;
    if (!place(&trial->timed, error) || !place(&trial->reference, error)) {
        lks_experts_trial_close(trial);
        return NULL;
    }
    return trial;
}

void lks_experts_trial_close(lks_experts_trial *trial) {
    lks_device *device = trial->timed.setup.device, *host = trial->reference.setup.device;
    device->runtime->release(device, trial->timed.memory.base);
    host->runtime->release(host, trial->reference.memory.base);
    host->runtime->close(host);
    free(trial);
}

static lks_experts_args describe_pass(const placed_layer *self, int pass, int tokens,
                                      bool balanced) {
    size_t first = (size_t)pass * tokens;
    lks_experts_args args = self->experts;
    args.shape.tokens = tokens;
    args.input = self->input + first * args.shape.hidden;
    args.routes = balanced ? self->dealt + first * args.shape.top_k : self->chosen;
    args.gate_up = self->weights[pass % self->copies].gate_up;
    args.down = self->weights[pass % self->copies].down;
    return args;
}

/* `args` comes with its BF16 input. */
static void queue_experts(const placed_layer *self, lks_experts_args args) {
    lks_device *device = self->setup.device;
    if (args.shape.fp8) {
        device->ops->quantise(device, &(lks_quantise_args){.input = args.input,
                                                           .output = self->codes,
                                                           .scaling = args.input_scaling,
                                                           .tokens = args.shape.tokens,
                                                           .width = args.shape.hidden});
        args.input = self->codes;
    }
    device->ops->experts(device, &args);
}

/* Backwards, so that what is left to check is pass 0, whose weights the reference has. */
static void queue_passes(void *context) {
    const lks_experts_trial *trial = context;
    const placed_layer *self = &trial->timed;
    lks_device *device = self->setup.device;
    for (int pass = trial->passes - 1; pass >= 0; pass--) {
        lks_experts_args experts = describe_pass(self, pass, trial->tokens, trial->balanced);
        lks_linear_args router = {.input = experts.input,
                                  .weight = self->weights[pass % self->copies].router,
                                  .output = self->logits,
                                  .output_dtype = LKS_F32,
                                  .tokens = trial->tokens};
        lks_route_args route = {.logits = self->logits,
                                .bias = self->setup.layer.router_bias ? self->biases : NULL,
                                .slots = self->slots,
                                .padding_slot = NO_SLOT,
                                .routes = self->chosen,
                                .renormalise = self->setup.layer.renormalise,
                                .tokens = trial->tokens,
                                .experts = experts.shape.experts,
                                .stride = router.weight.rows,
                                .top_k = experts.shape.top_k};
        device->ops->linear(device, &router);
        device->ops->route(device, &route);
        queue_experts(self, experts);
    }
}

static void clear_tally(void *context) {
    const placed_layer *self = &((lks_experts_trial *)context)->timed;
    lks_device *device = self->setup.device;
    device->runtime->zero(device, self->experts.tally,
                          sizeof(uint64_t) * (self->setup.layer.experts + 1));
}

/* Sums in another order move the last bit of some values, at each of the op's three roundings.
 * A last bit of FP8 is more: were every gated value rounded afresh, the outputs would move by 4% of
 * their deviation, and the worst of them by about 1/24 of the peak. */
static int64_t count_wrong(const lks_bf16 *actual, const lks_bf16 *expected, size_t count,
                           bool fp8) {
    float peak = 0;
    for (size_t i = 0; i < count; i++) {
        peak = fmaxf(peak, fabsf(lks_from_bf16(expected[i])));
    }
    float bound = peak / (fp8 ? 16 : 64);
    int64_t wrong = 0;
    for (size_t i = 0; i < count; i++) {
        wrong += !(fabsf(lks_from_bf16(actual[i]) - lks_from_bf16(expected[i])) < bound);
    }
    return wrong;
}

static bool check_sample(const lks_experts_trial *trial, int64_t *wrong, lks_error *error) {
    const placed_layer *reference = &trial->reference;
    lks_device *device = trial->timed.setup.device;
    lks_experts_args timed = describe_pass(&trial->timed, 0, trial->tokens, trial->balanced);
    size_t hidden = timed.shape.hidden, top_k = timed.shape.top_k;
    int count = (int)lks_min(trial->tokens, SAMPLED_TOKENS);
    lks_bf16 *actual = LKS_NEW(lks_bf16, count * hidden);
    for (int i = 0; i < count; i++) {
        lks_range share = lks_share(trial->tokens, i, count);
        size_t token = share.first + lks_random(0, i) % share.count;
        lks_device_copy(device, actual + i * hidden, timed.output + token * hidden,
                        sizeof *actual * hidden);
        lks_device_copy(device, reference->input + i * hidden,
                        (const lks_bf16 *)timed.input + token * hidden, sizeof *actual * hidden);
        lks_device_copy(device, reference->chosen + i * top_k, timed.routes + token * top_k,
                        sizeof *timed.routes * top_k);
    }
    bool ok = device->runtime->finish(device, error);
    if (ok) {
        lks_experts_args args = describe_pass(reference, 0, count, false);
        queue_experts(reference, args);
        *wrong = count_wrong(actual, args.output, count * hidden, args.shape.fp8);
    }
    free(actual);
    return ok;
}

bool lks_experts_trial_run(lks_experts_trial *trial, int tokens, bool balanced,
                           lks_experts_timing *timing, lks_error *error) {
    const lks_experts_args *experts = &trial->timed.experts;
    lks_device *device = trial->timed.setup.device;
    trial->tokens = tokens;
    trial->passes = count_passes(device, tokens);
    trial->balanced = balanced;
    lks_timed_work work = {
        .queue = queue_passes, .prepare = clear_tally, .context = trial, .repeats = REPEATS};
    timing->seconds = lks_time_work(device, &work);
    timing->seconds.median /= trial->passes;

    uint64_t touched = 0;
    lks_device_copy(device, &touched, experts->tally + experts->shape.experts, sizeof touched);
    bool ok = check_sample(trial, &timing->wrong, error);
    timing->touched = (double)touched / trial->passes;
    return ok;
}
