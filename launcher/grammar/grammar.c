#include "launcher/grammar/grammar.h"

#include <string.h>

#include "base/memory.h"

lks_grammar lks_grammar_begin(lks_effort *effort) {
    return (lks_grammar){.effort = effort, .nodes = LKS_RULE_END + 1};
}

void lks_grammar_free(lks_grammar *grammar) {
    free(grammar->edges.items);
    free(grammar->first_edges);
}

size_t lks_grammar_bytes(const lks_grammar *grammar) {
    return grammar->edges.capacity * sizeof(lks_edge) + grammar->nodes * sizeof(int32_t);
}

int lks_grammar_node(lks_grammar *grammar) {
    return grammar->nodes++;
}

static int add_edge(lks_grammar *grammar, int from, lks_edge edge) {
    edge.from = from;
    if (lks_spend(grammar->effort, 1)) {
        LKS_PUSH(&grammar->edges, edge);
    }
    return from;
}

static int then_edge(lks_grammar *grammar, lks_edge edge) {
    return add_edge(grammar, lks_grammar_node(grammar), edge);
}

void lks_grammar_link(lks_grammar *grammar, int from, int to) {
    add_edge(grammar, from, (lks_edge){.kind = LKS_EDGE_EMPTY, .to = to});
}

void lks_grammar_link_symbols(lks_grammar *grammar, int from, int32_t low, int32_t high, int to) {
    if (low <= high) {
        add_edge(grammar, from, (lks_edge){LKS_EDGE_SYMBOLS, low, high, .to = to});
    }
}

int lks_either(lks_grammar *grammar, int one, int other) {
    int node = lks_grammar_node(grammar);
    lks_grammar_link(grammar, node, one);
    lks_grammar_link(grammar, node, other);
    return node;
}

int lks_then_symbol(lks_grammar *grammar, int32_t symbol, int next) {
    return then_edge(grammar, (lks_edge){LKS_EDGE_SYMBOLS, symbol, symbol, .to = next});
}

int lks_then_text(lks_grammar *grammar, const char *ascii, int next) {
    for (size_t i = strlen(ascii); i > 0; i--) {
        next = lks_then_symbol(grammar, ascii[i - 1], next);
    }
    return next;
}

int lks_then_call(lks_grammar *grammar, int rule, int next) {
    return then_edge(grammar, (lks_edge){LKS_EDGE_CALL, rule, .to = next});
}

int lks_then_count(lks_grammar *grammar, int least, int most, int next) {
    return then_edge(grammar, (lks_edge){LKS_EDGE_COUNT, least, most, .to = next});
}

int lks_then_check(lks_grammar *grammar, int least, int next) {
    return then_edge(grammar, (lks_edge){LKS_EDGE_CHECK, least, .to = next});
}

int lks_then_automaton(lks_grammar *grammar, lks_automaton automaton, int next) {
    int first = grammar->nodes;
    grammar->nodes += (int)automaton.states.count;
    for (int index = 0; index < (int)automaton.states.count; index++) {
        lks_automaton_state state = automaton.states.items[index];
        for (int i = state.first_move; i < state.end_move; i++) {
            lks_move move = automaton.moves.items[i];
            lks_grammar_link_symbols(grammar, first + index, move.first, move.last,
                                     first + move.target);
        }
        if (state.accepts) {
            lks_grammar_link(grammar, first + index, next);
        }
    }
    lks_automaton_free(&automaton);
    return first;
}

/* ---- Finishing ---- */

static bool leads_on(const lks_edge *edge, const bool *can_end) {
    if (edge->kind == LKS_EDGE_SYMBOLS && edge->low >= 0xD800 && edge->high <= 0xDFFF) {
        return false; /* UTF-8 has no surrogates */
    }
    return can_end[edge->to] && (edge->kind != LKS_EDGE_CALL || can_end[edge->low]);
}

/* Works back from the end, over lists of the edges that wait for each node. */
static bool *find_nodes_that_end(const lks_grammar *grammar) {
    size_t waits = 2 * grammar->edges.count; /* for its target, and for the rule that it calls */
    int32_t *first_wait = LKS_NEW(int32_t, grammar->nodes); /* plus 1, as in the next */
    int32_t *next_wait = LKS_NEW(int32_t, waits);
    for (size_t wait = 0; wait < waits; wait++) {
        const lks_edge *edge = &grammar->edges.items[wait / 2];
        if (wait % 2 == 0 || edge->kind == LKS_EDGE_CALL) {
            int node = wait % 2 == 0 ? edge->to : edge->low;
            next_wait[wait] = first_wait[node];
            first_wait[node] = (int32_t)wait + 1;
        }
    }
    bool *can_end = LKS_NEW(bool, grammar->nodes);
    lks_tokens found = {0};
    can_end[LKS_RULE_END] = true;
    LKS_PUSH(&found, LKS_RULE_END);
    while (found.count > 0) {
        int node = found.items[--found.count];
        for (int wait = first_wait[node]; wait > 0; wait = next_wait[wait - 1]) {
            const lks_edge *edge = &grammar->edges.items[(wait - 1) / 2];
            if (!can_end[edge->from] && leads_on(edge, can_end)) {
                can_end[edge->from] = true;
                LKS_PUSH(&found, edge->from);
            }
        }
    }
    free(found.items);
    free(next_wait);
    free(first_wait);
    return can_end;
}

/* A counting sort by node. */
static void keep_edges(lks_grammar *grammar, const bool *can_end) {
    const lks_edge *edges = grammar->edges.items;
    int32_t *first = grammar->first_edges = LKS_NEW(int32_t, grammar->nodes + 1);
    for (size_t i = 0; i < grammar->edges.count; i++) {
        first[edges[i].from] += leads_on(&edges[i], can_end);
    }
    for (int node = 0; node < grammar->nodes; node++) {
        first[node + 1] += first[node];
    }
    lks_edge *kept = LKS_NEW(lks_edge, first[grammar->nodes]);
    for (size_t i = grammar->edges.count; i-- > 0;) {
        if (leads_on(&edges[i], can_end)) {
            kept[--first[edges[i].from]] = edges[i];
        }
    }
    free(grammar->edges.items);
    grammar->edges.items = kept;
    grammar->edges.count = grammar->edges.capacity = first[grammar->nodes];
}

void lks_grammar_finish(lks_grammar *grammar, int start) {
    if (!grammar->effort->code) {
        bool *can_end = find_nodes_that_end(grammar);
        if (!can_end[start]) {
            LKS_GIVE_UP(grammar->effort, "invalid_value", "no answer can satisfy it");
        }
        keep_edges(grammar, can_end);
        free(can_end);
    }
    grammar->start = start;
    grammar->effort = NULL;
}
