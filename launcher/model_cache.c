#include "launcher/model_cache.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <sys/file.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "launcher/conversion.h"
#include "weights/draft.h"
#include "weights/hub.h"

enum {
    STATE_DIGITS = 16
};

typedef struct {
    const char *source;
    lks_conversion *conversion;
    char *cache;
    char *stem; /* LABEL-PLACE */
    char *path;
} cache_entry;

static char *cache_folder(void) {
    const char *chosen = getenv("LOCKSTEP_CACHE");
    if (chosen && *chosen) {
        return lks_format("%s", chosen);
    }
    char *hub = lks_hub_cache();
    char *folder = lks_format("%s/lockstep", dirname(hub));
    free(hub);
    return folder;
}

static char *make_stem(const char *source, bool quantises) {
    char *real = realpath(source, NULL);
    const char *place = real ? real : source;
    /* A snapshot's own name is only a commit's hash. */
    const char *repository = strstr(place, "/models--");
    const char *slash = strrchr(place, '/');
    const char *label = repository ? repository + strlen("/models--") : slash ? slash + 1 : place;
    int length = (int)lks_min((int64_t)strcspn(label, "/"), 128);
    char *stem = lks_format("%.*s-%016" PRIx64, length, label,
                            XXH3_64bits_withSeed(place, strlen(place), quantises));
    free(real);
    return stem;
}

/* A file that cannot be opened is as good as none, and is converted again. */
static lks_model_file *open_converted(const cache_entry *self) {
    return lks_model_file_open(self->path, &(lks_error){{0}});
}

static void remove_earlier_states(const cache_entry *self) {
    DIR *folder = opendir(self->cache);
    if (!folder) {
        return;
    }
    size_t stem_length = strlen(self->stem);
    int name_length = (int)(stem_length + strlen("-") + STATE_DIGITS + strlen(".h5"));
    for (const struct dirent *entry; (entry = readdir(folder));) {
        if (strncmp(entry->d_name, self->stem, stem_length) == 0 &&
            entry->d_name[stem_length] == '-') {
            /* The entry is that file, or a draft of it. */
            char *path = lks_format("%s/%.*s", self->cache, name_length, entry->d_name);
            if (strcmp(path, self->path) != 0) {
                lks_draft_sweep(path);
                unlink(path);
            }
            free(path);
        }
    }
    closedir(folder);
}

/* Returns when no other job is converting. The turn lasts until `lock` is closed. */
static void await_turn(const cache_entry *self, int lock) {
    for (bool told = false;; told = true) {
        if (flock(lock, LOCK_EX | LOCK_NB) == 0) {
            return;
        }
        bool can_lock = errno == EWOULDBLOCK;
        /* Without locks a job's draft is the sign. Uneven waits let one job get there first. */
        lks_sleep(can_lock ? 0.05
                           : 0.05 + (double)(lks_random_mix((uint64_t)getpid()) % 500) / 1e3);
        if (!can_lock && !lks_draft_sweep(self->path)) {
            return;
        }
        if (!told) {
            lks_log("waiting for another process to convert %s", self->source);
        }
    }
}

static lks_model_file *convert_in_turn(const cache_entry *self, lks_error *error) {
    if (!lks_file_make_folders(self->cache, error) ||
        (access(self->cache, W_OK | X_OK) != 0 &&
         !LKS_FAIL(error, "cannot write in %s: %s", self->cache, strerror(errno)))) {
        lks_error_prefix(error, "set LOCKSTEP_CACHE to a folder for converted models");
        return NULL;
    }
    char *lock_path = lks_format("%s/%s.lock", self->cache, self->stem);
    int lock = open(lock_path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    await_turn(self, lock);
    lks_model_file *file = open_converted(self);
    lks_model_contents contents;
    if (!file && lks_conversion_plan(self->conversion, &contents, error)) {
        lks_log("converting %s, once, into %s", self->source, self->cache);
        if (lks_model_file_write(self->path, &contents, error)) {
            remove_earlier_states(self);
            file = lks_model_file_open(self->path, error);
        }
    }
    if (lock >= 0) {
        close(lock);
    }
    free(lock_path);
    return file;
}

lks_model_file *lks_model_cache_open(lks_model *model, lks_error *error) {
    lks_conversion conversion;
    if (!lks_conversion_begin(model, false, &conversion, error)) {
        lks_conversion_end(&conversion);
        return NULL;
    }
    const char *source = model->folder ? model->folder : model->name;
    cache_entry self = {
        .source = source,
        .conversion = &conversion,
        .cache = cache_folder(),
        .stem = make_stem(source, model->quantises),
    };
    self.path = lks_format("%s/%s-%0*" PRIx64 ".h5", self.cache, self.stem, STATE_DIGITS,
                           lks_conversion_state(&conversion));
    lks_model_file *file = open_converted(&self);
    file = file ? file : convert_in_turn(&self, error);
    free(self.path);
    free(self.stem);
    free(self.cache);
    lks_conversion_end(&conversion);
    return file;
}
