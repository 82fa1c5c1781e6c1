/* Walks the tree: evaluate.c has the expressions, execute.c the statements, loop.c the loops. */
#pragma once

#include "launcher/text/jinja/syntax.h"

/* The variables of the template, a macro call, a block or one iteration of a loop. */
typedef struct lks_jinja_scope lks_jinja_scope;

lks_jinja_scope *lks_jinja_new_scope(lks_jinja_state *state, lks_jinja_scope *parent);
void lks_jinja_bind(lks_jinja_state *state, lks_jinja_scope *scope, lks_jinja_value name,
                    lks_jinja_value value);

/* The innermost variable called `name`, or NULL. */
const lks_jinja_value *lks_jinja_look_up(lks_jinja_state *state, const lks_jinja_scope *scope,
                                         lks_jinja_value name);

void lks_jinja_assign(lks_jinja_state *state, lks_jinja_scope *scope, const lks_jinja_node *target,
                      lks_jinja_value value);

lks_jinja_value lks_jinja_evaluate(lks_jinja_state *state, lks_jinja_scope *scope,
                                   const lks_jinja_node *node);

/* How statements ended. */
typedef enum {
    LKS_JINJA_FINISHED,
    LKS_JINJA_BROKE,
    LKS_JINJA_CONTINUED,
} lks_jinja_flow;

/* Runs a list of statements, which write to `state->text`. */
lks_jinja_flow lks_jinja_execute(lks_jinja_state *state, lks_jinja_scope *scope,
                                 const lks_jinja_node *statements);

typedef struct lks_jinja_loop lks_jinja_loop;

/* Runs the FOR `node` over `items`. `depth` counts the recursive calls around it. */
lks_jinja_flow lks_jinja_run_loop(lks_jinja_state *state, lks_jinja_scope *scope,
                                  const lks_jinja_node *node, lks_jinja_value items, int depth);

/* loop.name */
lks_jinja_value lks_jinja_loop_attribute(lks_jinja_state *state, lks_jinja_loop *loop,
                                         lks_jinja_value name);

/* loop(items), in a recursive loop. */
lks_jinja_value lks_jinja_call_loop(lks_jinja_state *state, const lks_jinja_loop *loop,
                                    lks_jinja_value items);
