#include "launcher/batch/earlier.h"

#include <errno.h>
#include <stdlib.h>

#include "launcher/batch/lines.h"

/* Why the file must be left alone, or NULL. A crash tears a line, or on some file systems leaves
 * zeros for it, but it does that only to the partial file; a copy may cut either short. */
static const char *objection(const lks_earlier *earlier, const lks_result_line *line, char first,
                             bool is_partial, bool known_ours) {
    static const char foreign[] = "was not written by lockstep";
    switch (line->kind) {
    case LKS_LINE_ANSWER:
    case LKS_LINE_ERROR:
        return line->stamp.model == earlier->model
                   ? NULL
                   : "comes from another model, tokenizer, chat template or quantisation, or "
                     "differs in --deterministic";
    case LKS_LINE_OTHER_VERSION:
        return "is in the format of another version of lockstep";
    case LKS_LINE_DAMAGED:
        if (is_partial ? known_ours || first == '{' || first == '\0' : known_ours && first == '{') {
            return NULL;
        }
        return foreign;
    case LKS_LINE_FOREIGN:
        break;
    }
    return foreign;
}

bool lks_earlier_read(lks_earlier *earlier, const char *path, bool is_partial, lks_error *error) {
    lks_lines lines = lks_lines_open(path);
    if (lines.failure == ENOENT) {
        return true;
    }
    const char *problem = NULL;
    bool known_ours = false;
    while (!problem && lks_lines_next(&lines)) {
        lks_result_line line = lks_result_line_read(lines.text, lines.length);
        problem = objection(earlier, &line, lines.text[0], is_partial, known_ours);
        if (problem || line.kind == LKS_LINE_DAMAGED) {
            continue;
        }
        known_ours = true;
        earlier->clock = earlier->clock ? earlier->clock : line.stamp.clock;
        if (line.kind == LKS_LINE_ANSWER &&
            lks_digest_set_find(&earlier->requests, line.stamp.request) < 0) {
            lks_digest_set_add(&earlier->requests, line.stamp.request);
            LKS_PUSH(&earlier->answers, (lks_earlier_answer){
                                            .span = {lines.offset, (int64_t)lines.length},
                                            .in_partial = is_partial,
                                            .cut_off = line.cut_off,
                                        });
        }
    }
    return lks_lines_close(&lines, error) &&
           (!problem ||
            LKS_FAIL(error,
                     "%s is left alone, as its line %lld %s; choose another output, or replace it "
                     "with --overwrite",
                     path, (long long)lines.number, problem));
}

void lks_earlier_clear(lks_earlier *earlier) {
    lks_digest_set_free(&earlier->requests);
    free(earlier->answers.items);
    *earlier = (lks_earlier){.model = earlier->model};
}
