#include "launcher/batch/output_files.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/array.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"

/* The ranks of a killed mpirun live on for about a second, and the next job may start at once. */
static const double claim_patience = 2;

static bool same_file(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

static bool is_standard_output(const char *path) {
    return strcmp(path, "-") == 0 || strcmp(path, "/dev/stdout") == 0;
}

static bool check_not_source(const struct stat *target, const char *name,
                             const char *const *sources, size_t count, lks_error *error) {
    for (size_t i = 0; i < count && S_ISREG(target->st_mode); i++) {
        struct stat source;
        bool found = sources[i] && (strcmp(sources[i], "-") == 0 ? fstat(STDIN_FILENO, &source)
                                                                 : stat(sources[i], &source)) == 0;
        if (found && same_file(target, &source)) {
            return LKS_FAIL(error, "the output %s is the same file as the input %s; choose another",
                            name, sources[i]);
        }
    }
    return true;
}

static bool open_stream(lks_output_files *files, const char *path, const char *const *sources,
                        size_t source_count, lks_error *error) {
    files->stream =
        is_standard_output(path) ? dup(STDOUT_FILENO) : open(path, O_WRONLY | O_CLOEXEC);
    struct stat target;
    if (files->stream < 0 || fstat(files->stream, &target) != 0) {
        return LKS_FAIL(error, "cannot write to %s: %s", path, strerror(errno));
    }
    if (!check_not_source(&target, path, sources, source_count, error)) {
        return false;
    }
    const char *folder = getenv("TMPDIR");
    folder = folder && *folder ? folder : "/tmp";
    char *name = lks_format("%s/lockstep-XXXXXX", folder);
    files->journal = mkostemp(name, O_APPEND | O_CLOEXEC);
    bool ok = files->journal >= 0 || LKS_FAIL(error, "cannot create a file in %s: %s; set TMPDIR",
                                              folder, strerror(errno));
    if (ok) {
        unlink(name);
    }
    free(name);
    return ok;
}

/* Returns the locked partial file, or -1. */
static int claim(const lks_output_files *files, lks_error *error) {
    for (double start = lks_now(); lks_now() - start < claim_patience; lks_sleep(0.05)) {
        int journal = open(files->partial, O_RDWR | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
        if (journal < 0) {
            lks_error_set(error, "cannot write %s: %s", files->partial,
                          errno == ENOENT ? "its folder does not exist" : strerror(errno));
            return -1;
        }
        bool locked = flock(journal, LOCK_EX | LOCK_NB) == 0;
        if (!locked && errno != EWOULDBLOCK) {
            lks_log("warning: %s cannot be locked (%s), so take care that no other job writes it",
                    files->out, strerror(errno));
            return journal;
        }
        /* The job that held the lock may have replaced or removed the file since it was opened. */
        struct stat held;
        struct stat named;
        if (locked && fstat(journal, &held) == 0 && stat(files->partial, &named) == 0 &&
            same_file(&held, &named)) {
            return journal;
        }
        close(journal);
    }
    lks_error_set(error, "another job is writing %s; wait for it, or choose another output",
                  files->out);
    return -1;
}

static bool open_named(lks_output_files *files, const char *path, const char *const *sources,
                       size_t source_count, lks_error *error) {
    /* A link keeps pointing at the results, and both names share one claim. */
    struct stat target;
    bool is_link = lstat(path, &target) == 0 && S_ISLNK(target.st_mode);
    char *resolved = is_link ? realpath(path, NULL) : NULL;
    files->out = resolved ? resolved : lks_format("%s", path);
    files->partial = lks_format("%s.partial", files->out);
    files->manifest = lks_format("%s.manifest.json", files->out);
    files->draft = lks_format("%s.partial.tmp", files->out);

    const char *names[] = {files->out, files->partial, files->manifest, files->draft};
    for (size_t i = 0; i < LKS_LENGTH(names); i++) {
        if (stat(names[i], &target) == 0 &&
            !check_not_source(&target, names[i], sources, source_count, error)) {
            return false;
        }
    }
    files->journal = claim(files, error);
    return files->journal >= 0;
}

bool lks_output_files_open(lks_output_files *files, const char *path, const char *const *sources,
                           size_t source_count, lks_error *error) {
    *files = (lks_output_files){.journal = -1, .stream = -1};
    struct stat target;
    bool is_stream =
        is_standard_output(path) || (stat(path, &target) == 0 && !S_ISREG(target.st_mode));
    bool ok = (is_stream ? open_stream : open_named)(files, path, sources, source_count, error);
    if (!ok) {
        lks_output_files_close(files, false);
    }
    return ok;
}

int lks_output_files_draft(const lks_output_files *files, lks_error *error) {
    int draft = open(files->draft, O_RDWR | O_APPEND | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    if (draft < 0) {
        lks_error_set(error, "cannot create %s: %s", files->draft, strerror(errno));
    }
    return draft;
}

bool lks_output_files_adopt(lks_output_files *files, int draft, lks_error *error) {
    flock(draft, LOCK_EX | LOCK_NB); /* where that cannot be done, the claim has said so */
    if (!lks_file_commit(files->draft, files->partial, error)) {
        close(draft);
        return false;
    }
    close(files->journal);
    files->journal = draft;
    return true;
}

void lks_output_files_close(lks_output_files *files, bool finished) {
    struct stat journal;
    if (files->partial && files->journal >= 0) {
        unlink(files->draft);
        if (finished || (fstat(files->journal, &journal) == 0 && journal.st_size == 0)) {
            unlink(files->partial);
        }
    }
    if (files->journal >= 0) {
        close(files->journal);
    }
    if (files->stream >= 0) {
        close(files->stream);
    }
    free(files->out);
    free(files->partial);
    free(files->manifest);
    free(files->draft);
    *files = (lks_output_files){.journal = -1, .stream = -1};
}
