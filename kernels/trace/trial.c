#include "kernels/trace/trial.h"

#include "base/memory.h"

enum {
    ROUNDS = 7,  /* of timing, of which the fastest counts */
    REPEATS = 8, /* in a round */
};

/* Activations of these sizes reach a gate's clamp, and a norm's epsilon. */
static const float SPREADS[] = {1.7f, 14, 0.007f};

/* Ways to round that are equally right differ by a few parts in 512. A value may be off by this
 * share of its size plus its row's root mean square, and all values together by half as much. */
static const double TOLERANCE = 0x1p-6;

typedef struct {
    void *values;
    int width;
    bool is_f32;
} rows;

typedef struct {
    lks_device *device;
    lks_candidate *candidate;
    int tokens;
    lks_op_call op;
    rows input, residual, output; /* the residual has no width unless the op keeps one */
} trial;

static rows take_rows(lks_arena *memory, size_t tokens, int width, bool is_f32) {
    return (rows){
        lks_arena_take(memory, tokens * width * (is_f32 ? sizeof(float) : sizeof(lks_bf16))), width,
        is_f32};
}

static void place_norm(trial *self, const lks_add_norm_args *seen, lks_arena *memory) {
    lks_add_norm_args *args = &self->op.norm;
    self->input = take_rows(memory, self->tokens, args->hidden, false);
    self->residual = seen->residual == seen->input
                         ? self->input
                         : take_rows(memory, self->tokens, args->hidden, false);
    self->output = take_rows(memory, self->tokens, args->hidden, false);
    args->input = self->input.values;
    args->residual = self->residual.values;
    args->output = self->output.values;
    args->tokens = self->tokens;
}

static void place_linear(trial *self, lks_arena *memory) {
    lks_linear_args *args = &self->op.linear;
    int outputs = args->weight.rows;
    self->input = take_rows(memory, self->tokens, args->weight.columns, false);
    self->output = take_rows(memory, self->tokens, args->gate ? outputs / 2 : outputs,
                             args->output_dtype == LKS_F32);
    args->input = self->input.values;
    args->output = self->output.values;
    args->scratch = take_rows(memory, self->tokens, args->gate ? outputs : 0, false).values;
    args->tokens = self->tokens;
}

static void place_experts(trial *self, lks_arena *memory) {
    lks_experts_args *args = &self->op.experts;
    args->shape.tokens = self->tokens;
    self->input = take_rows(memory, self->tokens, args->shape.hidden, false);
    self->output = take_rows(memory, self->tokens, args->shape.hidden, false);
    args->input = self->input.values;
    args->output = self->output.values;
    args->routes = LKS_TAKE(memory, lks_expert_route, (size_t)self->tokens * args->shape.top_k);
    args->scratch = lks_arena_take(memory, lks_experts_scratch_bytes(&args->shape));
    args->counters = LKS_TAKE(memory, uint32_t, args->shape.experts + 1);
    args->tally = LKS_TAKE(memory, uint64_t, args->shape.experts + 1);
}

static void place(trial *self, const lks_op_call *seen, lks_arena *memory) {
    self->op = *seen;
    if (seen->definition.form == LKS_FORM_NORM) {
        place_norm(self, &seen->norm, memory);
    } else if (seen->definition.form == LKS_FORM_MOE) {
        place_experts(self, memory);
    } else {
        place_linear(self, memory);
    }
}

/* Each token takes a run of experts, which now and then has some that are not held here. Every
 * seventh token is padding. */
static void draw_routes(const trial *self) {
    const lks_experts_args *args = &self->op.experts;
    int top_k = args->shape.top_k, choices = (int)lks_max(args->shape.experts + 1, top_k);
    size_t count = (size_t)self->tokens * top_k;
    lks_expert_route *routes = LKS_NEW(lks_expert_route, count);
    for (size_t i = 0; i < count; i++) {
        size_t token = i / top_k;
        int expert = (int)(((token ? lks_random(1, token) >> 32 : 0) + i % top_k) % choices);
        routes[i] = token % 7 == 6 ? (lks_expert_route){LKS_NO_EXPERT, 0}
                                   : (lks_expert_route){args->first_expert + expert,
                                                        lks_noise_uniform(2, (int)i)};
    }
    lks_device_copy(self->device, (void *)args->routes, routes, sizeof *routes * count);
    self->device->runtime->finish(self->device, &(lks_error){{0}});
    free(routes);
}

/* The output becomes NaN, in either format. */
static void reset(const trial *self, float spread) {
    lks_device *device = self->device;
    lks_fill_rows(device, self->residual.values, self->residual.width ? self->tokens : 0,
                  self->residual.width, (lks_dummy){.key = 1, .spread = spread});
    lks_fill_rows(device, self->input.values, self->tokens, self->input.width,
                  (lks_dummy){.key = 2, .spread = spread});
    lks_fill_rows(device, self->output.values, self->tokens,
                  self->output.width * (self->output.is_f32 ? 2 : 1), (lks_dummy){.mean = NAN});
}

static float *download(const trial *self, rows source) {
    size_t count = (size_t)self->tokens * source.width;
    float *values = LKS_NEW(float, count);
    lks_bf16 *narrow = LKS_NEW(lks_bf16, count);
    if (count > 0) {
        lks_device_copy(self->device, source.is_f32 ? (void *)values : narrow, source.values,
                        count * (source.is_f32 ? sizeof *values : sizeof *narrow));
    }
    self->device->runtime->finish(self->device, &(lks_error){{0}});
    for (size_t i = 0; i < count && !source.is_f32; i++) {
        values[i] = lks_from_bf16(narrow[i]);
    }
    free(narrow);
    return values;
}

static bool compare(const trial *self, const char *what, rows result, const float *expected) {
    float *actual = download(self, result);
    size_t width = result.width;
    double errors = 0, total = 0;
    bool ok = true;
    for (size_t row = 0; ok && row < (size_t)self->tokens; row++) {
        const float *ours = expected + row * width, *theirs = actual + row * width;
        double squares = 0;
        for (size_t i = 0; i < width; i++) {
            squares += (double)ours[i] * ours[i];
        }
        for (size_t i = 0; ok && i < width; i++) {
            double error = fabs((double)theirs[i] - ours[i]);
            ok = error <= TOLERANCE * (fabsf(ours[i]) + sqrt(squares / (double)width)) ||
                 LKS_FAIL(&self->candidate->reason,
                          "it is wrong: %s[%zu][%zu] is %g, but the built-in op gives %g", what,
                          row, i, theirs[i], ours[i]);
            errors += error * error;
        }
        total += squares;
    }
    free(actual);
    return ok && (sqrt(errors) <= TOLERANCE / 2 * sqrt(total) ||
                  LKS_FAIL(&self->candidate->reason,
                           "it is wrong: its %s is %.1f%% from the built-in op's", what,
                           100 * sqrt(errors / total)));
}

/* Runs the graph, or else the candidate directly. */
static bool agrees(const trial *self, float spread, lks_graph *graph) {
    lks_device *device = self->device;
    reset(self, spread);
    lks_dispatcher_run(device, &self->op, NULL);
    float *output = download(self, self->output), *residual = download(self, self->residual);
    reset(self, spread);
    if (graph) {
        device->runtime->replay(device, graph);
    }
    lks_error *reason = &self->candidate->reason;
    bool ok = (graph || lks_dispatcher_run(device, &self->op, self->candidate)) &&
              (device->runtime->finish(device, reason) || LKS_FAIL_WITHIN(reason, "it failed")) &&
              compare(self, "output", self->output, output) &&
              compare(self, "residual", self->residual, residual);
    free(output);
    free(residual);
    return ok;
}

static bool repeat(const trial *self, lks_candidate *candidate, int times) {
    bool ok = true;
    for (int i = 0; ok && i < times; i++) {
        ok = lks_dispatcher_run(self->device, &self->op, candidate);
    }
    return ok;
}

static lks_graph *capture(const trial *self, lks_candidate *candidate, int times) {
    lks_device *device = self->device;
    device->runtime->begin_graph(device);
    bool ok = repeat(self, candidate, times);
    lks_graph *graph =
        device->runtime->end_graph(device, ok ? &self->candidate->reason : &(lks_error){{0}});
    if (!ok) {
        device->runtime->destroy_graph(device, graph);
    }
    return ok ? graph : NULL;
}

/* A kernel that is launched on a stream of its own is not in the graph, and so gives no output. */
static bool can_be_captured(const trial *self) {
    lks_device *device = self->device;
    if (!device->runtime->begin_graph) {
        return true;
    }
    lks_error *reason = &self->candidate->reason;
    lks_graph *graph = capture(self, self->candidate, 1);
    bool ok = graph && device->runtime->recover(device, reason) && agrees(self, SPREADS[0], graph);
    device->runtime->destroy_graph(device, graph);
    return ok || LKS_FAIL_WITHIN(reason, "it cannot be captured in a graph");
}

/* The two take turns, so that both meet the same load. */
static void time_both(const trial *self) {
    lks_device *device = self->device;
    const lks_runtime *runtime = device->runtime;
    lks_candidate *sides[] = {NULL, self->candidate};
    double least[] = {INFINITY, INFINITY};
    lks_graph *graphs[2] = {0};
    for (int side = 0; side < 2 && runtime->begin_graph; side++) {
        graphs[side] = capture(self, sides[side], REPEATS);
    }
    lks_marker *start = runtime->create_marker(device), *end = runtime->create_marker(device);
    for (int turn = 0; turn < 2 * ROUNDS; turn++) {
        int side = turn % 2;
        reset(self, SPREADS[0]);
        runtime->mark(device, start);
        if (graphs[side]) {
            runtime->replay(device, graphs[side]);
        } else {
            repeat(self, sides[side], REPEATS);
        }
        runtime->mark(device, end);
        runtime->finish(device, &(lks_error){{0}});
        least[side] = fmin(least[side], runtime->seconds_between(device, start, end) / REPEATS);
    }
    self->candidate->built_in_seconds = least[0];
    self->candidate->seconds = least[1];
    runtime->destroy_marker(device, start);
    runtime->destroy_marker(device, end);
    for (int side = 0; side < 2 && runtime->begin_graph; side++) {
        runtime->destroy_graph(device, graphs[side]);
    }
}

bool lks_trial_run(lks_device *device, const lks_op_call *seen, lks_candidate *candidate) {
    trial self = {.device = device, .candidate = candidate, .tokens = candidate->tokens};
    lks_arena count = {0};
    place(&self, seen, &count);
    lks_arena memory = {.base = device->runtime->allocate(device, count.peak, &candidate->reason),
                        .capacity = count.peak};
    if (!memory.base) {
        return LKS_FAIL_WITHIN(&candidate->reason, "it could not be tried");
    }
    place(&self, seen, &memory);
    if (seen->definition.form == LKS_FORM_MOE) {
        draw_routes(&self);
    }
    bool ok = true;
    for (size_t i = 0; ok && i < LKS_LENGTH(SPREADS); i++) {
        ok = agrees(&self, SPREADS[i], NULL);
    }
    ok = ok && can_be_captured(&self);
    if (ok) {
        time_both(&self);
    }
    device->runtime->release(device, memory.base);
    return ok;
}
