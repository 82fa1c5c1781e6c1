#include "launcher/text/jinja/state.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/numbers.h"

enum {
    CHUNK_BYTES = 32 << 10,
    BYTES_PER_STEP = 32,
};

struct lks_jinja_chunk {
    struct lks_jinja_chunk *older;
    size_t capacity;
    char bytes[];
};

void lks_jinja_fail(lks_jinja_state *state, const char *format, ...) {
    char message[2 * sizeof state->error->message]; /* so that lks_error_set does the cutting */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    lks_error_set(state->error, "%s", message);
    if (state->line) {
        lks_error_prefix(state->error, "line %d", state->line);
    }
    longjmp(state->on_failure, 1);
}

void *lks_jinja_allocate(lks_jinja_state *state, size_t count, size_t element_bytes) {
    lks_jinja_region *region = &state->memory;
    size_t limit = state->limits.memory_bytes;
    size_t bytes = 0;
    if (__builtin_mul_overflow(count, element_bytes, &bytes) || bytes > limit ||
        region->total_bytes > limit - bytes) {
        lks_jinja_fail(state, "the template needs more than the limit of %s of memory",
                       lks_bytes(limit).text);
    }
    lks_jinja_spend_bytes(state, bytes);
    bytes = lks_round_up(bytes, sizeof(int64_t));
    if (!region->chunk || bytes > region->chunk->capacity - region->used) {
        size_t capacity = lks_max(bytes, CHUNK_BYTES);
        struct lks_jinja_chunk *chunk = lks_reallocate(NULL, 1, sizeof *chunk + capacity);
        *chunk = (struct lks_jinja_chunk){.older = region->chunk, .capacity = capacity};
        *region = (lks_jinja_region){.chunk = chunk, .total_bytes = region->total_bytes + capacity};
    }
    char *memory = region->chunk->bytes + region->used;
    region->used += bytes;
    memset(memory, 0, bytes);
    return memory;
}

void lks_jinja_release(lks_jinja_region *region, lks_jinja_region mark) {
    while (region->chunk != mark.chunk) {
        struct lks_jinja_chunk *older = region->chunk->older;
        free(region->chunk);
        region->chunk = older;
    }
    *region = mark;
}

void lks_jinja_spend(lks_jinja_state *state, size_t steps) {
    state->steps += (int64_t)steps;
    if (state->steps > state->limits.steps) {
        lks_jinja_fail(state, "the template takes more than the limit of %s steps",
                       lks_count(state->limits.steps).text);
    }
}

void lks_jinja_spend_bytes(lks_jinja_state *state, size_t bytes) {
    lks_jinja_spend(state, 1 + bytes / BYTES_PER_STEP);
}

void lks_jinja_enter(lks_jinja_state *state) {
    lks_jinja_spend(state, 1);
    if (++state->depth > LKS_JINJA_MAX_DEPTH) {
        lks_jinja_fail(state, "calls, expressions or data nest deeper than the limit of %d",
                       LKS_JINJA_MAX_DEPTH);
    }
}

void lks_jinja_leave(lks_jinja_state *state) {
    state->depth--;
}

void lks_jinja_check_text(lks_jinja_state *state, size_t bytes) {
    if (bytes > state->limits.text_bytes) {
        lks_jinja_fail(state, "the text is longer than the limit of %s",
                       lks_bytes(state->limits.text_bytes).text);
    }
}

void lks_jinja_write(lks_jinja_state *state, const char *bytes, size_t length) {
    lks_jinja_check_text(state, state->text.length + length);
    lks_jinja_spend_bytes(state, length);
    lks_buffer_append(&state->text, bytes, length);
}

void lks_jinja_write_string(lks_jinja_state *state, const char *string) {
    lks_jinja_write(state, string, strlen(string));
}

void lks_jinja_write_code_point(lks_jinja_state *state, int32_t code_point) {
    utf8proc_uint8_t bytes[4];
    lks_jinja_write(state, (const char *)bytes, utf8proc_encode_char(code_point, bytes));
}
