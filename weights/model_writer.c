#include "weights/model_writer.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "weights/draft.h"
#include "weights/hdf5_skeleton.h"
#include "weights/recode.h"

enum {
    BATCH_BYTES = 16 << 20, /* of a tensor's rows in memory, or one block's rows if that is more */
};

typedef struct {
    const lks_model_contents *contents;
    lks_draft draft;
    lks_model_header header;
    lks_model_index index; /* the assets, then the tensors' planes in the order of the specs */
    uint64_t *checksums;
} writer;

static bool write_extent(const writer *self, lks_extent extent, const void *data,
                         lks_error *error) {
    lseek(self->draft.descriptor, extent.offset, SEEK_SET);
    return lks_file_write(self->draft.descriptor, data, (size_t)extent.bytes, error) ||
           LKS_FAIL_WITHIN(error, "%s", self->draft.path);
}

static bool write_run(writer *self, const lks_dataset *dataset, lks_block_run run, const void *data,
                      lks_error *error) {
    lks_block_run_checksums(dataset, run, data,
                            self->checksums + lks_block_run_first(dataset, run));
    return write_extent(self, lks_block_run_extent(dataset, run), data, error);
}

/* `data` holds whole rows. */
static bool write_rows(writer *self, const lks_dataset *dataset, lks_range rows, const char *data,
                       lks_error *error) {
    if (!dataset->column_block) {
        return write_run(self, dataset, (lks_block_run){.rows = rows}, data, error);
    }
    size_t width = (size_t)dataset->row_bytes;
    size_t stride = (size_t)dataset->columns * (size_t)dataset->element->bytes;
    char *gathered = lks_allocate((size_t)rows.count, width);
    bool ok = true;
    for (int panel = 0; ok && panel < dataset->panels; panel++) {
        size_t first = (size_t)panel * width;
        size_t filled = first + width <= stride ? width : stride - first;
        for (size_t row = 0; row < (size_t)rows.count; row++) {
            memcpy(gathered + row * width, data + row * stride + first, filled);
            memset(gathered + row * width + filled, 0, width - filled);
        }
        ok = write_run(self, dataset, (lks_block_run){panel, rows}, gathered, error);
    }
    free(gathered);
    return ok;
}

typedef struct {
    size_t tensor; /* its place among the specs */
    lks_plane plane;
    lks_range rows;
} batch;

static bool read_source(const lks_model_contents *contents, const lks_tensor_spec *spec, batch part,
                        void *target, lks_error *error) {
    if (contents->checkpoint) {
        return lks_checkpoint_read(contents->checkpoint, part.tensor, spec, part.plane, part.rows,
                                   target, error);
    }
    if (contents->file) {
        return lks_model_file_read(contents->file, spec, part.plane,
                                   (lks_slice){part.rows, {0, spec->columns}}, target,
                                   lks_plane_bytes(spec->format, part.plane, spec->columns), error);
    }
    lks_dummy_rows(spec, part.plane, part.rows, target);
    return true;
}

static bool fetch(const lks_model_contents *contents, batch part, void *target, lks_error *error) {
    lks_tensor_spec spec = contents->specs->items[part.tensor];
    if (!contents->quantises || !lks_is_quantised(spec.format.dtype)) {
        return read_source(contents, &spec, part, target, error);
    }
    spec.format = (lks_tensor_format){.dtype = LKS_BF16};
    lks_bf16 *values = lks_reallocate(NULL, (size_t)part.rows.count * spec.columns, sizeof *values);
    bool ok = read_source(contents, &spec, (batch){part.tensor, LKS_PLANE_VALUES, part.rows},
                          values, error);
    if (ok) {
        lks_quantise_rows(values, part.rows.count, spec.columns, part.plane, target);
    }
    free(values);
    return ok;
}

static bool write_plane(writer *self, batch part, const lks_dataset *dataset, lks_error *error) {
    /* However narrow the plane, its rows may be made from BF16 ones. */
    int64_t row_bytes =
        self->contents->specs->items[part.tensor].columns * (int64_t)sizeof(lks_bf16);
    int64_t blocks = lks_max(1, BATCH_BYTES / (dataset->block_rows * row_bytes));
    int step = (int)lks_min(blocks * dataset->block_rows, dataset->rows);
    char *data =
        lks_allocate((size_t)step * (size_t)dataset->columns, (size_t)dataset->element->bytes);
    bool ok = true;
    for (int row = 0; ok && row < dataset->rows; row += step) {
        part.rows = (lks_range){row, (int)lks_min(step, dataset->rows - row)};
        ok = lks_draft_proceed(&self->draft, error) && fetch(self->contents, part, data, error) &&
             write_rows(self, dataset, part.rows, data, error);
    }
    free(data);
    return ok;
}

static void plan_datasets(writer *self) {
    for (lks_asset asset = 0; asset < LKS_ASSET_COUNT; asset++) {
        const lks_buffer *file = &self->contents->assets->files[asset];
        if (file->data) {
            lks_model_index_add(&self->index, lks_dataset_of_asset(asset, file->length));
        }
    }
    const lks_tensor_specs *specs = self->contents->specs;
    for (size_t i = 0; i < specs->count; i++) {
        for (lks_plane plane = 0; plane < LKS_PLANES; plane++) {
            if (lks_has_plane(specs->items[i].format, plane)) {
                lks_model_index_add(&self->index, lks_dataset_of_tensor(&specs->items[i], plane));
            }
        }
    }
}

static bool write_datasets(writer *self, lks_error *error) {
    self->checksums = LKS_NEW(uint64_t, (size_t)self->index.blocks);
    const lks_dataset *dataset = self->index.datasets.items;
    bool ok = true;
    for (lks_asset asset = 0; ok && asset < LKS_ASSET_COUNT; asset++) {
        const char *data = self->contents->assets->files[asset].data;
        ok = !data || write_run(self, dataset++, (lks_block_run){.rows = {0, 1}}, data, error);
    }
    const lks_tensor_specs *specs = self->contents->specs;
    for (batch part = {0}; ok && part.tensor < specs->count; part.tensor++) {
        for (part.plane = 0; ok && part.plane < LKS_PLANES; part.plane++) {
            ok = !lks_has_plane(specs->items[part.tensor].format, part.plane) ||
                 write_plane(self, part, dataset++, error);
        }
    }
    return ok;
}

/* Claims the space first where the file system can, so that a full disk is found at once. */
static bool reserve(writer *self, lks_error *error) {
    int descriptor = self->draft.descriptor;
    off_t bytes = lseek(descriptor, 0, SEEK_END);
    self->header.file_bytes = bytes;
    return fallocate(descriptor, 0, 0, bytes) == 0 || (errno != ENOSPC && errno != EDQUOT) ||
           LKS_FAIL(error, "cannot write its %s: %s", lks_bytes(bytes).text, strerror(errno));
}

static bool lay_out(writer *self, lks_error *error) {
    const lks_draft *draft = &self->draft;
    return (lks_hdf5_skeleton_write(draft->temporary, &self->index, &self->header, error) &&
            reserve(self, error) &&

            lks_model_structure_checksum(draft->descriptor, &self->header, &self->index,
                                         &self->header.structure_checksum, error)) ||
           LKS_FAIL_WITHIN(error, "%s", draft->path);
}

static bool write_tables(writer *self, lks_error *error) {
    lks_model_header *header = &self->header;
    char *text = lks_model_index_format(&self->index);
    header->index_checksum = XXH3_64bits(text, (size_t)header->index.bytes);
    header->checksums_checksum = XXH3_64bits(self->checksums, (size_t)header->checksums.bytes);
    bool ok = write_extent(self, header->index, text, error) &&
              write_extent(self, header->checksums, self->checksums, error);
    free(text);
    return ok;
}

/* Last, since the first page that it covers may hold small datasets. */
static bool write_header(writer *self, lks_error *error) {
    lks_model_header *header = &self->header;
    if (!lks_file_read_at(self->draft.descriptor, header->first_page, LKS_MODEL_PAGE_BYTES, 0,
                          error)) {
        return LKS_FAIL_WITHIN(error, "%s", self->draft.path);
    }
    memcpy(header->magic, LKS_MODEL_MAGIC, sizeof header->magic);
    header->version = LKS_MODEL_FORMAT_VERSION;
    header->checksum = XXH3_64bits(header, offsetof(lks_model_header, checksum));
    return write_extent(self, (lks_extent){.bytes = sizeof *header}, header, error);
}

bool lks_model_file_write(const char *path, const lks_model_contents *contents, lks_error *error) {
    bool dummy =
        contents->file ? lks_model_file_index(contents->file)->dummy : !contents->checkpoint;
    writer self = {.contents = contents, .index = {.dummy = dummy}};
    if (!lks_draft_begin(path, &self.draft, error)) {
        return false;
    }
    plan_datasets(&self);
    bool ok = lay_out(&self, error) && write_datasets(&self, error) && write_tables(&self, error) &&
              write_header(&self, error);
    free(self.checksums);
    free(self.index.datasets.items);
    return lks_draft_end(&self.draft, ok, error);
}
