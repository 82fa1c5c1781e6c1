/* utf8proc decomposes and composes. Marks are put in order here, because its own ordering takes
 * time quadratic in the length of a run of marks. */
#include "launcher/text/tokens/normal_form.h"

#include <utf8proc.h>

#include "base/array.h"
#include "base/memory.h"

enum {
    LONGEST_DECOMPOSITION = 18, /* of U+FDFA */
    COMBINING_CLASSES = 256,
};

typedef LKS_ARRAY(int32_t) characters;

static int combining_class(int32_t character) {
    return utf8proc_get_property(character)->combining_class;
}

/* A counting sort, since marks of one class must keep their order. */
static void sort_marks(int32_t *marks, size_t count) {
    size_t places[COMBINING_CLASSES + 1] = {0};
    for (size_t i = 0; i < count; i++) {
        places[combining_class(marks[i]) + 1]++;
    }
    for (int class = 1; class < COMBINING_CLASSES; class ++) {
        places[class] += places[class - 1];
    }
    int32_t *unsorted = lks_duplicate(marks, count * sizeof *marks);
    for (size_t i = 0; i < count; i++) {
        marks[places[combining_class(unsorted[i])]++] = unsorted[i];
    }
    free(unsorted);
}

static void order_marks(characters *run) {
    for (size_t first = 0; first < run->count; first++) {
        size_t end = first;
        bool ordered = true;
        for (int previous = 0; end < run->count && combining_class(run->items[end]) > 0; end++) {
            ordered &= previous <= combining_class(run->items[end]);
            previous = combining_class(run->items[end]);
        }
        if (!ordered) {
            sort_marks(run->items + first, end - first);
        }
        first = end;
    }
}

static void decompose(lks_normal_form form, int32_t character, characters *run) {
    utf8proc_option_t options = UTF8PROC_DECOMPOSE | (form.compatibility ? UTF8PROC_COMPAT : 0);
    LKS_RESERVE(run, run->count + LONGEST_DECOMPOSITION);
    run->count += utf8proc_decompose_char(character, run->items + run->count, LONGEST_DECOMPOSITION,
                                          options, NULL);
}

/* Moves a decomposed run to `normalized`. */
static void flush(lks_normal_form form, characters *run, lks_buffer *normalized) {
    if (run->count == 0) {
        return;
    }
    order_marks(run);
    LKS_PUSH(run, 0); /* utf8proc writes UTF-8 in place, and needs room for a terminator */
    utf8proc_option_t options = UTF8PROC_STABLE | (form.composed ? UTF8PROC_COMPOSE : 0);
    lks_buffer_append(normalized, run->items,
                      utf8proc_reencode(run->items, run->count - 1, options));
    run->count = 0;
}

/* The end of the ASCII that starts at `at`, less a last character that may take a mark. */
static size_t skip_plain(lks_span text, size_t at) {
    size_t end = at;
    while (end < text.length && (uint8_t)text.data[end] < 0x80) {
        end++;
    }
    return end > at && end < text.length ? end - 1 : end;
}

void lks_normalize(lks_normal_form form, lks_span text, lks_buffer *normalized) {
    characters run = {0};
    for (size_t at = 0; at < text.length;) {
        size_t start = at;
        at = skip_plain(text, at);
        if (at == start) {
            int32_t character = lks_character_next(text, &at);
            if (!lks_character_is_inert(character)) {
                decompose(form, character, &run);
                continue;
            }
        }
        flush(form, &run, normalized);
        lks_buffer_append(normalized, text.data + start, at - start);
    }
    flush(form, &run, normalized);
    free(run.items);
}
