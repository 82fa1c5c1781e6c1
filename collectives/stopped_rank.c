#include "collectives/stopped_rank.h"

#include <ctype.h>
#include <dirent.h>
#include <string.h>

#include "base/file.h"
#include "base/memory.h"

enum {
    MAX_FILE_BYTES = 16 << 20
};

static bool read_about(const char *process, const char *file, lks_buffer *contents) {
    char *path = lks_format("/proc/%s/%s", process, file);
    lks_buffer_truncate(contents, 0);
    bool ok = lks_file_read(path, MAX_FILE_BYTES, contents, &(lks_error){{0}});
    free(path);
    return ok && contents->length > 0;
}

/* The state follows the program's name, which is in brackets and may hold any character. */
static bool is_stopped(const lks_buffer *stat) {
    const char *name_end = strrchr(stat->data, ')');
    return name_end && strncasecmp(name_end, ") T", 3) == 0;
}

/* `assignment` is a name and "=". */
static const char *value_in(const lks_buffer *environment, const char *assignment) {
    for (size_t at = 0; at < environment->length; at += strlen(environment->data + at) + 1) {
        if (strncmp(environment->data + at, assignment, strlen(assignment)) == 0) {
            return environment->data + at + strlen(assignment);
        }
    }
    return "";
}

int lks_stopped_rank(const char *job) {
    DIR *processes = opendir("/proc");
    if (!processes) {
        return -1;
    }
    int rank = -1;
    lks_buffer file = {0};
    for (const struct dirent *entry; rank < 0 && (entry = readdir(processes));) {
        if (isdigit((unsigned char)entry->d_name[0]) && read_about(entry->d_name, "stat", &file) &&
            is_stopped(&file) && read_about(entry->d_name, "environ", &file) &&
            strcmp(value_in(&file, "PMIX_NAMESPACE="), job) == 0) {
            rank = (int)strtol(value_in(&file, "PMIX_RANK="), NULL, 10);
        }
    }
    lks_buffer_free(&file);
    closedir(processes);
    return rank;
}
