/* What a trace keeps of each definition, within fixed limits. */
#pragma once

#include "base/array.h"
#include "base/buffer.h"
#include "kernels/trace/definitions.h"

/* Some of the operands of one call, on the host. */
typedef struct {
    lks_shape shape;
    struct {
        const char *name;
        lks_buffer values;
    } tensors[LKS_MAX_OPERANDS];
    int count;
} lks_snapshot;

/* Where to append the operand's values, and those values or NULL. */
lks_buffer *lks_snapshot_add(lks_snapshot *snapshot, const char *name);
const lks_buffer *lks_snapshot_find(const lks_snapshot *snapshot, const char *name);
void lks_snapshot_free(lks_snapshot *snapshot);

/* Calls of one class make one workload. */
typedef struct {
    int tokens, pages;
} lks_call_class;

typedef struct {
    lks_call_class class;
    int64_t calls;
    lks_snapshot first; /* its traced operands */
} lks_workload;

typedef struct {
    lks_definition definition;
    lks_definition_name name;
    LKS_ARRAY(lks_workload) workloads;
    lks_snapshot example; /* every input of a small call, and its output; or empty */
} lks_record;

typedef struct {
    LKS_ARRAY(lks_record *) all;
    size_t bytes; /* of their snapshots */
} lks_records;

/* Makes it if need be. NULL for LKS_FORM_NONE. */
lks_record *lks_record_of(lks_records *records, const lks_definition *definition);

/* Counts a call. Returns false if its class is new. */
bool lks_record_count(lks_record *record, lks_call_class class);

/* Whether a call of this shape should be kept as the example. */
bool lks_record_wants_example(const lks_records *records, const lks_record *record,
                              lks_shape shape);

/* Copies what a new class's workload needs from the snapshot, if there is room. */
void lks_record_add_workload(lks_records *records, lks_record *record, lks_call_class class,
                             const lks_snapshot *snapshot);

void lks_records_free(lks_records *records);
