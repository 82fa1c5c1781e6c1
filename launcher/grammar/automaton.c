#include "launcher/grammar/automaton.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/numbers.h"

void lks_automaton_free(lks_automaton *automaton) {
    free(automaton->states.items);
    free(automaton->moves.items);
    *automaton = (lks_automaton){0};
}

/* The state's first move that ends at `code` or later, or NULL. */
static const lks_move *move_from(const lks_automaton *automaton, int state, int32_t code) {
    int low = automaton->states.items[state].first_move;
    int end = automaton->states.items[state].end_move;
    for (int high = end; low < high;) {
        int middle = (low + high) / 2;
        if (automaton->moves.items[middle].last < code) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low < end ? &automaton->moves.items[low] : NULL;
}

int lks_automaton_follow(const lks_automaton *automaton, int state, int32_t first, int32_t last) {
    const lks_move *move = move_from(automaton, state, first);
    return move && move->first <= first && last <= move->last ? move->target : LKS_NOWHERE;
}

static size_t decode(const char *text, size_t length, int32_t *code) {
    return utf8proc_iterate((const uint8_t *)text, (utf8proc_ssize_t)length, code);
}

bool lks_automaton_accepts(const lks_automaton *automaton, const char *text, size_t length) {
    int state = 0;
    for (size_t at = 0; at < length && state != LKS_NOWHERE;) {
        int32_t code = 0;
        at += decode(text + at, length - at, &code);
        state = lks_automaton_follow(automaton, state, code, code);
    }
    return state != LKS_NOWHERE && automaton->states.items[state].accepts;
}

lks_automaton lks_automaton_of_anything(void) {
    lks_automaton automaton = {0};
    LKS_PUSH(&automaton.states, (lks_automaton_state){.end_move = 1, .accepts = true});
    LKS_PUSH(&automaton.moves, (lks_move){.last = LKS_LAST_CODE_POINT});
    return automaton;
}

lks_automaton lks_automaton_copy(lks_effort *effort, const lks_automaton *automaton) {
    lks_automaton copy = {0};
    lks_spend(effort, (int64_t)automaton->moves.count);
    LKS_APPEND(&copy.states, automaton->states.items, automaton->states.count);
    LKS_APPEND(&copy.moves, automaton->moves.items, automaton->moves.count);
    return copy;
}

/* ---- Exploring ---- */

lks_explorer lks_explore(lks_effort *effort, const void *start, size_t bytes) {
    lks_explorer explorer = {.effort = effort};
    lks_intern(&explorer.keys, start, bytes);
    return explorer;
}

const void *lks_explorer_next(lks_explorer *explorer) {
    lks_automaton *automaton = &explorer->automaton;
    if (automaton->states.count == explorer->keys.keys.count || !lks_spend(explorer->effort, 4)) {
        return NULL;
    }
    size_t bytes = 0;
    const void *key = lks_interner_key(&explorer->keys, (int32_t)automaton->states.count, &bytes);
    lks_buffer_truncate(&explorer->key, 0);
    lks_buffer_append(&explorer->key, key, bytes);
    int moves = (int)automaton->moves.count;
    LKS_PUSH(&automaton->states, (lks_automaton_state){.first_move = moves, .end_move = moves});
    return explorer->key.data;
}

static lks_automaton_state *visited(lks_explorer *explorer) {
    return &explorer->automaton.states.items[explorer->automaton.states.count - 1];
}

void lks_explorer_accept(lks_explorer *explorer, bool accepts) {
    visited(explorer)->accepts = accepts;
}

void lks_explorer_move(lks_explorer *explorer, int32_t first, int32_t last, const void *target,
                       size_t bytes) {
    lks_spend(explorer->effort, 1);
    lks_move move = {first, last, lks_intern(&explorer->keys, target, bytes)};
    lks_automaton_state *state = visited(explorer);
    if (state->end_move > state->first_move) {
        lks_move *before = &explorer->automaton.moves.items[state->end_move - 1];
        if (before->target == move.target && before->last + 1 == first) {
            before->last = last;
            return;
        }
    }
    LKS_PUSH(&explorer->automaton.moves, move);
    state->end_move++;
}

lks_automaton lks_explorer_finish(lks_explorer *explorer) {
    if (explorer->effort->code) {
        lks_automaton_free(&explorer->automaton);
        LKS_PUSH(&explorer->automaton.states, (lks_automaton_state){0});
    }
    lks_interner_free(&explorer->keys);
    lks_buffer_free(&explorer->key);
    return explorer->automaton;
}

/* ---- Words ---- */

void lks_words_add(lks_words *words, const char *text, size_t length) {
    lks_buffer word = {0};
    lks_buffer_append(&word, text, length);
    LKS_PUSH(words, word);
}

static int compare_words(const void *left, const void *right) {
    const lks_buffer *a = left;
    const lks_buffer *b = right;
    int order = memcmp(a->data, b->data, a->length < b->length ? a->length : b->length);
    return order ? order : (a->length > b->length) - (a->length < b->length);
}

/* Sorted words that share their first `depth` bytes. */
typedef struct {
    size_t first, end, depth;
} word_run;

static void branch(lks_explorer *explorer, const lks_buffer *words, word_run run) {
    lks_spend(explorer->effort, (int64_t)(run.end - run.first));
    for (; run.first < run.end && words[run.first].length == run.depth; run.first++) {
        lks_explorer_accept(explorer, true);
    }
    while (run.first < run.end) {
        const char *rest = words[run.first].data + run.depth;
        int32_t code = 0;
        size_t bytes = decode(rest, words[run.first].length - run.depth, &code);
        word_run child = {run.first, run.first + 1, run.depth + bytes};
        while (child.end < run.end && words[child.end].length >= child.depth &&
               memcmp(words[child.end].data + run.depth, rest, bytes) == 0) {
            child.end++;
        }
        lks_explorer_move(explorer, code, code, &child, sizeof child);
        run.first = child.end;
    }
}

lks_automaton lks_automaton_of_words(lks_effort *effort, lks_words *words) {
    if (words->count > 0) {
        qsort(words->items, words->count, sizeof *words->items, compare_words);
    }
    lks_explorer explorer = lks_explore(effort, &(word_run){.end = words->count}, sizeof(word_run));
    for (const word_run *run; (run = lks_explorer_next(&explorer)) && words->count > 0;) {
        branch(&explorer, words->items, *run);
    }
    for (size_t i = 0; i < words->count; i++) {
        lks_buffer_free(&words->items[i]);
    }
    free(words->items);
    *words = (lks_words){0};
    return lks_explorer_finish(&explorer);
}

/* ---- Products ---- */

typedef struct {
    int a, b;
} pair;

/* Splits a move of the first automaton where those of the second's `state` start and end. */
static void split_move(lks_explorer *explorer, lks_move move, const lks_automaton *b, int state,
                       bool subtracting) {
    for (int32_t code = move.first; code <= move.last;) {
        const lks_move *other = state == LKS_NOWHERE ? NULL : move_from(b, state, code);
        bool inside = other && other->first <= code;
        int32_t last = move.last;
        if (other) {
            last = (int32_t)lks_min(last, inside ? other->last : other->first - 1);
        }
        if (inside || subtracting) {
            pair target = {move.target, inside ? other->target : LKS_NOWHERE};
            lks_explorer_move(explorer, code, last, &target, sizeof target);
        }
        code = last + 1;
    }
}

static lks_automaton combine(lks_effort *effort, lks_automaton a, lks_automaton b,
                             bool subtracting) {
    lks_explorer explorer = lks_explore(effort, &(pair){0, 0}, sizeof(pair));
    for (const pair *at; (at = lks_explorer_next(&explorer));) {
        lks_automaton_state state = a.states.items[at->a];
        bool in_b = at->b != LKS_NOWHERE && b.states.items[at->b].accepts;
        lks_explorer_accept(&explorer, state.accepts && in_b != subtracting);
        lks_spend(effort, state.end_move - state.first_move);
        for (int i = state.first_move; i < state.end_move; i++) {
            split_move(&explorer, a.moves.items[i], &b, at->b, subtracting);
        }
    }
    lks_automaton_free(&a);
    lks_automaton_free(&b);
    return lks_explorer_finish(&explorer);
}

lks_automaton lks_automaton_intersect(lks_effort *effort, lks_automaton a, lks_automaton b) {
    return combine(effort, a, b, false);
}

lks_automaton lks_automaton_subtract(lks_effort *effort, lks_automaton a, lks_automaton b) {
    return combine(effort, a, b, true);
}

lks_automaton lks_automaton_limit(lks_effort *effort, lks_automaton a, int least, int most) {
    lks_explorer explorer = lks_explore(effort, &(pair){0, 0}, sizeof(pair));
    for (const pair *at; (at = lks_explorer_next(&explorer));) {
        lks_automaton_state state = a.states.items[at->a];
        int length = at->b;
        lks_explorer_accept(&explorer, state.accepts && length >= least);
        for (int i = state.first_move; i < state.end_move && length < most; i++) {
            lks_move move = a.moves.items[i];
            pair target = {move.target, length + (most != LKS_UNBOUNDED || length < least)};
            lks_explorer_move(&explorer, move.first, move.last, &target, sizeof target);
        }
    }
    lks_automaton_free(&a);
    return lks_explorer_finish(&explorer);
}
