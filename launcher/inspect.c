/* lockstep inspect: describes a model file, and with --verify checks all of it. */
#include <stdio.h>
#include <stdlib.h>

#include "base/log.h"
#include "launcher/commands.h"
#include "launcher/model.h"

/* A model has at most one kind of dense layer, and one kind with experts. */
static void describe_feed_forward(const lks_architecture *architecture) {
    lks_feed_forward_description dense = {0}, sparse = {0};
    int sparse_layers = 0;
    for (int layer = 0; layer < architecture->layer_count; layer++) {
        const lks_layer_description *own = &architecture->layers[layer];
        dense = lks_dense_of(own)->width > dense.width ? *lks_dense_of(own) : dense;
        sparse = own->feed_forward.experts ? own->feed_forward : sparse;
        sparse_layers += own->feed_forward.experts > 0;
    }
    if (dense.width > 0) {
        printf("feed-forward  %s\n", lks_count(dense.width).text);
    }
    if (sparse_layers) {
        printf("experts       %d of width %s, %d a token, in %d of the layers\n", sparse.experts,
               lks_count(sparse.width).text, sparse.top_k, sparse_layers);
    }
}

static void describe_architecture(const lks_architecture *architecture) {
    printf("family        %s\n", architecture->model_type);
    printf("layers        %d\n", architecture->layer_count);
    printf("hidden        %s\n", lks_count(architecture->hidden).text);
    describe_feed_forward(architecture);
    for (int kind = 0; kind < LKS_ATTENTION_KINDS; kind++) {
        lks_attention_description attention = lks_architecture_attention(architecture, kind);
        if (attention.heads > 0) {
            printf("attention     %d heads, %d KV heads, head_dim %d\n", attention.heads,
                   attention.kv_heads, attention.head_dim);
        }
    }
    lks_delta_shape delta = lks_architecture_delta(architecture);
    if (delta.key_heads > 0) {
        printf("recurrent     %d key heads of %d, %d value heads of %d, in %d layers\n",
               delta.key_heads, delta.key_dim, delta.value_heads, delta.value_dim,
               lks_count_delta_layers(architecture, architecture->layer_count));
    }
    int sliding = 0, window = 0;
    for (int layer = 0; layer < architecture->layer_count; layer++) {
        sliding += architecture->layers[layer].attention.window > 0;
        window = (int)lks_max(window, architecture->layers[layer].attention.window);
    }
    if (sliding) {
        printf("window        %s tokens, in %d of the layers\n", lks_count(window).text, sliding);
    }
    printf("vocabulary    %s, %s head\n", lks_count(architecture->vocabulary).text,
           architecture->tied_head ? "tied" : "untied");
    printf("positions     %s\n", lks_count(architecture->max_positions).text);
}

typedef struct {
    lks_tensor_format format;
    int64_t tensors, parameters, bytes;
} format_tally;

typedef LKS_ARRAY(format_tally) format_tallies;

static void count_tensor(const lks_tensor_spec *spec, format_tallies *tallies) {
    size_t i = 0;
    while (i < tallies->count && !lks_formats_agree(tallies->items[i].format, spec->format)) {
        i++;
    }
    if (i == tallies->count) {
        LKS_PUSH(tallies, (format_tally){.format = spec->format});
    }
    format_tally *tally = &tallies->items[i];
    tally->tensors++;
    tally->parameters += (int64_t)spec->rows * spec->columns;
    for (lks_plane plane = 0; plane < LKS_PLANES; plane++) {
        tally->bytes += spec->rows * (int64_t)lks_plane_bytes(spec->format, plane, spec->columns);
    }
}

static void describe_weights(const lks_model *model) {
    lks_tensor_specs specs = {0};
    lks_architecture_tensors(&model->architecture, &specs);
    format_tallies tallies = {0};
    int64_t parameters = 0;
    for (size_t i = 0; i < specs.count; i++) {
        count_tensor(&specs.items[i], &tallies);
        parameters += (int64_t)specs.items[i].rows * specs.items[i].columns;
    }
    printf("weights       %s parameters in %s tensors, %s%s\n", lks_count(parameters).text,
           lks_count((int64_t)specs.count).text, tallies.count > 1 ? "quantised" : "BF16",
           lks_model_file_index(model->file)->dummy ? ", dummy" : "");
    for (size_t i = 0; tallies.count > 1 && i < tallies.count; i++) {
        const format_tally *tally = &tallies.items[i];
        printf("              %s: %s parameters in %s tensors, %s\n",
               lks_name_format(tally->format).text, lks_count(tally->parameters).text,
               lks_count(tally->tensors).text, lks_bytes(tally->bytes).text);
    }
    free(tallies.items);
    free(specs.items);
}

static void describe_cache_scales(const lks_model_index *index) {
    int scales = 0;
    for (size_t i = 0; i < index->datasets.count; i++) {
        scales += index->datasets.items[i].cache_scale > 0;
    }
    if (scales) {
        printf("cache scales  %d, for keys and values\n", scales);
    }
}

static void describe_contents(const lks_model *model) {
    describe_weights(model);
    describe_cache_scales(lks_model_file_index(model->file));
    printf("assets       ");
    for (lks_asset asset = 0; asset < LKS_ASSET_COUNT; asset++) {
        if (model->assets.files[asset].data) {
            printf(" %s", lks_asset_name(asset));
        }
    }
    printf("\n");
}

static void describe(const lks_model *model) {
    printf("file          %s, format version %d\n",
           lks_bytes(lks_model_file_bytes(model->file)).text, lks_model_file_version(model->file));
    printf("fingerprint   %s\n", model->fingerprint);
    describe_architecture(&model->architecture);
    describe_contents(model);
    fflush(stdout); /* verifying takes a while */
}

static bool verify(const lks_model *model, lks_error *error) {
    bool ok = lks_model_file_verify(model->file, error);
    if (ok) {
        printf("verified      all %s checksums match\n",
               lks_count(lks_model_file_index(model->file)->blocks).text);
    }
    return ok;
}

int lks_command_inspect(const lks_options *options) {
    const char *path = options->operands.items[0];
    lks_error error;
    lks_file_kind kind;
    if (!lks_file_kind_of(path, &kind, &error)) {
        lks_log("%s; inspect takes a file that `lockstep convert` wrote", error.message);
        return LKS_EXIT_REFUSED;
    }
    lks_model model;
    bool ok = lks_model_open(&(lks_model_options){.model = path}, &model, &error);
    if (ok) {
        describe(&model);
        ok = !options->verify || verify(&model, &error);
    }
    lks_model_close(&model);
    if (!ok) {
        lks_log("%s", error.message);
        return options->verify ? LKS_EXIT_FAILED : LKS_EXIT_REFUSED;
    }
    return LKS_EXIT_DONE;
}
