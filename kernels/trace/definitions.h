/* Ops as FlashInfer-Bench sees them. A definition is an op with the sizes that a model fixes, and
 * a shape gives it those that change from step to step. */
#pragma once

#include <jansson.h>
#include <string.h>

#include "kernels/ops.h"

enum {
    LKS_MAX_AXES = 5, /* of either kind */
    LKS_MAX_OPERANDS = 12,
    LKS_MAX_DIMENSIONS = 4,
};

typedef enum {
    LKS_FORM_NONE, /* the op is called in a way that has no definition */
    LKS_FORM_NORM,
    LKS_FORM_GATE,
    LKS_FORM_GEMM,
    LKS_FORM_DECODE,
    LKS_FORM_PREFILL,
    LKS_FORM_SAMPLING,
    LKS_FORM_MOE,
    LKS_FORMS,
} lks_form;

enum {
    LKS_WITH_RESIDUAL = 1 << 0,
    LKS_WITH_BIAS = 1 << 1,
    LKS_WITH_DOWN_BIAS = 1 << 2,
    LKS_WITH_F32_OUTPUT = 1 << 3,
    LKS_WITH_SINKS = 1 << 4,
    LKS_WITH_TOP_K = 1 << 5,
    LKS_WITH_TOP_P = 1 << 6,
    LKS_WITH_OFFSET = 1 << 7, /* a norm multiplies by 1 + its weight */
};

/* Sizes are in the order of the form's axes in definitions.c. */
typedef struct {
    lks_form form;
    int features;
    lks_gate_kind gate;
    int window;
    float epsilon;
    int sizes[LKS_MAX_AXES];
} lks_definition;

typedef struct {
    int sizes[LKS_MAX_AXES]; /* the first is the tokens */
} lks_shape;

static inline bool lks_same_definition(const lks_definition *a, const lks_definition *b) {
    return a->form == b->form && a->features == b->features && a->gate == b->gate &&
           a->window == b->window && a->epsilon == b->epsilon &&
           memcmp(a->sizes, b->sizes, sizeof a->sizes) == 0;
}

/* A linear op with a gate is two definitions. */
lks_definition lks_norm_definition(const lks_add_norm_args *args);
lks_definition lks_gemm_definition(const lks_linear_args *args);
lks_definition lks_gate_definition(const lks_linear_args *args);
lks_definition lks_attention_definition(const lks_attention_args *args, lks_form form);
lks_definition lks_moe_definition(const lks_experts_args *args);

typedef struct {
    char text[96];
} lks_definition_name;

lks_definition_name lks_name_definition(const lks_definition *definition);
const char *lks_op_type(lks_form form);

typedef enum {
    LKS_ELEMENT_BF16,
    LKS_ELEMENT_F32,
    LKS_ELEMENT_I32,
    LKS_ELEMENT_I64,
} lks_operand_type;

static inline size_t lks_operand_type_bytes(lks_operand_type element) {
    return element == LKS_ELEMENT_BF16 ? 2 : element == LKS_ELEMENT_I64 ? 8 : 4;
}

typedef enum {
    LKS_OPERAND_ANY,    /* an input whose values do not change what the op costs */
    LKS_OPERAND_TRACED, /* one that a workload must have from the job */
    LKS_OPERAND_OUTPUT,
} lks_operand_role;

typedef struct {
    const char *name;
    lks_operand_type element;
    lks_operand_role role;
    const char *axes[LKS_MAX_DIMENSIONS]; /* none for a scalar */
    int with, without; /* the features that it needs, and those that it excludes */
    int dimensions;
    int64_t sizes[LKS_MAX_DIMENSIONS];
    size_t bytes;
} lks_operand;

typedef struct {
    lks_operand items[LKS_MAX_OPERANDS]; /* in the order of a solution's arguments */
    int count;
    size_t bytes;
} lks_operands;

lks_operands lks_list_operands(const lks_definition *definition, lks_shape shape);
const lks_operand *lks_find_operand(const lks_operands *operands, const char *name); /* or NULL */

/* New references to FlashInfer-Bench's JSON: a Definition, and the axes of a Workload. */
json_t *lks_definition_json(const lks_definition *definition);
json_t *lks_shape_json(const lks_definition *definition, lks_shape shape);
