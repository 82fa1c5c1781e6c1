/* A device: its ops, its memory, and one queue of work that runs in order. The CPU is a device
 * whose queue is always empty, because every call does its work before it returns. */
#pragma once

#include "base/error.h"
#include "kernels/ops.h"

typedef enum {
    LKS_DEVICE_AUTO, /* a choice, never the kind of an open device */
    LKS_DEVICE_CPU,
    LKS_DEVICE_CUDA,
} lks_device_kind;

typedef struct lks_profile lks_profile;
typedef struct lks_tracer lks_tracer;
typedef struct lks_dispatcher lks_dispatcher;
typedef struct lks_marker lks_marker; /* a point in the queue */
typedef struct lks_graph lks_graph;   /* recorded work */

/* `rows` runs of `bytes`, between any two of host and device memory. Strides are in bytes. */
typedef struct {
    void *target;
    const void *source;
    size_t bytes, rows, target_stride, source_stride;
} lks_copy_args;

typedef struct {
    size_t total, free;
} lks_device_memory;

typedef struct {
    void (*close)(lks_device *);

    /* Zeroed and aligned to 256 bytes, or NULL. Staging memory is host memory that queued copies
     * can use without making the host wait. Releasing NULL does nothing. */
    void *(*allocate)(lks_device *, size_t bytes, lks_error *);
    void (*release)(lks_device *, void *memory);
    void *(*allocate_staging)(lks_device *, size_t bytes, lks_error *);
    void (*release_staging)(lks_device *, void *memory);
    lks_device_memory (*memory)(lks_device *); /* of the whole card, or what the job may have */

    void (*copy)(lks_device *, const lks_copy_args *);
    void (*zero)(lks_device *, void *target, size_t bytes);
    /* Reads a multiple of 256 bytes as fast as they can be read, for no purpose but to be timed. */
    void (*read_through)(lks_device *, const void *source, size_t bytes);

    /* Waits for the queue. Reports the first failure of anything that was ever queued. */
    bool (*finish)(lks_device *, lks_error *);

    lks_marker *(*create_marker)(lks_device *);
    void (*destroy_marker)(lks_device *, lks_marker *);
    void (*mark)(lks_device *, lks_marker *);
    bool (*reached)(lks_device *, lks_marker *); /* also true after a failure; never waits */
    bool (*healthy)(lks_device *, lks_error *);  /* as `finish`, without waiting */
    double (*seconds_between)(lks_device *, lks_marker *start, lks_marker *end); /* once reached */

    /* NULL on a device without graphs. Work queued between begin and end is recorded, not run. */
    void (*begin_graph)(lks_device *);
    lks_graph *(*end_graph)(lks_device *, lks_error *);
    void (*replay)(lks_device *, lks_graph *);
    void (*destroy_graph)(lks_device *, lks_graph *);

    /* For running others' kernels; NULL on the CPU. The first gives the queue's own handle and the
     * device's number. The second waits for all of the device's work, and forgets any failure
     * unless it has left the device unusable. */
    void *(*lend_queue)(lks_device *, int *ordinal);
    bool (*recover)(lks_device *, lks_error *);
} lks_runtime;

struct lks_device {
    const lks_ops *ops;
    const lks_runtime *runtime;
    lks_profile *profile;       /* NULL unless its steps are being timed */
    lks_tracer *tracer;         /* or its calls recorded */
    lks_dispatcher *dispatcher; /* or its ops replaced */
    lks_device_kind kind;
    char name[256];
    char instructions[32]; /* equal for devices that round alike, such as "AVX2" */
    /* Set before the first op, to keep a token's bits from depending on the other tokens, or on
     * whether it is decoded or in a prompt. On the CPU they never do. */
    bool deterministic;
    char address[16];          /* equal bytes for ranks of a node that opened the same hardware */
    char sysfs_folder[48];     /* a card's; empty for the CPU */
    bool multiplies_fp8;       /* or else FP8 weights are unpacked, and want BF16 activations */
    int attention_parallelism; /* for lks_attention_shape */
};

/* One run of bytes. */
static inline void lks_device_copy(lks_device *device, void *target, const void *source,
                                   size_t bytes) {
    lks_copy_args args = {target, source, bytes, 1, bytes, bytes};
    device->runtime->copy(device, &args);
}

/* Dense rows of dummy values, numbered from 0. */
static inline void lks_fill_rows(lks_device *device, lks_bf16 *target, int rows, int columns,
                                 lks_dummy dummy) {
    lks_fill_dummy_args args = {.target = target,
                                .rows = rows,
                                .columns = columns,
                                .target_stride = columns,
                                .dummy = dummy,
                                .index_stride = (uint64_t)columns};
    device->ops->fill_dummy(device, &args);
}

lks_device *lks_cpu_open(int threads);

/* On CUDA, the hidden size and the head size are multiples of 8 up to these. */
enum {
    LKS_CUDA_MAX_HIDDEN = 16384,
    LKS_CUDA_MAX_HEAD_DIM = 512,
};

/* And the delta rule's heads are multiples of 8. */
enum {
    LKS_CUDA_MAX_DELTA_DIM = 128,
    LKS_CUDA_MAX_DELTA_TAPS = 8,
};

/* The number of GPUs that this build can use. When it is zero, `why_none` says why. */
int lks_cuda_count(lks_error *why_none);

/* `portable` leaves out what only Hopper and later have. */
lks_device *lks_cuda_open(int ordinal, bool portable, lks_error *error);

/* A little more than is resident at once on a GPU's multiprocessors, to even out the last wave. */
static inline int lks_cuda_attention_parallelism(int processors) {
    return 4 * processors;
}
