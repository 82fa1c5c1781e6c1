#include "kernels/trace/candidates.h"

#include <fts.h>
#include <strings.h>

#include "base/file.h"
#include "base/memory.h"
#include "kernels/trace/trace_set.h"

enum {
    MOST_FILE_BYTES = 1 << 30,
};

static const char *text_of(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

/* ---- Reading ---- */

typedef bool file_reader(lks_candidates *, const char *path, lks_buffer *text, lks_error *);

static int by_name(const FTSENT **left, const FTSENT **right) {
    return strcmp((*left)->fts_name, (*right)->fts_name);
}

/* In the same order on every rank. */
static bool read_tree(lks_candidates *candidates, const char *part, const char *ending,
                      file_reader *read_one, lks_error *error) {
    char *roots[] = {lks_format("%s/%s", candidates->folder, part), NULL};
    FTS *walk = fts_open(roots, FTS_LOGICAL | FTS_NOCHDIR, by_name);
    bool ok = true;
    for (FTSENT *entry; ok && walk && (entry = fts_read(walk));) {
        const char *dot = strrchr(entry->fts_name, '.');
        if (entry->fts_info == FTS_F && dot && strcmp(dot, ending) == 0) {
            lks_buffer text = {0};
            lks_buffer_append_string(&text, "");
            ok = lks_file_read(entry->fts_path, MOST_FILE_BYTES, &text, error) &&
                 read_one(candidates, entry->fts_path, &text, error);
            lks_buffer_free(&text);
        }
    }
    if (walk) {
        fts_close(walk);
    }
    free(roots[0]);
    return ok;
}

static bool add_named(json_t *table, const char *path, const lks_buffer *text, lks_error *error) {
    json_error_t where;
    json_t *object = json_loadb(text->data, text->length, 0, &where);
    const char *name = text_of(object, "name");
    if (!object) {
        lks_error_set(error, "%s:%d: %s", path, where.line, where.text);
    } else if (!*name || json_object_get(table, name)) {
        lks_error_set(error, "%s has no name, or one that another file has too", path);
    } else {
        json_object_set_new(table, name, object);
        return true;
    }
    json_decref(object);
    return false;
}

static bool read_definition(lks_candidates *candidates, const char *path, lks_buffer *text,
                            lks_error *error) {
    return add_named(candidates->definitions, path, text, error);
}

static bool read_solution(lks_candidates *candidates, const char *path, lks_buffer *text,
                          lks_error *error) {
    return add_named(candidates->solutions, path, text, error);
}

/* The size of the definition's one varying axis; 0 if it has several. */
static int tokens_of(json_t *definition, const json_t *workload) {
    const char *name;
    json_t *axis;
    json_int_t tokens = 0;
    int varying = 0;
    json_object_foreach(json_object_get(definition, "axes"), name, axis) {
        if (strcmp(text_of(axis, "type"), "var") == 0) {
            tokens = json_integer_value(json_object_get(json_object_get(workload, "axes"), name));
            varying++;
        }
    }
    return varying == 1 && tokens > 0 && tokens <= INT32_MAX ? (int)tokens : 0;
}

/* A trace of a solution or a definition that is gone says nothing. */
static void add_trace(lks_candidates *candidates, const json_t *trace) {
    const json_t *solution = json_object_get(candidates->solutions, text_of(trace, "solution"));
    json_t *definition = json_object_get(candidates->definitions, text_of(solution, "definition"));
    if (!definition || strcmp(text_of(solution, "author"), LKS_BASELINE_AUTHOR) == 0) {
        return;
    }
    int tokens = tokens_of(definition, json_object_get(trace, "workload"));
    size_t i = 0;
    while (i < candidates->all.count && (candidates->all.items[i].solution != solution ||
                                         candidates->all.items[i].tokens != tokens)) {
        i++;
    }
    if (i == candidates->all.count) {
        LKS_PUSH(&candidates->all, (lks_candidate){.name = text_of(solution, "name"),
                                                   .definition_name = text_of(definition, "name"),
                                                   .solution = solution,
                                                   .definition_json = definition,
                                                   .tokens = tokens});
    }
    const json_t *evaluation = json_object_get(trace, "evaluation");
    json_t *status = json_string(text_of(evaluation, "status"));
    json_array_append_new(candidates->statuses, status);
    candidates->all.items[i].status = json_string_value(status);
    candidates->all.items[i].latency = json_number_value(
        json_object_get(json_object_get(evaluation, "performance"), "latency_ms"));
}

static bool read_traces(lks_candidates *candidates, const char *path, lks_buffer *text,
                        lks_error *error) {
    char *rest = text->data;
    for (int number = 1; rest; number++) {
        const char *line = strsep(&rest, "\n");
        if (line[strspn(line, " \t\r")] == '\0') {
            continue;
        }
        json_error_t where;
        json_t *trace = json_loads(line, JSON_ALLOW_NUL, &where);
        if (!trace) {
            return LKS_FAIL(error, "%s:%d: %s", path, number, where.text);
        }
        add_trace(candidates, trace);
        json_decref(trace);
    }
    return true;
}

static int in_order_of_trial(const void *left, const void *right) {
    const lks_candidate *a = left, *b = right;
    int order = strcmp(a->definition_name, b->definition_name);
    order = order ? order : a->tokens - b->tokens;
    order = order ? order : (a->latency > b->latency) - (a->latency < b->latency);
    return order ? order : strcmp(a->name, b->name);
}

bool lks_candidates_read(const char *folder, lks_candidates *candidates, lks_error *error) {
    *candidates = (lks_candidates){.folder = lks_format("%s", folder),
                                   .definitions = json_object(),
                                   .solutions = json_object(),
                                   .statuses = json_array()};
    bool ok = read_tree(candidates, "definitions", ".json", read_definition, error) &&
              read_tree(candidates, "solutions", ".json", read_solution, error) &&
              read_tree(candidates, "traces", ".jsonl", read_traces, error);
    if (candidates->all.count > 0) {
        qsort(candidates->all.items, candidates->all.count, sizeof(lks_candidate),
              in_order_of_trial);
    }
    return ok &&
           (json_object_size(candidates->definitions) > 0 ||
            LKS_FAIL(error,
                     "%s has no definitions, so it is not a trace set; --trace-dir writes one",
                     folder));
}

void lks_candidates_free(lks_candidates *candidates) {
    for (size_t i = 0; i < candidates->all.count; i++) {
        lks_ffi_close(candidates->all.items[i].function);
    }
    free(candidates->all.items);
    json_decref(candidates->definitions);
    json_decref(candidates->solutions);
    json_decref(candidates->statuses);
    free(candidates->folder);
}

/* ---- Whether one can be called ---- */

/* C++ may as well be host code that launches kernels, so a solution has to say that it is not. */
static bool is_for_cpu(const json_t *spec) {
    const json_t *targets = json_object_get(spec, "target_hardware");
    bool found = false;
    for (size_t i = 0; i < json_array_size(targets); i++) {
        const char *target = json_string_value(json_array_get(targets, i));
        found |= target && strcasecmp(target, "cpu") == 0;
    }
    return found && strcmp(text_of(spec, "language"), "cpp") == 0;
}

bool lks_candidate_suits(const lks_candidate *candidate, lks_device_kind device,
                         lks_error *reason) {
    const json_t *spec = json_object_get(candidate->solution, "spec");
    const char *language = text_of(spec, "language");
    const char *op_type = text_of(candidate->definition_json, "op_type");
    if (strcmp(candidate->status, "PASSED") != 0) {
        return LKS_FAIL(reason, "its trace did not pass: %s", candidate->status);
    }
    if (strcmp(op_type, lks_op_type(LKS_FORM_SAMPLING)) == 0) {
        return LKS_FAIL(reason,
                        "a sampler with its own random numbers would ignore requests' seeds");
    }
    if (strcmp(op_type, lks_op_type(LKS_FORM_DECODE)) == 0) {
        return LKS_FAIL(reason, "attention is not applied: the engine's pages and page tables are "
                                "not laid out as the definition's");
    }
    if ((strcmp(language, "cuda") != 0 && strcmp(language, "cpp") != 0) ||
        strcmp(text_of(spec, "binding"), "torch") == 0) {
        return LKS_FAIL(reason,
                        "it needs Python; only cuda and cpp with the tvm-ffi binding do not");
    }
    if (json_is_false(json_object_get(spec, "destination_passing_style"))) {
        return LKS_FAIL(reason, "it allocates its outputs, rather than taking them as arguments");
    }
    return is_for_cpu(spec) == (device == LKS_DEVICE_CPU) ||
           LKS_FAIL(reason, "its language and target_hardware say that it is %sfor the CPU",
                    is_for_cpu(spec) ? "" : "not ");
}

/* By position, since that is how they are passed. */
static bool same_operands(json_t *ours, json_t *theirs) {
    void *a = json_object_iter(ours), *b = json_object_iter(theirs);
    for (; a && b; a = json_object_iter_next(ours, a), b = json_object_iter_next(theirs, b)) {
        const json_t *x = json_object_iter_value(a), *y = json_object_iter_value(b);
        if (strcmp(text_of(x, "dtype"), text_of(y, "dtype")) != 0 ||
            json_array_size(json_object_get(x, "shape")) !=
                json_array_size(json_object_get(y, "shape"))) {
            return false;
        }
    }
    return !a && !b;
}

static bool has_our_operands(const lks_candidate *candidate, lks_error *reason) {
    json_t *ours = lks_definition_json(&candidate->definition);
    const json_t *theirs = candidate->definition_json;
    bool same = same_operands(json_object_get(ours, "inputs"), json_object_get(theirs, "inputs")) &&
                same_operands(json_object_get(ours, "outputs"), json_object_get(theirs, "outputs"));
    json_decref(ours);
    return same || LKS_FAIL(reason, "its definition has other operands or dtypes than the op");
}

/* A build keeps the solution that it was made from. */
static bool is_built(const char *build, const lks_candidate *candidate, lks_error *reason) {
    char *path = lks_format("%s/solution.json", build);
    json_t *built = json_load_file(path, 0, NULL);
    bool current = json_equal(built, candidate->solution) ||
                   LKS_FAIL(reason, "it %s; run build-solutions on the folder",
                            built ? "has changed since it was built" : "has not been built");
    json_decref(built);
    free(path);
    return current;
}

bool lks_candidate_load(const lks_candidates *candidates, lks_candidate *candidate,
                        const lks_definition *definition, lks_error *reason) {
    candidate->definition = *definition;
    candidate->operands = lks_list_operands(definition, (lks_shape){{candidate->tokens}});
    char *build = lks_format("%s/libraries/%s", candidates->folder, candidate->name);
    char *library = lks_format("%s/solution.so", build);
    char *runtime = lks_format("%s/libraries/libtvm_ffi.so", candidates->folder);
    const char *symbol =
        strrchr(text_of(json_object_get(candidate->solution, "spec"), "entry_point"), ':');
    if (has_our_operands(candidate, reason) && is_built(build, candidate, reason)) {
        candidate->function = lks_ffi_open(library, symbol ? symbol + 1 : "", runtime, reason);
    }
    free(build);
    free(library);
    free(runtime);
    return candidate->function != NULL;
}
