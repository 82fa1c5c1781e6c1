#include "weights/model_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/byte_order_mark.h"
#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"

enum {
    /* Read at a time: at most 512 KiB, which is still in the core's cache for hashing and copying.
     */
    RUN_BLOCKS = 8,
};

struct lks_model_file {
    char *path;
    int descriptor;
    lks_model_header header;
    lks_model_index index;
    uint64_t *checksums;
};

/* Opens `path` and reads as much of a header as it holds, leaving the rest as it was. */
static bool open_start(const char *path, int *descriptor, int64_t *file_bytes,
                       lks_model_header *header, lks_error *error) {
    *descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a pipe must not hang it */
    struct stat status;
    if (*descriptor < 0 || fstat(*descriptor, &status) != 0) {
        return LKS_FAIL(error, "cannot open %s: %s", path, strerror(errno));
    }
    if (!S_ISREG(status.st_mode)) {
        return LKS_FAIL(error, "%s is not a regular file", path);
    }
    *file_bytes = status.st_size;
    size_t bytes = (size_t)lks_min(status.st_size, sizeof *header);
    return lks_file_read_at(*descriptor, header, bytes, 0, error) ||
           LKS_FAIL_WITHIN(error, "%s", path);
}

static lks_file_kind classify(const lks_model_header *header) {
    if (memcmp(header->magic, LKS_MODEL_MAGIC, sizeof header->magic) == 0) {
        return LKS_FILE_MODEL;
    }
    const char *start = header->first_page;
    if (memcmp(start, LKS_HDF5_SIGNATURE, strlen(LKS_HDF5_SIGNATURE)) == 0) {
        return LKS_FILE_OTHER_HDF5;
    }
    size_t mark = lks_byte_order_mark_bytes(start, LKS_MODEL_PAGE_BYTES);
    for (size_t i = mark; i < LKS_MODEL_PAGE_BYTES && start[i]; i++) {
        if (!strchr(" \t\r\n", start[i])) {
            return start[i] == '{' ? LKS_FILE_JSON : LKS_FILE_UNKNOWN;
        }
    }
    return LKS_FILE_UNKNOWN;
}

bool lks_file_kind_of(const char *path, lks_file_kind *kind, lks_error *error) {
    int descriptor;
    lks_model_header header = {0};
    bool ok = open_start(path, &descriptor, &(int64_t){0}, &header, error);
    if (descriptor >= 0) {
        close(descriptor);
    }
    *kind = classify(&header);
    return ok;
}

static bool damaged(const lks_model_file *file, const char *part, lks_error *error) {
    return LKS_FAIL(error,
                    "%s is damaged: the checksum of %s does not match; delete the file, and copy "
                    "or convert the model again",
                    file->path, part);
}

static bool check_header(const lks_model_file *file, int64_t file_bytes, lks_error *error) {
    const lks_model_header *header = &file->header;
    lks_file_kind kind = classify(header);
    if (kind != LKS_FILE_MODEL || file_bytes < (int64_t)sizeof *header) {
        return LKS_FAIL(error, "%s is %s; `lockstep convert` makes one from a checkpoint",
                        file->path,
                        kind == LKS_FILE_MODEL || kind == LKS_FILE_OTHER_HDF5
                            ? "HDF5, but is truncated, damaged or not a lockstep model file"
                            : "not an HDF5 model file, or its start is damaged");
    }
    if (header->version != LKS_MODEL_FORMAT_VERSION) {
        return LKS_FAIL(error,
                        "%s has format version %lld, but this lockstep reads version %d; convert "
                        "the model again",
                        file->path, (long long)header->version, LKS_MODEL_FORMAT_VERSION);
    }
    if (XXH3_64bits(header, offsetof(lks_model_header, checksum)) != header->checksum) {
        return damaged(file, "its header", error);
    }
    return file_bytes == header->file_bytes ||
           LKS_FAIL(error, "%s is %s: it has %s bytes in place of %s; copy or convert it again",
                    file->path, file_bytes < header->file_bytes ? "truncated" : "damaged",
                    lks_count(file_bytes).text, lks_count(header->file_bytes).text);
}

static bool read_extent(const lks_model_file *file, lks_extent extent, void *target,
                        lks_error *error) {
    return lks_file_read_at(file->descriptor, target, (size_t)extent.bytes, extent.offset, error) ||
           LKS_FAIL_WITHIN(error, "%s", file->path);
}

static bool invalid_index(const lks_model_file *file, lks_error *error) {
    return LKS_FAIL(error, "%s is damaged: its index is not valid; convert the model again",
                    file->path);
}

/* Returns the contents of one of the header's extents, or NULL. */
static void *read_table(const lks_model_file *file, lks_extent extent, uint64_t checksum,
                        lks_error *error) {
    /* An index is under a thousandth of a large file. */
    int64_t limit = lks_min(file->header.file_bytes, 1 << 30);
    if (extent.bytes <= 0 || extent.bytes > limit || extent.offset < 0 ||
        extent.offset > file->header.file_bytes - extent.bytes) {
        invalid_index(file, error);
        return NULL;
    }
    void *table = lks_allocate((size_t)extent.bytes, 1);
    if (read_extent(file, extent, table, error) &&
        (XXH3_64bits(table, (size_t)extent.bytes) == checksum ||
         damaged(file, "its index", error))) {
        return table;
    }
    free(table);
    return NULL;
}

static int by_path(const void *a, const void *b) {
    return strcmp(((const lks_dataset *)a)->path, ((const lks_dataset *)b)->path);
}

static bool read_index(lks_model_file *file, lks_error *error) {
    const lks_model_header *header = &file->header;
    char *text = read_table(file, header->index, header->index_checksum, error);
    if (!text) {
        return false;
    }
    lks_model_index *index = &file->index;
    bool valid =
        lks_model_index_parse(text, (size_t)header->index.bytes, header->file_bytes, index) &&
        index->blocks == header->checksums.bytes / (int64_t)sizeof(uint64_t);
    free(text);
    if (!valid) {
        return invalid_index(file, error);
    }
    qsort(index->datasets.items, index->datasets.count, sizeof(lks_dataset), by_path);
    file->checksums = read_table(file, header->checksums, header->checksums_checksum, error);
    return file->checksums != NULL;
}

lks_model_file *lks_model_file_open(const char *path, lks_error *error) {
    lks_model_file *file = LKS_NEW(lks_model_file, 1);
    file->path = lks_format("%s", path);
    int64_t bytes = 0;
    if (open_start(path, &file->descriptor, &bytes, &file->header, error) &&
        check_header(file, bytes, error) && read_index(file, error)) {
        return file;
    }
    lks_model_file_close(file);
    return NULL;
}

void lks_model_file_close(lks_model_file *file) {
    if (!file) {
        return;
    }
    if (file->descriptor >= 0) {
        close(file->descriptor);
    }
    free(file->checksums);
    free(file->index.datasets.items);
    free(file->path);
    free(file);
}

const lks_model_index *lks_model_file_index(const lks_model_file *file) {
    return &file->index;
}

int64_t lks_model_file_bytes(const lks_model_file *file) {
    return file->header.file_bytes;
}

int lks_model_file_version(const lks_model_file *file) {
    return (int)file->header.version;
}

unsigned lks_model_file_dtypes(const lks_model_file *file) {
    unsigned dtypes = 0;
    for (size_t i = 0; i < file->index.datasets.count; i++) {
        dtypes |= 1u << file->index.datasets.items[i].format.dtype;
    }
    return dtypes & ~(1u << LKS_BF16);
}

uint64_t lks_model_file_digest(const lks_model_file *file) {
    uint64_t digest = 0;
    for (size_t i = 0; i < file->index.datasets.count; i++) {
        const lks_dataset *dataset = &file->index.datasets.items[i];
        if (lks_dataset_is_tensor(dataset)) {
            size_t blocks = (size_t)dataset->panels * (size_t)dataset->panel_blocks;
            digest = XXH3_64bits_withSeed(file->checksums + dataset->first_block,
                                          blocks * sizeof(uint64_t), digest);
        }
        if (dataset->format.activations || dataset->cache_scale > 0) {
            float facts[] = {dataset->format.activations, dataset->format.input_scale,
                             dataset->cache_scale};
            digest = XXH3_64bits_withSeed(facts, sizeof facts, digest);
        }
    }
    return digest;
}

static bool read_run(const lks_model_file *file, const lks_dataset *dataset, lks_block_run run,
                     char *data, lks_error *error) {
    if (!read_extent(file, lks_block_run_extent(dataset, run), data, error)) {
        return false;
    }
    uint64_t found[RUN_BLOCKS];
    int blocks = lks_block_run_checksums(dataset, run, data, found);
    const uint64_t *stored = file->checksums + lks_block_run_first(dataset, run);
    return memcmp(found, stored, (size_t)blocks * sizeof *found) == 0 ||
           damaged(file, dataset->path, error);
}

static lks_range overlap(lks_range a, lks_range b) {
    int first = (int)lks_max(a.first, b.first);
    return (lks_range){first, (int)lks_min(a.first + a.count, b.first + b.count) - first};
}

/* Where the elements of a slice go. */
typedef struct {
    lks_slice slice;
    char *target;  /* NULL to check them only */
    size_t stride; /* in bytes */
} destination;

static void copy_run(const lks_dataset *dataset, lks_block_run run, const char *data,
                     destination to) {
    lks_range panel = {run.panel * dataset->panel_columns, dataset->panel_columns};
    lks_range rows = overlap(run.rows, to.slice.rows);
    lks_range columns = overlap(panel, to.slice.columns);
    size_t element = (size_t)dataset->element->bytes;
    const char *source = data + (size_t)(columns.first - panel.first) * element;
    char *target = to.target + (size_t)(columns.first - to.slice.columns.first) * element;
    for (int row = rows.first; row < rows.first + rows.count; row++) {
        memcpy(target + (size_t)(row - to.slice.rows.first) * to.stride,
               source + (row - run.rows.first) * dataset->row_bytes,
               (size_t)columns.count * element);
    }
}

static bool read_slice(const lks_model_file *file, const lks_dataset *dataset, destination to,
                       lks_error *error) {
    lks_range rows = to.slice.rows, columns = to.slice.columns;
    if (rows.count == 0 || columns.count == 0) {
        return true;
    }
    int first_row = rows.first - rows.first % dataset->block_rows;
    int end_row =
        (int)lks_min(lks_round_up(rows.first + rows.count, dataset->block_rows), dataset->rows);
    int run_rows = (int)lks_min(RUN_BLOCKS * dataset->block_rows, end_row - first_row);
    int end_panel = (int)lks_divide_up(columns.first + columns.count, dataset->panel_columns);
    char *data = lks_reallocate(NULL, (size_t)run_rows, (size_t)dataset->row_bytes);
    bool ok = true;
    for (int panel = columns.first / dataset->panel_columns; ok && panel < end_panel; panel++) {
        for (int row = first_row; ok && row < end_row; row += run_rows) {
            lks_block_run run = {panel, {row, (int)lks_min(run_rows, end_row - row)}};
            ok = read_run(file, dataset, run, data, error);
            if (ok && to.target) {
                copy_run(dataset, run, data, to);
            }
        }
    }
    free(data);
    return ok;
}

static bool read_whole(const lks_model_file *file, const lks_dataset *dataset, char *target,
                       lks_error *error) {
    destination to = {
        .slice = {.rows = {0, dataset->rows}, .columns = {0, dataset->columns}},
        .target = target,
        .stride = (size_t)dataset->columns * (size_t)dataset->element->bytes,
    };
    return read_slice(file, dataset, to, error);
}

static const lks_dataset *find(const lks_model_file *file, const lks_dataset *wanted) {
    const lks_model_index *index = &file->index;
    return bsearch(wanted, index->datasets.items, index->datasets.count, sizeof *wanted, by_path);
}

bool lks_model_file_assets(const lks_model_file *file, lks_assets *assets, lks_error *error) {
    for (lks_asset asset = 0; asset < LKS_ASSET_COUNT; asset++) {
        lks_dataset wanted = lks_dataset_of_asset(asset, 0);
        const lks_dataset *dataset = find(file, &wanted);
        if (!dataset) {
            continue;
        }
        if (dataset->bytes > LKS_ASSET_MAX_BYTES) {
            return invalid_index(file, error);
        }
        size_t length = (size_t)dataset->bytes;
        assets->files[asset] = (lks_buffer){
            .data = LKS_NEW(char, length + 1), .length = length, .capacity = length + 1};
        if (!read_whole(file, dataset, assets->files[asset].data, error)) {
            return false;
        }
    }
    return true;
}

/* The dataset of a plane that the spec's format has, or NULL if it is not as the spec says. */
static const lks_dataset *find_plane(const lks_model_file *file, const lks_tensor_spec *spec,
                                     lks_plane plane, lks_error *error) {
    lks_dataset wanted = lks_dataset_of_tensor(spec, plane);
    const lks_dataset *dataset = find(file, &wanted);
    const char *name = strchr(wanted.path, '/') + 1;
    if (!dataset) {
        lks_error_set(error, "%s: the tensor %s is missing; convert the model again", file->path,
                      name);
        return NULL;
    }
    if (dataset->rows != wanted.rows || dataset->columns != wanted.columns ||
        dataset->element != wanted.element || !lks_formats_agree(dataset->format, wanted.format)) {
        lks_error_set(error, "%s: the tensor %s is %s [%d, %d], but the model needs %s [%d, %d]",
                      file->path, name, lks_name_format(dataset->format).text, dataset->rows,
                      dataset->columns, lks_name_format(wanted.format).text, wanted.rows,
                      wanted.columns);
        return NULL;
    }
    return dataset;
}

bool lks_model_file_formats(const lks_model_file *file, lks_tensor_specs *specs, lks_error *error) {
    for (size_t i = 0; i < specs->count; i++) {
        lks_tensor_spec *spec = &specs->items[i];
        lks_dataset wanted = lks_dataset_of_tensor(spec, LKS_PLANE_VALUES);
        const lks_dataset *dataset = find(file, &wanted);
        if (dataset && spec->packable) {
            lks_tensor_set_format(spec, dataset->format);
            spec->cache_scale = spec->cache_scale_name ? dataset->cache_scale : 0;
        }
        for (lks_plane plane = 0; plane < LKS_PLANES; plane++) {
            if (lks_has_plane(spec->format, plane) && !find_plane(file, spec, plane, error)) {
                return false;
            }
        }
    }
    return true;
}

bool lks_model_file_read(const lks_model_file *file, const lks_tensor_spec *spec, lks_plane plane,
                         lks_slice slice, void *target, size_t stride, lks_error *error) {
    if (!lks_has_plane(spec->format, plane)) {
        return true;
    }
    const lks_dataset *dataset = find_plane(file, spec, plane, error);
    if (!dataset) {
        return false;
    }
    int first = plane == LKS_PLANE_ROW_SCALES ? 0 : slice.columns.first;
    slice.columns = (lks_range){lks_plane_elements(spec->format, plane, first),
                                lks_plane_elements(spec->format, plane, slice.columns.count)};
    destination to = {.slice = slice, .target = target, .stride = stride};
    return read_slice(file, dataset, to, error);
}

bool lks_model_file_verify(const lks_model_file *file, lks_error *error) {
    const lks_model_index *index = &file->index;
    size_t first_damaged = SIZE_MAX;
#pragma omp parallel for schedule(dynamic) if (file->header.file_bytes > 1 << 24)
    for (size_t i = 0; i < index->datasets.count; i++) {
        lks_error problem;
        if (!read_whole(file, &index->datasets.items[i], NULL, &problem)) {
#pragma omp critical
            if (i < first_damaged) {
                first_damaged = i;
                *error = problem;
            }
        }
    }
    if (first_damaged != SIZE_MAX) {
        return false;
    }
    uint64_t checksum;
    if (!lks_model_structure_checksum(file->descriptor, &file->header, index, &checksum, error)) {
        return LKS_FAIL_WITHIN(error, "%s", file->path);
    }
    return checksum == file->header.structure_checksum || damaged(file, "its HDF5 records", error);
}
