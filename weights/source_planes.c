/* Rearranges each published layout into planes. No code is changed on the way. */
#include "base/memory.h"
#include "weights/recode.h"
#include "weights/source.h"

enum {
    WORD_CODES = 8,     /* INT4 codes in a 32-bit word */
    SYMMETRIC_ZERO = 8, /* compressed-tensors adds it to signed codes and zero points */
};

typedef struct {
    const lks_source *source;
    const lks_tensor_spec *spec;
    lks_range rows;
    lks_error *error;
} reading;

/* The first `length` elements of the wanted rows, in a part whose rows are `stride` apart. */
static lks_runs row_runs(const reading *self, int length, int64_t stride) {
    const lks_tensor_stack *stack = &self->spec->stack;
    int64_t first = self->rows.first, step = 1;
    if (self->source->is_stack) {
        step = stack->row_step;
        first = (int64_t)stack->matrix * stack->rows + stack->first_row + first * step;
    }
    return (lks_runs){.first = first * stride,
                      .stride = step * stride,
                      .count = self->rows.count,
                      .length = length};
}

static bool read_transposed(const reading *self, lks_bf16 *target) {
    const lks_tensor_stack *stack = &self->spec->stack;
    int columns = self->spec->columns, step = stack->row_step;
    lks_runs runs = {
        .first = (int64_t)stack->matrix * columns * stack->rows + stack->first_row +
                 (int64_t)self->rows.first * step,
        .stride = stack->rows,
        .count = columns,
        .length = (self->rows.count - 1) * step + 1,
    };
    lks_bf16 *stored = LKS_NEW(lks_bf16, (size_t)runs.count * runs.length);
    bool ok = lks_safetensor_read(self->source->values, runs, LKS_AS_BF16, stored, self->error);
    for (size_t row = 0; row < (size_t)self->rows.count; row++) {
        for (size_t column = 0; column < (size_t)columns; column++) {
            target[row * columns + column] = stored[column * runs.length + row * step];
        }
    }
    free(stored);
    return ok;
}

static bool read_reals(const reading *self, lks_bf16 *target) {
    const lks_tensor_spec *spec = self->spec;
    const lks_tensor_stack *stack = &spec->stack;
    if (self->source->is_stack && stack->transposed) {
        return read_transposed(self, target);
    }
    lks_runs runs = row_runs(self, spec->columns, spec->columns);
    if (self->source->is_stack && spec->is_vector) {
        runs = (lks_runs){.first = (int64_t)stack->matrix * stack->rows + stack->first_row,
                          .stride = stack->row_step,
                          .count = spec->columns,
                          .length = 1};
    }
    return lks_safetensor_read(self->source->values, runs, LKS_AS_BF16, target, self->error);
}

/* The words that hold the wanted rows' codes, where those are packed eight rows to a word. */
static lks_range row_words(const reading *self) {
    int first = self->rows.first / WORD_CODES;
    return (lks_range){first,
                       (int)lks_divide_up(self->rows.first + self->rows.count, WORD_CODES) - first};
}

/* Reads those words from each of an AWQ part's lines. The caller frees them either way. */
static bool read_awq_words(const reading *self, const lks_safetensor *part, uint32_t **words) {
    lks_range range = row_words(self);
    lks_runs runs = {.first = range.first,
                     .stride = part->shape[1],
                     .count = (int)part->shape[0],
                     .length = range.count};
    *words = LKS_NEW(uint32_t, (size_t)runs.count * runs.length);
    return lks_safetensor_read(part, runs, LKS_AS_STORED, *words, self->error);
}

/* A word holds its four even rows and then its four odd ones. `row` counts from the first read. */
static unsigned awq_code(const uint32_t *line, int row) {
    int place = row % WORD_CODES / 2 + row % 2 * 4;
    return line[row / WORD_CODES] >> 4 * place & 15;
}

static bool read_awq_codes(const reading *self, uint8_t *target) {
    uint32_t *words;
    bool ok = read_awq_words(self, self->source->values, &words);
    int columns = self->spec->columns, skipped = self->rows.first % WORD_CODES;
    size_t line = (size_t)row_words(self).count, stride = (size_t)lks_divide_up(columns, 2);
    /* In strips, whose lines stay in the processor's cache from one row to the next. */
    enum {
        STRIP = 128
    };
    for (int strip = 0; strip < columns; strip += STRIP) {
        for (int row = 0; row < self->rows.count; row++) {
            for (int column = strip; column < lks_min(columns, strip + STRIP); column += 2) {
                const uint32_t *even = words + column * line;
                unsigned odd = column + 1 < columns ? awq_code(even + line, skipped + row) : 0;
                target[row * stride + column / 2] =
                    (uint8_t)(awq_code(even, skipped + row) | odd << 4);
            }
        }
    }
    free(words);
    return ok;
}

static bool read_codes(const reading *self, void *target) {
    const lks_source *source = self->source;
    if (source->is_awq) {
        return read_awq_codes(self, target);
    }
    /* Published rows may be padded to a word, or to a block. */
    int64_t rows =
        source->is_stack ? source->values->shape[0] * source->values->shape[1] : self->spec->rows;
    int bytes = (int)lks_plane_bytes(source->format, LKS_PLANE_VALUES, self->spec->columns);
    return lks_safetensor_read(source->values, row_runs(self, bytes, source->values->bytes / rows),
                               LKS_AS_BYTES, target, self->error);
}

/* Each of these two fills [rows, published groups]. */

static bool read_awq_groups(const reading *self, int groups, lks_int4_group *entries) {
    lks_range rows = self->rows;
    lks_runs runs = {
        .first = rows.first, .stride = self->spec->rows, .count = groups, .length = rows.count};
    lks_bf16 *scales = LKS_NEW(lks_bf16, (size_t)groups * rows.count);
    uint32_t *zeros;
    bool ok = read_awq_words(self, self->source->zeros, &zeros) &&
              lks_safetensor_read(self->source->scales, runs, LKS_AS_BF16, scales, self->error);
    size_t line = (size_t)row_words(self).count;
    for (int row = 0; row < rows.count; row++) {
        for (size_t group = 0; group < (size_t)groups; group++) {
            unsigned zero = awq_code(zeros + group * line, rows.first % WORD_CODES + row);
            entries[(size_t)row * groups + group] = (lks_int4_group){
                .scale = scales[group * rows.count + row], .zero = lks_to_bf16((float)zero)};
        }
    }
    free(zeros);
    free(scales);
    return ok;
}

static bool read_packed_groups(const reading *self, int groups, lks_int4_group *entries) {
    const lks_safetensor *part = self->source->zeros;
    bool packed = part && strcmp(part->dtype, "I32") == 0;
    lks_runs runs = row_runs(self, groups, groups), zero_runs = runs;
    if (packed) {
        zero_runs.first = (int64_t)row_words(self).first * groups;
        zero_runs.count = row_words(self).count;
    }
    size_t count = (size_t)groups * self->rows.count;
    lks_bf16 *scales = LKS_NEW(lks_bf16, count);
    uint32_t *zeros = LKS_NEW(uint32_t, count);
    bool ok = lks_safetensor_read(self->source->scales, runs, LKS_AS_BF16, scales, self->error) &&
              (!part || lks_safetensor_read(part, zero_runs, LKS_AS_STORED, zeros, self->error));
    for (size_t i = 0; i < count; i++) {
        size_t row = self->rows.first % WORD_CODES + i / groups;
        int zero =
            packed ? (int)(zeros[row / WORD_CODES * groups + i % groups] >> 4 * (row % WORD_CODES) &
                           15)
                   : ((const int8_t *)zeros)[i] + SYMMETRIC_ZERO;
        entries[i] = (lks_int4_group){.scale = scales[i], .zero = lks_to_bf16((float)zero)};
    }
    free(zeros);
    free(scales);
    return ok;
}

static bool read_int4_groups(const reading *self, lks_int4_group *target) {
    const lks_source *source = self->source;
    int published = (int)lks_divide_up(self->spec->columns, source->published_group);
    lks_int4_group *entries = LKS_NEW(lks_int4_group, (size_t)published * self->rows.count);
    bool ok = source->is_awq ? read_awq_groups(self, published, entries)
                             : read_packed_groups(self, published, entries);
    for (size_t row = 0; row < (size_t)self->rows.count; row++) {
        for (int column = 0; column < self->spec->columns; column += source->format.group) {
            *target++ = entries[row * published + column / source->published_group];
        }
    }
    free(entries);
    return ok;
}

static bool read_block_scales(const reading *self, int groups, float *target) {
    lks_range rows = self->rows;
    int first = rows.first / LKS_QUANTISATION_GROUP;
    lks_runs runs = {.first = (int64_t)first * groups,
                     .stride = groups,
                     .length = groups,
                     .count = (int)lks_divide_up(rows.first + rows.count, LKS_QUANTISATION_GROUP) -
                              first};
    float *blocks = LKS_NEW(float, (size_t)runs.count *groups);
    bool ok = lks_safetensor_read(self->source->scales, runs, LKS_AS_F32, blocks, self->error);
    for (int row = 0; row < rows.count; row++) {
        size_t block = (size_t)((rows.first + row) / LKS_QUANTISATION_GROUP - first);
        memcpy(target + (size_t)row * groups, blocks + block * groups, groups * sizeof *target);
    }
    free(blocks);
    return ok;
}

static bool read_groups(const reading *self, void *target) {
    const lks_source *source = self->source;
    int groups = (int)lks_divide_up(self->spec->columns, source->format.group);
    if (source->format.dtype == LKS_INT4) {
        return read_int4_groups(self, target);
    }
    if (source->format.dtype == LKS_FP8_BLOCKS) {
        return read_block_scales(self, groups, target);
    }
    return lks_safetensor_read(source->scales, row_runs(self, groups, groups), LKS_AS_BYTES, target,
                               self->error);
}

static bool read_row_scales(const reading *self, float *target) {
    const lks_safetensor *scales = self->source->row_scales;
    lks_runs runs = row_runs(self, 1, lks_safetensor_elements(scales) > 1);
    bool ok = lks_safetensor_read(scales, runs, LKS_AS_F32, target, self->error);
    for (int row = 0; ok && self->source->divides && row < self->rows.count; row++) {
        target[row] = 1 / target[row];
    }
    return ok;
}

static bool read_quantised(const reading *self, lks_plane plane, void *target) {
    if (plane == LKS_PLANE_VALUES) {
        return read_codes(self, target);
    }
    return plane == LKS_PLANE_GROUPS ? read_groups(self, target) : read_row_scales(self, target);
}

static bool read_dequantised(const reading *self, lks_bf16 *target) {
    lks_tensor_format format = self->source->format;
    lks_plane_rows packed = {
        .format = format, .rows = self->rows.count, .columns = self->spec->columns};
    bool ok = true;
    for (lks_plane plane = 0; ok && plane < LKS_PLANES; plane++) {
        size_t bytes = lks_plane_bytes(format, plane, packed.columns);
        packed.planes[plane] = bytes ? lks_allocate(packed.rows, bytes) : NULL;
        ok = !bytes || read_quantised(self, plane, packed.planes[plane]);
    }
    if (ok) {
        lks_dequantise_rows(&packed, target);
    }
    for (lks_plane plane = 0; plane < LKS_PLANES; plane++) {
        free(packed.planes[plane]);
    }
    return ok;
}

bool lks_source_read(const lks_source *source, const lks_tensor_spec *spec, lks_plane plane,
                     lks_range rows, void *target, lks_error *error) {
    reading self = {.source = source, .spec = spec, .rows = rows, .error = error};
    if (!lks_is_quantised(source->format.dtype)) {
        return read_reals(&self, target);
    }
    return spec->packable ? read_quantised(&self, plane, target) : read_dequantised(&self, target);
}
