#include "launcher/batch/records.h"

#include <string.h>

#include "base/byte_order_mark.h"
#include "base/memory.h"

enum {
    END = -1,
    /* An object that spans lines is followed this deep, which bounds how often a byte is scanned
     * again after a broken record. A deeper one is still found, by its indentation. */
    TRACKED_DEPTH = 32,
};

typedef struct {
    int64_t at; /* in the whole text */
    int64_t line, indent;
    bool leading; /* only white space lies between the line's start and `at` */
} cursor;

struct lks_records {
    lks_decoder *decoder;
    lks_buffer window; /* the text from `window_at` on */
    int64_t window_at;
    cursor here;
    int64_t start;      /* of the record being scanned, or -1 */
    int64_t array_line; /* where the open array began, or 0 */
    bool seen_bare;     /* a record outside any array */
    bool ended, failed;
    lks_error error;
};

lks_records *lks_records_create(lks_decoder *decoder) {
    lks_records *records = LKS_NEW(lks_records, 1);
    records->decoder = decoder;
    records->here = (cursor){.line = 1, .leading = true};
    return records;
}

void lks_records_destroy(lks_records *records) {
    if (records) {
        lks_buffer_free(&records->window);
        free(records);
    }
}

static bool too_large(const lks_records *records) {
    return records->here.at - records->start > LKS_MAX_RECORD_BYTES;
}

/* Reads on, and forgets the text that nothing can return to. */
static void extend_window(lks_records *records) {
    lks_buffer *window = &records->window;
    int64_t needed = records->start < 0 || too_large(records) ? records->here.at : records->start;
    size_t spent = (size_t)(needed - records->window_at);
    if (spent > window->length / 2) {
        memmove(window->data, window->data + spent, window->length - spent);
        lks_buffer_truncate(window, window->length - spent);
        records->window_at = needed;
    }
    size_t length = window->length;
    records->failed = !lks_decoder_read(records->decoder, window, &records->error);
    records->ended = records->failed || window->length == length;
}

static inline int peek_ahead(lks_records *records, int64_t ahead) {
    while ((size_t)(records->here.at + ahead - records->window_at) >= records->window.length) {
        if (records->ended) {
            return END;
        }
        extend_window(records);
    }
    return (unsigned char)records->window.data[records->here.at + ahead - records->window_at];
}

static inline int peek(lks_records *records) {
    return peek_ahead(records, 0);
}

/* Besides JSON's own: form feed, the end-of-file mark of DOS, and RFC 7464's separator. */
static inline bool is_blank(int c) {
    return c == ' ' || c == '\t' || c == '\f' || c == 0x1A || c == 0x1E;
}

/* Passes `c`, which was just peeked. */
static inline void advance(lks_records *records, int c) {
    cursor *here = &records->here;
    if (c == '\n') {
        *here = (cursor){.at = here->at + 1, .line = here->line + 1, .leading = true};
        return;
    }
    here->at++;
    here->leading = here->leading && is_blank(c);
    here->indent += here->leading;
}

static bool at_byte_order_mark(lks_records *records) {
    for (size_t i = 0; LKS_BYTE_ORDER_MARK[i]; i++) {
        if (peek_ahead(records, i) != (unsigned char)LKS_BYTE_ORDER_MARK[i]) {
            return false;
        }
    }
    return true;
}

/* Skips white space, and the byte-order marks that joined files have anywhere. Returns what is
 * next. */
static int skip_blanks(lks_records *records, bool across_lines) {
    for (;;) {
        int c = peek(records);
        if (at_byte_order_mark(records)) {
            records->here.at += strlen(LKS_BYTE_ORDER_MARK);
        } else if (is_blank(c) || (across_lines && c == '\n')) {
            advance(records, c);
        } else {
            return c;
        }
    }
}

static void skip_to_line_end(lks_records *records) {
    for (int c = peek(records); c != END && c != '\n'; c = peek(records)) {
        advance(records, c);
    }
}

/* Brackets, as they are followed through a value. */
typedef struct {
    int64_t depth;
    char open[TRACKED_DEPTH];
    int last; /* the latest character outside strings that was not white space */
    bool in_string, escaped;
} nesting;

/* False if `c` shows that the brackets will not close properly. */
static inline bool follow(nesting *state, int c, bool leading) {
    if (state->in_string) {
        state->in_string = state->escaped || c != '"';
        state->escaped = !state->escaped && c == '\\';
        return c != '\n';
    }
    bool tracked = state->depth > 0 && state->depth <= TRACKED_DEPTH;
    int inside = tracked ? state->open[state->depth - 1] : 0;
    if (c == '{' || c == '[') {
        bool expected = state->depth == 0 || state->last == ':' || state->last == '[' ||
                        (state->last == ',' && inside == '[');
        if (leading && !expected) {
            return false;
        }
        if (state->depth < TRACKED_DEPTH) {
            state->open[state->depth] = (char)c;
        }
        state->depth++;
    } else if (c == '}' || c == ']') {
        if (state->depth == 0 || (tracked && inside != (c == '}' ? '{' : '['))) {
            return false;
        }
        state->depth--;
    }
    state->in_string = c == '"';
    state->last = is_blank(c) || c == '\n' ? state->last : c;
    return true;
}

/* Passes one value. If it is broken, stops somewhere on its first line, at the end at the most. */
static bool scan_value(lks_records *records) {
    int64_t first_line = records->here.line;
    cursor first_line_end = records->here;
    nesting state = {0};
    for (;;) {
        bool spans = records->here.line > first_line;
        if (spans && (too_large(records) || state.depth > TRACKED_DEPTH)) {
            break;
        }
        int c = peek(records);
        bool scalar = state.depth == 0 && !state.in_string && state.last;
        if (scalar && (c == ',' || c == ']' || c == '\n' || c == END)) {
            return true;
        }
        if (!spans) {
            first_line_end = records->here;
        }
        if (c == END || !follow(&state, c, records->here.leading)) {
            break;
        }
        advance(records, c);
        if (state.depth == 0 && !state.in_string && (c == '}' || c == ']')) {
            return true;
        }
    }
    records->here = first_line_end;
    return false;
}

/* Passes the rest of a broken object that starts on a line with this indent, and returns its end.
 */
static int64_t skip_broken_object(lks_records *records, int64_t indent) {
    skip_to_line_end(records);
    int64_t end = records->here.at;
    int c = skip_blanks(records, true);
    if (c == '{' || records->here.indent <= indent) {
        return end;
    }
    for (; c != END && records->here.indent > indent; c = skip_blanks(records, true)) {
        skip_to_line_end(records);
        end = records->here.at;
    }
    if (c == '}' || (c == ']' && peek_ahead(records, 1) == '}')) {
        while (c == '}' || (c == ']' && peek_ahead(records, 1) == '}')) {
            advance(records, c);
            c = peek(records);
        }
        end = records->here.at;
    }
    return end;
}

/* Passes what may follow a record on its line. False if something else does. */
static bool skip_separator(lks_records *records) {
    int c = skip_blanks(records, false);
    if (c == ',') {
        advance(records, c);
        c = skip_blanks(records, false);
    }
    return records->array_line || c == '\n' || c == '{' || c == END;
}

/* Whether the '[' at the cursor opens an array of requests, and is not just a bad line. */
static bool opens_array(lks_records *records) {
    if (records->array_line || records->seen_bare) {
        return false;
    }
    int64_t ahead = 1;
    while (ahead < LKS_MAX_RECORD_BYTES && is_blank(peek_ahead(records, ahead))) {
        ahead++;
    }
    int c = peek_ahead(records, ahead);
    return c == '{' || c == '\n' ||
           (c == ']' &&
            (peek_ahead(records, ahead + 1) == END || peek_ahead(records, ahead + 2) == END));
}

/* Passes white space and an array's own punctuation, and returns a record's first character. */
static int skip_to_record(lks_records *records) {
    for (;;) {
        int c = skip_blanks(records, true);
        if (c == '[' && opens_array(records)) {
            records->array_line = records->here.line;
        } else if (c == ']' && records->array_line) {
            records->array_line = 0;
        } else if (c != ',' || !records->array_line) {
            return c;
        }
        advance(records, c);
    }
}

static lks_record scan_record(lks_records *records, int first) {
    cursor start = records->here;
    records->start = start.at;
    records->seen_bare = records->seen_bare || !records->array_line;
    bool whole = (first == '{' || records->array_line) && scan_value(records);
    int64_t end = records->here.at;
    if (first == '{' && !whole) {
        end = skip_broken_object(records, start.indent);
        if (!records->here.leading) {
            skip_separator(records);
        }
    } else if (!whole || !skip_separator(records)) {
        skip_to_line_end(records);
        end = records->here.at;
    }
    if (end - start.at > LKS_MAX_RECORD_BYTES || start.at < records->window_at) {
        return (lks_record){.kind = LKS_RECORD_TOO_LARGE, .line = start.line};
    }
    return (lks_record){
        .kind = whole ? LKS_RECORD_WHOLE : LKS_RECORD_BROKEN,
        .text = records->window.data + (start.at - records->window_at),
        .length = (size_t)(end - start.at),
        .line = start.line,
    };
}

lks_read_status lks_records_next(lks_records *records, lks_record *record, lks_error *error) {
    records->start = -1;
    int first = skip_to_record(records);
    bool found = first != END || records->array_line;
    if (first != END) {
        *record = scan_record(records, first);
    } else if (found) {
        *record = (lks_record){.kind = LKS_RECORD_OPEN_ARRAY, .line = records->array_line};
        records->array_line = 0;
    }
    if (records->failed) {
        *error = records->error;
        return LKS_READ_FAILED;
    }
    return found ? LKS_READ_ONE : LKS_READ_ENDED;
}
