/* Sets of code points, for the classes of regular expressions. A zeroed set is empty. */
#pragma once

#include "launcher/grammar/automaton.h"

typedef struct {
    int32_t first, last;
} lks_code_range;

typedef LKS_ARRAY(lks_code_range) lks_code_set;

/* Sorts the ranges, and joins those that touch. */
void lks_code_set_tidy(lks_code_set *set);

/* Leaves it tidy. */
void lks_code_set_invert(lks_code_set *set);

/* Adds what \d, \s or \w matches: in ASCII alone, or in the widest reading of any dialect. */
void lks_code_set_add_shorthand(lks_code_set *set, char letter, bool wide);

/* Adds a general category such as "L" or "Nd". False if there is none of that name. */
bool lks_code_set_add_category(lks_code_set *set, const char *name, size_t length);
