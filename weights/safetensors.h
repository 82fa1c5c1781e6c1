/* Reads one safetensors file: its header, which is not trusted, and its values. */
#pragma once

#include "base/array.h"
#include "base/error.h"
#include "kernels/formats.h"

enum {
    LKS_SAFETENSOR_MAX_DIMENSIONS = 8
};

typedef struct {
    char *name;
    const char *path; /* of its file; borrowed */
    char dtype[16];   /* as the header spells it */
    int dimensions;
    int64_t shape[LKS_SAFETENSOR_MAX_DIMENSIONS];
    int64_t offset, bytes; /* within the file, and checked against its size */
} lks_safetensor;

typedef LKS_ARRAY(lks_safetensor) lks_safetensors;

/* Appends the file's tensors. On failure some may have been appended. */
bool lks_safetensors_list(const char *path, lks_safetensors *tensors, lks_error *error);
void lks_safetensors_free(lks_safetensors *tensors);

/* `tensors` are sorted by name. NULL if none has it. */
const lks_safetensor *lks_safetensors_find(const lks_safetensors *tensors, const char *name);
void lks_safetensors_sort(lks_safetensors *tensors);

/* Whether it is BF16, F16 or F32. */
bool lks_safetensor_is_real(const lks_safetensor *tensor);

int64_t lks_safetensor_elements(const lks_safetensor *tensor);

/* `count` runs of `length` elements, which start `stride` apart. */
typedef struct {
    int64_t first, stride;
    int count, length;
} lks_runs;

typedef enum {
    LKS_AS_BF16,   /* real values, rounded to nearest */
    LKS_AS_F32,    /* real values */
    LKS_AS_STORED, /* a real dtype, F8_E4M3, U8, I8 or I32 */
    LKS_AS_BYTES,  /* the same, with runs that count bytes */
} lks_reading;

/* Reads the runs, which lie within the tensor, one after the other into `target`. */
bool lks_safetensor_read(const lks_safetensor *tensor, lks_runs runs, lks_reading reading,
                         void *target, lks_error *error);
