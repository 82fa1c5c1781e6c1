/* Tokens to a tree, by recursive descent. */
#pragma once

#include "launcher/text/jinja/lexer.h"
#include "launcher/text/jinja/syntax.h"

lks_jinja_tree lks_jinja_parse(lks_jinja_state *state, const lks_jinja_token *tokens);

/* The rest is what the parser of statements takes from the parser of expressions. */

typedef struct {
    lks_jinja_state *state;
    const lks_jinja_token *token; /* the next one */
    lks_jinja_tree tree;
    lks_jinja_node *macro; /* the innermost one being parsed, or NULL */
    bool in_loop;          /* whether break and continue have a loop to act on */
    int nesting;
} lks_jinja_parser;

/* A node on the line of the next token. */
lks_jinja_node *lks_jinja_new_node(lks_jinja_parser *parser, lks_jinja_node_kind kind,
                                   lks_jinja_node *subject);

/* Looks for, consumes or insists on a keyword or symbol. */
bool lks_jinja_sees(const lks_jinja_parser *parser, const char *spelling);
bool lks_jinja_accept(lks_jinja_parser *parser, const char *spelling);
void lks_jinja_expect(lks_jinja_parser *parser, const char *spelling);

/* A NAME. */
lks_jinja_node *lks_jinja_parse_name(lks_jinja_parser *parser);

/* Counts one more level of nesting, which the caller takes off again. */
void lks_jinja_nest(lks_jinja_parser *parser);

/* For the items of a list in brackets: consumes the comma, or else `closer` and returns false. */
bool lks_jinja_more_items(lks_jinja_parser *parser, const char *closer, bool first);

lks_jinja_node *lks_jinja_parse_expression(lks_jinja_parser *parser);

/* An expression that leaves a following `if` alone. */
lks_jinja_node *lks_jinja_parse_unconditional(lks_jinja_parser *parser);

/* One `item`, or a TUPLE of them if there are commas. */
lks_jinja_node *lks_jinja_parse_tuple(lks_jinja_parser *parser,
                                      lks_jinja_node *(*item)(lks_jinja_parser *));

/* A filter's name and arguments. */
lks_jinja_node *lks_jinja_parse_filter(lks_jinja_parser *parser, lks_jinja_node *subject);
