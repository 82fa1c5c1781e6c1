/* The model file's format (docs/model-file.md), as its reader and its writer share it.
 *
 * HDF5 describes every dataset for other tools. lockstep finds them through a header at a fixed
 * place and an index instead, so that it interprets no byte before it has checked it. */
#pragma once

#include "weights/assets.h"
#include "weights/tensor.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "numbers are stored as they are held");

#define LKS_HDF5_SIGNATURE "\x89HDF\r\n\x1A\n"
#define LKS_MODEL_MAGIC "lockstep"

enum {
    LKS_MODEL_FORMAT_VERSION = 2,
    LKS_MODEL_PAGE_BYTES = 4096,
};

typedef struct {
    int64_t offset, bytes;
} lks_extent;

/* The first two pages of the file. */
typedef struct {
    char first_page[LKS_MODEL_PAGE_BYTES]; /* HDF5's own; the rest is the dataset /header */
    char magic[8];
    int64_t version;
    int64_t file_bytes;
    lks_extent index, checksums;
    uint64_t index_checksum, checksums_checksum;
    uint64_t structure_checksum; /* see lks_model_structure_checksum */
    char zeros[LKS_MODEL_PAGE_BYTES - 88];
    uint64_t checksum; /* of all the bytes before it */
} lks_model_header;

_Static_assert(sizeof(lks_model_header) == 2 * (size_t)LKS_MODEL_PAGE_BYTES, "it is two pages");

typedef struct {
    const char *name;
    int bytes;
} lks_element;

/* A tensor's plane or an asset: a matrix stored as panels of columns, one after the other, each of
 * them row by row. Every run of `block_rows` rows of a panel is a block, and has a checksum. */
typedef struct {
    char path[152]; /* within the file: "tensors/NAME" or "assets/NAME" */
    const lks_element *element;
    int rows, columns;
    bool is_vector;
    int column_block; /* the width of a panel, the last one padded with zeros; 0 for one panel */
    int64_t offset;
    /* Of a tensor, with its first plane; else zero. */
    lks_tensor_format format;
    float cache_scale;

    /* Set by lks_model_index_add. */
    int panels, panel_columns;
    int64_t row_bytes; /* within a panel */
    int64_t bytes;
    int block_rows, panel_blocks;
    int64_t first_block; /* in the file's table of checksums */
} lks_dataset;

/* How many of its dataset's elements `columns` columns of a row take up in a plane. */
int lks_plane_elements(lks_tensor_format format, lks_plane plane, int columns);

lks_dataset lks_dataset_of_tensor(const lks_tensor_spec *spec, lks_plane plane);
lks_dataset lks_dataset_of_asset(lks_asset asset, size_t bytes);
bool lks_dataset_is_tensor(const lks_dataset *dataset);

/* Some rows of one panel, from the start of a block to the end of a block. */
typedef struct {
    int panel;
    lks_range rows;
} lks_block_run;

lks_extent lks_block_run_extent(const lks_dataset *dataset, lks_block_run run);

/* The place of the run's first block in the table of checksums. */
int64_t lks_block_run_first(const lks_dataset *dataset, lks_block_run run);

/* Writes the checksum of each block of `data`, which holds the run, and returns their number. */
int lks_block_run_checksums(const lks_dataset *dataset, lks_block_run run, const char *data,
                            uint64_t *checksums);

typedef struct {
    LKS_ARRAY(lks_dataset) datasets;
    int64_t blocks;
    bool dummy; /* the weights are random */
} lks_model_index;

void lks_model_index_add(lks_model_index *index, lks_dataset dataset);

/* The index as JSON, which the caller frees. */
char *lks_model_index_format(const lks_model_index *index);

/* Returns false unless `text` describes datasets that lie within `file_bytes`. */
bool lks_model_index_parse(const char *text, size_t length, int64_t file_bytes,
                           lks_model_index *index);

/* The checksum of what no other checksum covers: HDF5's own records, and padding. */
bool lks_model_structure_checksum(int descriptor, const lks_model_header *header,
                                  const lks_model_index *index, uint64_t *checksum,
                                  lks_error *error);
