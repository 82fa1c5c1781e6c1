/* Values as text, spelled as Python spells them. */
#pragma once

#include "launcher/text/jinja/value.h"

/* These write str(value) and repr(value) to `state->text`. */
void lks_jinja_print(lks_jinja_state *state, lks_jinja_value value);
void lks_jinja_print_repr(lks_jinja_state *state, lks_jinja_value value);

/* str(value) */
lks_jinja_value lks_jinja_to_string(lks_jinja_state *state, lks_jinja_value value);

/* The options of json.dumps. */
typedef struct {
    bool ascii, sort_keys;
    lks_jinja_value indent; /* a string, or anything else for a single line */
    lks_jinja_value item_separator, key_separator;
} lks_jinja_json_style;

lks_jinja_value lks_jinja_to_json(lks_jinja_state *state, lks_jinja_value value,
                                  const lks_jinja_json_style *style);

/* pattern % arguments */
lks_jinja_value lks_jinja_format_percent(lks_jinja_state *state, lks_jinja_value pattern,
                                         lks_jinja_value arguments);

/* pattern.format(*positional, **keywords) */
lks_jinja_value lks_jinja_format_braces(lks_jinja_state *state, lks_jinja_value pattern,
                                        lks_jinja_value positional, const lks_jinja_dict *keywords);

/* The str() of each of `items`, with the str() of `separator` between them. */
lks_jinja_value lks_jinja_join(lks_jinja_state *state, lks_jinja_value items,
                               lks_jinja_value separator);
