#include "kernels/trace/capture.h"

#include "base/memory.h"

enum {
    /* FlashInfer-Bench checks a sampler with half a million draws from each row. */
    MOST_SAMPLED_ROWS = 8,
};

int lks_size_class(int size) {
    int class = 1;
    while (class < size && class < INT32_MAX / 2) {
        class *= 2;
    }
    return class;
}

void lks_capture_read(const lks_capture *capture, lks_buffer *target, const void *source,
                      size_t rows, size_t bytes, size_t stride) {
    lks_device *device = capture->device;
    char *host = lks_allocate(rows, bytes);
    lks_copy_args copy = {host, source, bytes, rows, bytes, stride};
    device->runtime->copy(device, &copy);
    device->runtime->finish(device, &(lks_error){{0}}); /* the step's end reports a failure */
    lks_buffer_append(target, host, rows * bytes);
    free(host);
}

void lks_copy_plain_rows(lks_device *device, const lks_ops *ops, lks_matrix first, int count,
                         lks_bf16 *target) {
    size_t values = (size_t)first.rows * first.columns;
    int32_t *rows = LKS_NEW(int32_t, first.rows);
    for (int row = 0; row < first.rows; row++) {
        rows[row] = row;
    }
    lks_embed_args unpack = {.tokens = rows, .table = first, .count = first.rows};
    for (int i = 0; i < count; i++) {
        unpack.table.data = (char *)first.data + i * lks_matrix_bytes(&first);
        unpack.output = target + i * values;
        if (device->kind == LKS_DEVICE_CPU) { /* which alone packs BF16 */
            ops->embed(device, &unpack);
        } else {
            lks_device_copy(device, unpack.output, unpack.table.data, sizeof *target * values);
        }
    }
    device->runtime->finish(device, &(lks_error){{0}});
    free(rows);
}

bool lks_capture_begin(lks_capture *capture, lks_definition definition, lks_call_class class) {
    lks_record *record = class.tokens > 0 ? lks_record_of(capture->records, &definition) : NULL;
    capture->record = record && !lks_record_count(record, class) ? record : NULL;
    capture->class = class;
    return capture->record != NULL;
}

bool lks_capture_wants_all(lks_capture *capture, lks_shape shape) {
    capture->snapshot.shape = shape;
    return lks_record_wants_example(capture->records, capture->record, shape);
}

static lks_operands operands_of(const lks_capture *capture) {
    return lks_list_operands(&capture->record->definition, capture->snapshot.shape);
}

/* An operand that lies on the device as the definition has it, if the definition has it at all. */
static void read_operand(lks_capture *capture, const char *name, const void *source) {
    lks_operands operands = operands_of(capture);
    const lks_operand *operand = lks_find_operand(&operands, name);
    if (operand) {
        lks_capture_read(capture, lks_snapshot_add(&capture->snapshot, name), source, 1,
                         operand->bytes, operand->bytes);
    }
}

static void read_matrices(lks_capture *capture, const char *name, lks_matrix first, int count) {
    size_t values = (size_t)count * first.rows * first.columns;
    lks_bf16 *rows = LKS_NEW(lks_bf16, values);
    lks_copy_plain_rows(capture->device, capture->ops, first, count, rows);
    lks_buffer_append(lks_snapshot_add(&capture->snapshot, name), rows, sizeof *rows * values);
    free(rows);
}

static void expect_output(lks_capture *capture, const void *output, size_t bytes) {
    LKS_PUSH(&capture->output_runs, output);
    capture->output_run_bytes = bytes;
}

/* For an op whose cost depends on nothing but its tokens. Returns whether to read it all. */
static bool begin_by_tokens(lks_capture *capture, lks_definition definition, int tokens) {
    return lks_capture_begin(capture, definition, (lks_call_class){.tokens = tokens}) &&
           lks_capture_wants_all(capture, (lks_shape){{tokens}});
}

void lks_capture_norm(lks_capture *capture, const lks_add_norm_args *args) {
    if (begin_by_tokens(capture, lks_norm_definition(args), args->tokens) && !args->quantisation) {
        read_operand(capture, "hidden_states", args->input);
        read_operand(capture, "residual", args->residual);
        read_operand(capture, "weight", args->weight);
        expect_output(capture, args->output, sizeof(lks_bf16) * args->tokens * args->hidden);
    }
}

/* A fused gate's input exists only if the product is made once more, by itself. */
static void multiply_into_scratch(const lks_capture *capture, const lks_linear_args *args) {
    lks_linear_args product = *args;
    product.gate = LKS_GATE_NONE;
    product.output = args->scratch;
    product.output_scaling = (lks_scaling){0};
    capture->ops->linear(capture->device, &product);
}

void lks_capture_gemm(lks_capture *capture, const lks_linear_args *args) {
    if (!begin_by_tokens(capture, lks_gemm_definition(args), args->tokens)) {
        return;
    }
    read_operand(capture, "A", args->input);
    read_matrices(capture, "B", args->weight, 1);
    read_operand(capture, "bias", args->bias);
    if (args->gate) {
        multiply_into_scratch(capture, args);
        read_operand(capture, "C", args->scratch);
    } else {
        expect_output(capture, args->output,
                      lks_dtype_bytes(args->output_dtype) * (size_t)args->tokens *
                          args->weight.rows);
    }
}

void lks_capture_gate(lks_capture *capture, const lks_linear_args *args) {
    if (begin_by_tokens(capture, lks_gate_definition(args), args->tokens) &&
        !args->output_scaling.kind) {
        multiply_into_scratch(capture, args);
        read_operand(capture, "input", args->scratch);
        expect_output(capture, args->output,
                      sizeof(lks_bf16) * args->tokens * args->weight.rows / 2);
    }
}

void lks_capture_experts(lks_capture *capture, const lks_experts_args *args) {
    const lks_experts_shape *shape = &args->shape;
    bool whole = begin_by_tokens(capture, lks_moe_definition(args), shape->tokens);
    if (!capture->record) {
        return;
    }
    lks_snapshot *snapshot = &capture->snapshot;
    size_t routes = (size_t)shape->tokens * shape->top_k;
    lks_capture_read(capture, lks_snapshot_add(snapshot, "topk_ids"), &args->routes->expert, routes,
                     sizeof(int32_t), sizeof *args->routes);
    lks_capture_read(capture, lks_snapshot_add(snapshot, "topk_weights"), &args->routes->weight,
                     routes, sizeof(float), sizeof *args->routes);
    lks_buffer_append(lks_snapshot_add(snapshot, "local_expert_offset"), &args->first_expert,
                      sizeof args->first_expert);
    if (whole) {
        read_operand(capture, "hidden_states", args->input);
        read_matrices(capture, "gemm1_weights", args->gate_up, shape->experts);
        read_matrices(capture, "gemm2_weights", args->down, shape->experts);
        read_operand(capture, "gemm1_bias", args->gate_up_bias);
        read_operand(capture, "gemm2_bias", args->down_bias);
        expect_output(capture, args->output, sizeof(lks_bf16) * shape->tokens * shape->hidden);
    }
}

/* ---- Sampling ---- */

/* Greedy is top-k with k = 1. */
static int32_t top_k_of(const lks_sampling *sampling) {
    return sampling->temperature == 0 ? 1 : sampling->top_k;
}

/* The features of a row's definition, or -1 if it does what those do not. */
static int features_of(const lks_sample_row *row) {
    const lks_sampling *sampling = &row->sampling;
    if (row->forced_token != LKS_NO_TOKEN || lks_sampling_has_penalties(sampling) ||
        sampling->min_p > 0) {
        return -1;
    }
    return (top_k_of(sampling) > 0 ? LKS_WITH_TOP_K : 0) |
           (sampling->temperature > 0 && sampling->top_p < 1 ? LKS_WITH_TOP_P : 0);
}

static void append_probabilities(const lks_capture *capture, const lks_sample_args *args,
                                 const lks_sample_row *row, size_t index, lks_buffer *target) {
    size_t start = target->length, bytes = sizeof(float) * args->vocabulary;
    lks_capture_read(capture, target, args->logits + index * args->stride, 1, bytes, bytes);
    float *values = (float *)(target->data + start);
    lks_buffer edits = {0};
    if (row->edits > 0) {
        lks_capture_read(capture, &edits, args->edits + row->first_edit, row->edits,
                         sizeof *args->edits, sizeof *args->edits);
    }
    for (int i = 0; i < row->edits; i++) {
        lks_logit_edit edit = ((const lks_logit_edit *)edits.data)[i];
        values[edit.token] += edit.bias;
    }
    lks_buffer_free(&edits);
    float peak = -INFINITY,
          temperature = row->sampling.temperature > 0 ? row->sampling.temperature : 1;
    for (int i = 0; i < args->vocabulary; i++) {
        peak = fmaxf(peak, values[i]);
    }
    double total = 0;
    for (int i = 0; i < args->vocabulary; i++) {
        total += values[i] = expf((values[i] - peak) / temperature);
    }
    for (int i = 0; i < args->vocabulary; i++) {
        values[i] = (float)(values[i] / total);
    }
}

static void read_sampled_rows(lks_capture *capture, const lks_sample_args *args,
                              const lks_sample_row *rows, const int *chosen, int count) {
    lks_buffer *probabilities = lks_snapshot_add(&capture->snapshot, "probs");
    lks_buffer *top_k = lks_snapshot_add(&capture->snapshot, "top_k");
    lks_buffer *top_p = lks_snapshot_add(&capture->snapshot, "top_p");
    bool whole = lks_capture_wants_all(capture, (lks_shape){{count}});
    for (int i = 0; i < count; i++) {
        const lks_sample_row *row = &rows[chosen[i]];
        append_probabilities(capture, args, row, chosen[i], probabilities);
        lks_buffer_append(top_k, &(int32_t){top_k_of(&row->sampling)}, sizeof(int32_t));
        lks_buffer_append(top_p, &row->sampling.top_p, sizeof(float));
        if (whole) {
            expect_output(capture, &args->samples[chosen[i]].token, sizeof(int32_t));
        }
    }
}

/* A step may mix definitions. This takes the first rows of the one that has no workload of their
 * number yet. */
void lks_capture_sampling(lks_capture *capture, const lks_sample_args *args) {
    static const int kinds[] = {LKS_WITH_TOP_K | LKS_WITH_TOP_P, LKS_WITH_TOP_P, LKS_WITH_TOP_K, 0};
    lks_buffer bytes = {0};
    lks_capture_read(capture, &bytes, args->rows, args->count, sizeof *args->rows,
                     sizeof *args->rows);
    const lks_sample_row *rows = (const lks_sample_row *)bytes.data;
    for (size_t kind = 0; kind < LKS_LENGTH(kinds) && !capture->record; kind++) {
        int chosen[MOST_SAMPLED_ROWS], count = 0;
        for (int row = 0; row < args->count && count < MOST_SAMPLED_ROWS; row++) {
            if (features_of(&rows[row]) == kinds[kind]) {
                chosen[count++] = row;
            }
        }
        lks_definition definition = {
            .form = LKS_FORM_SAMPLING, .features = kinds[kind], .sizes = {args->vocabulary}};
        if (count > 0 && lks_capture_begin(capture, definition,
                                           (lks_call_class){.tokens = lks_size_class(count)})) {
            read_sampled_rows(capture, args, rows, chosen, count);
        }
    }
    lks_buffer_free(&bytes);
}

/* ---- The end ---- */

static void read_output(lks_capture *capture, const lks_operand *output) {
    lks_buffer *values = lks_snapshot_add(&capture->snapshot, output->name);
    size_t bytes = capture->output_run_bytes;
    for (size_t i = 0; i < capture->output_runs.count; i++) {
        lks_capture_read(capture, values, capture->output_runs.items[i], 1, bytes, bytes);
        if (output->element == LKS_ELEMENT_I64) { /* our tokens have 32 bits */
            lks_buffer_append(values, &(int32_t){0}, sizeof(int32_t));
        }
    }
}

void lks_capture_end(lks_capture *capture) {
    if (!capture->record) {
        return;
    }
    lks_operands operands = operands_of(capture);
    const lks_operand *output = operands.items;
    while (output->role != LKS_OPERAND_OUTPUT) {
        output++;
    }
    if (capture->output_runs.count > 0) {
        read_output(capture, output);
    }
    lks_record_add_workload(capture->records, capture->record, capture->class, &capture->snapshot);
    if (lks_snapshot_find(&capture->snapshot, output->name)) {
        capture->record->example = capture->snapshot;
        capture->records->bytes += operands.bytes;
    } else {
        lks_snapshot_free(&capture->snapshot);
    }
    free(capture->output_runs.items);
}
