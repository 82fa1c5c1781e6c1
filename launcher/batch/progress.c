#include "launcher/batch/progress.h"

#include <math.h>
#include <stdio.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/clock.h"
#include "base/log.h"

#define ERASE_LINE "\r\033[K"

static double gap_after(lks_progress_style style, double elapsed) {
    return style == LKS_PROGRESS_LIVE ? 0.25 : fmin(fmax(5, elapsed / 4), 300);
}

/* 4.2 s, 3 min 05 s, 2 h 10 min. */
static lks_spelled duration(double seconds) {
    lks_spelled spelled;
    long whole = lround(seconds);
    if (whole < 60) {
        snprintf(spelled.text, sizeof spelled.text, "%.*f s", whole < 10, seconds);
    } else if (whole < 3600) {
        snprintf(spelled.text, sizeof spelled.text, "%ld min %02ld s", whole / 60, whole % 60);
    } else {
        snprintf(spelled.text, sizeof spelled.text, "%ld h %02ld min", whole / 3600,
                 whole / 60 % 60);
    }
    return spelled;
}

lks_progress lks_progress_start(lks_progress_style style) {
    if (style == LKS_PROGRESS_AUTO) {
        style = isatty(STDERR_FILENO) ? LKS_PROGRESS_LIVE : LKS_PROGRESS_LOG;
    }
    double now = lks_now();
    return (lks_progress){.style = style, .started = now, .due = now + gap_after(style, 0)};
}

static void describe(lks_buffer *line, const lks_tally *tally, int64_t generated_tokens,
                     double elapsed) {
    int64_t done = tally->succeeded + tally->failed;
    lks_buffer_append_string(line, lks_count(done).text);
    if (tally->total > 0) {
        lks_buffer_format(line, "/%s (%d%%)", lks_count(tally->total).text,
                          (int)(100 * done / tally->total));
    } else {
        lks_buffer_append_string(line, " done");
    }
    if (tally->failed > 0) {
        lks_buffer_format(line, ", %s failed", lks_count(tally->failed).text);
    }
    double rate = (double)(done - tally->resumed) / elapsed;
    lks_buffer_format(line, ", %.1f requests/s, %s tokens/s", rate,
                      lks_count(llround((double)generated_tokens / elapsed)).text);
    /* Errors come at once, and say nothing of the pace. */
    if (tally->total > done && tally->succeeded > tally->resumed) {
        lks_buffer_format(line, ", %s left", duration((double)(tally->total - done) / rate).text);
    }
}

void lks_progress_update(lks_progress *progress, const lks_tally *tally, int64_t generated_tokens) {
    double now = lks_now();
    if (progress->style == LKS_PROGRESS_OFF || now < progress->due) {
        return;
    }
    progress->due = now + gap_after(progress->style, now - progress->started);
    lks_buffer line = {0};
    describe(&line, tally, generated_tokens, now - progress->started);
    if (progress->style == LKS_PROGRESS_LIVE) {
        /* The cursor goes back, so that a message from elsewhere starts at the margin. */
        fprintf(stderr, ERASE_LINE "%s\r", line.data);
        progress->line_open = true;
    } else {
        lks_log("%s", line.data);
    }
    lks_buffer_free(&line);
}

void lks_progress_clear(lks_progress *progress) {
    if (progress->line_open) {
        fputs(ERASE_LINE, stderr);
        progress->line_open = false;
    }
}

void lks_progress_summarise(const lks_progress *progress, const lks_tally *tally) {
    int64_t done = tally->succeeded + tally->failed;
    lks_buffer line = {0};
    lks_buffer_append_string(&line, lks_count(done).text);
    if (tally->total > done) {
        lks_buffer_format(&line, " of %s", lks_count(tally->total).text);
    }
    lks_buffer_format(&line, " request%s: %s succeeded", tally->total == 1 ? "" : "s",
                      lks_count(tally->succeeded).text);
    if (tally->resumed > 0) {
        lks_buffer_format(&line, " (%s resumed)", lks_count(tally->resumed).text);
    }
    lks_log("%s, %s failed, %s cut off at max_tokens", line.data, lks_count(tally->failed).text,
            lks_count(tally->cut_off).text);
    lks_buffer_free(&line);

    double elapsed = lks_now() - progress->started;
    lks_log("%s prompt tokens (%s cached) and %s generated in %s: %s generated tokens/s",
            lks_count(tally->prompt_tokens).text, lks_count(tally->cached_tokens).text,
            lks_count(tally->generated_tokens).text, duration(elapsed).text,
            lks_count(llround((double)tally->generated_tokens / elapsed)).text);
}
