#include "weights/draft.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/array.h"
#include "base/buffer.h"
#include "base/file.h"
#include "base/memory.h"

enum {
    /* Only its age tells about a draft from another machine. */
    ACTIVE_SECONDS = 60,
    ABANDONED_SECONDS = 3600,
    OWNER_DIGITS = 8,
};

static const int ENDING_SIGNALS[] = {SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGXCPU};

/* Names the machine and the container within which a process id means something. */
static unsigned owner(void) {
    char host[256] = {0};
    struct stat namespace = {0};
    gethostname(host, sizeof host - 1);
    stat("/proc/self/ns/pid", &namespace);
    return (unsigned)XXH3_64bits_withSeed(host, strlen(host), namespace.st_ino);
}

/* `tag` is the part of a draft's name that starts with its owner. */
static bool writer_is_gone(const char *tag) {
    char *dot;
    unsigned long its_owner = strtoul(tag, &dot, 16);
    return its_owner == owner() && kill((pid_t)strtol(dot + 1, NULL, 10), 0) != 0 && errno == ESRCH;
}

static char *draft_pattern(const char *path) {
    lks_buffer pattern = {0};
    for (const char *c = path; *c; c++) {
        lks_buffer_format(&pattern, "%s%c", strchr("*?[\\", *c) ? "\\" : "", *c);
    }
    lks_buffer_append_string(&pattern, ".");
    for (int i = 0; i < OWNER_DIGITS; i++) {
        lks_buffer_append_string(&pattern, "[0-9a-f]");
    }
    lks_buffer_append_string(&pattern, ".[1-9]*.tmp");
    return pattern.data;
}

bool lks_draft_sweep(const char *path) {
    char *pattern = draft_pattern(path);
    glob_t drafts = {0};
    glob(pattern, GLOB_NOSORT, NULL, &drafts);
    bool active = false;
    for (size_t i = 0; i < drafts.gl_pathc; i++) {
        const char *draft = drafts.gl_pathv[i];
        struct stat status;
        if (stat(draft, &status) != 0) {
            continue;
        }
        double age = difftime(time(NULL), status.st_mtime);
        if (age > ABANDONED_SECONDS || writer_is_gone(draft + strlen(path) + 1)) {
            unlink(draft);
        } else {
            active = active || age < ACTIVE_SECONDS;
        }
    }
    globfree(&drafts);
    free(pattern);
    return active;
}

static void hold_signals(lks_draft *draft) {
    sigemptyset(&draft->held);
    for (size_t i = 0; i < LKS_LENGTH(ENDING_SIGNALS); i++) {
        struct sigaction action;
        if (sigaction(ENDING_SIGNALS[i], NULL, &action) == 0 && action.sa_handler == SIG_DFL) {
            sigaddset(&draft->held, ENDING_SIGNALS[i]);
        }
    }
    pthread_sigmask(SIG_BLOCK, &draft->held, &draft->old_mask);
}

bool lks_draft_begin(const char *path, lks_draft *draft, lks_error *error) {
    lks_draft_sweep(path);
    *draft = (lks_draft){
        .path = path,
        .temporary = lks_format("%s.%0*x.%ld.tmp", path, OWNER_DIGITS, owner(), (long)getpid()),
    };
    hold_signals(draft);
    unlink(draft->temporary); /* left by an earlier process with this id */
    draft->descriptor = open(draft->temporary, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (draft->descriptor < 0) {
        lks_error_set(error, "cannot create %s: %s", path, strerror(errno));
        lks_draft_end(draft, false, error);
        return false;
    }
    return true;
}

bool lks_draft_proceed(const lks_draft *draft, lks_error *error) {
    sigset_t pending;
    sigpending(&pending);
    for (size_t i = 0; i < LKS_LENGTH(ENDING_SIGNALS); i++) {
        int number = ENDING_SIGNALS[i];
        if (sigismember(&pending, number) && sigismember(&draft->held, number) &&
            !sigismember(&draft->old_mask, number)) {
            return LKS_FAIL(error, "interrupted");
        }
    }
    return true;
}

bool lks_draft_end(lks_draft *draft, bool ok, lks_error *error) {
    /* A network file system may report a full disk only here. */
    if (draft->descriptor >= 0 && close(draft->descriptor) != 0 && ok) {
        ok = LKS_FAIL(error, "cannot write %s: %s", draft->path, strerror(errno));
    }
    ok = ok && lks_file_commit(draft->temporary, draft->path, error);
    if (!ok) {
        unlink(draft->temporary);
    }
    free(draft->temporary);
    pthread_sigmask(SIG_SETMASK, &draft->old_mask, NULL);
    return ok;
}
