#include "weights/hub.h"

#include <dirent.h>
#include <errno.h>
#include <pwd.h>
#include <string.h>
#include <unistd.h>

#include "base/array.h"
#include "base/file.h"
#include "base/memory.h"

#define NAME_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_."

static const char *home(void) {
    const char *variable = getenv("HOME");
    if (variable && *variable) {
        return variable;
    }
    const struct passwd *user = getpwuid(getuid());
    return user ? user->pw_dir : "";
}

char *lks_hub_cache(void) {
    static const struct {
        const char *variable, *below;
    } places[] = {
        {"HF_HUB_CACHE", ""},
        {"HUGGINGFACE_HUB_CACHE", ""},
        {"HF_HOME", "/hub"},
        {"XDG_CACHE_HOME", "/huggingface/hub"},
    };
    for (size_t i = 0; i < LKS_LENGTH(places); i++) {
        const char *value = getenv(places[i].variable);
        if (value && *value) {
            bool in_home = strncmp(value, "~/", 2) == 0;
            return lks_format("%s%s%s", in_home ? home() : "", value + in_home, places[i].below);
        }
    }
    return lks_format("%s/.cache/huggingface/hub", home());
}

/* The cache's folder for NAME or OWNER/NAME, or NULL if `name` has another form. */
static char *repository_folder(const char *cache, const char *name) {
    size_t first = strspn(name, NAME_CHARACTERS);
    const char *rest = name[first] == '/' ? name + first + 1 : name + first;
    if (first == 0 || name[0] == '.' || rest[strspn(rest, NAME_CHARACTERS)] != '\0') {
        return NULL;
    }
    return lks_format("%s/models--%.*s%s%s", cache, (int)first, name, *rest ? "--" : "", rest);
}

static char *main_snapshot(const char *repository) {
    char *reference = lks_format("%s/refs/main", repository);
    lks_buffer commit = {0};
    char *snapshot = NULL;
    if (lks_file_read(reference, 256, &commit, &(lks_error){{0}})) {
        int length = (int)strspn(commit.data, NAME_CHARACTERS);
        snapshot = lks_format("%s/snapshots/%.*s", repository, length, commit.data);
    }
    lks_buffer_free(&commit);
    free(reference);
    return snapshot;
}

static int is_visible(const struct dirent *entry) {
    return entry->d_name[0] != '.';
}

/* A download of one revision leaves no refs/main. */
static char *only_snapshot(const char *repository) {
    char *folder = lks_format("%s/snapshots", repository);
    struct dirent **entries = NULL;
    int count = scandir(folder, &entries, is_visible, NULL);
    char *snapshot = count == 1 ? lks_format("%s/%s", folder, entries[0]->d_name) : NULL;
    for (int i = 0; i < count; i++) {
        free(entries[i]);
    }
    free(entries);
    free(folder);
    return snapshot;
}

char *lks_hub_resolve(const char *name, lks_error *error) {
    if (access(name, F_OK) == 0) {
        return lks_format("%s", name);
    }
    int cause = errno;
    char *cache = lks_hub_cache();
    char *repository = repository_folder(cache, name);
    char *snapshot = NULL;
    if (!repository) {
        lks_error_set(error, "cannot open %s: %s", name, strerror(cause));
    } else {
        snapshot = main_snapshot(repository);
        snapshot = snapshot ? snapshot : only_snapshot(repository);
        if (!snapshot || access(snapshot, F_OK) != 0) {
            lks_error_set(error,
                          "%s is not a file, a folder or a model in the Hugging Face cache (%s); "
                          "if it is a hub name, `hf download %s` gets it",
                          name, cache, name);
            free(snapshot);
            snapshot = NULL;
        }
    }
    free(repository);
    free(cache);
    return snapshot;
}
