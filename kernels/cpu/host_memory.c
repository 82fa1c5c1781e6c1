#include "kernels/cpu/host_memory.h"

#include <stdio.h>
#include <unistd.h>

#include "base/array.h"
#include "base/memory.h"

/* Where a version of cgroups keeps its figures. */
typedef struct {
    const char *marker; /* precedes the group's path in /proc/self/cgroup */
    const char *mount, *limit, *usage;
    const char *active_files, *inactive_files; /* in memory.stat */
} cgroup_version;

static const cgroup_version versions[] = {
    {"::", "sys/fs/cgroup", "memory.max", "memory.current", "active_file ", "inactive_file "},
    {":memory:", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
     "total_active_file ", "total_inactive_file "},
};

static FILE *open_in(const char *folder, const char *name) {
    char *path = lks_format("%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    free(path);
    return file;
}

/* The number after `key` on the first line that starts with it, or else `otherwise`. */
static int64_t read_number(const char *folder, const char *name, const char *key,
                           int64_t otherwise) {
    FILE *file = open_in(folder, name);
    if (!file) {
        return otherwise;
    }
    int64_t number = otherwise;
    char line[256];
    while (fgets(line, sizeof line, file)) {
        if (strncmp(line, key, strlen(key)) == 0) {
            char *end;
            int64_t parsed = strtoll(line + strlen(key), &end, 10);
            number = end > line + strlen(key) ? parsed : otherwise;
            break;
        }
    }
    fclose(file);
    return number;
}

static void apply_limit(const char *folder, const cgroup_version *version,
                        lks_device_memory *memory) {
    int64_t limit = read_number(folder, version->limit, "", INT64_MAX);
    int64_t used = read_number(folder, version->usage, "", 0) -
                   read_number(folder, "memory.stat", version->active_files, 0) -
                   read_number(folder, "memory.stat", version->inactive_files, 0);
    memory->total = lks_min(memory->total, limit);
    memory->free = lks_min(memory->free, lks_max(limit - lks_max(used, 0), 0));
}

/* Applies the limits of `group` and its ancestors, cutting the path short as it climbs. */
static void apply_limits(const char *root, const cgroup_version *version, char *group,
                         lks_device_memory *memory) {
    for (char *end = group + strcspn(group, "\n"); end; end = strrchr(group, '/')) {
        *end = '\0';
        char *folder = lks_format("%s/%s%s", root, version->mount, group);
        apply_limit(folder, version, memory);
        free(folder);
    }
}

lks_device_memory lks_host_memory(const char *root) {
    int64_t physical_kib = sysconf(_SC_PHYS_PAGES) * (sysconf(_SC_PAGESIZE) / 1024);
    int64_t total_kib = read_number(root, "proc/meminfo", "MemTotal:", physical_kib);
    int64_t free_kib = read_number(root, "proc/meminfo", "MemAvailable:", total_kib);
    lks_device_memory memory = {.total = total_kib * 1024, .free = free_kib * 1024};

    FILE *groups = open_in(root, "proc/self/cgroup");
    if (!groups) {
        return memory;
    }
    char line[4096];
    while (fgets(line, sizeof line, groups)) {
        char *controllers = line + strcspn(line, ":");
        for (size_t i = 0; i < LKS_LENGTH(versions); i++) {
            size_t length = strlen(versions[i].marker);
            if (strncmp(controllers, versions[i].marker, length) == 0) {
                apply_limits(root, &versions[i], controllers + length, &memory);
            }
        }
    }
    fclose(groups);
    return memory;
}
