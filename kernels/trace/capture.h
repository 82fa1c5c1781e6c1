/* Notes a call of an op in its definition's record, reading from the device what that needs. A
 * capture begins before the op is queued and ends after. Reading waits for the device, but is rare:
 * only the first call of a class is read. */
#pragma once

#include "kernels/device.h"
#include "kernels/trace/records.h"

typedef struct {
    lks_device *device;
    const lks_ops *ops; /* that are not traced */
    lks_records *records;

    lks_record *record; /* NULL if nothing is being read */
    lks_call_class class;
    lks_snapshot snapshot;
    /* For an example: where the op leaves its first output, as runs of `bytes`. */
    LKS_ARRAY(const void *) output_runs;
    size_t output_run_bytes;
} lks_capture;

/* Each takes a capture that has only its first three members. */
void lks_capture_norm(lks_capture *capture, const lks_add_norm_args *args);
void lks_capture_gemm(lks_capture *capture, const lks_linear_args *args);
void lks_capture_gate(lks_capture *capture, const lks_linear_args *args);
void lks_capture_experts(lks_capture *capture, const lks_experts_args *args);
void lks_capture_sampling(lks_capture *capture, const lks_sample_args *args);
void lks_capture_attention(lks_capture *capture, const lks_attention_args *args, lks_form form);

void lks_capture_end(lks_capture *capture);

/* ---- The steps that those are made of ---- */

/* Counts the call, and returns whether it is to be read. */
bool lks_capture_begin(lks_capture *capture, lks_definition definition, lks_call_class class);

/* Sets the shape, and returns whether all operands are to be read. */
bool lks_capture_wants_all(lks_capture *capture, lks_shape shape);

/* Appends `rows` runs of device memory, which lie `stride` bytes apart. */
void lks_capture_read(const lks_capture *capture, lks_buffer *target, const void *source,
                      size_t rows, size_t bytes, size_t stride);

/* The next power of two, for the classes of calls whose sizes seldom recur. */
int lks_size_class(int size);

/* Writes `count` BF16 matrices that follow each other to the host, row by row. */
void lks_copy_plain_rows(lks_device *device, const lks_ops *ops, lks_matrix first, int count,
                         lks_bf16 *target);
