#include "launcher/batch/results.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/file.h"
#include "base/memory.h"
#include "launcher/batch/earlier.h"
#include "launcher/batch/output_files.h"

enum {
    COPY_BYTES = 1 << 20
};

struct lks_results {
    lks_output_files files;
    lks_earlier earlier; /* once begun, all of its spans are in the journal */
    int64_t clock;
    int64_t journal_bytes, flushed_bytes;
    bool added_any, finished;

    pthread_mutex_t lock;            /* of `places` */
    LKS_ARRAY(lks_line_span) places; /* in the journal, by index; of no length while missing */
    size_t delivered;                /* lines that the stream or the draft has */
};

/* Gathers lines from files into large writes. */
typedef struct {
    int target;
    LKS_ARRAY(char) pending;
} copier;

static bool copy_pending(copier *copy, lks_error *error) {
    size_t bytes = copy->pending.count;
    copy->pending.count = 0;
    return lks_file_write(copy->target, copy->pending.items, bytes, error);
}

static bool copy_line(copier *copy, int source, lks_line_span span, lks_error *error) {
    size_t start = copy->pending.count;
    LKS_RESERVE(&copy->pending, start + (size_t)span.length);
    copy->pending.count += (size_t)span.length;
    if (!lks_file_read_at(source, copy->pending.items + start, (size_t)span.length, span.offset,
                          error)) {
        return false;
    }
    LKS_PUSH(&copy->pending, '\n');
    return copy->pending.count < COPY_BYTES || copy_pending(copy, error);
}

static bool end_copy(copier *copy, bool ok, lks_error *error) {
    ok = ok && copy_pending(copy, error);
    free(copy->pending.items);
    return ok;
}

static const char *journal_name(const lks_results *results) {
    return results->files.partial ? results->files.partial : "the results waiting in $TMPDIR";
}

lks_results *lks_results_open(const lks_results_options *options, lks_error *error) {
    lks_results *results = LKS_NEW(lks_results, 1);
    lks_output_files *files = &results->files;
    lks_earlier *earlier = &results->earlier;
    pthread_mutex_init(&results->lock, NULL);
    earlier->model = options->model;
    bool ok =
        lks_output_files_open(files, options->path, options->sources, options->source_count, error);
    if (ok && files->out && !options->overwrite) {
        ok = lks_earlier_read(earlier, files->partial, true, error) &&
             lks_earlier_read(earlier, files->out, false, error);
    }
    if (!ok) {
        lks_results_close(results);
        return NULL;
    }
    if (!options->resume) {
        lks_earlier_clear(earlier);
    }
    results->clock = earlier->clock ? earlier->clock : time(NULL);
    return results;
}

void lks_results_close(lks_results *results) {
    if (!results) {
        return;
    }
    lks_output_files_close(&results->files, results->finished);
    lks_earlier_clear(&results->earlier);
    pthread_mutex_destroy(&results->lock);
    free(results->places.items);
    free(results);
}

int64_t lks_results_clock(const lks_results *results) {
    return results->clock;
}

int64_t lks_results_earlier(const lks_results *results) {
    return (int64_t)results->earlier.answers.count;
}

const char *lks_results_manifest_path(const lks_results *results) {
    return results->files.manifest;
}

/* The length of the journal's start if that is exactly the earlier answers, as it is after a plain
 * stop or a torn last line, or else -1. */
static int64_t tidy_length(const lks_results *results) {
    int64_t end = 0;
    for (size_t i = 0; i < results->earlier.answers.count; i++) {
        const lks_earlier_answer *answer = &results->earlier.answers.items[i];
        if (!answer->in_partial || answer->span.offset != end) {
            return -1;
        }
        end += answer->span.length + 1;
    }
    char last = '\n';
    bool ends_line =
        end == 0 || (pread(results->files.journal, &last, 1, end - 1) == 1 && last == '\n');
    return ends_line ? end : -1;
}

static bool rewrite_journal(lks_results *results, lks_error *error) {
    lks_output_files *files = &results->files;
    copier copy = {.target = lks_output_files_draft(files, error)};
    if (copy.target < 0) {
        return false;
    }
    int out = open(files->out, O_RDONLY | O_CLOEXEC); /* absent only if no answer lies there */
    bool ok = true;
    for (size_t i = 0; ok && i < results->earlier.answers.count; i++) {
        lks_earlier_answer *answer = &results->earlier.answers.items[i];
        ok = copy_line(&copy, answer->in_partial ? files->journal : out, answer->span, error);
        answer->span.offset = results->journal_bytes;
        results->journal_bytes += answer->span.length + 1;
    }
    if (out >= 0) {
        close(out);
    }
    if (!end_copy(&copy, ok, error)) {
        close(copy.target);
        return LKS_FAIL_WITHIN(error, "%s", files->draft);
    }
    return lks_output_files_adopt(files, copy.target, error);
}

bool lks_results_begin(lks_results *results, lks_error *error) {
    int64_t length = tidy_length(results);
    if (length < 0) {
        return rewrite_journal(results, error);
    }
    results->journal_bytes = length;
    return ftruncate(results->files.journal, length) == 0 ||
           LKS_FAIL(error, "cannot write %s: %s", journal_name(results), strerror(errno));
}

static void place(lks_results *results, int64_t index, lks_line_span span) {
    pthread_mutex_lock(&results->lock);
    while (results->places.count <= (size_t)index) {
        LKS_PUSH(&results->places, (lks_line_span){0});
    }
    results->places.items[index] = span;
    pthread_mutex_unlock(&results->lock);
}

bool lks_results_reuse(lks_results *results, int64_t index, lks_digest request, bool *cut_off) {
    int64_t found = lks_digest_set_find(&results->earlier.requests, request);
    if (found >= 0) {
        place(results, index, results->earlier.answers.items[found].span);
        *cut_off = results->earlier.answers.items[found].cut_off;
    }
    return found >= 0;
}

bool lks_results_add(lks_results *results, int64_t index, const lks_buffer *line,
                     lks_error *error) {
    if (!lks_file_write(results->files.journal, line->data, line->length, error)) {
        return LKS_FAIL_WITHIN(error, "%s", journal_name(results));
    }
    if (!results->added_any && results->files.out) {
        unlink(results->files.out);
        unlink(results->files.manifest);
    }
    results->added_any = true;
    place(results, index, (lks_line_span){results->journal_bytes, (int64_t)line->length - 1});
    results->journal_bytes += (int64_t)line->length;
    return true;
}

/* Copies lines in order, up to the first that is missing or else past all such. */
static bool deliver(lks_results *results, int target, bool past_missing, lks_error *error) {
    copier copy = {.target = target};
    bool ok = true;
    for (; ok; results->delivered++) {
        pthread_mutex_lock(&results->lock);
        bool known = results->delivered < results->places.count;
        lks_line_span span = known ? results->places.items[results->delivered] : (lks_line_span){0};
        pthread_mutex_unlock(&results->lock);
        if (span.length > 0) {
            ok = copy_line(&copy, results->files.journal, span, error);
        } else if (!known || !past_missing) {
            break;
        }
    }
    return end_copy(&copy, ok, error) ||
           LKS_FAIL_WITHIN(error, "%s", results->files.out ? results->files.out : "the output");
}

bool lks_results_flush(lks_results *results, lks_error *error) {
    if (results->files.stream >= 0) {
        return deliver(results, results->files.stream, false, error);
    }
    if (results->flushed_bytes < results->journal_bytes && fdatasync(results->files.journal) != 0) {
        return LKS_FAIL(error, "cannot write %s: %s", journal_name(results), strerror(errno));
    }
    results->flushed_bytes = results->journal_bytes;
    return true;
}

bool lks_results_finish(lks_results *results, lks_error *error) {
    const lks_output_files *files = &results->files;
    if (files->stream >= 0) {
        return lks_results_flush(results, error);
    }
    int draft = lks_output_files_draft(files, error);
    if (draft < 0) {
        return false;
    }
    bool ok = deliver(results, draft, false, error);
    close(draft);
    results->finished = ok && lks_file_commit(files->draft, files->out, error);
    return results->finished;
}

bool lks_results_suspend(lks_results *results, lks_error *error) {
    if (results->files.stream >= 0) {
        return deliver(results, results->files.stream, true, error);
    }
    /* A write that failed may have left the start of a line. */
    return ftruncate(results->files.journal, results->journal_bytes) == 0 ||
           LKS_FAIL(error, "cannot write %s: %s", journal_name(results), strerror(errno));
}
