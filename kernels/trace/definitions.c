#include "kernels/trace/definitions.h"

#include <stdio.h>

#include "kernels/trace/references.h"

#define BF16 LKS_ELEMENT_BF16
#define F32 LKS_ELEMENT_F32
#define I32 LKS_ELEMENT_I32
#define I64 LKS_ELEMENT_I64

#define ANY(text, type, ...) .name = (text), .element = (type), .axes = {__VA_ARGS__}
#define TRACED(...) ANY(__VA_ARGS__), .role = LKS_OPERAND_TRACED
#define OUTPUT(...) ANY(__VA_ARGS__), .role = LKS_OPERAND_OUTPUT
#define PAGES "num_pages", "page_size", "num_kv_heads", "head_dim"

/* Names and their order are FlashInfer-Bench's, where it has the op. */
static const struct {
    const char *op_type, *description;
    const char *fixed[LKS_MAX_AXES], *varying[LKS_MAX_AXES];
    lks_operand operands[LKS_MAX_OPERANDS];
} FORMS[LKS_FORMS] = {
    [LKS_FORM_NORM] = {"rmsnorm",
                       "RMSNorm of each row, or of its sum with the residual's.",
                       {"hidden_size"},
                       {"batch_size"},
                       {{ANY("hidden_states", BF16, "batch_size", "hidden_size")},
                        {ANY("residual", BF16, "batch_size", "hidden_size"),
                         .with = LKS_WITH_RESIDUAL},
                        {ANY("weight", BF16, "hidden_size")},
                        {OUTPUT("output", BF16, "batch_size", "hidden_size")}}},
    [LKS_FORM_GATE] = {"activation",
                       "The activation of each row's first half, times its second.",
                       {"intermediate_size", "gate_up_size"},
                       {"batch_size"},
                       {{ANY("input", BF16, "batch_size", "gate_up_size")},
                        {OUTPUT("output", BF16, "batch_size", "intermediate_size")}}},
    [LKS_FORM_GEMM] = {"gemm",
                       "C = A @ B.T, summed in FP32.",
                       {"N", "K"},
                       {"M"},
                       {{ANY("A", BF16, "M", "K")},
                        {ANY("B", BF16, "N", "K")},
                        {ANY("bias", BF16, "N"), .with = LKS_WITH_BIAS},
                        {OUTPUT("C", BF16, "M", "N"), .without = LKS_WITH_F32_OUTPUT},
                        {OUTPUT("C", F32, "M", "N"), .with = LKS_WITH_F32_OUTPUT}}},
    [LKS_FORM_DECODE] = {"gqa_paged",
                         "Attention of each sequence's last token over its pages.",
                         {"num_qo_heads", "num_kv_heads", "head_dim", "page_size"},
                         {"batch_size", "num_kv_indices", "num_pages", "len_indptr"},
                         {{ANY("q", BF16, "batch_size", "num_qo_heads", "head_dim")},
                          {ANY("k_cache", BF16, PAGES)},
                          {ANY("v_cache", BF16, PAGES)},
                          {TRACED("kv_indptr", I32, "len_indptr")},
                          {TRACED("kv_indices", I32, "num_kv_indices")},
                          {TRACED("kv_last_page_len", I32, "batch_size")},
                          {TRACED("sm_scale", F32, NULL)},
                          {ANY("sinks", BF16, "num_qo_heads"), .with = LKS_WITH_SINKS},
                          {OUTPUT("output", BF16, "batch_size", "num_qo_heads", "head_dim")},
                          {OUTPUT("lse", F32, "batch_size", "num_qo_heads")}}},
    [LKS_FORM_PREFILL] = {"gqa_paged",
                          "Causal attention of each sequence's last tokens over its pages.",
                          {"num_qo_heads", "num_kv_heads", "head_dim", "page_size"},
                          {"total_q", "num_kv_indices", "num_pages", "len_indptr", "batch_size"},
                          {{ANY("q", BF16, "total_q", "num_qo_heads", "head_dim")},
                           {ANY("k_cache", BF16, PAGES)},
                           {ANY("v_cache", BF16, PAGES)},
                           {TRACED("qo_indptr", I32, "len_indptr")},
                           {TRACED("kv_indptr", I32, "len_indptr")},
                           {TRACED("kv_indices", I32, "num_kv_indices")},
                           {TRACED("kv_last_page_len", I32, "batch_size")},
                           {TRACED("sm_scale", F32, NULL)},
                           {ANY("sinks", BF16, "num_qo_heads"), .with = LKS_WITH_SINKS},
                           {OUTPUT("output", BF16, "total_q", "num_qo_heads", "head_dim")},
                           {OUTPUT("lse", F32, "total_q", "num_qo_heads")}}},
    [LKS_FORM_SAMPLING] = {"sampling",
                           "A draw from each row, after any top-k and then any top-p.",
                           {"vocab_size"},
                           {"batch_size"},
                           {{TRACED("probs", F32, "batch_size", "vocab_size")},
                            {TRACED("top_k", I32, "batch_size"), .with = LKS_WITH_TOP_K},
                            {TRACED("top_p", F32, "batch_size"), .with = LKS_WITH_TOP_P},
                            {OUTPUT("samples", I64, "batch_size")}}},
    [LKS_FORM_MOE] =
        {"moe",
         "The weighted sum of each token's experts, of those that are held here.",
         {"top_k", "num_local_experts", "hidden_size", "intermediate_size", "gate_up_size"},
         {"seq_len"},
         {{ANY("hidden_states", BF16, "seq_len", "hidden_size")},
          {TRACED("topk_ids", I32, "seq_len", "top_k")},
          {TRACED("topk_weights", F32, "seq_len", "top_k")},
          {ANY("gemm1_weights", BF16, "num_local_experts", "gate_up_size", "hidden_size")},
          {ANY("gemm2_weights", BF16, "num_local_experts", "hidden_size", "intermediate_size")},
          {TRACED("local_expert_offset", I32, NULL)},
          {ANY("gemm1_bias", BF16, "num_local_experts", "gate_up_size"), .with = LKS_WITH_BIAS},
          {ANY("gemm2_bias", BF16, "num_local_experts", "hidden_size"), .with = LKS_WITH_DOWN_BIAS},
          {OUTPUT("output", BF16, "seq_len", "hidden_size")}}},
};

const char *lks_op_type(lks_form form) {
    return FORMS[form].op_type;
}

/* ---- From the ops' arguments ---- */

lks_definition lks_norm_definition(const lks_add_norm_args *args) {
    return (lks_definition){.form = LKS_FORM_NORM,
                            .features = (args->starts_residual ? 0 : LKS_WITH_RESIDUAL) |
                                        (args->weight_offset != 0 ? LKS_WITH_OFFSET : 0),
                            .epsilon = args->epsilon,
                            .sizes = {args->hidden}};
}

lks_definition lks_gemm_definition(const lks_linear_args *args) {
    const lks_matrix *weight = &args->weight;
    bool defined = weight->dtype == LKS_BF16 && weight->rows > 0 && weight->columns > 0;
    return (lks_definition){.form = defined ? LKS_FORM_GEMM : LKS_FORM_NONE,
                            .features = (args->bias ? LKS_WITH_BIAS : 0) |
                                        (args->output_dtype == LKS_F32 ? LKS_WITH_F32_OUTPUT : 0),
                            .sizes = {weight->rows, weight->columns}};
}

lks_definition lks_gate_definition(const lks_linear_args *args) {
    int rows = args->weight.rows;
    return (lks_definition){.form = args->gate && rows > 0 ? LKS_FORM_GATE : LKS_FORM_NONE,
                            .gate = args->gate,
                            .sizes = {rows / 2, rows}};
}

lks_definition lks_attention_definition(const lks_attention_args *args, lks_form form) {
    const lks_attention_shape *shape = &args->shape;
    bool defined = args->cache.dtype == LKS_BF16 && shape->heads > 0;
    return (lks_definition){
        .form = defined ? form : LKS_FORM_NONE,
        .features = args->sinks ? LKS_WITH_SINKS : 0,
        .window = args->window,
        .sizes = {shape->heads, shape->kv_heads, shape->head_dim, LKS_PAGE_TOKENS}};
}

lks_definition lks_moe_definition(const lks_experts_args *args) {
    const lks_experts_shape *shape = &args->shape;
    bool defined = args->down.dtype == LKS_BF16 && shape->experts > 0 && shape->width > 0;
    return (lks_definition){
        .form = defined ? LKS_FORM_MOE : LKS_FORM_NONE,
        .features =
            (args->gate_up_bias ? LKS_WITH_BIAS : 0) | (args->down_bias ? LKS_WITH_DOWN_BIAS : 0),
        .gate = args->gate,
        .sizes = {shape->top_k, shape->experts, shape->hidden, shape->width, 2 * shape->width}};
}

/* ---- Names and operands ---- */

static const char *if_with(const lks_definition *definition, int feature, const char *text) {
    return definition->features & feature ? text : "";
}

static void append_name(const lks_definition *definition, lks_buffer *name) {
    static const char *const gates[] = {[LKS_GATE_SILU] = "silu",
                                        [LKS_GATE_GELU] = "gelu",
                                        [LKS_GATE_GELU_TANH] = "gelu_tanh",
                                        [LKS_GATE_CLAMPED] = "clamped_silu"};
    const int *sizes = definition->sizes;
    switch (definition->form) {
    case LKS_FORM_NORM:
        lks_buffer_format(name, "%s%srmsnorm_h%d", if_with(definition, LKS_WITH_OFFSET, "gemma_"),
                          if_with(definition, LKS_WITH_RESIDUAL, "fused_add_"), sizes[0]);
        break;
    case LKS_FORM_GATE:
        lks_buffer_format(name, "%s_and_mul_i%d", gates[definition->gate], sizes[0]);
        break;
    case LKS_FORM_GEMM:
        lks_buffer_format(name, "gemm_n%d_k%d", sizes[0], sizes[1]);
        break;
    case LKS_FORM_SAMPLING:
        lks_buffer_format(name, "%s%ssampling_from_probs_v%d",
                          if_with(definition, LKS_WITH_TOP_K, "top_k_"),
                          if_with(definition, LKS_WITH_TOP_P, "top_p_"), sizes[0]);
        break;
    case LKS_FORM_MOE:
        lks_buffer_format(name, "moe_%s_topk%d_e%d_h%d_i%d", gates[definition->gate], sizes[0],
                          sizes[1], sizes[2], sizes[3]);
        break;
    default:
        lks_buffer_format(name, "gqa_paged_%s_h%d_kv%d_d%d_ps%d",
                          definition->form == LKS_FORM_DECODE ? "decode" : "prefill_causal",
                          sizes[0], sizes[1], sizes[2], sizes[3]);
    }
}

lks_definition_name lks_name_definition(const lks_definition *definition) {
    lks_buffer stem = {0};
    append_name(definition, &stem);
    if (definition->window) {
        lks_buffer_format(&stem, "_w%d", definition->window);
    }
    lks_definition_name name;
    snprintf(name.text, sizeof name.text, "%s%s%s%s%s", stem.data,
             if_with(definition, LKS_WITH_SINKS, "_sinks"),
             if_with(definition, LKS_WITH_BIAS, "_bias"),
             if_with(definition, LKS_WITH_DOWN_BIAS, "_bias2"),
             if_with(definition, LKS_WITH_F32_OUTPUT, "_f32"));
    lks_buffer_free(&stem);
    return name;
}

static int axis_size(const lks_definition *definition, lks_shape shape, const char *axis) {
    const char *const *fixed = FORMS[definition->form].fixed;
    const char *const *varying = FORMS[definition->form].varying;
    for (int i = 0; i < LKS_MAX_AXES; i++) {
        if (fixed[i] && strcmp(fixed[i], axis) == 0) {
            return definition->sizes[i];
        }
        if (varying[i] && strcmp(varying[i], axis) == 0) {
            return shape.sizes[i];
        }
    }
    return 0;
}

lks_operands lks_list_operands(const lks_definition *definition, lks_shape shape) {
    lks_operands list = {0};
    for (const lks_operand *row = FORMS[definition->form].operands; row->name; row++) {
        if ((row->with & ~definition->features) || (row->without & definition->features)) {
            continue;
        }
        lks_operand operand = *row;
        operand.bytes = lks_operand_type_bytes(operand.element);
        for (int i = 0; i < LKS_MAX_DIMENSIONS && operand.axes[i]; i++) {
            operand.sizes[operand.dimensions++] = axis_size(definition, shape, operand.axes[i]);
            operand.bytes *= operand.sizes[i];
        }
        list.items[list.count++] = operand;
        list.bytes += operand.bytes;
    }
    return list;
}

const lks_operand *lks_find_operand(const lks_operands *operands, const char *name) {
    for (int i = 0; i < operands->count; i++) {
        if (strcmp(operands->items[i].name, name) == 0) {
            return &operands->items[i];
        }
    }
    return NULL;
}

/* ---- JSON ---- */

static json_t *operand_json(const lks_operand *operand) {
    static const char *const dtypes[] = {
        [BF16] = "bfloat16", [F32] = "float32", [I32] = "int32", [I64] = "int64"};
    json_t *axes = operand->dimensions ? json_array() : json_null();
    for (int i = 0; i < operand->dimensions; i++) {
        json_array_append_new(axes, json_string(operand->axes[i]));
    }
    return json_pack("{s:o, s:s}", "shape", axes, "dtype", dtypes[operand->element]);
}

json_t *lks_definition_json(const lks_definition *definition) {
    json_t *axes = json_object(), *inputs = json_object(), *outputs = json_object();
    const char *const *fixed = FORMS[definition->form].fixed;
    const char *const *varying = FORMS[definition->form].varying;
    for (int i = 0; i < LKS_MAX_AXES && varying[i]; i++) {
        json_object_set_new(axes, varying[i], json_pack("{s:s}", "type", "var"));
    }
    for (int i = 0; i < LKS_MAX_AXES && fixed[i]; i++) {
        json_object_set_new(
            axes, fixed[i],
            json_pack("{s:s, s:i}", "type", "const", "value", definition->sizes[i]));
    }
    lks_operands operands = lks_list_operands(definition, (lks_shape){0});
    for (const lks_operand *operand = operands.items; operand->name; operand++) {
        json_object_set_new(operand->role == LKS_OPERAND_OUTPUT ? outputs : inputs, operand->name,
                            operand_json(operand));
    }
    lks_buffer reference = {0};
    lks_write_reference(definition, &reference);
    json_t *json =
        json_pack("{s:s, s:s, s:s, s:o, s:o, s:o, s:s}", "name",
                  lks_name_definition(definition).text, "op_type", lks_op_type(definition->form),
                  "description", FORMS[definition->form].description, "axes", axes, "inputs",
                  inputs, "outputs", outputs, "reference", reference.data);
    lks_buffer_free(&reference);
    return json;
}

json_t *lks_shape_json(const lks_definition *definition, lks_shape shape) {
    json_t *axes = json_object();
    const char *const *varying = FORMS[definition->form].varying;
    for (int i = 0; i < LKS_MAX_AXES && varying[i]; i++) {
        json_object_set_new(axes, varying[i], json_integer(shape.sizes[i]));
    }
    return axes;
}
