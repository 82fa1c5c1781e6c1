#include "launcher/grammar/parses.h"

#include <stdlib.h>

#include "base/numbers.h"

enum {
    END_OF_LIST = -1
};

/* A rule's callers are not all known until the step ends, so till then its frame is a stand-in.
 * This also turns a stand-in back into its rule. */
static int32_t stand_in(int32_t rule) {
    return LKS_NO_FRAME - 1 - rule;
}

static void begin_step(lks_parser *parser, const lks_grammar *grammar) {
    while (parser->notes.count < (size_t)grammar->nodes) {
        LKS_PUSH(&parser->notes, (lks_node_notes){0});
    }
    parser->step++;
    parser->reached.count = 0;
    parser->callers.count = 0;
    parser->result.count = 0;
}

static lks_node_notes *notes_of(lks_parser *parser, int32_t node) {
    lks_node_notes *notes = &parser->notes.items[node];
    if (notes->step != parser->step) {
        *notes = (lks_node_notes){parser->step, END_OF_LIST, END_OF_LIST, LKS_NO_FRAME};
    }
    return notes;
}

static void reach(lks_parser *parser, lks_parse parse) {
    lks_node_notes *notes = notes_of(parser, parse.node);
    for (int i = notes->first_parse; i != END_OF_LIST; i = parser->reached.items[i].next) {
        lks_parse known = parser->reached.items[i].parse;
        parser->work++;
        if (known.count == parse.count && known.frame == parse.frame) {
            return;
        }
    }
    LKS_PUSH(&parser->reached, (lks_listed_parse){parse, notes->first_parse});
    notes->first_parse = (int32_t)parser->reached.count - 1;
}

static void follow_edge(lks_parser *parser, lks_parse parse, const lks_edge *edge) {
    parse.node = edge->to;
    if (edge->kind == LKS_EDGE_CALL) {
        lks_node_notes *rule = notes_of(parser, edge->low);
        LKS_PUSH(&parser->callers, (lks_listed_parse){parse, rule->first_caller});
        rule->first_caller = (int32_t)parser->callers.count - 1;
        reach(parser, (lks_parse){.node = edge->low, .frame = stand_in(edge->low)});
    } else if (edge->kind == LKS_EDGE_COUNT && parse.count < edge->high) {
        parse.count += edge->high != LKS_UNBOUNDED || parse.count < edge->low;
        reach(parser, parse);
    } else if (edge->kind == LKS_EDGE_EMPTY ||
               (edge->kind == LKS_EDGE_CHECK && parse.count >= edge->low)) {
        reach(parser, parse);
    }
}

/* Follows all that needs no symbol, and returns whether the parse itself belongs in the set. */
static bool expand(lks_parser *parser, const lks_grammar *grammar, lks_parse parse) {
    if (parse.node == LKS_RULE_END && parse.frame != LKS_NO_FRAME) {
        size_t bytes = 0;
        const lks_parse *callers = lks_interner_key(&parser->frames, parse.frame, &bytes);
        for (size_t i = 0; i < bytes / sizeof *callers; i++) {
            reach(parser, callers[i]);
        }
        return false;
    }
    bool reads = parse.node == LKS_RULE_END;
    for (int i = grammar->first_edges[parse.node]; i < grammar->first_edges[parse.node + 1]; i++) {
        reads = reads || grammar->edges.items[i].kind == LKS_EDGE_SYMBOLS;
        follow_edge(parser, parse, &grammar->edges.items[i]);
        parser->work++;
    }
    return reads;
}

static int compare_parses(const void *left, const void *right) {
    const lks_parse *a = left;
    const lks_parse *b = right;
    return a->node != b->node     ? a->node - b->node
           : a->count != b->count ? a->count - b->count
                                  : a->frame - b->frame;
}

static void make_set(lks_parses *parses) {
    if (parses->count < 2) {
        return;
    }
    qsort(parses->items, parses->count, sizeof *parses->items, compare_parses);
    size_t kept = 1;
    for (size_t i = 1; i < parses->count; i++) {
        if (compare_parses(&parses->items[kept - 1], &parses->items[i]) != 0) {
            parses->items[kept++] = parses->items[i];
        }
    }
    parses->count = kept;
}

static int32_t settle(lks_parser *parser, int32_t frame) {
    if (frame >= LKS_NO_FRAME) {
        return frame;
    }
    lks_node_notes *rule = notes_of(parser, stand_in(frame));
    lks_listed_parse *callers = parser->callers.items;
    if (rule->frame == LKS_NO_FRAME) {
        for (int i = rule->first_caller; i != END_OF_LIST; i = callers[i].next) {
            callers[i].parse.frame = settle(parser, callers[i].parse.frame);
        }
        parser->frame.count = 0;
        for (int i = rule->first_caller; i != END_OF_LIST; i = callers[i].next) {
            LKS_PUSH(&parser->frame, callers[i].parse);
        }
        make_set(&parser->frame);
        rule->frame = lks_intern(&parser->frames, parser->frame.items,
                                 parser->frame.count * sizeof(lks_parse));
    }
    return rule->frame;
}

static void end_step(lks_parser *parser, const lks_grammar *grammar) {
    for (size_t i = 0; i < parser->reached.count; i++) {
        lks_parse parse = parser->reached.items[i].parse;
        if (expand(parser, grammar, parse)) {
            LKS_PUSH(&parser->result, parse);
        }
    }
    for (size_t i = 0; i < parser->result.count; i++) {
        parser->result.items[i].frame = settle(parser, parser->result.items[i].frame);
    }
    make_set(&parser->result);
}

void lks_parser_start(lks_parser *parser, const lks_grammar *grammar) {
    begin_step(parser, grammar);
    reach(parser, (lks_parse){.node = grammar->start, .frame = LKS_NO_FRAME});
    end_step(parser, grammar);
}

lks_symbols lks_parser_read(lks_parser *parser, const lks_grammar *grammar, const lks_parse *parses,
                            size_t count, int32_t symbol) {
    lks_symbols alike = {0, INT32_MAX};
    begin_step(parser, grammar);
    for (const lks_parse *parse = parses; parse < parses + count; parse++) {
        const int32_t *edges = &grammar->first_edges[parse->node];
        parser->work += 1 + edges[1] - edges[0];
        for (int i = edges[0]; i < edges[1]; i++) {
            const lks_edge *edge = &grammar->edges.items[i];
            if (edge->kind != LKS_EDGE_SYMBOLS) {
                continue;
            }
            lks_symbols side = {edge->low, edge->high};
            if (symbol < edge->low) {
                side = (lks_symbols){0, edge->low - 1};
            } else if (symbol > edge->high) {
                side = (lks_symbols){edge->high + 1, INT32_MAX};
            } else {
                reach(parser, (lks_parse){edge->to, parse->count, parse->frame});
            }
            alike.first = (int32_t)lks_max(alike.first, side.first);
            alike.last = (int32_t)lks_min(alike.last, side.last);
        }
    }
    end_step(parser, grammar);
    return alike;
}

/* ---- Forgetting ---- */

void lks_parses_mark(const lks_parse *parses, size_t count, int32_t *kept) {
    for (size_t i = 0; i < count; i++) {
        if (parses[i].frame != LKS_NO_FRAME) {
            kept[parses[i].frame] = true;
        }
    }
}

void lks_parses_renumber(lks_parse *parses, size_t count, const int32_t *kept) {
    for (size_t i = 0; i < count; i++) {
        parses[i].frame = parses[i].frame == LKS_NO_FRAME ? LKS_NO_FRAME : kept[parses[i].frame];
    }
}

/* Frames keep their order, and so sets stay sorted. */
void lks_parser_sweep(lks_parser *parser, int32_t *kept) {
    lks_interner old = parser->frames;
    parser->frames = (lks_interner){0};
    size_t bytes = 0;
    for (int32_t frame = (int32_t)old.keys.count - 1; frame >= 0; frame--) {
        const lks_parse *callers = lks_interner_key(&old, frame, &bytes);
        lks_parses_mark(callers, kept[frame] ? bytes / sizeof *callers : 0, kept);
    }
    for (int32_t frame = 0; frame < (int32_t)old.keys.count; frame++) {
        if (kept[frame]) {
            const lks_parse *callers = lks_interner_key(&old, frame, &bytes);
            parser->frame.count = 0;
            LKS_APPEND(&parser->frame, callers, bytes / sizeof *callers);
            lks_parses_renumber(parser->frame.items, parser->frame.count, kept);
            kept[frame] = lks_intern(&parser->frames, parser->frame.items, bytes);
        }
    }
    lks_interner_free(&old);
}

void lks_parser_free(lks_parser *parser) {
    lks_interner_free(&parser->frames);
    free(parser->result.items);
    free(parser->notes.items);
    free(parser->reached.items);
    free(parser->callers.items);
    free(parser->frame.items);
}
