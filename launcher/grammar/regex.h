/* Regular expressions as automata. PCRE2 can say whether a text matches, but not which characters
 * may come next. */
#pragma once

#include "launcher/grammar/automaton.h"

typedef enum {
    LKS_MATCH_WHOLE,
    LKS_MATCH_WITHIN,       /* texts that hold a match in every dialect, as `pattern` asks */
    LKS_MATCH_MAYBE_WITHIN, /* texts that hold one in some dialect */
} lks_match;

/* `source` is valid UTF-8. */
lks_automaton lks_regex_compile(lks_effort *effort, const char *source, size_t length,
                                lks_match match);
