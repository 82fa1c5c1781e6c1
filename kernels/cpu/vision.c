/* The image encoder's ops that work on one row at a time. */
#include "kernels/cpu/cpu.h"

static void prepare_patch(lks_cpu_worker *worker, const void *context, int index) {
    (void)worker;
    const lks_prepare_patches_args *args = context;
    size_t patch = index;
    lks_patch_place place = args->places[patch];
    lks_bf16 *value = args->values + patch * LKS_CHANNELS * args->frames * args->area;
    for (int channel = 0; channel < LKS_CHANNELS; channel++) {
        size_t plane = (patch * LKS_CHANNELS + channel) * args->area;
        for (int frame = 0; frame < args->frames; frame++) {
            for (int i = 0; i < args->area; i++) {
                float level = place.rows ? (float)args->pixels[plane + i] : args->mean[channel];
                *value++ = lks_to_bf16((level - args->mean[channel]) / args->deviation[channel]);
            }
        }
    }
    lks_table_lines down = lks_table_lines_of(place.row, place.rows, args->table_side);
    lks_table_lines across = lks_table_lines_of(place.column, place.columns, args->table_side);
    for (int i = 0; i < args->hidden; i++) {
        args->positions[patch * args->hidden + i] = lks_patch_position(args, down, across, i);
    }
}

void lks_cpu_prepare_patches(lks_device *device, const lks_prepare_patches_args *args) {
    lks_cpu_run(device, prepare_patch, args, args->patches, 10 * (int64_t)args->hidden);
}

static void normalise_row(lks_cpu_worker *worker, const void *context, int row) {
    const lks_layer_norm_args *args = context;
    int width = args->width;
    size_t first = (size_t)row * width;
    lks_bf16 *residual = args->residual + first;
    float *x = lks_cpu_reserve(&worker->scratch, sizeof *x * width);
    if (args->input) {
#pragma omp simd
        for (int i = 0; i < width; i++) {
            x[i] = lks_from_bf16(residual[i]);
        }
        worker->simd->narrow(x, args->input + first, residual, width);
    }
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < width; i++) {
        x[i] = lks_from_bf16(residual[i]);
        sum += x[i];
    }
    float mean = sum / (float)width;
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int i = 0; i < width; i++) {
        squares += (x[i] - mean) * (x[i] - mean);
    }
    float inverse = 1 / sqrtf(squares / (float)width + args->epsilon);
#pragma omp simd
    for (int i = 0; i < width; i++) {
        x[i] = (x[i] - mean) * inverse * lks_from_bf16(args->weight[i]);
    }
    worker->simd->narrow(x, args->bias, args->output + first, width);
}

void lks_cpu_layer_norm(lks_device *device, const lks_layer_norm_args *args) {
    lks_cpu_run(device, normalise_row, args, args->rows, 3 * (int64_t)args->width);
}

/* It is the gate op, with ones to multiply by. */
static void activate_row(lks_cpu_worker *worker, const void *context, int row) {
    const lks_linear_gelu_args *args = context;
    size_t width = args->weight.rows;
    lks_bf16 *ones = lks_cpu_reserve(&worker->scratch, sizeof *ones * width);
    lks_gate_args gate = {.input = args->output + row * width,
                          .factors = ones,
                          .output = args->output + row * width,
                          .kind = args->exact ? LKS_GATE_GELU : LKS_GATE_GELU_TANH,
                          .width = args->weight.rows};
#pragma omp simd
    for (size_t i = 0; i < width; i++) {
        ones[i] = lks_to_bf16(1);
    }
    worker->simd->gate(&gate, 0);
}

void lks_cpu_linear_gelu(lks_device *device, const lks_linear_gelu_args *args) {
    lks_linear_args product = lks_before_gelu(args);
    int64_t width = args->weight.rows;
    lks_cpu_linear(device, &product);
    lks_cpu_run(device, activate_row, args, width ? args->tokens : 0, 3 * width);
}

static void rotate_patch(lks_cpu_worker *worker, const void *context, int patch) {
    const lks_rotate_patches_args *args = context;
    int head_dim = args->shape.head_dim, half = head_dim / 2;
    float *cosines = lks_cpu_reserve(&worker->scratch, sizeof(float) * 2 * head_dim);
    float *sines = cosines + half, *turned = cosines + head_dim;
    for (int i = 0; i < half; i++) {
        sincosf(lks_patch_angle(args, args->places[patch], i), &sines[i], &cosines[i]);
    }
    lks_bf16 *head = args->qkv + (size_t)patch * 3 * args->shape.heads * head_dim;
    for (int done = 0; done < 2 * args->shape.heads; done++, head += head_dim) {
#pragma omp simd
        for (int i = 0; i < half; i++) {
            float x = lks_from_bf16(head[i]), y = lks_from_bf16(head[half + i]);
            turned[i] = x * cosines[i] - y * sines[i];
            turned[half + i] = y * cosines[i] + x * sines[i];
        }
        worker->simd->narrow(turned, NULL, head, head_dim);
    }
}

void lks_cpu_rotate_patches(lks_device *device, const lks_rotate_patches_args *args) {
    int64_t cost = (30 + 2 * (int64_t)args->shape.heads) * args->shape.head_dim;
    lks_cpu_run(device, rotate_patch, args, args->patches, cost);
}

static void move_row(lks_cpu_worker *worker, const void *context, int index) {
    (void)worker;
    const lks_move_rows_args *args = context;
    size_t width = args->width;
    const lks_bf16 *source = args->source + args->moves[index].source * width;
    lks_bf16 *target = args->target + args->moves[index].target * width;
    for (size_t i = 0; i < width; i++) {
        target[i] = args->adds ? lks_to_bf16(lks_from_bf16(target[i]) + lks_from_bf16(source[i]))
                               : source[i];
    }
}

void lks_cpu_move_rows(lks_device *device, const lks_move_rows_args *args) {
    lks_cpu_run(device, move_row, args, args->count, 2 * (int64_t)args->width);
}
