/* lockstep convert: a checkpoint, or dummy weights for a config, as one model file. */
#include <errno.h>
#include <libgen.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "launcher/commands.h"
#include "launcher/conversion.h"

/* An earlier conversion or an empty file is replaced. Anything else may be someone's only copy. */
static bool check_existing(const char *path, bool overwrite, lks_error *error) {
    struct stat status;
    if (stat(path, &status) != 0) {
        return errno == ENOENT || LKS_FAIL(error, "cannot create %s: %s", path, strerror(errno));
    }
    if (!S_ISREG(status.st_mode)) {
        return LKS_FAIL(error, "%s is not a regular file; -o names the model file to write", path);
    }
    lks_file_kind kind;
    return overwrite || status.st_size == 0 ||
           (lks_file_kind_of(path, &kind, error) &&
            (kind == LKS_FILE_MODEL ||
             LKS_FAIL(error, "%s exists and is not a model file; --overwrite replaces it", path)));
}

static bool prepare_output(const lks_options *options, lks_error *error) {
    const char *path = options->output;
    if (strcmp(path, "-") == 0 || path[0] == '\0' || path[strlen(path) - 1] == '/') {
        return LKS_FAIL(error, "-o must name the model file to write, such as model.h5");
    }
    char *copy = lks_format("%s", path);
    const char *folder = dirname(copy);
    bool ok = check_existing(path, options->overwrite, error) &&
              lks_file_make_folders(folder, error) &&
              (access(folder, W_OK | X_OK) == 0 ||
               LKS_FAIL(error, "cannot create %s: %s", path, strerror(errno)));
    free(copy);
    return ok;
}

static int write_file(const char *path, const lks_model_contents *contents, lks_error *error) {
    double start = lks_now();
    if (!lks_model_file_write(path, contents, error)) {
        return LKS_EXIT_FAILED;
    }
    struct stat status = {0};
    stat(path, &status);
    lks_log("wrote %s: %s tensors, %s, in %.1f s", path,
            lks_count((int64_t)contents->specs->count).text, lks_bytes(status.st_size).text,
            lks_now() - start);
    return LKS_EXIT_DONE;
}

static int convert(const lks_options *options, lks_model *model, lks_error *error) {
    lks_conversion conversion;
    lks_model_contents contents;
    bool accepted =
        lks_conversion_begin(model, options->load_format == LKS_LOAD_DUMMY, &conversion, error) &&
        lks_conversion_plan(&conversion, &contents, error) && prepare_output(options, error);
    int status = accepted ? write_file(options->output, &contents, error) : LKS_EXIT_REFUSED;
    lks_conversion_end(&conversion);
    return status;
}

int lks_command_convert(const lks_options *options) {
    lks_model_options source = lks_options_for_model(options);
    source.model = options->operands.items[0];
    if (source.weights == LKS_WEIGHTS_STORED) {
        source.weights = LKS_WEIGHTS_SOURCE;
    }
    lks_model model;
    lks_error error;
    int status = lks_model_open(&source, &model, &error) ? convert(options, &model, &error)
                                                         : LKS_EXIT_REFUSED;
    if (status != LKS_EXIT_DONE) {
        lks_log("%s", error.message);
    }
    lks_model_close(&model);
    return status;
}
