/* Deterministic automata over code points: the values that a string may have, or the spellings of a
 * number. They may have states that lead to no acceptance. */
#pragma once

#include "base/buffer.h"
#include "launcher/grammar/effort.h"
#include "launcher/grammar/interner.h"

enum {
    LKS_LAST_CODE_POINT = 0x10FFFF,
    LKS_UNBOUNDED = INT32_MAX,
    LKS_NOWHERE = -1,
};

typedef struct {
    int32_t first, last, target;
} lks_move;

typedef struct {
    int first_move, end_move; /* they rise, and do not overlap */
    bool accepts;
} lks_automaton_state;

/* It starts in state 0, which it always has. */
typedef struct {
    LKS_ARRAY(lks_automaton_state) states;
    LKS_ARRAY(lks_move) moves;
} lks_automaton;

void lks_automaton_free(lks_automaton *automaton);

/* Where all of `first` to `last` lead, or LKS_NOWHERE unless one move has them all. */
int lks_automaton_follow(const lks_automaton *automaton, int state, int32_t first, int32_t last);

/* `text` is valid UTF-8. */
bool lks_automaton_accepts(const lks_automaton *automaton, const char *text, size_t length);

lks_automaton lks_automaton_of_anything(void);

typedef LKS_ARRAY(lks_buffer) lks_words;

/* Appends a copy of valid UTF-8. */
void lks_words_add(lks_words *words, const char *text, size_t length);

/* Frees the words. */
lks_automaton lks_automaton_of_words(lks_effort *effort, lks_words *words);

/* These three free what they are given. Lengths are in code points. */
lks_automaton lks_automaton_intersect(lks_effort *effort, lks_automaton a, lks_automaton b);
lks_automaton lks_automaton_subtract(lks_effort *effort, lks_automaton a, lks_automaton b);
lks_automaton lks_automaton_limit(lks_effort *effort, lks_automaton a, int least, int most);

lks_automaton lks_automaton_copy(lks_effort *effort, const lks_automaton *automaton);

/* Builds an automaton whose states are named by keys, visiting each that the start can reach. */
typedef struct {
    lks_effort *effort;
    lks_automaton automaton;
    lks_interner keys;
    lks_buffer key; /* of the state being visited */
} lks_explorer;

lks_explorer lks_explore(lks_effort *effort, const void *start, size_t bytes);

/* Goes on to the next state and gives its key, or NULL when there is none or the effort has failed.
 */
const void *lks_explorer_next(lks_explorer *explorer);

/* Both describe the state being visited. Its moves must come in rising order. */
void lks_explorer_accept(lks_explorer *explorer, bool accepts);
void lks_explorer_move(lks_explorer *explorer, int32_t first, int32_t last, const void *target,
                       size_t bytes);

lks_automaton lks_explorer_finish(lks_explorer *explorer);
