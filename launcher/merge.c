/* lockstep merge: joins the results of `--shard K/N` runs. Each part's manifest says which shard it
 * is, and the shards took requests in turns, so taking lines in the same turns gives input order.
 */
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/log.h"
#include "base/memory.h"
#include "launcher/batch/input.h"
#include "launcher/batch/lines.h"
#include "launcher/batch/manifest.h"
#include "launcher/batch/results.h"
#include "launcher/commands.h"

typedef struct {
    const char *path;
    json_t *manifest;
    lks_lines lines;
} part;

typedef LKS_ARRAY(part) part_list;

static json_t *fact(const part *of, const char *group, const char *name) {
    return json_object_get(json_object_get(of->manifest, group), name);
}

static int64_t count_of(const part *of, const char *group, const char *name) {
    return json_integer_value(fact(of, group, name));
}

static int by_shard(const void *a, const void *b) {
    int64_t difference = count_of(a, "input", "shard") - count_of(b, "input", "shard");
    return (difference > 0) - (difference < 0);
}

static bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

static uint64_t model_of(const part *of) {
    const char *stamp = json_string_value(fact(of, "model", "stamp"));
    return stamp ? strtoull(stamp, NULL, 16) : 0;
}

static bool check_lines(const part *of, lks_error *error) {
    lks_lines lines = lks_lines_open(of->path);
    int64_t count = 0;
    bool sound = true;
    for (; sound && lks_lines_next(&lines); count++) {
        lks_result_line line = lks_result_line_read(lines.text, lines.length);
        sound = ((line.kind == LKS_LINE_ANSWER || line.kind == LKS_LINE_ERROR) &&
                 line.stamp.model == model_of(of)) ||
                LKS_FAIL(error, "%s:%lld is damaged, or not a result of this job", of->path,
                         (long long)lines.number);
    }
    int64_t expected = count_of(of, "requests", "total");
    return lks_lines_close(&lines, error) && sound &&
           (count == expected ||
            LKS_FAIL(error, "%s has %s lines but its manifest says %s; run that shard again",
                     of->path, lks_count(count).text, lks_count(expected).text));
}

static bool add_part(part_list *parts, const char *path, lks_error *error) {
    static const char unfinished[] = "%s is from an unfinished job; run that again to finish it";
    char *resolved = realpath(path, NULL);
    char *partial = lks_format("%s.partial", path);
    char *manifest = lks_format("%s.manifest.json", resolved ? resolved : path);
    part added = {.path = path};
    if (ends_with(path, ".partial") || (!resolved && access(partial, F_OK) == 0)) {
        lks_error_set(error, unfinished, path);
    } else if (!resolved) {
        lks_error_set(error, "there is no file %s", path);
    } else if (access(manifest, F_OK) != 0) {
        lks_error_set(error, "%s is missing, and only it says which shard %s is", manifest, path);
    } else {
        added.manifest = lks_manifest_read(manifest, error);
    }
    free(resolved);
    free(partial);
    free(manifest);
    if (!added.manifest) {
        return false;
    }
    added.lines = lks_lines_open(path);
    LKS_PUSH(parts, added);
    return (json_is_string(fact(&added, "input", "digest")) || LKS_FAIL(error, unfinished, path)) &&
           check_lines(&added, error);
}

static bool check_alike(const part *first, const part *other, lks_error *error) {
    static const struct {
        const char *group, *name, *what;
    } facts[] = {
        {"model", "stamp", "model or chat template"},
        {"input", "digest", "input"},
        {"input", "shards", "number of shards"},
    };
    for (size_t i = 0; i < LKS_LENGTH(facts); i++) {
        if (!json_equal(fact(first, facts[i].group, facts[i].name),
                        fact(other, facts[i].group, facts[i].name))) {
            return LKS_FAIL(error, "%s and %s were not run with the same %s", first->path,
                            other->path, facts[i].what);
        }
    }
    return true;
}

/* Leaves shard K at index K. */
static bool gather(const lks_options *options, part_list *parts, lks_error *error) {
    for (size_t i = 0; i < options->operands.count; i++) {
        const char *path = options->operands.items[i];
        /* A pattern such as part* matches the manifests too. */
        if (!ends_with(path, ".manifest.json") &&
            !(add_part(parts, path, error) &&
              check_alike(parts->items, &parts->items[parts->count - 1], error))) {
            return false;
        }
    }
    if (parts->count == 0) {
        return LKS_FAIL(error, "merge takes files of results, not their manifests");
    }
    qsort(parts->items, parts->count, sizeof(part), by_shard);
    int64_t shards = count_of(parts->items, "input", "shards");
    for (int64_t k = 0; k < shards || k < (int64_t)parts->count; k++) {
        int64_t found =
            k < (int64_t)parts->count ? count_of(&parts->items[k], "input", "shard") : shards;
        if (found < k && k > 0) {
            return LKS_FAIL(error, "%s and %s are the same shard", parts->items[k - 1].path,
                            parts->items[k].path);
        }
        if (found != k) {
            return LKS_FAIL(error, "shard %lld/%lld is missing; give every part", (long long)k,
                            (long long)shards);
        }
    }
    return true;
}

static int64_t sum_of(const part_list *parts, const char *group, const char *name) {
    int64_t sum = 0;
    for (size_t k = 0; k < parts->count; k++) {
        sum += count_of(&parts->items[k], group, name);
    }
    return sum;
}

static bool interleave(part_list *parts, lks_results *results, lks_error *error) {
    lks_buffer line = {0};
    bool ok = lks_results_begin(results, error);
    int64_t total = sum_of(parts, "requests", "total");
    for (int64_t index = 0; ok && index < total; index++) {
        lks_lines *lines = &parts->items[lks_shard_taking(index + 1, (int)parts->count)].lines;
        ok = lks_lines_next(lines) || LKS_FAIL(error, "%s ends early", lines->path);
        if (ok) {
            lks_buffer_truncate(&line, 0);
            lks_buffer_append(&line, lines->text, lines->length);
            lks_buffer_append_string(&line, "\n");
            ok = lks_results_add(results, index, &line, error);
        }
    }
    lks_buffer_free(&line);
    return ok && lks_results_finish(results, error);
}

static bool write_manifest(const part_list *parts, const char *path, lks_error *error) {
    json_t *manifests = json_array();
    for (size_t k = 0; k < parts->count; k++) {
        json_array_append(manifests, parts->items[k].manifest);
    }
    return lks_manifest_write(path, lks_manifest_join(manifests), error);
}

static int merge(const lks_options *options, part_list *parts, lks_error *error) {
    lks_results_options wanted = {
        .path = options->output,
        .model = model_of(parts->items),
        .overwrite = options->overwrite,
        .sources = options->operands.items,
        .source_count = options->operands.count,
    };
    lks_results *results = lks_results_open(&wanted, error);
    if (!results) {
        return LKS_EXIT_REFUSED;
    }
    const char *manifest = lks_results_manifest_path(results);
    bool ok =
        interleave(parts, results, error) && (!manifest || write_manifest(parts, manifest, error));
    lks_results_close(results);
    if (ok) {
        lks_log("merged %s requests from %zu parts: %s succeeded, %s failed",
                lks_count(sum_of(parts, "requests", "total")).text, parts->count,
                lks_count(sum_of(parts, "requests", "succeeded")).text,
                lks_count(sum_of(parts, "requests", "failed")).text);
    }
    return ok ? LKS_EXIT_DONE : LKS_EXIT_FAILED;
}

int lks_command_merge(const lks_options *options) {
    /* All parts are open at once, and a job array can have more than the usual 1,024. */
    struct rlimit descriptors;
    if (getrlimit(RLIMIT_NOFILE, &descriptors) == 0) {
        descriptors.rlim_cur = descriptors.rlim_max;
        setrlimit(RLIMIT_NOFILE, &descriptors);
    }
    lks_error error;
    part_list parts = {0};
    int status =
        gather(options, &parts, &error) ? merge(options, &parts, &error) : LKS_EXIT_REFUSED;
    for (size_t k = 0; k < parts.count; k++) {
        /* A part that could not be read is the better explanation of its missing lines. */
        lks_lines_close(&parts.items[k].lines, &error);
        json_decref(parts.items[k].manifest);
    }
    free(parts.items);
    if (status != LKS_EXIT_DONE) {
        lks_log("%s", error.message);
    }
    return status;
}
