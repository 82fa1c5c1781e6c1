/* What the CPU's ops share: the device, its threads and their scratch memory.
 *
 * One thread at a time may run ops on a device. */
#pragma once

#include "kernels/cpu/simd/simd.h"
#include "kernels/device.h"

/* Host memory that is kept between ops, and grows to the most that one has needed. */
typedef struct {
    char *memory;
    size_t bytes;
} lks_cpu_scratch;

/* Aligned to a cache line. What the scratch held before is lost. */
void *lks_cpu_reserve(lks_cpu_scratch *scratch, size_t bytes);

/* What one thread works with. */
typedef struct {
    const lks_simd *simd;
    lks_cpu_scratch scratch;
} lks_cpu_worker;

typedef struct lks_cpu_team lks_cpu_team;

/* The calling thread is one of the `threads`. The team is smaller if the system refuses more. */
lks_cpu_team *lks_cpu_team_start(int threads, const lks_simd *simd);
void lks_cpu_team_stop(lks_cpu_team *team);

typedef struct {
    lks_device device;
    const lks_simd *simd;
    int threads;
    lks_cpu_team *team;
    lks_cpu_scratch shared; /* for what all of an op's tasks read */
} lks_cpu;

/* As lks_cpu_open, which picks the widest loops that the processor can run. */
lks_device *lks_cpu_open_with(int threads, const lks_simd *simd);

typedef void lks_cpu_task(lks_cpu_worker *worker, const void *context, int index);

/* Runs tasks [0, count), in any order. `cost` is roughly the cycles that one takes: work that is
 * too small to repay waking the other threads stays on this one. */
void lks_cpu_run(lks_device *device, lks_cpu_task *task, const void *context, int count,
                 int64_t cost);

/* The largest magnitude, NaN aside. */
float lks_cpu_peak(const lks_bf16 *values, int count);
void lks_cpu_to_fp8(const lks_bf16 *values, int count, float scale, lks_fp8 *output);

/* One row of the quantise op, with `values` in place of its input. */
void lks_cpu_quantise_row(const lks_quantise_args *args, size_t row, const lks_bf16 *values);

/* The attention op, but each query sees the first `positions` positions, wherever it is. */
void lks_cpu_attention_to_all(lks_device *device, const lks_attention_args *args, int positions);

void lks_cpu_fill_dummy(lks_device *device, const lks_fill_dummy_args *args);
void lks_cpu_fill_codes(lks_device *device, const lks_fill_codes_args *args);
void lks_cpu_pack(lks_device *device, const lks_matrix *matrix);
void lks_cpu_embed(lks_device *device, const lks_embed_args *args);
void lks_cpu_add_norm(lks_device *device, const lks_add_norm_args *args);
void lks_cpu_quantise(lks_device *device, const lks_quantise_args *args);
void lks_cpu_linear(lks_device *device, const lks_linear_args *args);
void lks_cpu_tree_linear(lks_device *device, const lks_tree_linear_args *args);
void lks_cpu_adapt(lks_device *device, const lks_adapt_args *args);
void lks_cpu_sum_tree(lks_device *device, const lks_sum_tree_args *args);
void lks_cpu_gate(lks_device *device, const lks_gate_args *args);
void lks_cpu_blend(lks_device *device, const lks_blend_args *args);
void lks_cpu_cap(lks_device *device, const lks_cap_args *args);
void lks_cpu_rotate(lks_device *device, const lks_rotate_args *args);
void lks_cpu_attention(lks_device *device, const lks_attention_args *args);
void lks_cpu_delta_rule(lks_device *device, const lks_delta_args *args);
void lks_cpu_route(lks_device *device, const lks_route_args *args);
void lks_cpu_experts(lks_device *device, const lks_experts_args *args);
void lks_cpu_gather(lks_device *device, const lks_gather_args *args);
void lks_cpu_expect_images(lks_device *device, lks_image_heads shape);
void lks_cpu_prepare_patches(lks_device *device, const lks_prepare_patches_args *args);
void lks_cpu_layer_norm(lks_device *device, const lks_layer_norm_args *args);
void lks_cpu_linear_gelu(lks_device *device, const lks_linear_gelu_args *args);
void lks_cpu_rotate_patches(lks_device *device, const lks_rotate_patches_args *args);
void lks_cpu_image_attention(lks_device *device, const lks_image_attention_args *args);
void lks_cpu_move_rows(lks_device *device, const lks_move_rows_args *args);
void lks_cpu_scatter(lks_device *device, const lks_scatter_args *args);
void lks_cpu_copy_pages(lks_device *device, const lks_copy_pages_args *args);
void lks_cpu_sample(lks_device *device, const lks_sample_args *args);
void lks_cpu_remember(lks_device *device, const lks_remember_args *args);
