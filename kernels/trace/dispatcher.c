#include "kernels/trace/dispatcher.h"

#include "base/log.h"
#include "base/memory.h"
#include "kernels/trace/capture.h"

typedef struct {
    const void *packed;
    lks_bf16 *rows;
} plain_copy;

struct lks_dispatcher {
    const lks_ops *wrapped;
    lks_ops ops;
    LKS_ARRAY(lks_op_call) seen;
    LKS_ARRAY(lks_candidate *) applied;
    LKS_ARRAY(plain_copy) copies; /* of weights, on the CPU */
};

/* Matrices as a solution wants them. The CPU keeps its own packed, so there they are copied. */
static const void *plain_rows(lks_device *device, lks_matrix first, int count) {
    lks_dispatcher *self = device->dispatcher;
    if (device->kind != LKS_DEVICE_CPU) {
        return first.data;
    }
    for (size_t i = 0; i < self->copies.count; i++) {
        if (self->copies.items[i].packed == first.data) {
            return self->copies.items[i].rows;
        }
    }
    lks_bf16 *rows = LKS_NEW(lks_bf16, (size_t)count * first.rows * first.columns);
    lks_copy_plain_rows(device, self->wrapped, first, count, rows);
    LKS_PUSH(&self->copies, (plain_copy){first.data, rows});
    return rows;
}

/* `values` has NULL for each operand that the definition lacks. */
static bool call(lks_device *device, lks_candidate *candidate, const void **values, size_t count) {
    size_t present = 0;
    for (size_t i = 0; i < count; i++) {
        values[present] = values[i];
        present += values[i] != NULL;
    }
    candidate->calls += candidate->applied;
    if (lks_ffi_call(candidate->function, device, &candidate->operands, values,
                     &candidate->reason)) {
        return true;
    }
    if (candidate->applied) {
        candidate->applied = false;
        lks_log("warning: %s is no longer applied: %s", candidate->name, candidate->reason.message);
    }
    return false;
}

/* ---- Each of these leaves the op's inputs as they were if it fails ---- */

/* The definition has no output for the residual, so that is brought up to date afterwards. */
static bool run_norm(lks_device *device, const lks_add_norm_args *args, lks_candidate *norm) {
    const lks_bf16 *residual = args->starts_residual ? NULL : args->residual;
    const void *values[] = {args->input, residual, args->weight, args->output};
    if (!call(device, norm, values, LKS_LENGTH(values))) {
        return false;
    }
    lks_blend_args sum = {.first = args->input,
                          .first_weight = 1,
                          .second = residual,
                          .second_weight = 1,
                          .output = args->residual,
                          .count = (size_t)args->tokens * args->hidden};
    if (residual || args->residual != args->input) {
        device->dispatcher->wrapped->blend(device, &sum);
    }
    return true;
}

/* Either part may be NULL, for ours. */
static bool run_linear(lks_device *device, const lks_linear_args *args, lks_candidate *gemm,
                       lks_candidate *gate) {
    const lks_ops *ops = device->dispatcher->wrapped;
    lks_linear_args product = *args;
    product.gate = LKS_GATE_NONE;
    product.output = args->gate ? args->scratch : args->output;
    if (gemm) {
        const void *values[] = {args->input, plain_rows(device, args->weight, 1), args->bias,
                                product.output};
        if (!call(device, gemm, values, LKS_LENGTH(values))) {
            return false;
        }
    } else {
        ops->linear(device, &product);
    }
    if (gate) {
        const void *values[] = {args->scratch, args->output};
        return call(device, gate, values, LKS_LENGTH(values));
    }
    lks_gate_args gating = {.input = args->scratch,
                            .output = args->output,
                            .kind = args->gate,
                            .tokens = args->tokens,
                            .width = args->weight.rows / 2};
    if (args->gate) {
        ops->gate(device, &gating);
    }
    return true;
}

/* The routes' experts and weights are parted in scratch that only our own op has a use for. */
static bool run_experts(lks_device *device, const lks_experts_args *args, lks_candidate *moe) {
    const lks_experts_shape *shape = &args->shape;
    size_t routes = (size_t)shape->tokens * shape->top_k;
    lks_arena scratch = {.base = args->scratch, .capacity = lks_experts_scratch_bytes(shape)};
    int32_t *experts = LKS_TAKE(&scratch, int32_t, routes);
    float *weights = LKS_TAKE(&scratch, float, routes);
    device->runtime->copy(device, &(lks_copy_args){experts, &args->routes->expert, sizeof *experts,
                                                   routes, sizeof *experts, sizeof *args->routes});
    device->runtime->copy(device, &(lks_copy_args){weights, &args->routes->weight, sizeof *weights,
                                                   routes, sizeof *weights, sizeof *args->routes});
    const void *values[] = {args->input,
                            experts,
                            weights,
                            plain_rows(device, args->gate_up, shape->experts),
                            plain_rows(device, args->down, shape->experts),
                            &args->first_expert,
                            args->gate_up_bias,
                            args->down_bias,
                            args->output};
    return call(device, moe, values, LKS_LENGTH(values));
}

bool lks_dispatcher_run(lks_device *device, const lks_op_call *op, lks_candidate *candidate) {
    const lks_ops *ops = device->dispatcher->wrapped;
    lks_form form = op->definition.form;
    if (form == LKS_FORM_NORM) {
        return candidate ? run_norm(device, &op->norm, candidate)
                         : (ops->add_norm(device, &op->norm), true);
    }
    if (form == LKS_FORM_MOE) {
        return candidate ? run_experts(device, &op->experts, candidate)
                         : (ops->experts(device, &op->experts), true);
    }
    if (candidate) {
        return run_linear(device, &op->linear, form == LKS_FORM_GEMM ? candidate : NULL,
                          form == LKS_FORM_GATE ? candidate : NULL);
    }
    ops->linear(device, &op->linear);
    return true;
}

/* ---- The table ---- */

/* Notes the call, and returns what serves it or NULL. */
static lks_candidate *find(lks_dispatcher *self, const lks_op_call *op, int tokens) {
    if (op->definition.form == LKS_FORM_NONE) {
        return NULL;
    }
    for (size_t i = 0; i < self->applied.count; i++) {
        lks_candidate *candidate = self->applied.items[i];
        if (candidate->tokens == tokens && candidate->applied &&
            lks_same_definition(&candidate->definition, &op->definition)) {
            return candidate;
        }
    }
    for (size_t i = 0; i < self->seen.count; i++) {
        if (lks_same_definition(&self->seen.items[i].definition, &op->definition)) {
            return NULL;
        }
    }
    LKS_PUSH(&self->seen, *op);
    return NULL;
}

/* A solution knows nothing of FP8 activations, nor that its output may be its input. */

static void add_norm(lks_device *device, const lks_add_norm_args *args) {
    bool plain =
        !args->quantisation && args->output != args->input && args->output != args->residual;
    lks_op_call op = {lks_norm_definition(args), .norm = *args};
    lks_candidate *norm = plain ? find(device->dispatcher, &op, args->tokens) : NULL;
    if (!norm || !run_norm(device, args, norm)) {
        device->dispatcher->wrapped->add_norm(device, args);
    }
}

static void linear(lks_device *device, const lks_linear_args *args) {
    bool plain = !args->input_scaling.kind && !args->output_scaling.kind;
    lks_op_call op = {lks_gemm_definition(args), .linear = *args};
    lks_candidate *gemm = plain ? find(device->dispatcher, &op, args->tokens) : NULL;
    op.definition = lks_gate_definition(args);
    lks_candidate *gate = plain ? find(device->dispatcher, &op, args->tokens) : NULL;
    if (!(gemm || gate) || !run_linear(device, args, gemm, gate)) {
        device->dispatcher->wrapped->linear(device, args);
    }
}

static void experts(lks_device *device, const lks_experts_args *args) {
    bool dense =
        device->kind == LKS_DEVICE_CPU || args->shape.hidden % LKS_MATRIX_ROW_ALIGNMENT == 0;
    lks_op_call op = {lks_moe_definition(args), .experts = *args};
    lks_candidate *moe = dense ? find(device->dispatcher, &op, args->shape.tokens) : NULL;
    if (!moe || !run_experts(device, args, moe)) {
        device->dispatcher->wrapped->experts(device, args);
    }
}

void lks_dispatcher_start(lks_device *device) {
    lks_dispatcher *self = device->dispatcher = LKS_NEW(lks_dispatcher, 1);
    self->wrapped = device->ops;
    self->ops = *device->ops;
    self->ops.add_norm = add_norm;
    self->ops.linear = linear;
    self->ops.experts = experts;
    device->ops = &self->ops;
}

void lks_dispatcher_stop(lks_device *device) {
    lks_dispatcher *self = device->dispatcher;
    if (!self) {
        return;
    }
    device->ops = self->wrapped;
    device->dispatcher = NULL;
    for (size_t i = 0; i < self->copies.count; i++) {
        free(self->copies.items[i].rows);
    }
    free(self->copies.items);
    free(self->applied.items);
    free(self->seen.items);
    free(self);
}

const lks_op_call *lks_dispatcher_seen(const lks_device *device, const char *definition) {
    const lks_dispatcher *self = device->dispatcher;
    for (size_t i = 0; i < self->seen.count; i++) {
        if (strcmp(lks_name_definition(&self->seen.items[i].definition).text, definition) == 0) {
            return &self->seen.items[i];
        }
    }
    return NULL;
}

void lks_dispatcher_apply(lks_device *device, lks_candidate *candidate) {
    candidate->applied = true;
    LKS_PUSH(&device->dispatcher->applied, candidate);
}
