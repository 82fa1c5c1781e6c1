/* JSON strings in a grammar, with their quotes and escapes. */
#pragma once

#include <jansson.h>

#include "launcher/grammar/grammar.h"

/* The strings whose values the automaton accepts, which it frees. */
int lks_then_string(lks_grammar *grammar, lks_automaton values, int next);

/* Any string of `least` to `most` characters. It uses the rule's counter. */
int lks_then_any_string(lks_grammar *grammar, int least, int most, int next);

/* Adds the one spelling of a string that has no needless escapes. */
void lks_words_add_quoted(lks_words *words, const char *value, size_t length);

/* That spelling of one string. */
int lks_then_quoted(lks_grammar *grammar, const char *value, size_t length, int next);

/* The regular expression of a `format`, or NULL if it is not known. */
const char *lks_string_format(const char *name);
