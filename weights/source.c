/* Tells a tensor's layout from the names, dtypes and shapes of its parts. */
#include "weights/source.h"

#include "base/memory.h"

typedef struct {
    lks_catalogue *catalogue;
    lks_tensor_spec *spec;
    lks_source *source;
    const char *module;
    lks_error *error;
} search;

typedef struct {
    int dimensions;
    int64_t sides[4];
} shape;

static shape matrix(int64_t rows, int64_t columns) {
    return (shape){2, {rows, columns}};
}

/* A text model that was taken out of one with towers keeps that one's names. */
static const lks_safetensor *find(const lks_catalogue *catalogue, const char *name) {
    const lks_safetensor *tensor = lks_safetensors_find(&catalogue->tensors, name);
    if (!tensor && strncmp(name, "model.", strlen("model.")) == 0) {
        char *nested = lks_format("model.language_model.%s", name + strlen("model."));
        tensor = lks_safetensors_find(&catalogue->tensors, nested);
        free(nested);
    }
    return tensor;
}

/* The tensor STEM + SUFFIX, now marked as used, or NULL. */
static const lks_safetensor *take(const search *self, const char *stem, const char *suffix) {
    if (!stem || !*stem) {
        return NULL;
    }
    char *name = lks_format("%s%s", stem, suffix);
    const lks_safetensor *tensor = find(self->catalogue, name);
    if (tensor) {
        self->catalogue->used[tensor - self->catalogue->tensors.items] = true;
    }
    free(name);
    return tensor;
}

static const lks_safetensor *take_part(const search *self, const char *suffix) {
    return take(self, self->module, suffix);
}

static bool missing(const search *self, const char *stem, const char *suffix) {
    return LKS_FAIL(self->error, "%s: the tensor %s%s is missing, though config.json calls for it",
                    self->catalogue->folder, stem, suffix);
}

static bool require(const search *self, const char *suffix, const lks_safetensor **part) {
    *part = take_part(self, suffix);
    return *part || missing(self, self->module, suffix);
}

static char *spell_shape(const int64_t *sides, int dimensions) {
    lks_buffer text = {0};
    lks_buffer_append_string(&text, "[");
    for (int i = 0; i < dimensions; i++) {
        lks_buffer_format(&text, "%s%lld", i ? ", " : "", (long long)sides[i]);
    }
    lks_buffer_append_string(&text, "]");
    return text.data;
}

static bool has_dtype(const lks_safetensor *tensor, const char *dtype) {
    return strcmp(tensor->dtype, dtype) == 0;
}

/* A NULL `dtype` stands for any of the real ones. */
static bool check_dtype(const search *self, const lks_safetensor *tensor, const char *dtype) {
    return (dtype ? has_dtype(tensor, dtype) : lks_safetensor_is_real(tensor)) ||
           LKS_FAIL(self->error, "%s: the tensor %s is %s, but only %s can be read there",
                    tensor->path, tensor->name, tensor->dtype, dtype ? dtype : "BF16, F16 and F32");
}

static bool check(const search *self, const lks_safetensor *tensor, const char *dtype,
                  shape wanted) {
    char *implied = spell_shape(wanted.sides, wanted.dimensions);
    char *found = spell_shape(tensor->shape, tensor->dimensions);
    bool ok =
        check_dtype(self, tensor, dtype) &&
        (strcmp(implied, found) == 0 ||
         LKS_FAIL(self->error, "%s: the tensor %s has the shape %s, but config.json implies %s",
                  tensor->path, tensor->name, found, implied));
    free(implied);
    free(found);
    return ok;
}

/* One scale, or one for each row, under any number of dimensions. */
static bool check_row_scales(const search *self, const lks_safetensor *scales) {
    int64_t count = lks_safetensor_elements(scales), rows = self->spec->rows;
    return count == 1 || (count == rows && scales->shape[0] == rows)
               ? check_dtype(self, scales, NULL)
               : check(self, scales, NULL, matrix(rows, 1));
}

/* Some checkpoints have a scale for each head or token, and the largest serves for all. */
static bool read_largest(const search *self, const lks_safetensor *tensor, float *largest) {
    enum {
        MAX_SCALES = 1024
    };
    float scales[MAX_SCALES];
    int64_t count = lks_safetensor_elements(tensor);
    if (count < 1 || count > MAX_SCALES) {
        return check(self, tensor, NULL, (shape){1, {1}});
    }
    bool ok = check_dtype(self, tensor, NULL) &&
              lks_safetensor_read(tensor, (lks_runs){.count = 1, .length = (int)count}, LKS_AS_F32,
                                  scales, self->error);
    for (int i = 0; ok && i < count; i++) {
        *largest = fmaxf(*largest, scales[i]);
        ok = (isfinite(scales[i]) && scales[i] >= 0) ||
             LKS_FAIL(self->error, "%s: the scale %s is %g; the checkpoint is damaged",
                      tensor->path, tensor->name, (double)scales[i]);
    }
    return ok;
}

static bool find_input_scale(const search *self) {
    const lks_safetensor *scale = take_part(self, ".activation_scale");
    float *value = &self->source->format.input_scale;
    *value = lks_fp8_scale(0); /* an expert that calibration never reached has 0 */
    return (scale || require(self, ".input_scale", &scale)) && read_largest(self, scale, value);
}

static bool find_fp8(const search *self, lks_tensor_format declared) {
    lks_source *source = self->source;
    int rows = self->spec->rows, columns = self->spec->columns;
    const lks_safetensor *scales = take_part(self, ".weight_scale_inv");
    if (!check(self, source->values, "F8_E4M3", matrix(rows, columns)) ||
        !(scales || require(self, ".weight_scale", &scales))) {
        return false;
    }
    if (declared.dtype == LKS_FP8_BLOCKS) {
        source->format = declared;
        source->scales = scales;
        return check(
            self, scales, NULL,
            matrix(lks_divide_up(rows, declared.group), lks_divide_up(columns, declared.group)));
    }
    source->format = (lks_tensor_format){.dtype = LKS_FP8, .activations = declared.activations};
    source->row_scales = scales;
    return check_row_scales(self, scales) &&
           (declared.activations != LKS_QUANTISE_STATIC || find_input_scale(self));
}

static bool find_nvfp4(const search *self) {
    lks_source *source = self->source;
    int rows = self->spec->rows, columns = self->spec->columns;
    source->format = (lks_tensor_format){.dtype = LKS_NVFP4, .group = LKS_NVFP4_GROUP};
    source->divides = self->catalogue->scheme->method == LKS_METHOD_COMPRESSED_TENSORS;
    return check(self, source->values, "U8", matrix(rows, lks_divide_up(columns, 2))) &&
           require(self, ".weight_scale", &source->scales) &&
           check(self, source->scales, "F8_E4M3",
                 matrix(rows, lks_divide_up(columns, LKS_NVFP4_GROUP))) &&
           require(self, source->divides ? ".weight_global_scale" : ".weight_scale_2",
                   &source->row_scales) &&
           check_row_scales(self, source->row_scales);
}

/* Columns may name their groups, which is of use only if they are in order or left unset. */
static bool check_group_order(const search *self) {
    const lks_safetensor *order = take_part(self, ".weight_g_idx");
    order = order ? order : take_part(self, ".g_idx");
    if (!order) {
        return true;
    }
    int columns = self->spec->columns, in_order = 0, unset = 0;
    int32_t *groups = LKS_NEW(int32_t, columns);
    bool ok = check(self, order, "I32", (shape){1, {columns}}) &&
              lks_safetensor_read(order, (lks_runs){.count = 1, .length = columns}, LKS_AS_STORED,
                                  groups, self->error);
    for (int i = 0; i < columns; i++) {
        in_order += groups[i] == i / self->source->published_group;
        unset += groups[i] == -1;
    }
    free(groups);
    return ok && (in_order == columns || unset == columns ||
                  LKS_FAIL(self->error,
                           "%s: %s puts columns in groups out of order (actorder \"group\"), which "
                           "is not supported; use a checkpoint with actorder \"weight\" or none",
                           order->path, order->name));
}

static bool check_zeros(const search *self, int64_t groups) {
    const lks_safetensor *zeros = self->source->zeros;
    int rows = self->spec->rows;
    return !zeros || (has_dtype(zeros, "I8")
                          ? check(self, zeros, "I8", matrix(rows, groups))
                          : check(self, zeros, "I32", matrix(lks_divide_up(rows, 8), groups)));
}

static bool find_int4(const search *self, lks_tensor_format declared) {
    lks_source *source = self->source;
    int rows = self->spec->rows, columns = self->spec->columns;
    if (declared.dtype != LKS_INT4) {
        return LKS_FAIL(self->error,
                        "%s: the tensor %s holds packed integers, but config.json does not "
                        "describe them as INT4",
                        source->values->path, source->values->name);
    }
    source->format = declared;
    source->published_group = declared.group ? declared.group : columns;
    int64_t groups = lks_divide_up(columns, source->published_group),
            words = lks_divide_up(rows, 8);
    if (source->is_awq) {
        return check(self, source->values, "I32", matrix(columns, words)) &&
               require(self, ".scales", &source->scales) &&
               check(self, source->scales, NULL, matrix(groups, rows)) &&
               require(self, ".qzeros", &source->zeros) &&
               check(self, source->zeros, "I32", matrix(groups, words)) && check_group_order(self);
    }
    source->zeros = take_part(self, ".weight_zero_point");
    if (!source->zeros && self->catalogue->scheme->has_zero_points) {
        return missing(self, self->module, ".weight_zero_point");
    }
    return check(self, source->values, "I32", matrix(rows, lks_divide_up(columns, 8))) &&
           require(self, ".weight_scale", &source->scales) &&
           check(self, source->scales, NULL, matrix(rows, groups)) && check_zeros(self, groups) &&
           check_group_order(self);
}

static bool find_quantised(const search *self) {
    const lks_safetensor *values = self->source->values;
    const lks_scheme *scheme = self->catalogue->scheme;
    if (!lks_scheme_dtypes(scheme)) {
        return LKS_FAIL(self->error,
                        "%s: the tensor %s is %s, but neither config.json nor "
                        "hf_quant_config.json describes a quantisation",
                        values->path, values->name, values->dtype);
    }
    const lks_safetensor *smoothing = take_part(self, ".pre_quant_scale");
    if (smoothing) {
        return LKS_FAIL(self->error, "%s: %s rescales a layer's input, which is not supported",
                        smoothing->path, smoothing->name);
    }
    /* These repeat the config, or serve roundings of activations that may not be made here. */
    static const char *const spare[] = {".weight_shape", ".input_scale", ".input_global_scale"};
    for (size_t i = 0; i < LKS_LENGTH(spare); i++) {
        take_part(self, spare[i]);
    }
    lks_tensor_format declared = lks_scheme_format(scheme, self->module);
    if (self->source->is_awq || has_dtype(values, "I32")) {
        return find_int4(self, declared);
    }
    return has_dtype(values, "U8") ? find_nvfp4(self) : find_fp8(self, declared);
}

static bool find_stack(const search *self) {
    lks_source *source = self->source;
    const lks_tensor_spec *spec = self->spec;
    const lks_tensor_stack *stack = &spec->stack;
    source->is_stack = true;
    source->values = take(self, stack->name, "");
    if (source->values) {
        shape upright = {spec->is_vector ? 2 : 3, {stack->matrices, stack->rows, spec->columns}};
        shape transposed = {3, {stack->matrices, spec->columns, stack->rows}};
        /* Qwen3-VL's come either way. As in transformers, square ones count as upright. */
        if (!spec->is_vector && source->values->dimensions == 3 && stack->rows != spec->columns &&
            source->values->shape[1] == spec->columns) {
            self->spec->stack.transposed = true;
        }
        return check(self, source->values, NULL, stack->transposed ? transposed : upright);
    }
    source->values = spec->is_vector ? NULL : take(self, stack->name, "_blocks");
    if (!source->values) {
        return missing(self, stack->row_step > 1 ? stack->name : spec->name, "");
    }
    source->format = (lks_tensor_format){.dtype = LKS_MXFP4, .group = LKS_MXFP4_GROUP};
    source->scales = take(self, stack->name, "_scales");
    int64_t groups = lks_divide_up(spec->columns, LKS_MXFP4_GROUP);
    return (source->scales || missing(self, stack->name, "_scales")) &&
           check(self, source->values, "U8",
                 (shape){4, {stack->matrices, stack->rows, groups, LKS_MXFP4_GROUP / 2}}) &&
           check(self, source->scales, "U8", (shape){3, {stack->matrices, stack->rows, groups}});
}

static bool find_parts(const search *self) {
    lks_source *source = self->source;
    const lks_tensor_spec *spec = self->spec;
    const lks_safetensor *named = take(self, spec->name, ""), *twin = take(self, spec->alias, "");
    source->values = named ? named : twin;
    if (spec->flattened && source->values &&
        lks_safetensor_elements(source->values) == (int64_t)spec->rows * spec->columns) {
        return check_dtype(self, source->values, NULL);
    }
    if (spec->is_vector && source->values) {
        return check(self, source->values, NULL, (shape){1, {spec->columns}});
    }
    if (source->values && lks_safetensor_is_real(source->values)) {
        return check(self, source->values, NULL, matrix(spec->rows, spec->columns));
    }
    if (!source->values && !spec->is_vector) {
        const lks_safetensor *awq = take_part(self, ".qweight");
        source->is_awq = awq && self->catalogue->scheme->method == LKS_METHOD_AWQ;
        source->values = awq ? awq : take_part(self, ".weight_packed");
    }
    return source->values ? find_quantised(self) : find_stack(self);
}

/* ModelOpt keeps it under the projection, and compressed-tensors under the attention. */
static bool find_cache_scale(const search *self) {
    const char *name = self->spec->cache_scale_name;
    char *attention = lks_tensor_module(self->module);
    const lks_safetensor *places[] = {take_part(self, name), take(self, attention, name),
                                      take(self, attention, ".kv_scale"),
                                      take_part(self, ".output_scale")};
    free(attention);
    for (size_t i = 0; i < LKS_LENGTH(places); i++) {
        if (places[i]) {
            return read_largest(self, places[i], &self->spec->cache_scale);
        }
    }
    return true;
}

bool lks_source_find(lks_catalogue *catalogue, lks_tensor_spec *spec, lks_source *source,
                     lks_error *error) {
    *source = (lks_source){0};
    char *module = lks_tensor_module(spec->name);
    search self = {
        .catalogue = catalogue, .spec = spec, .source = source, .module = module, .error = error};
    bool ok = find_parts(&self) && (!spec->cache_scale_name || find_cache_scale(&self));
    free(module);
    lks_tensor_spec packed = *spec;
    lks_tensor_set_format(&packed, source->format);
    source->format = packed.format;
    if (spec->packable) {
        *spec = packed;
    }
    return ok;
}
