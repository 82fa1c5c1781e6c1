/* Reads lockstep's HDF5 model file, whose format is in docs/model-file.md. Every byte is checked
 * before it is used. Messages name the file. Any number of threads may read at once. */
#pragma once

#include "weights/model_format.h"

typedef enum {
    LKS_FILE_MODEL,      /* it starts as a model file does, though it may be damaged */
    LKS_FILE_OTHER_HDF5, /* or a model file whose header is lost */
    LKS_FILE_JSON,
    LKS_FILE_UNKNOWN,
} lks_file_kind;

/* Tells what a regular file is from its first bytes. */
bool lks_file_kind_of(const char *path, lks_file_kind *kind, lks_error *error);

typedef struct lks_model_file lks_model_file;

/* Opens the file and reads its index, but no weights. It takes no lock and writes nothing. */
lks_model_file *lks_model_file_open(const char *path, lks_error *error);
void lks_model_file_close(lks_model_file *file);

/* Its datasets, sorted by path. */
const lks_model_index *lks_model_file_index(const lks_model_file *file);

int64_t lks_model_file_bytes(const lks_model_file *file);

int lks_model_file_version(const lks_model_file *file);

/* The quantised formats of its tensors, as bits 1 << lks_dtype. */
unsigned lks_model_file_dtypes(const lks_model_file *file);

/* Gives BF16 specs the formats and the scales that their tensors have here. A tensor that is
 * missing or has another shape is an error. */
bool lks_model_file_formats(const lks_model_file *file, lks_tensor_specs *specs, lks_error *error);

/* A hash of the contents of its tensors. */
uint64_t lks_model_file_digest(const lks_model_file *file);

/* Reads into zeroed `assets`, which the caller frees either way. */
bool lks_model_file_assets(const lks_model_file *file, lks_assets *assets, lks_error *error);

/* Reads `slice` of a tensor in one of its planes, and only the stored blocks that overlap it, whose
 * checksums it checks. The slice counts the tensor's own columns, and starts on a group and on a
 * byte. Each row of it fills lks_plane_bytes of its columns, which is nothing if the format lacks
 * the plane, and rows of `target` are `stride` bytes apart. A tensor that is missing or has another
 * shape or format than `spec` is an error. */
bool lks_model_file_read(const lks_model_file *file, const lks_tensor_spec *spec, lks_plane plane,
                         lks_slice slice, void *target, size_t stride, lks_error *error);

/* Checks every byte of the file. */
bool lks_model_file_verify(const lks_model_file *file, lks_error *error);
