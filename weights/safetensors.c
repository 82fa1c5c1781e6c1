#include "weights/safetensors.h"

#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"

enum {
    MAX_HEADER_BYTES = 16 << 20, /* room for over 100,000 tensors */
    PIECE_BYTES = 256 << 10,     /* converted at a time, within the processor's cache */
    MAX_GAP_BYTES = 16 << 10,    /* reading past more than this costs more than another call */
};

static void from_f16(const void *source, int count, float *target) {
    const uint16_t *halves = source;
    for (int i = 0; i < count; i++) {
        uint32_t sign = (uint32_t)(halves[i] & 0x8000) << 16;
        uint32_t rest = halves[i] & 0x7FFF;
        uint32_t subnormal = lks_float_bits((float)rest * 0x1p-24f);
        uint32_t normal = (rest << 13) + ((rest >= 0x7C00 ? 255u - 31 : 127u - 15) << 23);
        target[i] = lks_float_from_bits(sign | (rest < 0x400 ? subnormal : normal));
    }
}

static void from_f32(const void *source, int count, float *target) {
    memcpy(target, source, (size_t)count * sizeof *target);
}

static void from_bf16(const void *source, int count, float *target) {
    const lks_bf16 *values = source;
    for (int i = 0; i < count; i++) {
        target[i] = lks_from_bf16(values[i]);
    }
}

typedef struct {
    const char *name;
    int bytes;
    void (*widen)(const void *source, int count, float *target); /* NULL for codes */
} number_format;

static const number_format *find_format(const char *name) {
    static const number_format formats[] = {
        {"BF16", 2, from_bf16}, {"F16", 2, from_f16}, {"F32", 4, from_f32}, {"F8_E4M3", 1, NULL},
        {"U8", 1, NULL},        {"I8", 1, NULL},      {"I32", 4, NULL},
    };
    for (size_t i = 0; i < LKS_LENGTH(formats); i++) {
        if (strcmp(formats[i].name, name) == 0) {
            return &formats[i];
        }
    }
    return NULL;
}

/* Returns the number of elements, or -1 if this is no shape. */
static int64_t parse_shape(const json_t *shape, lks_safetensor *tensor) {
    if (!json_is_array(shape) || json_array_size(shape) > LKS_SAFETENSOR_MAX_DIMENSIONS) {
        return -1;
    }
    tensor->dimensions = (int)json_array_size(shape);
    int64_t elements = 1;
    for (int i = 0; i < tensor->dimensions; i++) {
        const json_t *size = json_array_get(shape, (size_t)i);
        tensor->shape[i] = json_is_integer(size) ? json_integer_value(size) : -1;
        if (tensor->shape[i] < 0 || __builtin_mul_overflow(elements, tensor->shape[i], &elements)) {
            return -1;
        }
    }
    return elements;
}

static bool parse_tensor(json_t *entry, int64_t data_start, int64_t file_bytes,
                         lks_safetensor *tensor, lks_error *error) {
    const char *dtype;
    json_t *shape;
    json_int_t begin, end;
    if (json_unpack(entry, "{s:s, s:o, s:[II!]}", "dtype", &dtype, "shape", &shape, "data_offsets",
                    &begin, &end) != 0 ||
        begin < 0 || end < begin || strlen(dtype) >= sizeof tensor->dtype) {
        return LKS_FAIL(error, "%s has no valid dtype, shape and data_offsets", tensor->name);
    }
    if (end > file_bytes - data_start) {
        return LKS_FAIL(error, "it is truncated: %s runs past its end, at byte %s", tensor->name,
                        lks_count(file_bytes).text);
    }
    snprintf(tensor->dtype, sizeof tensor->dtype, "%s", dtype);
    tensor->offset = data_start + begin;
    tensor->bytes = end - begin;
    int64_t elements = parse_shape(shape, tensor);
    const number_format *format = find_format(dtype);
    bool fits = !format ||
                (tensor->bytes % format->bytes == 0 && tensor->bytes / format->bytes == elements);
    return (elements >= 0 && fits) || LKS_FAIL(error, "the shape of %s does not match its %s bytes",
                                               tensor->name, lks_count(tensor->bytes).text);
}

static int by_extent(const void *left, const void *right) {
    const lks_safetensor *a = left, *b = right;
    int64_t order = a->offset != b->offset ? a->offset - b->offset : a->bytes - b->bytes;
    return (order > 0) - (order < 0);
}

static bool check_disjoint(lks_safetensors *tensors, size_t first, lks_error *error) {
    if (tensors->count > first) {
        qsort(tensors->items + first, tensors->count - first, sizeof(lks_safetensor), by_extent);
    }
    for (size_t i = first + 1; i < tensors->count; i++) {
        const lks_safetensor *before = &tensors->items[i - 1], *after = &tensors->items[i];
        if (before->offset + before->bytes > after->offset) {
            return LKS_FAIL(error, "%s and %s overlap", before->name, after->name);
        }
    }
    return true;
}

/* Reads the header's length, and checks it. */
static bool read_length(int descriptor, int64_t file_bytes, uint64_t *length, lks_error *error) {
    if (file_bytes < (int64_t)sizeof *length) {
        return LKS_FAIL(error, "it is truncated, to %d bytes", (int)file_bytes);
    }
    if (!lks_file_read_at(descriptor, length, sizeof *length, 0, error)) {
        return false;
    }
    if (memcmp(length, "version ", sizeof *length) == 0) {
        return LKS_FAIL(error, "it is a Git LFS pointer, which `git lfs pull` replaces");
    }
    if (*length > MAX_HEADER_BYTES) {
        return LKS_FAIL(error, "its header claims to be over the limit of %s",
                        lks_bytes(MAX_HEADER_BYTES).text);
    }
    return *length + sizeof *length <= (uint64_t)file_bytes ||
           LKS_FAIL(error, "it is truncated within its header");
}

static json_t *read_header(int descriptor, size_t length, lks_error *error) {
    char *text = LKS_NEW(char, length + 1);
    json_t *header = NULL;
    if (lks_file_read_at(descriptor, text, length, sizeof(uint64_t), error)) {
        json_error_t problem;
        header = json_loadb(text, length, JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &problem);
        if (!header) {
            lks_error_set(error, "its header is not valid JSON: %s", problem.text);
        }
    }
    free(text);
    return header;
}

static bool list(int descriptor, const char *path, lks_safetensors *tensors, lks_error *error) {
    struct stat status;
    if (fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode)) {
        return LKS_FAIL(error, "it is not a regular file");
    }
    uint64_t length = 0;
    if (!read_length(descriptor, status.st_size, &length, error)) {
        return false;
    }
    json_t *header = read_header(descriptor, length, error);
    bool ok = header && (json_is_object(header) || LKS_FAIL(error, "its header is a list"));
    size_t first = tensors->count;
    const char *name;
    json_t *entry;
    json_object_foreach(header, name, entry) {
        if (ok && strcmp(name, "__metadata__") != 0) {
            LKS_PUSH(tensors, (lks_safetensor){.name = lks_format("%s", name), .path = path});
            ok = parse_tensor(entry, (int64_t)(sizeof length + length), status.st_size,
                              &tensors->items[tensors->count - 1], error);
        }
    }
    json_decref(header);
    return ok && check_disjoint(tensors, first, error);
}

static bool open_file(const char *path, int *descriptor, lks_error *error) {
    *descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a pipe must not hang it */
    return *descriptor >= 0 || LKS_FAIL(error, "cannot open %s: %s", path, strerror(errno));
}

bool lks_safetensors_list(const char *path, lks_safetensors *tensors, lks_error *error) {
    int descriptor;
    if (!open_file(path, &descriptor, error)) {
        return false;
    }
    bool ok = list(descriptor, path, tensors, error);
    close(descriptor);
    if (!ok) {
        lks_error cause = *error;
        lks_error_set(error, "%s is not a valid safetensors file: %s; download it again", path,
                      cause.message);
    }
    return ok;
}

void lks_safetensors_free(lks_safetensors *tensors) {
    for (size_t i = 0; i < tensors->count; i++) {
        free(tensors->items[i].name);
    }
    free(tensors->items);
    *tensors = (lks_safetensors){0};
}

static int by_name(const void *a, const void *b) {
    return strcmp(((const lks_safetensor *)a)->name, ((const lks_safetensor *)b)->name);
}

void lks_safetensors_sort(lks_safetensors *tensors) {
    LKS_RESERVE(tensors, 1); /* qsort and bsearch take no NULL */
    qsort(tensors->items, tensors->count, sizeof(lks_safetensor), by_name);
}

const lks_safetensor *lks_safetensors_find(const lks_safetensors *tensors, const char *name) {
    lks_safetensor key = {.name = (char *)name};
    return bsearch(&key, tensors->items, tensors->count, sizeof key, by_name);
}

bool lks_safetensor_is_real(const lks_safetensor *tensor) {
    const number_format *format = find_format(tensor->dtype);
    return format && format->widen;
}

int64_t lks_safetensor_elements(const lks_safetensor *tensor) {
    int64_t elements = 1;
    for (int i = 0; i < tensor->dimensions; i++) {
        elements *= tensor->shape[i];
    }
    return elements;
}

typedef struct {
    const number_format *format;
    lks_reading reading;
    int element_bytes;
    float *widened; /* room for a run */
} converter;

/* Returns the end of what it wrote. */
static void *convert_run(const converter *self, const void *source, int length, void *target) {
    lks_reading reading = self->reading;
    if (!self->format->widen || reading == LKS_AS_STORED || reading == LKS_AS_BYTES ||
        (reading == LKS_AS_BF16 && self->format->widen == from_bf16)) {
        return mempcpy(target, source, (size_t)length * self->element_bytes);
    }
    if (reading == LKS_AS_F32) {
        self->format->widen(source, length, target);
        return (float *)target + length;
    }
    lks_bf16 *values = target;
    self->format->widen(source, length, self->widened);
    for (int i = 0; i < length; i++) {
        values[i] = lks_to_bf16(self->widened[i]);
    }
    return values + length;
}

static bool read_runs(int descriptor, int64_t offset, lks_runs runs, const converter *self,
                      void *target, lks_error *error) {
    int64_t stride = runs.stride * self->element_bytes;
    int64_t length = (int64_t)runs.length * self->element_bytes;
    int64_t together = stride - length > MAX_GAP_BYTES ? 1 : 1 + PIECE_BYTES / lks_max(stride, 1);
    together = lks_min(together, runs.count);
    char *piece = lks_reallocate(NULL, (size_t)((together - 1) * stride + length), 1);
    offset += runs.first * self->element_bytes;
    bool ok = true;
    for (int64_t done = 0; ok && done < runs.count; done += together) {
        int64_t count = lks_min(together, runs.count - done);
        ok = lks_file_read_at(descriptor, piece, (size_t)((count - 1) * stride + length),
                              offset + done * stride, error);
        for (int64_t i = 0; ok && i < count; i++) {
            target = convert_run(self, piece + i * stride, runs.length, target);
        }
    }
    free(piece);
    return ok;
}

bool lks_safetensor_read(const lks_safetensor *tensor, lks_runs runs, lks_reading reading,
                         void *target, lks_error *error) {
    int descriptor;
    if (!open_file(tensor->path, &descriptor, error)) {
        return false;
    }
    const number_format *format = find_format(tensor->dtype);
    converter self = {.format = format,
                      .reading = reading,
                      .element_bytes = reading == LKS_AS_BYTES ? 1 : format->bytes,
                      .widened = lks_reallocate(NULL, (size_t)runs.length, sizeof(float))};
    bool ok = read_runs(descriptor, tensor->offset, runs, &self, target, error);
    free(self.widened);
    close(descriptor);
    return ok || LKS_FAIL_WITHIN(error, "%s", tensor->path);
}
