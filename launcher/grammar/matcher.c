#include "launcher/grammar/matcher.h"

#include <string.h>
#include <sys/queue.h>

#include "base/memory.h"
#include "launcher/grammar/parses.h"
#include "launcher/text/detokenizer.h"

enum {
    DEAD = 0, /* the state with no parses */
    UNKNOWN = -1,
    UNEVEN = -2, /* plain characters do not all lead to one state */
    BYTES = 256,
    MOST_WORK = 20 << 20, /* for one mask: about a tenth of a second */
};

/* Inside a character, `missing` bytes of its `length` are to come, and `bits` are those so far. If
 * the rest cannot matter the parses have read it already, and `length` is 0. */
typedef struct {
    int32_t missing, length, bits;
} partial;

typedef struct {
    uint32_t serial;
    partial part;
    lks_parse parses[];
} state_key;

typedef struct {
    int32_t next[BYTES];
    int32_t after_plain, mask;
} state_facts;

struct lks_cursor {
    LIST_ENTRY(lks_cursor) neighbours;
    const lks_language *language;
    int32_t state;
    size_t tokens; /* that it has read */
};

struct lks_matcher {
    const lks_lexicon *lexicon;
    size_t memory;
    lks_parser parser;
    lks_interner states, masks;
    LKS_ARRAY(state_facts) facts; /* by state */
    LIST_HEAD(, lks_cursor) cursors;
    const lks_language *language; /* of the cursor that is being served */
    lks_buffer key;
    uint32_t *mask;
    int32_t *path; /* the state at each depth of a trie */
};

/* ---- States ---- */

static const state_key *key_of(const lks_interner *states, int32_t state, size_t *count) {
    size_t bytes = 0;
    const state_key *key = lks_interner_key(states, state, &bytes);
    *count = (bytes - sizeof *key) / sizeof(lks_parse);
    return key;
}

static state_key *write_key(lks_matcher *matcher, const state_key *head, const lks_parse *parses,
                            size_t count) {
    lks_buffer_truncate(&matcher->key, 0);
    lks_buffer_append(&matcher->key, head, sizeof *head);
    if (count > 0) {
        lks_buffer_append(&matcher->key, parses, count * sizeof *parses);
    }
    return (state_key *)matcher->key.data;
}

static int32_t intern_key(lks_matcher *matcher) {
    size_t state = lks_intern(&matcher->states, matcher->key.data, matcher->key.length);
    if (state == matcher->facts.count) {
        LKS_RESERVE(&matcher->facts, ++matcher->facts.count);
        memset(&matcher->facts.items[state], UNKNOWN, sizeof(state_facts));
        matcher->parser.work += BYTES;
    }
    return (int32_t)state;
}

static int32_t state_of(lks_matcher *matcher, partial part, const lks_parse *parses, size_t count) {
    write_key(matcher, &(state_key){.serial = matcher->language->serial, .part = part}, parses,
              count);
    return intern_key(matcher);
}

static int32_t state_of_result(lks_matcher *matcher, int missing) {
    const lks_parses *result = &matcher->parser.result;
    return result->count == 0
               ? DEAD
               : state_of(matcher, (partial){.missing = missing}, result->items, result->count);
}

/* Leaves the parses in the parser's result. */
static lks_symbols read_symbol(lks_matcher *matcher, int32_t state, int32_t symbol) {
    size_t count = 0;
    const state_key *key = key_of(&matcher->states, state, &count);
    return lks_parser_read(&matcher->parser, &matcher->language->grammar, key->parses, count,
                           symbol);
}

static bool is_between_characters(const lks_matcher *matcher, int32_t state) {
    return key_of(&matcher->states, state, &(size_t){0})->part.missing == 0;
}

static bool is_whole(const lks_matcher *matcher, int32_t state) {
    size_t count = 0;
    const state_key *key = key_of(&matcher->states, state, &count);
    return count > 0 && key->part.missing == 0 && key->parses[0].node == LKS_RULE_END;
}

/* ---- Bytes ---- */

/* The state in which some bits of a character are known. */
static int32_t enter_character(lks_matcher *matcher, int32_t state, partial part) {
    static const int32_t shortest[] = {[2] = 0x80, [3] = 0x800, [4] = 0x10000};
    int32_t low = part.bits << 6 * part.missing;
    int32_t high = low + (1 << 6 * part.missing) - 1;
    int32_t first = (int32_t)lks_max(low, shortest[part.length]);
    int32_t last = (int32_t)lks_min(high, low >> 12 == 0xD ? 0xD7FF : LKS_LAST_CODE_POINT);
    for (int32_t code = first; code <= last;) {
        lks_symbols alike = read_symbol(matcher, state, code);
        if (code == low && last == high && alike.last >= high) {
            return state_of_result(matcher, part.missing);
        }
        if (matcher->parser.result.count > 0) {
            size_t count = 0;
            const state_key *key = key_of(&matcher->states, state, &count);
            return state_of(matcher, part, key->parses, count);
        }
        code = (int32_t)lks_min(alike.last, last) + 1;
    }
    return DEAD;
}

static void learn(lks_matcher *matcher, int32_t state, int first, int last, int32_t next) {
    for (int byte = first; byte <= last; byte++) {
        matcher->facts.items[state].next[byte] = next;
    }
}

static void learn_first_byte(lks_matcher *matcher, int32_t state, int byte) {
    if (byte < 0x80) {
        lks_symbols alike = read_symbol(matcher, state, byte);
        learn(matcher, state, alike.first, (int)lks_min(alike.last, 0x7F),
              state_of_result(matcher, 0));
    } else if (byte < 0xC0 || byte >= 0xF8) {
        learn(matcher, state, 0x80, 0xBF, DEAD);
        learn(matcher, state, 0xF8, 0xFF, DEAD);
    } else {
        int length = byte < 0xE0 ? 2 : byte < 0xF0 ? 3 : 4;
        partial part = {.missing = length - 1, .length = length, .bits = byte & 0x7F >> length};
        learn(matcher, state, byte, byte, enter_character(matcher, state, part));
    }
}

static void learn_byte(lks_matcher *matcher, int32_t state, int byte) {
    size_t count = 0;
    const state_key *key = key_of(&matcher->states, state, &count);
    partial part = {.missing = key->part.missing - 1, .length = key->part.length};
    if (state == DEAD) {
        learn(matcher, state, 0, BYTES - 1, DEAD);
    } else if (key->part.missing == 0) {
        learn_first_byte(matcher, state, byte);
    } else if (byte >> 6 != 2) {
        learn(matcher, state, 0, 0x7F, DEAD);
        learn(matcher, state, 0xC0, 0xFF, DEAD);
    } else if (key->part.length == 0) {
        learn(matcher, state, 0x80, 0xBF, state_of(matcher, part, key->parses, count));
    } else {
        part.bits = key->part.bits << 6 | (byte & 0x3F);
        learn(matcher, state, byte, byte, enter_character(matcher, state, part));
    }
}

static inline int32_t after_byte(lks_matcher *matcher, int32_t state, uint8_t byte) {
    if (matcher->facts.items[state].next[byte] == UNKNOWN) {
        learn_byte(matcher, state, byte);
    }
    return matcher->facts.items[state].next[byte];
}

static int32_t after_mark(lks_matcher *matcher, int32_t state, size_t mark) {
    if (!is_between_characters(matcher, state)) {
        return DEAD;
    }
    read_symbol(matcher, state, LKS_FIRST_MARK + (int32_t)mark);
    return state_of_result(matcher, 0);
}

static int32_t after_token(lks_matcher *matcher, int32_t state, int32_t token) {
    const lks_lexicon *lexicon = matcher->lexicon;
    for (size_t i = 0; i < lexicon->ends.count; i++) {
        if (lexicon->ends.items[i] == token) {
            lks_parse ended = {.node = LKS_RULE_END, .frame = LKS_NO_FRAME};
            return state_of(matcher, (partial){0}, &ended, 1);
        }
    }
    for (size_t mark = 0; mark < lexicon->marks.count; mark++) {
        if (lexicon->marks.items[mark] == token) {
            return after_mark(matcher, state, mark);
        }
    }
    size_t length = 0;
    const char *bytes = lks_token_bytes(lexicon->tokenizer, token, &length);
    for (size_t i = 0; i < length; i++) {
        state = after_byte(matcher, state, (uint8_t)bytes[i]);
    }
    return state;
}

/* ---- Masks ---- */

static int32_t find_after_plain(lks_matcher *matcher, int32_t state) {
    int32_t common = UNKNOWN;
    for (int32_t code = ' '; code <= LKS_LAST_CODE_POINT; code++) {
        if (!lks_is_plain(code)) {
            continue;
        }
        code = (int32_t)lks_min(read_symbol(matcher, state, code).last, LKS_LAST_CODE_POINT);
        int32_t next = state_of_result(matcher, 0);
        if (common != UNKNOWN && next != common) {
            return UNEVEN;
        }
        common = next;
    }
    return common;
}

/* How many plain characters may follow, if it does not matter which; otherwise UNEVEN. */
static int plain_room(lks_matcher *matcher, int32_t state) {
    if (!is_between_characters(matcher, state)) {
        return 0;
    }
    for (int room = 0; room < LKS_LONGEST_PLAIN; room++) {
        if (matcher->facts.items[state].after_plain == UNKNOWN) {
            int32_t next = find_after_plain(matcher, state);
            matcher->facts.items[state].after_plain = next;
        }
        state = matcher->facts.items[state].after_plain;
        if (state == UNEVEN || state == DEAD) {
            return state == DEAD ? room : UNEVEN;
        }
    }
    return LKS_LONGEST_PLAIN;
}

/* Returns false if that is too much work. */
static bool allow_from_trie(lks_matcher *matcher, const lks_trie *trie, int32_t start) {
    int64_t limit = matcher->parser.work + MOST_WORK;
    int32_t *path = matcher->path;
    path[0] = start;
    for (size_t i = 0; i < trie->count && matcher->parser.work < limit;) {
        const lks_trie_node *node = &trie->items[i];
        int32_t state = after_byte(matcher, path[node->depth], node->byte);
        path[node->depth + 1] = state;
        if (state != DEAD && node->token != LKS_NO_TOKEN) {
            lks_mask_allow(matcher->mask, node->token);
        }
        i = state == DEAD ? (size_t)node->end : i + 1;
    }
    return matcher->parser.work < limit;
}

static int32_t find_mask(lks_matcher *matcher, int32_t state) {
    const lks_lexicon *lexicon = matcher->lexicon;
    size_t bytes = lexicon->words * sizeof *matcher->mask;
    int room = plain_room(matcher, state);
    memcpy(matcher->mask, lexicon->plain + lks_max(room, 0) * lexicon->words, bytes);
    for (size_t mark = 0; mark < lexicon->marks.count; mark++) {
        if (lexicon->marks.items[mark] != LKS_NO_TOKEN &&
            after_mark(matcher, state, mark) != DEAD) {
            lks_mask_allow(matcher->mask, lexicon->marks.items[mark]);
        }
    }
    for (size_t i = 0; i < lexicon->ends.count && is_whole(matcher, state); i++) {
        lks_mask_allow(matcher->mask, lexicon->ends.items[i]);
    }
    if (!allow_from_trie(matcher, room == UNEVEN ? &lexicon->all : &lexicon->unusual, state)) {
        memset(matcher->mask, 0, bytes);
    }
    return lks_intern(&matcher->masks, matcher->mask, bytes);
}

/* ---- Memory ---- */

static size_t remembered_bytes(const lks_matcher *matcher) {
    return matcher->facts.count * sizeof(state_facts) + lks_interner_bytes(&matcher->states) +
           lks_interner_bytes(&matcher->masks) + lks_interner_bytes(&matcher->parser.frames);
}

static void add_dead_state(lks_matcher *matcher) {
    write_key(matcher, &(state_key){0}, NULL, 0);
    intern_key(matcher);
}

static void forget(lks_matcher *matcher) {
    lks_interner old = matcher->states;
    int32_t *kept = LKS_NEW(int32_t, matcher->parser.frames.keys.count);
    size_t count = 0;
    lks_cursor *cursor;
    LIST_FOREACH(cursor, &matcher->cursors, neighbours) {
        const state_key *key = key_of(&old, cursor->state, &count);
        lks_parses_mark(key->parses, count, kept);
    }
    lks_parser_sweep(&matcher->parser, kept);
    lks_interner_free(&matcher->masks);
    matcher->states = (lks_interner){0};
    matcher->facts.count = 0;
    add_dead_state(matcher);
    LIST_FOREACH(cursor, &matcher->cursors, neighbours) {
        const state_key *key = key_of(&old, cursor->state, &count);
        lks_parses_renumber(write_key(matcher, key, key->parses, count)->parses, count, kept);
        cursor->state = intern_key(matcher);
    }
    lks_interner_free(&old);
    free(kept);
}

lks_matcher *lks_matcher_create(const lks_lexicon *lexicon, size_t memory) {
    lks_matcher *matcher = LKS_NEW(lks_matcher, 1);
    matcher->lexicon = lexicon;
    matcher->memory = memory;
    matcher->mask = LKS_NEW(uint32_t, lexicon->words);
    matcher->path = LKS_NEW(int32_t, lexicon->longest + 1);
    add_dead_state(matcher);
    return matcher;
}

void lks_matcher_destroy(lks_matcher *matcher) {
    if (!matcher) {
        return;
    }
    lks_parser_free(&matcher->parser);
    lks_interner_free(&matcher->states);
    lks_interner_free(&matcher->masks);
    lks_buffer_free(&matcher->key);
    free(matcher->facts.items);
    free(matcher->mask);
    free(matcher->path);
    free(matcher);
}

/* ---- Cursors ---- */

static lks_cursor *open_cursor(const void *self) {
    const lks_language *language = self;
    lks_matcher *matcher = language->matcher;
    matcher->language = language;
    lks_parser_start(&matcher->parser, &language->grammar);
    lks_cursor *cursor = LKS_NEW(lks_cursor, 1);
    *cursor = (lks_cursor){.language = language, .state = state_of_result(matcher, 0)};
    LIST_INSERT_HEAD(&matcher->cursors, cursor, neighbours);
    return cursor;
}

static lks_mask next_mask(lks_cursor *cursor, const lks_tokens *output) {
    lks_matcher *matcher = cursor->language->matcher;
    matcher->language = cursor->language;
    if (remembered_bytes(matcher) > matcher->memory) {
        forget(matcher);
    }
    for (; cursor->tokens < output->count; cursor->tokens++) {
        cursor->state = after_token(matcher, cursor->state, output->items[cursor->tokens]);
    }
    int32_t mask = matcher->facts.items[cursor->state].mask;
    if (mask == UNKNOWN) {
        mask = find_mask(matcher, cursor->state);
        matcher->facts.items[cursor->state].mask = mask;
    }
    return (lks_mask){.bits = lks_interner_key(&matcher->masks, mask, NULL),
                      .words = matcher->lexicon->words,
                      .name = matcher->masks.keys.items[mask].hash};
}

static void close_cursor(lks_cursor *cursor) {
    LIST_REMOVE(cursor, neighbours);
    free(cursor);
}

lks_constraint lks_language_constraint(const lks_language *language) {
    return (lks_constraint){
        .self = language, .open = open_cursor, .next = next_mask, .close = close_cursor};
}
