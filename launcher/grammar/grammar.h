/* A grammar is a graph whose paths spell the texts that it allows. An edge reads a symbol, calls a
 * rule, or tests the one counter that each call has. A rule is any node; it returns at
 * LKS_RULE_END. No rule that is called may be empty, or reach a call of itself without a symbol.
 *
 * Grammars are built from the end: each lks_then_ call returns a node from which its part leads on
 * to `next`. */
#pragma once

#include "launcher/grammar/automaton.h"

enum {
    LKS_RULE_END = 0,
    /* Symbols are code points, and from here on the tokens of a chat format's markup. */
    LKS_FIRST_MARK = LKS_LAST_CODE_POINT + 1,
};

typedef enum {
    LKS_EDGE_EMPTY,
    LKS_EDGE_SYMBOLS, /* any of `low` to `high` */
    LKS_EDGE_CALL,    /* the rule `low` */
    LKS_EDGE_COUNT,   /* adds 1 to a count that is under `high`; with no such bound, up to `low` */
    LKS_EDGE_CHECK,   /* passes a count of at least `low` */
} lks_edge_kind;

typedef struct {
    lks_edge_kind kind;
    int32_t low, high;
    int32_t from, to;
} lks_edge;

typedef struct {
    lks_effort *effort; /* while it is built */
    int nodes;
    LKS_ARRAY(lks_edge) edges;
    /* Once it is finished. Node n has the edges from first_edges[n] to before first_edges[n + 1].
     */
    int32_t *first_edges;
    int start;
} lks_grammar;

lks_grammar lks_grammar_begin(lks_effort *effort);

/* Drops every edge that cannot lead to the end, so that any text which has been allowed so far can
 * be completed. It is a failure if no text is left. */
void lks_grammar_finish(lks_grammar *grammar, int start);

void lks_grammar_free(lks_grammar *grammar);
size_t lks_grammar_bytes(const lks_grammar *grammar);

/* A node that leads nowhere yet. */
int lks_grammar_node(lks_grammar *grammar);
void lks_grammar_link(lks_grammar *grammar, int from, int to);
void lks_grammar_link_symbols(lks_grammar *grammar, int from, int32_t low, int32_t high, int to);

int lks_either(lks_grammar *grammar, int one, int other);
int lks_then_symbol(lks_grammar *grammar, int32_t symbol, int next);
int lks_then_text(lks_grammar *grammar, const char *ascii, int next);
int lks_then_call(lks_grammar *grammar, int rule, int next);

/* One more of something that may come from `least` to `most` times, and the end of such a run. */
int lks_then_count(lks_grammar *grammar, int least, int most, int next);
int lks_then_check(lks_grammar *grammar, int least, int next);

/* Frees the automaton. */
int lks_then_automaton(lks_grammar *grammar, lks_automaton automaton, int next);
