/* Says which tokens a grammar allows next. It turns the grammars that it meets into one automaton
 * over bytes, as far as texts go into them, and keeps the mask of each state: a batch under one
 * schema soon costs a table look-up for each byte. It is for one thread. */
#pragma once

#include "launcher/grammar/grammar.h"
#include "launcher/grammar/lexicon.h"
#include "rank/schedule/constraint.h"

typedef struct lks_matcher lks_matcher;

/* When it has remembered more than `memory` bytes it forgets all that no cursor stands on. The
 * lexicon must outlive it. */
lks_matcher *lks_matcher_create(const lks_lexicon *lexicon, size_t memory);

/* Accepts NULL. Its cursors must have been closed. */
void lks_matcher_destroy(lks_matcher *matcher);

/* A finished grammar, for a matcher. No two that a matcher ever meets may have the same `serial`.
 */
typedef struct {
    lks_matcher *matcher;
    lks_grammar grammar;
    uint32_t serial;
} lks_language;

/* A text may be followed by the lexicon's ends once it is whole, and they by nothing else. Where a
 * mask would take more than a fixed amount of work to find, it is empty. The language must last
 * while masks are asked for, but cursors can be closed without it. NULL gives no constraint. */
lks_constraint lks_language_constraint(const lks_language *language);
