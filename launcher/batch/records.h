/* Cuts a file into records: the text of one request each, found by its brackets and not yet parsed.
 *
 * Records may be lines, objects that span or share lines, or the elements of an array that is the
 * whole file. One whose brackets do not close ends with its line, or with the lines that are
 * indented under it, so it never takes a neighbour with it. */
#pragma once

#include <stdint.h>

#include "launcher/batch/decoder.h"

enum {
    LKS_MAX_RECORD_BYTES = 64 << 20
};

typedef enum {
    LKS_RECORD_WHOLE,      /* its brackets close, though it may be bad JSON in other ways */
    LKS_RECORD_BROKEN,     /* they do not */
    LKS_RECORD_TOO_LARGE,  /* it has no text */
    LKS_RECORD_OPEN_ARRAY, /* nor has this: it stands for the missing end of the file's array */
} lks_record_kind;

typedef struct {
    lks_record_kind kind;
    const char *text; /* valid until the next record */
    size_t length;
    int64_t line; /* where it starts, from 1 */
} lks_record;

typedef enum {
    LKS_READ_ONE,
    LKS_READ_ENDED,
    LKS_READ_FAILED,
} lks_read_status;

typedef struct lks_records lks_records;

/* The decoder stays the caller's. */
lks_records *lks_records_create(lks_decoder *decoder);
void lks_records_destroy(lks_records *records);

lks_read_status lks_records_next(lks_records *records, lks_record *record, lks_error *error);
