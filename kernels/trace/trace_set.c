#include "kernels/trace/trace_set.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"

enum {
    MOST_WORKLOADS = 32, /* of a definition, from all ranks and jobs */
    MOST_FILE_BYTES = 64 << 20,
};

static int open_lock(const char *folder, lks_error *error) {
    char *path = lks_format("%s/.lock", folder);
    int descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (descriptor < 0) {
        lks_error_set(error, "cannot write in %s: %s", folder, strerror(errno));
    }
    free(path);
    return descriptor;
}

bool lks_trace_set_prepare(const char *folder, lks_error *error) {
    int lock = lks_file_make_folders(folder, error) ? open_lock(folder, error) : -1;
    return lock >= 0 && close(lock) == 0;
}

static bool write_file(const char *folder, const char *file, const lks_buffer *contents,
                       lks_error *error) {
    char *path = lks_format("%s/%s", folder, file), *name = strrchr(path, '/');
    *name = '\0';
    bool ok = lks_file_make_folders(path, error);
    *name = '/';
    ok = ok && lks_file_replace(path, contents->data, contents->length, error);
    free(path);
    return ok;
}

/* An absent file is empty. */
static bool read_file(const char *folder, const char *file, lks_buffer *contents,
                      lks_error *error) {
    char *path = lks_format("%s/%s", folder, file);
    bool ok = access(path, F_OK) != 0 || lks_file_read(path, MOST_FILE_BYTES, contents, error);
    free(path);
    return ok;
}

static void append_json(lks_buffer *text, json_t *json, size_t flags) {
    char *dumped = json_dumps(json, flags);
    lks_buffer_format(text, "%s\n", dumped);
    free(dumped);
    json_decref(json);
}

bool lks_trace_set_write(const char *folder, const char *file, json_t *json, lks_error *error) {
    lks_buffer text = {0};
    append_json(&text, json, JSON_INDENT(2) | JSON_REAL_PRECISION(6));
    bool ok = write_file(folder, file, &text, error);
    lks_buffer_free(&text);
    return ok;
}

/* ---- Tensors ---- */

static lks_buffer as_safetensors(const lks_definition *definition, const lks_snapshot *snapshot) {
    static const char *const dtypes[] = {[LKS_ELEMENT_BF16] = "BF16",
                                         [LKS_ELEMENT_F32] = "F32",
                                         [LKS_ELEMENT_I32] = "I32",
                                         [LKS_ELEMENT_I64] = "I64"};
    lks_operands operands = lks_list_operands(definition, snapshot->shape);
    json_t *header = json_object();
    lks_buffer data = {0}, text = {0}, file = {0};
    for (const lks_operand *operand = operands.items; operand->name; operand++) {
        const lks_buffer *values = lks_snapshot_find(snapshot, operand->name);
        if (!values) {
            continue;
        }
        json_t *sizes = json_array();
        for (int i = 0; i < operand->dimensions; i++) {
            json_array_append_new(sizes, json_integer(operand->sizes[i]));
        }
        json_int_t start = (json_int_t)data.length;
        lks_buffer_append(&data, values->data, values->length);
        json_object_set_new(header, operand->name,
                            json_pack("{s:s, s:o, s:[I, I]}", "dtype", dtypes[operand->element],
                                      "shape", sizes, "data_offsets", start,
                                      (json_int_t)data.length));
    }
    append_json(&text, header, JSON_COMPACT);
    lks_buffer_format(&text, "%*s", (int)(-text.length % sizeof(uint64_t)), "");
    lks_buffer_append(&file, &(uint64_t){text.length}, sizeof(uint64_t));
    lks_buffer_append(&file, text.data, text.length);
    lks_buffer_append(&file, data.data, data.length);
    lks_buffer_free(&data);
    lks_buffer_free(&text);
    return file;
}

static bool write_tensors(const char *folder, const char *file, const lks_record *record,
                          const lks_snapshot *snapshot, lks_error *error) {
    lks_buffer contents = as_safetensors(&record->definition, snapshot);
    bool ok = write_file(folder, file, &contents, error);
    lks_buffer_free(&contents);
    return ok;
}

/* ---- Workloads ---- */

/* The same for the same shape, which is how ranks and jobs find that it is there already. */
static char *identify(const lks_record *record, lks_shape shape) {
    XXH128_hash_t hash = XXH3_128bits_withSeed(
        &shape, sizeof shape, XXH3_64bits(record->name.text, strlen(record->name.text)));
    unsigned long long high = hash.high64, low = hash.low64;
    return lks_format("%08llx-%04llx-%04llx-%04llx-%012llx", high >> 32, high >> 16 & 0xFFFF,
                      high & 0xFFFF, low >> 48, low & 0xFFFFFFFFFFFF);
}

static json_t *input_json(const lks_operand *operand, const lks_snapshot *snapshot,
                          const char *blob) {
    if (operand->role == LKS_OPERAND_ANY) {
        return json_pack("{s:s}", "type", "random");
    }
    if (operand->dimensions > 0) {
        return json_pack("{s:s, s:s, s:s}", "type", "safetensors", "path", blob, "tensor_key",
                         operand->name);
    }
    const void *value = lks_snapshot_find(snapshot, operand->name)->data;
    return json_pack("{s:s, s:o}", "type", "scalar", "value",
                     operand->element == LKS_ELEMENT_F32 ? json_real(*(const float *)value)
                                                         : json_integer(*(const int32_t *)value));
}

static bool add_workload(const char *folder, const lks_record *record, const lks_snapshot *snapshot,
                         const char *uuid, lks_buffer *lines, lks_error *error) {
    const lks_definition *definition = &record->definition;
    char *blob = lks_format("blob/workloads/%s/%s/%s.safetensors", lks_op_type(definition->form),
                            record->name.text, uuid);
    lks_operands operands = lks_list_operands(definition, snapshot->shape);
    json_t *inputs = json_object();
    for (const lks_operand *operand = operands.items; operand->role != LKS_OPERAND_OUTPUT;
         operand++) {
        json_object_set_new(inputs, operand->name, input_json(operand, snapshot, blob));
    }
    append_json(lines,
                json_pack("{s:s, s:{s:s, s:o, s:o}, s:n, s:n}", "definition", record->name.text,
                          "workload", "uuid", uuid, "axes",
                          lks_shape_json(definition, snapshot->shape), "inputs", inputs, "solution",
                          "evaluation"),
                0);
    bool ok = snapshot->count == 0 || write_tensors(folder, blob, record, snapshot, error);
    free(blob);
    return ok;
}

/* A call counts for more the more tokens it has, up to where weights no longer set its cost. */
static int64_t importance(const lks_workload *workload) {
    return workload->calls * lks_max(workload->class.tokens, 256);
}

static int by_importance(const void *left, const void *right) {
    int64_t a = importance(left), b = importance(right);
    return (a < b) - (a > b);
}

static bool add_workloads(const char *folder, const lks_record *record, lks_error *error) {
    char *file = lks_format("workloads/%s/%s.jsonl", lks_op_type(record->definition.form),
                            record->name.text);
    lks_buffer lines = {0};
    bool ok = read_file(folder, file, &lines, error);
    bool unended = lines.length > 0 && lines.data[lines.length - 1] != '\n';
    lks_buffer_append_string(&lines, unended ? "\n" : "");
    size_t count = 0, before = lines.length;
    for (size_t i = 0; i < lines.length; i++) {
        count += lines.data[i] == '\n';
    }
    qsort(record->workloads.items, record->workloads.count, sizeof(lks_workload), by_importance);
    for (size_t i = 0; ok && i < record->workloads.count && count < MOST_WORKLOADS; i++) {
        const lks_snapshot *snapshot = &record->workloads.items[i].first;
        char *uuid = identify(record, snapshot->shape);
        if (!strstr(lines.data, uuid)) {
            ok = add_workload(folder, record, snapshot, uuid, &lines, error);
            count++;
        }
        free(uuid);
    }
    ok = ok && (lines.length == before || write_file(folder, file, &lines, error));
    lks_buffer_free(&lines);
    free(file);
    return ok;
}

/* ---- Definitions ---- */

/* The reference itself, so that FlashInfer-Bench has something to run. */
static bool write_baseline(const char *folder, const lks_record *record, json_t *definition,
                           lks_error *error) {
    const char *name = record->name.text;
    char *file = lks_format("solutions/%s/%s/%s_torch.json", LKS_BASELINE_AUTHOR,
                            lks_op_type(record->definition.form), name);
    json_t *spec =
        json_pack("{s:s, s:[s, s], s:s, s:b}", "language", "python", "target_hardware", "cuda",
                  "cpu", "entry_point", "main.py::run", "destination_passing_style", false);
    json_t *solution =
        json_pack("{s:s+, s:s, s:s, s:o, s:[{s:s, s:O}]}", "name", name, "_torch", "definition",
                  name, "author", LKS_BASELINE_AUTHOR, "spec", spec, "sources", "path", "main.py",
                  "content", json_object_get(definition, "reference"));
    bool ok = lks_trace_set_write(folder, file, solution, error);
    free(file);
    return ok;
}

static bool write_example(const char *folder, const lks_record *record, lks_error *error) {
    char *file = lks_format("blob/examples/%s.safetensors", record->name.text);
    bool ok =
        record->example.count == 0 || write_tensors(folder, file, record, &record->example, error);
    free(file);
    return ok;
}

static bool add_record(const char *folder, const lks_record *record, lks_error *error) {
    char *file = lks_format("definitions/%s/%s.json", lks_op_type(record->definition.form),
                            record->name.text);
    json_t *ours = lks_definition_json(&record->definition);
    lks_buffer text = {0};
    bool ok = read_file(folder, file, &text, error);
    json_t *theirs = text.data ? json_loads(text.data, 0, NULL) : NULL;
    if (text.data && !json_equal(ours, theirs)) {
        lks_log("warning: %s/%s is not this job's definition of that name, so it gets no workloads",
                folder, file);
    } else if (ok) {
        ok = write_baseline(folder, record, ours, error) &&
             (theirs || lks_trace_set_write(folder, file, json_incref(ours), error)) &&
             write_example(folder, record, error) && add_workloads(folder, record, error);
    }
    json_decref(ours);
    json_decref(theirs);
    lks_buffer_free(&text);
    free(file);
    return ok;
}

bool lks_trace_set_add(const char *folder, const lks_records *records, lks_error *error) {
    int lock = open_lock(folder, error);
    if (lock < 0) {
        return false;
    }
    /* Where the file system has no locks, files are still whole, but one may lack some lines. */
    while (flock(lock, LOCK_EX) != 0 && errno == EINTR) {
    }
    bool ok = true;
    for (size_t i = 0; ok && i < records->all.count; i++) {
        const lks_record *record = records->all.items[i];
        ok = record->workloads.count == 0 || add_record(folder, record, error);
    }
    close(lock);
    return ok;
}
