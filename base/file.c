#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/log.h"
#include "base/memory.h"

bool lks_file_read(const char *path, size_t limit, lks_buffer *contents, lks_error *error) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) {
        return LKS_FAIL(error, "cannot open %s: %s", path, strerror(errno));
    }
    char block[1 << 16];
    size_t total = 0;
    bool ok = true;
    for (ssize_t got = 1; ok && got != 0;) {
        got = read(descriptor, block, sizeof block);
        if (got < 0) {
            ok = errno == EINTR || LKS_FAIL(error, "cannot read %s: %s", path, strerror(errno));
            continue;
        }
        lks_buffer_append(contents, block, (size_t)got);
        total += (size_t)got;
        ok = total <= limit ||
             LKS_FAIL(error, "%s is over the limit of %s", path, lks_bytes((int64_t)limit).text);
    }
    close(descriptor);
    return ok;
}

bool lks_file_read_at(int descriptor, void *target, size_t bytes, int64_t offset,
                      lks_error *error) {
    for (size_t done = 0; done < bytes;) {
        ssize_t got = pread(descriptor, (char *)target + done, bytes - done, offset + (off_t)done);
        if (got == 0) {
            return LKS_FAIL(error, "the file ends early, at byte %s",
                            lks_count(offset + (int64_t)done).text);
        }
        if (got < 0 && errno != EINTR) {
            return LKS_FAIL(error, "cannot read: %s", strerror(errno));
        }
        done += got < 0 ? 0 : (size_t)got;
    }
    return true;
}

bool lks_file_write(int descriptor, const void *source, size_t bytes, lks_error *error) {
    for (size_t done = 0; done < bytes;) {
        ssize_t put = write(descriptor, (const char *)source + done, bytes - done);
        if (put < 0 && errno != EINTR) {
            return LKS_FAIL(error, "cannot write: %s", strerror(errno));
        }
        done += put < 0 ? 0 : (size_t)put;
    }
    return true;
}

static bool flush(const char *path, lks_error *error) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    bool ok = (descriptor >= 0 && fsync(descriptor) == 0) ||
              LKS_FAIL(error, "cannot flush %s: %s", path, strerror(errno));
    if (descriptor >= 0) {
        close(descriptor);
    }
    return ok;
}

bool lks_file_commit(const char *temporary, const char *path, lks_error *error) {
    if (!flush(temporary, error)) {
        return false;
    }
    if (rename(temporary, path) != 0) {
        return LKS_FAIL(error, "cannot rename %s to %s: %s", temporary, path, strerror(errno));
    }
    /* Some file systems cannot flush a folder. The rename has happened either way. */
    char *copy = lks_format("%s", path);
    flush(dirname(copy), &(lks_error){{0}});
    free(copy);
    return true;
}

bool lks_file_replace(const char *path, const void *source, size_t bytes, lks_error *error) {
    char *temporary = lks_format("%s.%ld.tmp", path, (long)getpid());
    int descriptor = open(temporary, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    bool ok = descriptor >= 0 || LKS_FAIL(error, "cannot create %s: %s", path, strerror(errno));
    if (ok) {
        ok = lks_file_write(descriptor, source, bytes, error) || LKS_FAIL_WITHIN(error, "%s", path);
        close(descriptor);
    }
    ok = ok && lks_file_commit(temporary, path, error);
    if (!ok) {
        unlink(temporary);
    }
    free(temporary);
    return ok;
}

bool lks_file_make_folders(const char *path, lks_error *error) {
    char *prefix = lks_format("%s/", path);
    bool ok = true;
    for (char *slash = strchr(prefix + 1, '/'); ok && slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        ok = mkdir(prefix, 0777) == 0 || errno == EEXIST ||
             LKS_FAIL(error, "cannot create the folder %s: %s", prefix, strerror(errno));
        *slash = '/';
    }
    free(prefix);
    return ok;
}
