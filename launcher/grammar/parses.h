/* All the ways in which a text so far can be read in a grammar, a symbol at a time.
 *
 * This is Earley's recogniser, except that a parse does not say where its rule began but what may
 * follow it: a frame, which is the set of parses that its callers resume. Frames are interned, so
 * texts that can go on in the same ways have equal sets of parses, and share what is cached. */
#pragma once

#include "launcher/grammar/grammar.h"

enum {
    LKS_NO_FRAME = -1
};

/* With the node LKS_RULE_END it is a whole text, and comes first in its set. */
typedef struct {
    int32_t node, count, frame;
} lks_parse;

/* Sorted. */
typedef LKS_ARRAY(lks_parse) lks_parses;

typedef struct {
    int32_t first, last;
} lks_symbols;

typedef struct {
    lks_parse parse;
    int32_t next; /* in its node's list */
} lks_listed_parse;

/* What one step knows of a node. */
typedef struct {
    int64_t step;
    int32_t first_parse, first_caller, frame;
} lks_node_notes;

/* A zeroed parser is ready, and serves any number of grammars. */
typedef struct {
    lks_interner frames; /* a frame's callers have older frames */
    lks_parses result;   /* of the last call */
    int64_t work;        /* edges looked at, ever */

    int64_t step;
    LKS_ARRAY(lks_node_notes) notes;
    LKS_ARRAY(lks_listed_parse) reached, callers;
    lks_parses frame;
} lks_parser;

void lks_parser_start(lks_parser *parser, const lks_grammar *grammar);

/* Reads a symbol, and returns the run around it whose symbols would all have done the same. */
lks_symbols lks_parser_read(lks_parser *parser, const lks_grammar *grammar, const lks_parse *parses,
                            size_t count, int32_t symbol);

/* Marks the frames that these parses need, in a list with an entry for each frame. */
void lks_parses_mark(const lks_parse *parses, size_t count, int32_t *kept);

/* Forgets all frames but the marked and those that they need, and sets `kept` to their new numbers.
 */
void lks_parser_sweep(lks_parser *parser, int32_t *kept);
void lks_parses_renumber(lks_parse *parses, size_t count, const int32_t *kept);

void lks_parser_free(lks_parser *parser);
