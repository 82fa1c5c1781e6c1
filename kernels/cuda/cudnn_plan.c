#include "kernels/cuda/cudnn_plan.h"

#include <stdlib.h>

typedef cudnnBackendDescriptor_t descriptor;

enum {
    MOST_OPERATIONS = 16,
    MOST_ENGINES = 16,
    DIMENSIONS = 4,
};

#define ONE(name, type, ...)                                                                       \
    { CUDNN_ATTR_##name, CUDNN_TYPE_##type, 1, (__VA_ARGS__) }
#define LINK(name, target)                                                                         \
    { CUDNN_ATTR_##name, CUDNN_TYPE_BACKEND_DESCRIPTOR, (target) != NULL, &(target) }
#define DESCRIBE(set, type, attributes)                                                            \
    lks_describe((set), CUDNN_BACKEND_##type##_DESCRIPTOR, (attributes), LKS_LENGTH(attributes))

static descriptor create(lks_descriptors *set, cudnnBackendDescriptorType_t type) {
    descriptor made = NULL;
    if (!set->status) {
        set->status = set->library->cudnnBackendCreateDescriptor(type, &made);
    }
    if (made) {
        LKS_PUSH(&set->made, made);
    }
    return made;
}

descriptor lks_describe(lks_descriptors *set, cudnnBackendDescriptorType_t type,
                        const lks_attribute *attributes, size_t count) {
    descriptor made = create(set, type);
    for (const lks_attribute *next = attributes; next < attributes + count; next++) {
        if (!set->status && next->count > 0) {
            set->status = set->library->cudnnBackendSetAttribute(made, next->name, next->type,
                                                                 next->count, next->values);
        }
    }
    if (!set->status) {
        set->status = set->library->cudnnBackendFinalize(made);
    }
    return made;
}

void lks_descriptors_free(lks_descriptors *set) {
    while (set->made.count > 0) {
        set->library->cudnnBackendDestroyDescriptor(set->made.items[--set->made.count]);
    }
    free(set->made.items);
}

/* ---- Tensors ---- */

typedef struct {
    lks_descriptors *set;
    lks_cudnn_bucket bucket;
    int64_t last_id;
    descriptor operations[MOST_OPERATIONS];
    int operation_count;
} graph;

typedef struct {
    int64_t id;
    cudnnDataType_t type;
    int64_t sides[DIMENSIONS], strides[DIMENSIONS];
    descriptor offsets;
} tensor_layout;

static descriptor tensor(graph *self, tensor_layout layout) {
    bool is_virtual = layout.id > LKS_CUDNN_OPERANDS;
    bool by_value = layout.id == LKS_CUDNN_SCALE || layout.id == LKS_CUDNN_MASKED_SCORE;
    const lks_attribute attributes[] = {
        ONE(TENSOR_DATA_TYPE, DATA_TYPE, &layout.type),
        {CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, DIMENSIONS, layout.sides},
        {CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, DIMENSIONS, layout.strides},
        ONE(TENSOR_UNIQUE_ID, INT64, &layout.id),
        ONE(TENSOR_BYTE_ALIGNMENT, INT64, &(int64_t){16}),
        {CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, is_virtual, &is_virtual},
        {CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, by_value, &by_value},
        LINK(TENSOR_RAGGED_OFFSET_DESC, layout.offsets),
    };
    return DESCRIBE(self->set, TENSOR, attributes);
}

static descriptor list(graph *self, lks_cudnn_operand id, cudnnDataType_t type, int length) {
    return tensor(self, (tensor_layout){id, type, {length, 1, 1, 1}, {1, 1, 1, 1}, NULL});
}

/* [images, heads, patches, head_dim]; keys have the last two exchanged. */
static descriptor activations(graph *self, lks_cudnn_operand id, lks_cudnn_operand offsets) {
    lks_cudnn_bucket bucket = self->bucket;
    int64_t head_dim = bucket.shape.head_dim;
    int64_t row = head_dim * bucket.shape.heads * (id == LKS_CUDNN_OUTPUT ? 1 : 3);
    tensor_layout layout = {
        .id = id,
        .type = CUDNN_DATA_BFLOAT16,
        .sides = {bucket.images, bucket.shape.heads, head_dim, head_dim},
        .strides = {bucket.longest * row, head_dim, 1, 1},
        .offsets = list(self, offsets, CUDNN_DATA_INT32, bucket.images + 1),
    };
    int patches = id == LKS_CUDNN_KEYS ? 3 : 2;
    layout.sides[patches] = bucket.longest;
    layout.strides[patches] = row;
    return tensor(self, layout);
}

/* [images, heads, queries, columns], which is never stored. */
static descriptor between(graph *self, cudnnDataType_t type, int64_t columns) {
    int64_t heads = self->bucket.shape.heads, rows = self->bucket.longest;
    return tensor(self, (tensor_layout){++self->last_id,
                                        type,
                                        {self->bucket.images, heads, rows, columns},
                                        {heads * rows * columns, rows * columns, columns, 1},
                                        NULL});
}

/* ---- Operations ---- */

/* c = a * b, in which each image has lengths of its own for those of m, n and k that are given. */
typedef struct {
    descriptor a, b, c, m, n, k;
} product;

static descriptor multiply(graph *self, product parts) {
    const lks_attribute settings[] = {
        ONE(MATMUL_COMP_TYPE, DATA_TYPE, &(cudnnDataType_t){CUDNN_DATA_FLOAT})};
    descriptor kind = DESCRIBE(self->set, MATMUL, settings);
    const lks_attribute links[] = {
        LINK(OPERATION_MATMUL_ADESC, parts.a),
        LINK(OPERATION_MATMUL_BDESC, parts.b),
        LINK(OPERATION_MATMUL_CDESC, parts.c),
        LINK(OPERATION_MATMUL_DESC, kind),
        LINK(OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC, parts.m),
        LINK(OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC, parts.n),
        LINK(OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC, parts.k),
    };
    self->operations[self->operation_count++] = DESCRIBE(self->set, OPERATION_MATMUL, links);
    return parts.c;
}

typedef struct {
    cudnnPointwiseMode_t mode;
    descriptor x, b, condition;
    cudnnDataType_t type; /* of the result; zero is FP32 */
    int64_t axis;         /* to number, or 0 */
    bool by_row;          /* the result has one column */
} elementwise;

static descriptor apply(graph *self, elementwise step) {
    cudnnDataType_t precision = step.type == CUDNN_DATA_BFLOAT16 ? CUDNN_DATA_FLOAT : step.type;
    const lks_attribute settings[] = {
        ONE(POINTWISE_MODE, POINTWISE_MODE, &step.mode),
        ONE(POINTWISE_MATH_PREC, DATA_TYPE, &precision),
        {CUDNN_ATTR_POINTWISE_AXIS, CUDNN_TYPE_INT64, step.axis > 0, &step.axis},
    };
    descriptor kind = DESCRIBE(self->set, POINTWISE, settings);
    descriptor result = between(self, step.type, step.by_row ? 1 : self->bucket.longest);
    const lks_attribute links[] = {
        LINK(OPERATION_POINTWISE_PW_DESCRIPTOR, kind),
        LINK(OPERATION_POINTWISE_XDESC, step.x),
        LINK(OPERATION_POINTWISE_YDESC, result),
        LINK(OPERATION_POINTWISE_BDESC, step.b),
        LINK(OPERATION_POINTWISE_TDESC, step.condition),
        ONE(OPERATION_POINTWISE_ALPHA1, FLOAT, &(float){1}),
        ONE(OPERATION_POINTWISE_ALPHA2, FLOAT, &(float){1}),
    };
    self->operations[self->operation_count++] = DESCRIBE(self->set, OPERATION_POINTWISE, links);
    return result;
}

#define APPLY(self, what, ...)                                                                     \
    apply((self), (elementwise){.mode = CUDNN_POINTWISE_##what, __VA_ARGS__})

static descriptor reduce_rows(graph *self, cudnnReduceTensorOp_t how, descriptor input) {
    const lks_attribute settings[] = {
        ONE(REDUCTION_COMP_TYPE, DATA_TYPE, &(cudnnDataType_t){CUDNN_DATA_FLOAT}),
        ONE(REDUCTION_OPERATOR, REDUCTION_OPERATOR_TYPE, &how),
    };
    descriptor kind = DESCRIBE(self->set, REDUCTION, settings);
    descriptor result = between(self, CUDNN_DATA_FLOAT, 1);
    const lks_attribute links[] = {
        LINK(OPERATION_REDUCTION_DESC, kind),
        LINK(OPERATION_REDUCTION_XDESC, input),
        LINK(OPERATION_REDUCTION_YDESC, result),
    };
    self->operations[self->operation_count++] = DESCRIBE(self->set, OPERATION_REDUCTION, links);
    return result;
}

static descriptor mask(graph *self, descriptor scores, descriptor queries, descriptor keys) {
    descriptor row = APPLY(self, GEN_INDEX, .x = scores, .type = CUDNN_DATA_INT32, .axis = 2);
    descriptor column = APPLY(self, GEN_INDEX, .x = scores, .type = CUDNN_DATA_INT32, .axis = 3);
    descriptor is_query = APPLY(self, CMP_LT, .x = row, .b = queries, .type = CUDNN_DATA_BOOLEAN);
    descriptor is_key = APPLY(self, CMP_LT, .x = column, .b = keys, .type = CUDNN_DATA_BOOLEAN);
    descriptor both =
        APPLY(self, LOGICAL_AND, .x = is_query, .b = is_key, .type = CUDNN_DATA_BOOLEAN);
    descriptor masked = list(self, LKS_CUDNN_MASKED_SCORE, CUDNN_DATA_FLOAT, 1);
    return APPLY(self, BINARY_SELECT, .x = scores, .b = masked, .condition = both);
}

static descriptor softmax(graph *self, descriptor scores) {
    descriptor peak = reduce_rows(self, CUDNN_REDUCE_TENSOR_MAX, scores);
    descriptor below = APPLY(self, SUB, .x = scores, .b = peak);
    descriptor weights = APPLY(self, EXP, .x = below);
    descriptor total = reduce_rows(self, CUDNN_REDUCE_TENSOR_ADD, weights);
    /* Nothing reads the logarithm of the sum, but it is part of the pattern. */
    APPLY(self, ADD, .x = peak, .b = APPLY(self, LOG, .x = total, .by_row = true), .by_row = true);
    return APPLY(self, DIV, .x = weights, .b = total, .type = CUDNN_DATA_BFLOAT16);
}

static descriptor describe_attention(lks_descriptors *set, lks_cudnn_bucket bucket) {
    graph *self = &(graph){.set = set, .bucket = bucket, .last_id = LKS_CUDNN_OPERANDS};
    descriptor queries = list(self, LKS_CUDNN_QUERY_LENGTHS, CUDNN_DATA_INT32, bucket.images);
    descriptor keys = list(self, LKS_CUDNN_KEY_LENGTHS, CUDNN_DATA_INT32, bucket.images);
    descriptor scores =
        multiply(self, (product){.a = activations(self, LKS_CUDNN_QUERIES, LKS_CUDNN_QUERY_OFFSETS),
                                 .b = activations(self, LKS_CUDNN_KEYS, LKS_CUDNN_KEY_OFFSETS),
                                 .c = between(self, CUDNN_DATA_FLOAT, bucket.longest),
                                 .m = queries,
                                 .n = keys});
    scores = APPLY(self, MUL, .x = scores, .b = list(self, LKS_CUDNN_SCALE, CUDNN_DATA_FLOAT, 1));
    descriptor weights = softmax(self, mask(self, scores, queries, keys));
    multiply(self, (product){.a = weights,
                             .b = activations(self, LKS_CUDNN_VALUES, LKS_CUDNN_VALUE_OFFSETS),
                             .c = activations(self, LKS_CUDNN_OUTPUT, LKS_CUDNN_OUTPUT_OFFSETS),
                             .m = queries,
                             .k = keys});
    const lks_attribute attributes[] = {
        {CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR, self->operation_count,
         self->operations},
        ONE(OPERATIONGRAPH_HANDLE, HANDLE, &set->library->handle),
    };
    return DESCRIBE(set, OPERATIONGRAPH, attributes);
}

/* ---- Engines ---- */

/* Returns how many there are, likeliest to be fast first. */
static int64_t suggest_engines(lks_descriptors *set, descriptor attention, descriptor *engines) {
    const lks_attribute attributes[] = {
        LINK(ENGINEHEUR_OPERATION_GRAPH, attention),
        ONE(ENGINEHEUR_MODE, HEUR_MODE, &(cudnnBackendHeurMode_t){CUDNN_HEUR_MODE_A}),
    };
    descriptor heuristics = DESCRIBE(set, ENGINEHEUR, attributes);
    for (int i = 0; i < MOST_ENGINES; i++) {
        engines[i] = create(set, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
    }
    int64_t count = 0;
    if (!set->status) {
        set->status = set->library->cudnnBackendGetAttribute(
            heuristics, CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, MOST_ENGINES,
            &count, engines);
    }
    return set->status ? 0 : lks_min(count, MOST_ENGINES);
}

descriptor lks_cudnn_plan(lks_descriptors *set, lks_cudnn_bucket bucket, size_t workspace) {
    descriptor engines[MOST_ENGINES];
    int64_t count = suggest_engines(set, describe_attention(set, bucket), engines);
    for (int64_t i = 0; i < count; i++) {
        set->status = CUDNN_STATUS_SUCCESS; /* an engine may turn out not to take the graph */
        const lks_attribute attributes[] = {
            LINK(EXECUTION_PLAN_ENGINE_CONFIG, engines[i]),
            ONE(EXECUTION_PLAN_HANDLE, HANDLE, &set->library->handle),
        };
        descriptor plan = DESCRIBE(set, EXECUTION_PLAN, attributes);
        int64_t bytes = 0;
        if (!set->status) {
            set->status = set->library->cudnnBackendGetAttribute(
                plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &(int64_t){0},
                &bytes);
        }
        if (!set->status && (size_t)bytes <= workspace) {
            return plan;
        }
    }
    set->status = set->status ? set->status : CUDNN_STATUS_NOT_SUPPORTED;
    return NULL;
}
