/* The names, shapes, formats and dummy values of an architecture's tensors. */
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

#include "rank/models/family.h"

#define HEAD_NAME "lm_head.weight"

/* Dummy values keep every activation near unit size: a matrix's have the variance 1 / columns. */

static lks_tensor_spec matrix(int rows, int columns, int column_block) {
    return (lks_tensor_spec){
        .rows = rows,
        .columns = columns,
        .column_block = column_block,
        .dummy = {.spread = sqrtf(3 / (float)lks_max(columns, 1))},
    };
}

static lks_tensor_spec vector(int length, float mean) {
    return (lks_tensor_spec){
        .rows = 1, .columns = length, .is_vector = true, .dummy = {.mean = mean, .spread = 0.1f}};
}

static lks_tensor_spec norm(int length) {
    return vector(length, 1);
}

static lks_tensor_spec offset_norm(const lks_architecture *architecture, int length) {
    return vector(length, 1 - architecture->norm_offset);
}

static lks_tensor_spec bias(int length) {
    return vector(length, 0);
}

/* Random attention keeps what a sequence's tokens share and averages away the rest. At full
 * strength they would be alike after a few layers, and routers would send all to the same experts.
 */
static lks_tensor_spec mixer_output(const lks_layer_description *layer, int hidden, int heads,
                                    int head_dim) {
    lks_tensor_spec spec = matrix(hidden, heads * head_dim, head_dim);
    spec.head_columns = head_dim;
    spec.dummy.spread /= layer->feed_forward.experts ? 16 : 1;
    return spec;
}

typedef struct {
    const char *name;
    lks_tensor_spec spec;
    bool present;
} role_description;

/* Each of these describes the roles of one part of a model, and gives the others no name. */

static role_description model_role(const lks_architecture *architecture, lks_tensor_id id) {
    int hidden = architecture->hidden, width = architecture->layer_inputs.width;
    int inputs = architecture->layer_count * width;
    lks_tensor_spec table = matrix(architecture->vocabulary, hidden, 0);
    const role_description roles[LKS_TENSOR_ROLES] = {
        [LKS_TENSOR_EMBEDDING] = {"embed_tokens.weight", table, true},
        [LKS_TENSOR_FINAL_NORM] = {"norm.weight", offset_norm(architecture, hidden), true},
        [LKS_TENSOR_HEAD] = {HEAD_NAME, table, !architecture->tied_head},
        [LKS_TENSOR_LAYER_EMBEDDING] = {"embed_tokens_per_layer.weight",
                                        matrix(architecture->layer_inputs.vocabulary, inputs, 0),
                                        width > 0},
        [LKS_TENSOR_LAYER_PROJECTION] = {"per_layer_model_projection.weight",
                                         matrix(inputs, hidden, 0), width > 0},
        [LKS_TENSOR_LAYER_PROJECTION_NORM] = {"per_layer_projection_norm.weight", norm(width),
                                              width > 0},
    };
    return roles[id.role];
}

static role_description layer_role(const lks_architecture *architecture, lks_tensor_id id) {
    const lks_layer_description *layer = &architecture->layers[id.layer];
    int hidden = architecture->hidden, width = architecture->layer_inputs.width;
    const role_description roles[LKS_TENSOR_ROLES] = {
        [LKS_TENSOR_ATTENTION_NORM] = {"input_layernorm.weight", offset_norm(architecture, hidden),
                                       true},
        [LKS_TENSOR_ATTENTION_POST_NORM] = {"post_attention_layernorm.weight", norm(hidden),
                                            layer->post_norms},
        [LKS_TENSOR_FEED_FORWARD_NORM] = {"post_attention_layernorm.weight",
                                          offset_norm(architecture, hidden), true},
        [LKS_TENSOR_FEED_FORWARD_POST_NORM] = {"post_feedforward_layernorm.weight", norm(hidden),
                                               layer->post_norms},
        [LKS_TENSOR_INPUT_GATE] = {"per_layer_input_gate.weight", matrix(width, hidden, 0),
                                   width > 0},
        [LKS_TENSOR_INPUT_OUTPUT] = {"per_layer_projection.weight", matrix(hidden, width, 0),
                                     width > 0},
        [LKS_TENSOR_INPUT_POST_NORM] = {"post_per_layer_input_norm.weight", norm(hidden),
                                        width > 0},
        [LKS_TENSOR_LAYER_SCALE] = {"layer_scalar", norm(1), layer->scaled},
    };
    return roles[id.role];
}

static role_description attention_role(const lks_architecture *architecture, lks_tensor_id id) {
    const lks_layer_description *layer = &architecture->layers[id.layer];
    const lks_attention_description *attention = &layer->attention;
    int hidden = architecture->hidden, head_dim = attention->head_dim;
    int queries = attention->heads * head_dim * (attention->gated ? 2 : 1);
    int keys = attention->kv_heads * head_dim;
    lks_tensor_spec head_norm = offset_norm(architecture, head_dim);
    bool attends = layer->mixer == LKS_MIXER_ATTENTION;
    bool has_keys = attends && !attention->borrows,
         has_values = has_keys && !attention->keys_as_values;
    bool biased = attention->qkv_bias, normed = attention->head_norms;
    const role_description roles[LKS_TENSOR_ROLES] = {
        [LKS_TENSOR_QUERY] = {"self_attn.q_proj.weight", matrix(queries, hidden, 0), attends},
        [LKS_TENSOR_KEY] = {"self_attn.k_proj.weight", matrix(keys, hidden, 0), has_keys},
        [LKS_TENSOR_VALUE] = {"self_attn.v_proj.weight", matrix(keys, hidden, 0), has_values},
        [LKS_TENSOR_QUERY_BIAS] = {"self_attn.q_proj.bias", bias(queries), biased},
        [LKS_TENSOR_KEY_BIAS] = {"self_attn.k_proj.bias", bias(keys), biased && has_keys},
        [LKS_TENSOR_VALUE_BIAS] = {"self_attn.v_proj.bias", bias(keys), biased && has_values},
        [LKS_TENSOR_QUERY_NORM] = {"self_attn.q_norm.weight", head_norm, normed},
        [LKS_TENSOR_KEY_NORM] = {"self_attn.k_norm.weight", head_norm, normed && has_keys},
        [LKS_TENSOR_SINKS] = {"self_attn.sinks", bias(attention->heads), attention->sinks},
        [LKS_TENSOR_OUTPUT] = {"self_attn.o_proj.weight",
                               mixer_output(layer, hidden, attention->heads, head_dim), attends},
        [LKS_TENSOR_OUTPUT_BIAS] = {"self_attn.o_proj.bias", bias(hidden), attention->output_bias},
    };
    return roles[id.role];
}

static role_description delta_role(const lks_architecture *architecture, lks_tensor_id id) {
    const lks_layer_description *layer = &architecture->layers[id.layer];
    lks_delta_shape shape = layer->delta.shape;
    int hidden = architecture->hidden, heads = shape.value_heads;
    int channels = lks_delta_channels(&shape), values = heads * shape.value_dim;
    bool recurs = layer->mixer == LKS_MIXER_DELTA, grouped = layer->delta.grouped;
    lks_tensor_spec taps = vector(channels * shape.taps, 0.5f);
    taps.flattened = true;
    const role_description roles[LKS_TENSOR_ROLES] = {
        [LKS_TENSOR_DELTA_INPUT] = {"linear_attn.in_proj_qkv.weight",
                                    matrix(channels + (grouped ? values : 0), hidden, 0), recurs},
        [LKS_TENSOR_DELTA_Z] = {"linear_attn.in_proj_z.weight", matrix(values, hidden, 0),
                                recurs && !grouped},
        [LKS_TENSOR_DELTA_B] = {"linear_attn.in_proj_b.weight",
                                matrix(grouped ? 2 * heads : heads, hidden, 0), recurs},
        [LKS_TENSOR_DELTA_A] = {"linear_attn.in_proj_a.weight", matrix(heads, hidden, 0),
                                recurs && !grouped},
        [LKS_TENSOR_DELTA_CONVOLUTION] = {"linear_attn.conv1d.weight", taps, recurs},
        [LKS_TENSOR_DELTA_LOG_RATES] = {"linear_attn.A_log", vector(heads, -2), recurs},
        [LKS_TENSOR_DELTA_STEP_BIASES] = {"linear_attn.dt_bias", bias(heads), recurs},
        [LKS_TENSOR_DELTA_NORM] = {"linear_attn.norm.weight", norm(shape.value_dim), recurs},
        [LKS_TENSOR_DELTA_OUTPUT] = {"linear_attn.out_proj.weight",
                                     mixer_output(layer, hidden, heads, shape.value_dim), recurs},
    };
    return roles[id.role];
}

static role_description dense_role(const lks_architecture *architecture, lks_tensor_id id) {
    const lks_feed_forward_description *dense = lks_dense_of(&architecture->layers[id.layer]);
    int hidden = architecture->hidden, width = dense->width;
    bool gated = architecture->layers[id.layer].gates_shared_expert;
#define MODULE(name) (gated ? "mlp.shared_expert." name : "mlp." name)
    const role_description roles[LKS_TENSOR_ROLES] = {
        [LKS_TENSOR_SHARED_GATE] = {"mlp.shared_expert_gate.weight", matrix(1, hidden, 0), gated},
        [LKS_TENSOR_GATE] = {MODULE("gate_proj.weight"), matrix(width, hidden, 0), width > 0},
        [LKS_TENSOR_UP] = {MODULE("up_proj.weight"), matrix(width, hidden, 0), width > 0},
        [LKS_TENSOR_DOWN] = {MODULE("down_proj.weight"), matrix(hidden, width, LKS_WIDTH_BLOCK),
                             width > 0},
        [LKS_TENSOR_GATE_BIAS] = {"mlp.gate_proj.bias", bias(width), dense->bias},
        [LKS_TENSOR_UP_BIAS] = {"mlp.up_proj.bias", bias(width), dense->bias},
        [LKS_TENSOR_DOWN_BIAS] = {"mlp.down_proj.bias", bias(hidden), dense->bias},
    };
    return roles[id.role];
}

static role_description experts_role(const lks_architecture *architecture, lks_tensor_id id) {
    const lks_feed_forward_description *layer = &architecture->layers[id.layer].feed_forward;
    int hidden = architecture->hidden, width = layer->width, experts = layer->experts;
    bool exists = id.expert < experts, biased = exists && layer->bias, normed = layer->own_norms;
    const role_description roles[LKS_TENSOR_ROLES] = {
        [LKS_TENSOR_ROUTER] = {"mlp.gate.weight", matrix(experts, hidden, 0), experts > 0},
        [LKS_TENSOR_ROUTER_BIAS] = {"mlp.router.bias", bias(experts), layer->router_bias},
        [LKS_TENSOR_ROUTER_NORM] = {"router.scale", norm(hidden), normed},
        [LKS_TENSOR_EXPERT_SCALES] = {"router.per_expert_scale", norm(experts), normed},
        [LKS_TENSOR_EXPERTS_NORM] = {"pre_feedforward_layernorm_2.weight", norm(hidden), normed},
        [LKS_TENSOR_EXPERTS_POST_NORM] = {"post_feedforward_layernorm_2.weight", norm(hidden),
                                          normed},
        [LKS_TENSOR_SHARED_POST_NORM] = {"post_feedforward_layernorm_1.weight", norm(hidden),
                                         normed},
        [LKS_TENSOR_EXPERT_GATE] = {"gate_proj.weight", matrix(width, hidden, 0), exists},
        [LKS_TENSOR_EXPERT_UP] = {"up_proj.weight", matrix(width, hidden, 0), exists},
        [LKS_TENSOR_EXPERT_DOWN] = {"down_proj.weight", matrix(hidden, width, LKS_WIDTH_BLOCK),
                                    exists},
        [LKS_TENSOR_EXPERT_GATE_BIAS] = {"gate_proj.bias", bias(width), biased},
        [LKS_TENSOR_EXPERT_UP_BIAS] = {"up_proj.bias", bias(width), biased},
        [LKS_TENSOR_EXPERT_DOWN_BIAS] = {"down_proj.bias", bias(hidden), biased},
    };
    return roles[id.role];
}

static role_description describe_role(const lks_architecture *architecture, lks_tensor_id id) {
    static role_description (*const parts[])(const lks_architecture *, lks_tensor_id) = {
        experts_role, attention_role, delta_role, dense_role, layer_role, model_role};
    id.layer = id.role < LKS_TENSOR_ATTENTION_NORM ? 0 : id.layer;
    role_description role = {0};
    for (size_t i = 0; !role.name && i < LKS_LENGTH(parts); i++) {
        role = parts[i](architecture, id);
    }
    const char *own_name = architecture->family->tensor_names[id.role];
    role.name = own_name ? own_name : role.name;
    return role;
}

/* transformers holds a layer's experts in two tensors, each expert's gate above its up, and can be
 * asked to save them so. */
static void name_expert(const lks_architecture *architecture, lks_tensor_id id, const char *name,
                        lks_tensor_spec *spec) {
    bool down = id.role == LKS_TENSOR_EXPERT_DOWN || id.role == LKS_TENSOR_EXPERT_DOWN_BIAS;
    bool up = id.role == LKS_TENSOR_EXPERT_UP || id.role == LKS_TENSOR_EXPERT_UP_BIAS;
    bool interleaved = architecture->family->interleaved_experts;
    int outputs = spec->is_vector ? spec->columns : spec->rows;
    int first_up = interleaved ? 1 : outputs;
    spec->stack = (lks_tensor_stack){
        .matrices = architecture->layers[id.layer].feed_forward.experts,
        .rows = down ? outputs : 2 * outputs,
        .matrix = id.expert,
        .first_row = up ? first_up : 0,
        .row_step = interleaved && !down ? 2 : 1,
        .transposed = interleaved && !spec->is_vector,
    };
    const char *module = architecture->family->experts_module;
    module = module ? module : "mlp.experts";
    snprintf(spec->stack.name, sizeof spec->stack.name, "%s.layers.%d.%s.%s%s",
             architecture->prefix, id.layer, module, down ? "down_proj" : "gate_up_proj",
             spec->is_vector ? "_bias" : "");
    snprintf(spec->name, sizeof spec->name, "%s.layers.%d.%s.%d.%s", architecture->prefix, id.layer,
             module, id.expert, name);
}

/* Where the format of a tensor's stack is kept; NULL for a tensor that is always BF16. */
static const lks_tensor_format *format_of(const lks_architecture *architecture, lks_tensor_id id) {
    switch (id.role) {
    case LKS_TENSOR_HEAD:
        return &architecture->head_format;
    case LKS_TENSOR_QUERY:
    case LKS_TENSOR_KEY:
    case LKS_TENSOR_VALUE:
        return &architecture->layers[id.layer].attention.qkv_format;
    case LKS_TENSOR_OUTPUT:
        return &architecture->layers[id.layer].attention.output_format;
    case LKS_TENSOR_DELTA_INPUT:
    case LKS_TENSOR_DELTA_Z:
        return &architecture->layers[id.layer].delta.input_format;
    case LKS_TENSOR_DELTA_OUTPUT:
        return &architecture->layers[id.layer].delta.output_format;
    case LKS_TENSOR_GATE:
    case LKS_TENSOR_UP:
        return &lks_dense_of(&architecture->layers[id.layer])->gate_up_format;
    case LKS_TENSOR_DOWN:
        return &lks_dense_of(&architecture->layers[id.layer])->down_format;
    case LKS_TENSOR_EXPERT_GATE:
    case LKS_TENSOR_EXPERT_UP:
        return &architecture->layers[id.layer].feed_forward.gate_up_format;
    case LKS_TENSOR_EXPERT_DOWN:
        return &architecture->layers[id.layer].feed_forward.down_format;
    default:
        return NULL;
    }
}

bool lks_architecture_tensor(const lks_architecture *architecture, lks_tensor_id id,
                             lks_tensor_spec *spec) {
    role_description role = describe_role(architecture, id);
    *spec = role.spec;
    const lks_tensor_format *format = format_of(architecture, id);
    if (format) {
        spec->packable = true;
        lks_tensor_set_format(spec, *format);
    }
    if (id.role == LKS_TENSOR_HEAD) {
        snprintf(spec->name, sizeof spec->name, "%s", role.name);
    } else if (id.role < LKS_TENSOR_ATTENTION_NORM) {
        snprintf(spec->name, sizeof spec->name, "%s.%s", architecture->prefix, role.name);
    } else if (id.role < LKS_TENSOR_EXPERT_GATE) {
        snprintf(spec->name, sizeof spec->name, "%s.layers.%d.%s", architecture->prefix, id.layer,
                 role.name);
    } else {
        name_expert(architecture, id, role.name, spec);
    }
    if (id.role == LKS_TENSOR_KEY || id.role == LKS_TENSOR_VALUE) {
        spec->cache_scale_name = id.role == LKS_TENSOR_KEY ? ".k_scale" : ".v_scale";
    }
    if (id.role == LKS_TENSOR_EMBEDDING && architecture->tied_head) {
        spec->alias = HEAD_NAME; /* a checkpoint keeps either one of a tied pair, or both */
    }
    spec->dummy.key = XXH3_64bits(spec->name, strlen(spec->name));
    return role.present;
}

typedef LKS_ARRAY(lks_tensor_id) id_list;

static void append(const lks_architecture *architecture, lks_tensor_id id, id_list *ids) {
    if (describe_role(architecture, id).present) {
        LKS_PUSH(ids, id);
    }
}

static void append_layer(const lks_architecture *architecture, int layer, id_list *ids) {
    lks_tensor_id id = {.layer = layer};
    for (id.role = LKS_TENSOR_ATTENTION_NORM; id.role < LKS_TENSOR_EXPERT_GATE; id.role++) {
        append(architecture, id, ids);
    }
    for (; id.expert < architecture->layers[layer].feed_forward.experts; id.expert++) {
        for (id.role = LKS_TENSOR_EXPERT_GATE; id.role < LKS_TENSOR_ROLES; id.role++) {
            append(architecture, id, ids);
        }
    }
}

static id_list list_tensors(const lks_architecture *architecture) {
    id_list ids = {0};
    append(architecture, (lks_tensor_id){.role = LKS_TENSOR_EMBEDDING}, &ids);
    for (int role = LKS_TENSOR_LAYER_EMBEDDING; role < LKS_TENSOR_ATTENTION_NORM; role++) {
        append(architecture, (lks_tensor_id){.role = role}, &ids);
    }
    for (int layer = 0; layer < architecture->layer_count; layer++) {
        append_layer(architecture, layer, &ids);
    }
    append(architecture, (lks_tensor_id){.role = LKS_TENSOR_FINAL_NORM}, &ids);
    append(architecture, (lks_tensor_id){.role = LKS_TENSOR_HEAD}, &ids);
    return ids;
}

void lks_architecture_tensors(const lks_architecture *architecture, lks_tensor_specs *specs) {
    id_list ids = list_tensors(architecture);
    for (size_t i = 0; i < ids.count; i++) {
        lks_tensor_spec spec;
        lks_architecture_tensor(architecture, ids.items[i], &spec);
        LKS_PUSH(specs, spec);
    }
    lks_tower_tensors(&architecture->tower, specs);
    free(ids.items);
}

/* Whether the tensor need not agree with the matrix before it. */
static bool starts_stack(lks_tensor_id id) {
    bool follows = id.role == LKS_TENSOR_KEY || id.role == LKS_TENSOR_VALUE ||
                   id.role == LKS_TENSOR_DELTA_Z || id.role == LKS_TENSOR_UP ||
                   id.role > LKS_TENSOR_EXPERT_GATE || id.expert > 0;
    return !follows;
}

static void adopt(lks_architecture *architecture, lks_tensor_id id, const lks_tensor_spec *spec) {
    lks_tensor_format *format = (lks_tensor_format *)format_of(architecture, id);
    float input_scale = fmaxf(format->input_scale, spec->format.input_scale);
    *format = spec->format;
    format->input_scale = input_scale;
    lks_attention_description *attention = &architecture->layers[id.layer].attention;
    if (spec->cache_scale > 0) {
        *(id.role == LKS_TENSOR_KEY ? &attention->key_scale : &attention->value_scale) =
            spec->cache_scale;
    }
}

bool lks_architecture_adopt_formats(lks_architecture *architecture, const lks_tensor_specs *specs,
                                    lks_error *error) {
    id_list ids = list_tensors(architecture);
    const lks_tensor_spec *first = specs->items;
    bool ok = true;
    for (size_t i = 0; ok && i < ids.count; i++) {
        const lks_tensor_spec *spec = &specs->items[i];
        if (spec->packable) {
            first = starts_stack(ids.items[i]) ? spec : first;
            ok = lks_formats_agree(first->format, spec->format) ||
                 LKS_FAIL(error,
                          "%s is %s but %s is %s; lockstep multiplies them together, so it needs a "
                          "checkpoint that quantises them alike",
                          first->name, lks_name_format(first->format).text, spec->name,
                          lks_name_format(spec->format).text);
            adopt(architecture, ids.items[i], spec);
        }
    }
    free(ids.items);
    return ok;
}
