#include "launcher/model.h"

#include <inttypes.h>
#include <libgen.h>
#include <stdio.h>
#include <sys/stat.h>

#include "base/memory.h"
#include "launcher/model_adapters.h"
#include "launcher/model_cache.h"
#include "weights/hub.h"

/* A JSON file stands for config.json in its folder. */
static bool read_beside(const char *path, lks_assets *assets, lks_error *error) {
    char *copy = lks_format("%s", path);
    bool ok = lks_assets_read(dirname(copy), assets, error) &&
              lks_assets_replace(assets, LKS_ASSET_CONFIG, path, error);
    free(copy);
    return ok;
}

static bool read_file(const char *path, lks_model *model, lks_error *error) {
    lks_file_kind kind;
    if (!lks_file_kind_of(path, &kind, error)) {
        return false;
    }
    if (kind == LKS_FILE_JSON) {
        return read_beside(path, &model->assets, error);
    }
    model->file = lks_model_file_open(path, error);
    return model->file && lks_model_file_assets(model->file, &model->assets, error);
}

/* Fills in the assets, and the folder or the file that `name` turns out to be. */
static bool read_source(const char *name, lks_model *model, lks_error *error) {
    char *path = lks_hub_resolve(name, error);
    if (!path) {
        return false;
    }
    struct stat status;
    if (stat(path, &status) == 0 && S_ISDIR(status.st_mode)) {
        model->folder = path;
        return lks_assets_read(path, &model->assets, error);
    }
    bool ok = read_file(path, model, error);
    free(path);
    return ok;
}

/* The flag chooses a format for a model that has none, and else must name the model's own. */
static bool choose_quantisation(lks_model *model, const lks_model_options *options,
                                lks_error *error) {
    lks_method method = options->quantization;
    bool own_weights =
        options->weights == LKS_WEIGHTS_STORED || options->weights == LKS_WEIGHTS_SOURCE;
    unsigned dtypes = model->file && options->weights != LKS_WEIGHTS_DUMMY
                          ? lks_model_file_dtypes(model->file)
                          : lks_scheme_dtypes(&model->scheme);
    if (method == LKS_METHOD_NONE) {
        return true;
    }
    if (dtypes) {
        lks_method own = model->scheme.method;
        return lks_scheme_answers_to(&model->scheme, dtypes, method) ||
               LKS_FAIL(error,
                        "--quantization %s does not match %s, which is quantised already (%s%s%s); "
                        "leave the flag out",
                        lks_method_name(method), model->name, own ? lks_method_name(own) : "",
                        own ? ", " : "", lks_dtype_name(__builtin_ctz(dtypes)));
    }
    if (!own_weights) {
        lks_scheme_free(&model->scheme);
        model->scheme = lks_scheme_of_method(method);
        return true;
    }
    model->quantises = true;
    return method == LKS_METHOD_FP8 ||
           LKS_FAIL(error,
                    "%s is not quantised, and only --quantization fp8 quantises a checkpoint; "
                    "for %s, give one that was published so, or --load-format dummy",
                    model->name, lks_method_name(method));
}

/* Those of the file, or without one those that the scheme calls for. */
static bool adopt_formats(lks_model *model, lks_error *error) {
    lks_tensor_specs specs = {0};
    lks_architecture_tensors(&model->architecture, &specs);
    if (!model->file) {
        lks_scheme_apply(&model->scheme, &specs);
    }
    bool ok = (!model->file || lks_model_file_formats(model->file, &specs, error)) &&
              (lks_architecture_adopt_formats(&model->architecture, &specs, error) ||
               LKS_FAIL_WITHIN(error, "%s", model->name));
    free(specs.items);
    return ok;
}

static void replace_file(lks_model *model, lks_model_file *file) {
    lks_model_file_close(model->file);
    model->file = file;
}

static bool open_weights(lks_model *model, lks_weights_wanted wanted, lks_error *error) {
    if (wanted == LKS_WEIGHTS_SOURCE) {
        return true;
    }
    if (wanted != LKS_WEIGHTS_STORED) {
        /* A file may have been quantised since its config.json was written. */
        if (wanted == LKS_WEIGHTS_DUMMY || (model->file && !lks_model_file_dtypes(model->file))) {
            replace_file(model, NULL);
        }
        bool ok = adopt_formats(model, error);
        replace_file(model, NULL);
        return ok;
    }
    if (!model->folder && !model->file) {
        return LKS_FAIL(error,
                        "%s holds no weights; give the checkpoint's folder, or "
                        "--load-format dummy for random weights",
                        model->name);
    }
    if (model->folder || model->quantises) {
        replace_file(model, lks_model_cache_open(model, error));
    }
    return model->file && adopt_formats(model, error);
}

static bool describe(lks_model *model, lks_error *error) {
    if (!lks_architecture_parse(&model->assets, &model->architecture, error) ||
        !lks_scheme_parse(&model->assets, &model->scheme, error)) {
        return LKS_FAIL_WITHIN(error, "%s", model->name);
    }
    model->architecture.cache_dtype = model->scheme.cache_dtype;
    return true;
}

static void take_fingerprint(lks_model *model) {
    uint64_t assets = lks_assets_digest(&model->assets);
    uint64_t weights = model->file ? lks_model_file_digest(model->file) : model->scheme.method;
    snprintf(model->fingerprint, sizeof model->fingerprint, "%016" PRIx64 "%016" PRIx64,
             lks_random(assets, weights), assets);
}

static bool read_tokenizer(const char *name, lks_model *other, lks_error *error) {
    return (read_source(name, other, error) &&
            (other->assets.files[LKS_ASSET_TOKENIZER].data ||
             LKS_FAIL(error, "%s has no tokenizer.json", name))) ||
           LKS_FAIL_WITHIN(error, "--tokenizer");
}

bool lks_model_open(const lks_model_options *options, lks_model *model, lks_error *error) {
    *model = (lks_model){.name = lks_format("%s", options->model)};
    lks_model other = {0};
    bool ok =
        read_source(options->model, model, error) && describe(model, error) &&
        (!options->processor_settings ||
         lks_tower_override(&model->architecture.tower, options->processor_settings, error)) &&
        choose_quantisation(model, options, error) &&
        (!options->tokenizer || read_tokenizer(options->tokenizer, &other, error)) &&
        lks_model_add_adapters(model, options, error) &&
        open_weights(model, options->weights, error);
    if (ok) {
        /* Only now, since a cached conversion holds the checkpoint's own tokenizer. */
        if (options->tokenizer) {
            lks_assets_swap_tokenizers(&model->assets, &other.assets);
        }
        take_fingerprint(model);
    } else {
        lks_model_close(model);
    }
    lks_model_close(&other);
    return ok;
}

bool lks_model_open_together(const lks_world *world, const lks_model_options *options,
                             lks_model *model, lks_error *error) {
    *model = (lks_model){0};
    struct {
        bool ok;
        lks_error error;
        char fingerprint[sizeof model->fingerprint];
        uint64_t adapters;
    } first = {0};
    if (world->rank == 0) {
        /* Flushing a conversion to the disk is one call, of any length. */
        lks_activity before = lks_watchdog_expect(world->watchdog, LKS_AWAITING_FILES);
        first.ok = lks_model_open(options, model, &first.error);
        lks_watchdog_expect(world->watchdog, before);
        memcpy(first.fingerprint, model->fingerprint, sizeof first.fingerprint);
        first.adapters = lks_model_adapters_digest(model);
    }
    lks_world_agree(world, true, error); /* waits without taking cores from the conversion */
    MPI_Bcast(&first, sizeof first, MPI_BYTE, 0, world->all);
    if (!first.ok) {
        *error = first.error;
        return false;
    }
    bool ok = world->rank == 0 || lks_model_open(options, model, error);
    ok = ok && (strcmp(model->fingerprint, first.fingerprint) == 0 ||
                LKS_FAIL(error, "%s is not the same model here as on rank 0", options->model));
    ok = ok && (lks_model_adapters_digest(model) == first.adapters ||
                LKS_FAIL(error, "the adapters are not the same here as on rank 0"));
    if (!lks_world_agree(world, ok, error)) {
        lks_model_close(model);
        return false;
    }
    return true;
}

void lks_model_close(lks_model *model) {
    lks_model_file_close(model->file);
    lks_architecture_free(&model->architecture);
    lks_scheme_free(&model->scheme);
    lks_assets_free(&model->assets);
    free(model->folder);
    free(model->name);
    *model = (lks_model){0};
}
