/* The patterns of tokenizer.json. Its regular expressions are written for Oniguruma; they are
 * translated for PCRE2, and a construct that would change its meaning there is an error. */
#pragma once

#include <jansson.h>
#include <pcre2.h>

#include "launcher/text/tokens/characters.h"

/* Threads may share a pattern. */
typedef struct {
    pcre2_code *code;
    pcre2_match_context *limits;
    bool uses_categories;
} lks_pattern;

bool lks_pattern_from_regex(lks_pattern *pattern, lks_span regex, lks_error *error);
bool lks_pattern_from_string(lks_pattern *pattern, lks_span string, lks_error *error);

/* From the "pattern" of a component: {"String": ...} or {"Regex": ...}. */
bool lks_pattern_read(lks_pattern *pattern, const json_t *component, lks_error *error);

void lks_pattern_free(lks_pattern *pattern);

/* One thread's walk over the matches in a text. A zeroed search is ready, and may be started many
 * times. */
typedef struct {
    size_t start, end; /* of the latest match, in bytes */
    bool failed;       /* PCRE2 gave up, and the error is set */

    const lks_pattern *pattern;
    lks_span subject;
    bool has_matched;
    pcre2_match_data *match;
    lks_buffer stand_ins;
} lks_search;

void lks_search_start(lks_search *search, const lks_pattern *pattern, lks_span text);

/* Finds the next match, which may be empty. Returns false at the end, and when it has `failed`. */
bool lks_search_next(lks_search *search, lks_error *error);

/* Appends `text` to `replaced`, with `content` in place of each match. */
bool lks_search_replace(lks_search *search, const lks_pattern *pattern, lks_span text,
                        lks_span content, lks_buffer *replaced, lks_error *error);

void lks_search_free(lks_search *search);
