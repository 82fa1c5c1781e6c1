#include "rank/timeline.h"

#include <inttypes.h>
#include <math.h>

#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"

enum {
    FORMAT_VERSION = 1
};

static const char *const kind_names[] = {
    [LKS_SPAN_STEP] = "step",
    [LKS_SPAN_OP] = "op",
    [LKS_SPAN_COLLECTIVE] = "collective",
    [LKS_SPAN_GRAPH] = "graph",
};

bool lks_timeline_start(const lks_world *world, lks_device *device, const char *path,
                        lks_error *error) {
    bool ok = device->runtime->finish(device, error) &&
              (world->rank > 0 || lks_file_replace(path, "", 0, error) ||
               LKS_FAIL_WITHIN(error, "--profile"));
    if (!lks_world_agree(world, ok, error)) {
        return false;
    }
    MPI_Barrier(world->all);
    lks_profile_start(device);
    return true;
}

/* Both ends are rounded, and not the length, so that spans still nest. */
static void write_span(const lks_span *span, int process, lks_buffer *json) {
    double start = round(1e9 * span->start) / 1e3;
    double end = round(1e9 * span->end) / 1e3;
    lks_buffer_format(json,
                      ",\n{\"ph\":\"X\",\"pid\":%d,\"tid\":%d,\"name\":\"%s\",\"cat\":\"%s\","
                      "\"ts\":%.3f,\"dur\":%.3f",
                      process, process, span->name, kind_names[span->kind], start, end - start);
    if (span->kind == LKS_SPAN_STEP) {
        lks_buffer_format(json, ",\"args\":{\"tokens\":%d,\"rows\":%d}", span->tokens, span->rows);
    }
    lks_buffer_append_string(json, "}");
}

/* A rank is a process, numbered from 1 since viewers take 0 for the idle task. */
static void write_events(const lks_profile_results *results, int rank, lks_buffer *json) {
    lks_buffer_format(json,
                      "%s\n{\"ph\":\"M\",\"pid\":%d,\"name\":\"process_name\","
                      "\"args\":{\"name\":\"rank %d\"}}",
                      rank > 0 ? "," : "", rank + 1, rank);
    for (size_t i = 0; i < results->spans.count; i++) {
        write_span(&results->spans.items[i], rank + 1, json);
    }
}

static void write_totals(const lks_profile_results *results, int rank, lks_buffer *json) {
    lks_buffer_format(json, "%s\n{\"spans_left_out\":%" PRId64 ",\"totals\":[", rank > 0 ? "," : "",
                      results->left_out);
    for (size_t i = 0; i < results->totals.count; i++) {
        const lks_span_total *total = &results->totals.items[i];
        lks_buffer_format(
            json, "%s\n{\"name\":\"%s\",\"kind\":\"%s\",\"calls\":%" PRId64 ",\"seconds\":%.9f}",
            i > 0 ? "," : "", total->name, kind_names[total->kind], total->calls, total->seconds);
    }
    lks_buffer_append_string(json, "]}");
}

/* Appends every rank's `part` to rank 0's `whole`, and empties it. */
static void gather(MPI_Comm ranks, const lks_world *world, lks_buffer *part, lks_buffer *whole) {
    if (world->rank > 0) {
        MPI_Send(part->data, (int)part->length, MPI_BYTE, 0, 0, ranks);
    } else {
        lks_buffer_append(whole, part->data, part->length);
    }
    for (int rank = 1; world->rank == 0 && rank < world->size; rank++) {
        MPI_Status status;
        int bytes = 0;
        MPI_Probe(rank, 0, ranks, &status);
        MPI_Get_count(&status, MPI_BYTE, &bytes);
        char *text = lks_allocate(bytes, 1);
        MPI_Recv(text, bytes, MPI_BYTE, rank, 0, ranks, MPI_STATUS_IGNORE);
        lks_buffer_append(whole, text, bytes);
        free(text);
    }
    lks_buffer_free(part);
}

void lks_timeline_save(const lks_world *world, const lks_device *device, const char *path) {
    const lks_profile_results *results = lks_profile_results_of(device);
    lks_buffer whole = {0};
    lks_buffer part = {0};
    MPI_Comm ranks;
    MPI_Comm_dup(world->all, &ranks);
    lks_buffer_append_string(&whole, "{\"traceEvents\":[");
    write_events(results, world->rank, &part);
    gather(ranks, world, &part, &whole);
    lks_buffer_format(&whole, "],\n\"otherData\":{\"format_version\":%d,\"ranks\":[",
                      FORMAT_VERSION);
    write_totals(results, world->rank, &part);
    gather(ranks, world, &part, &whole);
    lks_buffer_append_string(&whole, "]}}\n");
    MPI_Comm_free(&ranks);

    lks_error error;
    if (world->rank == 0 && !lks_file_replace(path, whole.data, whole.length, &error)) {
        lks_log("--profile: %s", error.message);
    }
    lks_buffer_free(&whole);
}
