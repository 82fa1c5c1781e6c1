#include "launcher/bench/op_table.h"

#include "launcher/bench/op_trial.h"

enum {
    DECODED_SEQUENCES = 64,
    DECODED_CONTEXT = 4096,
    MOST_SAMPLED = 1024,
    FP8_COLUMN_MULTIPLE = 16,
};

static const lks_figure columns[] = {
    {"tokens", "tokens", 0},         {"inputs", "inputs", 0}, {"outputs", "outputs", 0},
    {"context", "context", 0},       {"us", "us", 2},         {"spread_percent", "spread %", 1},
    {"floor_percent", "floor %", 1},
};

typedef LKS_ARRAY(lks_op_case) case_list;

typedef struct {
    const lks_floor_basis *floor;
    const lks_options *options;
    int most_tokens;
    case_list cases;
} case_chooser;

/* Adds a case at each size of step up to `most`. */
static void add_sizes(case_chooser *chooser, lks_op_case which, int least, int most) {
    static const int sizes[] = {1, 64, 1024, 8192};
    for (size_t i = 0; i < LKS_LENGTH(sizes); i++) {
        which.tokens = sizes[i];
        which.context = which.attention.heads ? sizes[i] : 0;
        if (sizes[i] >= least && sizes[i] <= lks_min(most, chooser->most_tokens)) {
            LKS_PUSH(&chooser->cases, which);
        }
    }
}

static int padded(int width) {
    return (int)lks_round_up(width, LKS_MATRIX_ROW_ALIGNMENT);
}

static lks_op_case product(const case_chooser *chooser, const char *name, lks_tensor_format format,
                           int inputs, int outputs) {
    if (!chooser->floor->multiplies_fp8 || inputs % FP8_COLUMN_MULTIPLE != 0) {
        format.activations = LKS_QUANTISE_NONE;
    }
    return (lks_op_case){name,
                         LKS_TRIAL_LINEAR,
                         .inputs = inputs,
                         .outputs = outputs,
                         .format = format,
                         .output_dtype = LKS_BF16};
}

static void add_attention(case_chooser *chooser, const lks_attention_description *attention) {
    const lks_options *options = chooser->options;
    int hidden = chooser->floor->architecture->hidden, all = chooser->most_tokens;
    int queries = attention->heads * attention->head_dim;
    int qkv = queries + 2 * attention->kv_heads * attention->head_dim;
    add_sizes(chooser, product(chooser, "qkv", attention->qkv_format, hidden, qkv), 1, all);
    add_sizes(chooser, product(chooser, "output", attention->output_format, queries, hidden), 1,
              all);

    lks_op_case cached = {
        "rotate",           LKS_TRIAL_ROTATE,        .inputs = qkv,
        .outputs = queries, .attention = *attention, .cache_dtype = chooser->floor->cache_dtype};
    add_sizes(chooser, cached, 1, all);
    cached.name = "prefill_attention";
    cached.op = LKS_TRIAL_PREFILL;
    add_sizes(chooser, cached, 2, all);
    cached.name = "decode_attention";
    cached.op = LKS_TRIAL_DECODE;
    cached.context = options->input_len ? options->input_len : DECODED_CONTEXT;
    cached.tokens = 1;
    LKS_PUSH(&chooser->cases, cached);
    cached.tokens = options->batch_size ? options->batch_size : DECODED_SEQUENCES;
    LKS_PUSH(&chooser->cases, cached);
}

static void add_dense(case_chooser *chooser, const lks_feed_forward_description *dense) {
    int hidden = chooser->floor->architecture->hidden, width = padded(dense->width);
    lks_op_case gate_up = product(chooser, "gate_up", dense->gate_up_format, hidden, 2 * width);
    gate_up.gate = dense->gate;
    add_sizes(chooser, gate_up, 1, chooser->most_tokens);
    add_sizes(chooser, product(chooser, "down", dense->down_format, width, hidden), 1,
              chooser->most_tokens);
}

static void choose_cases(case_chooser *chooser, const lks_attention_description *attention) {
    const lks_architecture *model = chooser->floor->architecture;
    int hidden = model->hidden, vocabulary = padded(model->vocabulary);
    add_sizes(chooser,
              (lks_op_case){"add_norm", LKS_TRIAL_ADD_NORM, .inputs = hidden, .outputs = hidden}, 1,
              chooser->most_tokens);
    if (attention->heads > 0) {
        add_attention(chooser, attention);
    }
    if (lks_dense_of(model->layers)->width > 0) {
        add_dense(chooser, lks_dense_of(model->layers));
    }
    lks_op_case head = product(chooser, "head", model->head_format, hidden, vocabulary);
    head.output_dtype = LKS_F32;
    add_sizes(chooser, head, 1, MOST_SAMPLED);
    add_sizes(chooser,
              (lks_op_case){"sample", LKS_TRIAL_SAMPLE, .inputs = vocabulary, .outputs = 1}, 1,
              MOST_SAMPLED);
}

static double floor_of(const lks_floor_basis *floor, const lks_op_case *which) {
    double tokens = which->tokens, context = which->context;
    double values = tokens * which->inputs;
    double cached_bytes = 2.0 * which->attention.kv_heads * context *
                          lks_kv_block_bytes(which->cache_dtype, which->attention.head_dim) /
                          LKS_PAGE_TOKENS;
    switch (which->op) {
    case LKS_TRIAL_LINEAR:
        return lks_product_floor(floor, which->format, which->outputs, which->inputs, tokens);
    case LKS_TRIAL_ADD_NORM: /* it reads two rows and writes two */
        return lks_floor_seconds(&floor->ceilings, 4 * values * sizeof(lks_bf16), 0);
    case LKS_TRIAL_ROTATE:
        return lks_floor_seconds(
            &floor->ceilings, (values + tokens * which->outputs) * sizeof(lks_bf16) + cached_bytes,
            0);
    case LKS_TRIAL_PREFILL:
        return lks_floor_seconds(&floor->ceilings, cached_bytes,
                                 2 * tokens * (tokens + 1) * which->outputs);
    case LKS_TRIAL_DECODE:
        return lks_floor_seconds(&floor->ceilings, tokens * cached_bytes,
                                 4 * tokens * context * which->outputs);
    default:
        return lks_floor_seconds(&floor->ceilings, values * sizeof(float), 0);
    }
}

/* That of the first layer that sees all of its sequence; all zero if none does. */
static lks_attention_description full_attention(const lks_architecture *model) {
    for (int i = 0; i < model->layer_count; i++) {
        if (model->layers[i].attention.heads > 0 && model->layers[i].attention.window == 0) {
            return model->layers[i].attention;
        }
    }
    return (lks_attention_description){0};
}

bool lks_report_ops(const lks_bench *bench, lks_device *device, const lks_floor_basis *floor,
                    int most_tokens, lks_error *error) {
    lks_report *report = bench->report;
    lks_attention_description attention = full_attention(floor->architecture);
    case_chooser chooser = {.floor = floor, .options = bench->options, .most_tokens = most_tokens};
    choose_cases(&chooser, &attention);
    lks_report_figure(report, (lks_figure){"heads", "query heads", 0}, attention.heads);
    lks_report_figure(report, (lks_figure){"kv_heads", "KV heads", 0}, attention.kv_heads);
    lks_report_figure(report, (lks_figure){"head_dim", "head size", 0}, attention.head_dim);
    lks_report_text(report, "qkv_format", "format of qkv",
                    lks_name_format(attention.qkv_format).text);
    lks_report_text(report, "cache_dtype", "cache", lks_dtype_name(floor->cache_dtype));
    lks_report_named_table(report, "ops", columns, LKS_LENGTH(columns));
    bool ok = true;
    for (size_t i = 0; ok && i < chooser.cases.count; i++) {
        const lks_op_case *which = &chooser.cases.items[i];
        lks_summary seconds;
        ok = lks_time_op(device, which, &seconds, error);
        if (ok) {
            double row[] = {which->tokens,
                            which->inputs,
                            which->outputs,
                            which->context ? (double)which->context : NAN,
                            1e6 * seconds.median,
                            100 * seconds.spread,
                            100 * floor_of(floor, which) / seconds.median};
            lks_report_named_row(report, which->name, row);
        }
    }
    free(chooser.cases.items);
    return ok;
}
