#include "weights/model_format.h"

#include <jansson.h>
#include <xxhash.h>

#include "base/file.h"
#include "base/memory.h"

enum {
    BLOCK_BYTES = 64 << 10,
    MAX_BLOCK_ROWS = 512, /* bounds what the writer holds of a tensor with narrow panels */
    MAX_SIDE = 1 << 28,   /* keeps every size within 64 bits */
};

static const lks_element BF16 = {"BF16", 2}, F32 = {"F32", 4}, U8 = {"U8", 1};

static const lks_element *find_element(const char *name) {
    const lks_element *elements[] = {&BF16, &F32, &U8};
    for (size_t i = 0; i < LKS_LENGTH(elements); i++) {
        if (strcmp(elements[i]->name, name) == 0) {
            return elements[i];
        }
    }
    return NULL;
}

static const lks_element *plane_element(lks_dtype dtype, lks_plane plane) {
    if (plane == LKS_PLANE_VALUES) {
        return lks_is_quantised(dtype) ? &U8 : &BF16;
    }
    if (plane == LKS_PLANE_ROW_SCALES || dtype == LKS_FP8_BLOCKS) {
        return &F32;
    }
    return dtype == LKS_INT4 ? &BF16 : &U8;
}

int lks_plane_elements(lks_tensor_format format, lks_plane plane, int columns) {
    return (int)lks_plane_bytes(format, plane, columns) / plane_element(format.dtype, plane)->bytes;
}

lks_dataset lks_dataset_of_tensor(const lks_tensor_spec *spec, lks_plane plane) {
    static const char *const suffixes[LKS_PLANES] = {"", ".groups", ".row_scales"};
    int column_block = plane == LKS_PLANE_ROW_SCALES ? 0 : spec->column_block;
    lks_dataset dataset = {
        .element = plane_element(spec->format.dtype, plane),
        .rows = spec->rows,
        .columns = lks_plane_elements(spec->format, plane, spec->columns),
        .is_vector = spec->is_vector,
        .column_block = lks_plane_elements(spec->format, plane, column_block),
    };
    if (plane == LKS_PLANE_VALUES) {
        dataset.format = spec->format;
        dataset.cache_scale = spec->cache_scale;
    }
    snprintf(dataset.path, sizeof dataset.path, "tensors/%s%s", spec->name, suffixes[plane]);
    return dataset;
}

lks_dataset lks_dataset_of_asset(lks_asset asset, size_t bytes) {
    lks_dataset dataset = {.element = &U8, .rows = 1, .columns = (int)bytes, .is_vector = true};
    snprintf(dataset.path, sizeof dataset.path, "assets/%s", lks_asset_name(asset));
    return dataset;
}

bool lks_dataset_is_tensor(const lks_dataset *dataset) {
    return strncmp(dataset->path, "tensors/", strlen("tensors/")) == 0;
}

lks_extent lks_block_run_extent(const lks_dataset *dataset, lks_block_run run) {
    int64_t rows_before = (int64_t)run.panel * dataset->rows + run.rows.first;
    return (lks_extent){.offset = dataset->offset + rows_before * dataset->row_bytes,
                        .bytes = run.rows.count * dataset->row_bytes};
}

int64_t lks_block_run_first(const lks_dataset *dataset, lks_block_run run) {
    return dataset->first_block + (int64_t)run.panel * dataset->panel_blocks +
           run.rows.first / dataset->block_rows;
}

int lks_block_run_checksums(const lks_dataset *dataset, lks_block_run run, const char *data,
                            uint64_t *checksums) {
    int count = 0;
    for (int row = 0; row < run.rows.count; row += dataset->block_rows) {
        int64_t bytes = lks_min(dataset->block_rows, run.rows.count - row) * dataset->row_bytes;
        checksums[count++] = XXH3_64bits(data + row * dataset->row_bytes, (size_t)bytes);
    }
    return count;
}

void lks_model_index_add(lks_model_index *index, lks_dataset dataset) {
    int width = dataset.column_block;
    dataset.panels = width ? (int)lks_divide_up(dataset.columns, width) : 1;
    dataset.panel_columns = width ? width : dataset.columns;
    dataset.row_bytes = (int64_t)dataset.panel_columns * dataset.element->bytes;
    dataset.bytes = dataset.row_bytes * dataset.rows * dataset.panels;
    int64_t fitting_rows = BLOCK_BYTES / lks_max(dataset.row_bytes, 1);
    dataset.block_rows = (int)lks_max(1, lks_min(fitting_rows, MAX_BLOCK_ROWS));
    dataset.panel_blocks = (int)lks_divide_up(dataset.rows, dataset.block_rows);
    dataset.first_block = index->blocks;
    index->blocks += (int64_t)dataset.panels * dataset.panel_blocks;
    LKS_PUSH(&index->datasets, dataset);
}

#define INDEX_FIELDS "{s:b, s:o}"
#define DATASET_FIELDS "{s:s, s:s, s:I, s:I, s:b, s:I, s:I}"

#define FORMAT_FIELDS "{s:s, s:i, s:s, s:f}"

static void add_format(const lks_dataset *dataset, json_t *entry) {
    lks_tensor_format format = dataset->format;
    if (lks_is_quantised(format.dtype)) {
        json_object_set_new(entry, "format",
                            json_pack(FORMAT_FIELDS, "name", lks_dtype_name(format.dtype), "group",
                                      format.group, "activations",
                                      lks_quantisation_name(format.activations), "input_scale",
                                      (double)format.input_scale));
    }
    if (dataset->cache_scale > 0) {
        json_object_set_new(entry, "cache_scale", json_real(dataset->cache_scale));
    }
}

char *lks_model_index_format(const lks_model_index *index) {
    json_t *list = json_array();
    for (size_t i = 0; i < index->datasets.count; i++) {
        const lks_dataset *dataset = &index->datasets.items[i];
        json_t *entry =
            json_pack(DATASET_FIELDS, "path", dataset->path, "dtype", dataset->element->name,
                      "rows", (json_int_t)dataset->rows, "columns", (json_int_t)dataset->columns,
                      "vector", dataset->is_vector, "column_block",
                      (json_int_t)dataset->column_block, "offset", (json_int_t)dataset->offset);
        add_format(dataset, entry);
        json_array_append_new(list, entry);
    }
    json_t *root = json_pack(INDEX_FIELDS, "dummy", index->dummy, "datasets", list);
    char *text = json_dumps(root, JSON_COMPACT);
    json_decref(root);
    return text;
}

static bool is_side(json_int_t size) {
    return size >= 0 && size <= MAX_SIDE;
}

/* Whether the kernels take it. */
static bool is_valid(lks_tensor_format format) {
    lks_quantisation kind = format.activations;
    bool scaled =
        kind != LKS_QUANTISE_STATIC || (isfinite(format.input_scale) && format.input_scale > 0);
    switch (format.dtype) {
    case LKS_FP8:
        return format.group == 0 && kind < LKS_QUANTISE_PER_GROUP && scaled;
    case LKS_FP8_BLOCKS:
        return format.group == LKS_QUANTISATION_GROUP && (!kind || kind == LKS_QUANTISE_PER_GROUP);
    case LKS_INT4:
        return !kind && (format.group == 32 || format.group == 64 || format.group == 128);
    case LKS_MXFP4:
        return !kind && format.group == LKS_MXFP4_GROUP;
    case LKS_NVFP4:
        return !kind && format.group == LKS_NVFP4_GROUP;
    default:
        return false;
    }
}

static bool parse_format(json_t *entry, lks_tensor_format *format) {
    const char *name, *activations;
    double input_scale;
    if (json_unpack(entry, FORMAT_FIELDS, "name", &name, "group", &format->group, "activations",
                    &activations, "input_scale", &input_scale) != 0) {
        return false;
    }
    format->input_scale = (float)input_scale;
    for (format->dtype = LKS_FP8; format->dtype <= LKS_NVFP4; format->dtype++) {
        for (format->activations = 0; format->activations <= LKS_QUANTISE_PER_GROUP;
             format->activations++) {
            if (strcmp(name, lks_dtype_name(format->dtype)) == 0 &&
                strcmp(activations, lks_quantisation_name(format->activations)) == 0) {
                return is_valid(*format);
            }
        }
    }
    return false;
}

static bool parse_dataset(json_t *entry, int64_t file_bytes, lks_model_index *index) {
    const char *path, *dtype;
    json_int_t rows, columns, column_block, offset;
    int is_vector;
    if (json_unpack(entry, DATASET_FIELDS, "path", &path, "dtype", &dtype, "rows", &rows, "columns",
                    &columns, "vector", &is_vector, "column_block", &column_block, "offset",
                    &offset) != 0) {
        return false;
    }
    lks_dataset dataset = {
        .element = find_element(dtype),
        .rows = (int)rows,
        .columns = (int)columns,
        .is_vector = is_vector,
        .column_block = (int)column_block,
        .offset = offset,
        .cache_scale = (float)json_number_value(json_object_get(entry, "cache_scale")),
    };
    json_t *format = json_object_get(entry, "format");
    if ((format && !parse_format(format, &dataset.format)) || !dataset.element || !is_side(rows) ||
        !is_side(columns) || !is_side(column_block) ||
        (size_t)snprintf(dataset.path, sizeof dataset.path, "%s", path) >= sizeof dataset.path) {
        return false;
    }
    lks_model_index_add(index, dataset);
    int64_t bytes = index->datasets.items[index->datasets.count - 1].bytes;
    return offset >= 0 && offset <= file_bytes - bytes;
}

bool lks_model_index_parse(const char *text, size_t length, int64_t file_bytes,
                           lks_model_index *index) {
    json_t *root = json_loadb(text, length, 0, NULL);
    json_t *list = NULL;
    int dummy = 0;
    bool ok = json_unpack(root, INDEX_FIELDS, "dummy", &dummy, "datasets", &list) == 0 &&
              json_array_size(list) > 0;
    index->dummy = dummy;
    for (size_t i = 0; ok && i < json_array_size(list); i++) {
        ok = parse_dataset(json_array_get(list, i), file_bytes, index);
    }
    json_decref(root);
    return ok;
}

static int by_offset(const void *left, const void *right) {
    const lks_extent *a = left, *b = right;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

bool lks_model_structure_checksum(int descriptor, const lks_model_header *header,
                                  const lks_model_index *index, uint64_t *checksum,
                                  lks_error *error) {
    lks_extent fixed[] = {header->index, header->checksums, {.offset = header->file_bytes}};
    LKS_ARRAY(lks_extent) covered = {0};
    LKS_APPEND(&covered, fixed, LKS_LENGTH(fixed));
    for (size_t i = 0; i < index->datasets.count; i++) {
        const lks_dataset *dataset = &index->datasets.items[i];
        LKS_PUSH(&covered, (lks_extent){.offset = dataset->offset, .bytes = dataset->bytes});
    }
    qsort(covered.items, covered.count, sizeof(lks_extent), by_offset);

    *checksum = 0;
    bool ok = true;
    int64_t at = sizeof *header;
    for (size_t i = 0; i < covered.count; i++) {
        lks_extent next = covered.items[i];
        while (ok && at < next.offset) {
            char piece[LKS_MODEL_PAGE_BYTES] = {0};
            size_t bytes = (size_t)lks_min(next.offset - at, sizeof piece);
            ok = lks_file_read_at(descriptor, piece, bytes, at, error);
            *checksum = XXH3_64bits_withSeed(piece, bytes, *checksum);
            at += (int64_t)bytes;
        }
        at = lks_max(at, next.offset + next.bytes);
    }
    free(covered.items);
    return ok;
}
