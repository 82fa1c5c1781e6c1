#include "weights/checkpoint.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "weights/config.h"
#include "weights/source.h"

#define SINGLE_NAME "model.safetensors"
#define INDEX_NAME "model.safetensors.index.json"

enum {
    MAX_INDEX_BYTES = 32 << 20
};

struct lks_checkpoint {
    char *folder;
    LKS_ARRAY(char *) paths;
    uint64_t stamp;
    lks_safetensors tensors; /* sorted by name */
    lks_source *sources;     /* one for each spec */
};

static bool add_file(lks_checkpoint *checkpoint, const char *name, lks_error *error) {
    char *path = lks_format("%s/%s", checkpoint->folder, name);
    LKS_PUSH(&checkpoint->paths, path);
    struct stat status;
    if (stat(path, &status) != 0) {
        return LKS_FAIL(error, "cannot open %s: %s; finish downloading the model", path,
                        strerror(errno));
    }
    /* The change time too, since copying tools restore the modification time. */
    int64_t facts[] = {status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec,
                       status.st_ctim.tv_sec, status.st_ctim.tv_nsec};
    checkpoint->stamp = XXH3_64bits_withSeed(name, strlen(name), checkpoint->stamp);
    checkpoint->stamp = XXH3_64bits_withSeed(facts, sizeof facts, checkpoint->stamp);
    return true;
}

static bool add_mapped_files(lks_checkpoint *checkpoint, json_t *map, lks_error *error) {
    json_t *seen = json_object();
    bool ok = true;
    const char *tensor;
    json_t *value;
    json_object_foreach(map, tensor, value) {
        const char *name = json_string_value(value);
        ok = ok && ((name && name[0] != '/' && !strstr(name, "../")) ||
                    LKS_FAIL(error, "%s/" INDEX_NAME " names no file within the folder for %s",
                             checkpoint->folder, tensor));
        if (ok && !json_object_get(seen, name)) {
            json_object_set_new(seen, name, json_true());
            ok = add_file(checkpoint, name, error);
        }
    }
    json_decref(seen);
    return ok;
}

static bool add_indexed_files(lks_checkpoint *checkpoint, const char *path, lks_error *error) {
    lks_buffer text = {0};
    bool ok = lks_file_read(path, MAX_INDEX_BYTES, &text, error);
    json_t *index = ok ? lks_config_parse(&text, path, error) : NULL;
    json_t *map = json_object_get(index, "weight_map");
    ok = index && (json_object_size(map) || LKS_FAIL(error, "%s has no weight_map", path)) &&
         add_mapped_files(checkpoint, map, error);
    json_decref(index);
    lks_buffer_free(&text);
    return ok;
}

static int is_safetensors(const struct dirent *entry) {
    return fnmatch("*.safetensors", entry->d_name, FNM_PERIOD) == 0;
}

static bool add_all_files(lks_checkpoint *checkpoint, lks_error *error) {
    struct dirent **entries = NULL;
    int count = scandir(checkpoint->folder, &entries, is_safetensors, alphasort);
    bool ok = count > 0 ||
              LKS_FAIL(error,
                       "%s has no safetensors files; download them (.bin, .pth and .gguf weights "
                       "are not read), or give --load-format dummy for random weights",
                       checkpoint->folder);
    for (int i = 0; i < count; i++) {
        ok = ok && add_file(checkpoint, entries[i]->d_name, error);
        free(entries[i]);
    }
    free(entries);
    return ok;
}

lks_checkpoint *lks_checkpoint_open(const char *folder, lks_error *error) {
    lks_checkpoint *checkpoint = LKS_NEW(lks_checkpoint, 1);
    checkpoint->folder = lks_format("%s", folder);
    char *single = lks_format("%s/" SINGLE_NAME, folder);
    char *index = lks_format("%s/" INDEX_NAME, folder);
    bool ok;
    if (access(single, F_OK) == 0) {
        ok = add_file(checkpoint, SINGLE_NAME, error);
    } else if (access(index, F_OK) == 0) {
        ok = add_indexed_files(checkpoint, index, error);
    } else {
        ok = add_all_files(checkpoint, error);
    }
    free(single);
    free(index);
    if (!ok) {
        lks_checkpoint_close(checkpoint);
        return NULL;
    }
    return checkpoint;
}

void lks_checkpoint_close(lks_checkpoint *checkpoint) {
    if (!checkpoint) {
        return;
    }
    lks_safetensors_free(&checkpoint->tensors);
    for (size_t i = 0; i < checkpoint->paths.count; i++) {
        free(checkpoint->paths.items[i]);
    }
    free(checkpoint->paths.items);
    free(checkpoint->sources);
    free(checkpoint->folder);
    free(checkpoint);
}

uint64_t lks_checkpoint_stamp(const lks_checkpoint *checkpoint) {
    return checkpoint->stamp;
}

static bool read_headers(lks_checkpoint *checkpoint, lks_error *error) {
    lks_safetensors *tensors = &checkpoint->tensors;
    for (size_t i = 0; i < checkpoint->paths.count; i++) {
        if (!lks_safetensors_list(checkpoint->paths.items[i], tensors, error)) {
            return false;
        }
    }
    lks_safetensors_sort(tensors);
    for (size_t i = 1; i < tensors->count; i++) {
        const lks_safetensor *a = &tensors->items[i - 1], *b = &tensors->items[i];
        if (strcmp(a->name, b->name) == 0) {
            return LKS_FAIL(error, "the tensor %s is in both %s and %s; keep one set of weights",
                            a->name, a->path, b->path);
        }
    }
    return true;
}

/* Towers, heads that predict further tokens, and a table that old checkpoints kept. */
static bool is_known_spare(const char *name) {
    static const char *const patterns[] = {"mtp.*",           "*.mtp.*",        "*visual.*",
                                           "*vision_tower.*", "*audio_tower.*", "*embed_vision.*",
                                           "*embed_audio.*",  "*rotary_emb.*"};
    bool known = false;
    for (size_t i = 0; !known && i < LKS_LENGTH(patterns); i++) {
        known = fnmatch(patterns[i], name, 0) == 0;
    }
    return known;
}

/* Leftovers usually mean that config.json describes less than was trained. */
static void warn_of_unused(const lks_checkpoint *checkpoint, const bool *used) {
    const char *example = NULL;
    int count = 0;
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        const char *name = checkpoint->tensors.items[i].name;
        if (!used[i] && !is_known_spare(name)) {
            example = count++ ? example : name;
        }
    }
    if (count) {
        lks_log("warning: config.json has no use for %d of the tensors in %s, such as %s", count,
                checkpoint->folder, example);
    }
}

bool lks_checkpoint_read(const lks_checkpoint *checkpoint, size_t index,
                         const lks_tensor_spec *spec, lks_plane plane, lks_range rows, void *target,
                         lks_error *error) {
    return lks_source_read(&checkpoint->sources[index], spec, plane, rows, target, error);
}

bool lks_checkpoint_match(lks_checkpoint *checkpoint, const lks_scheme *scheme,
                          lks_tensor_specs *specs, lks_error *error) {
    bool ok = read_headers(checkpoint, error);
    lks_catalogue catalogue = {
        .folder = checkpoint->folder,
        .tensors = checkpoint->tensors,
        .used = LKS_NEW(bool, checkpoint->tensors.count + 1),
        .scheme = scheme,
    };
    checkpoint->sources = LKS_NEW(lks_source, specs->count);
    for (size_t i = 0; ok && i < specs->count; i++) {
        ok = lks_source_find(&catalogue, &specs->items[i], &checkpoint->sources[i], error);
    }
    if (ok) {
        warn_of_unused(checkpoint, catalogue.used);
    }
    free(catalogue.used);
    return ok;
}
