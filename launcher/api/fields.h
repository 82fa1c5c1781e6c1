/* Reading the members of a JSON object as typed fields. A member that is null counts as absent,
 * and 16.0 is the integer 16. A reader leaves `value` alone if its field is absent, and fills the
 * refusal if it returns false. */
#pragma once

#include "launcher/api/call.h"

typedef struct {
    const json_t *object;
    lks_refusal *refusal;
} lks_fields;

/* The member, or NULL if it is absent or null or `object` is not an object. */
json_t *lks_member(const json_t *object, const char *name);

/* Whether `value`, which may be NULL, is a number without a fraction that fits 64 bits. */
bool lks_json_whole(const json_t *value, int64_t *whole);

/* Whether `value`, which may be NULL, is exactly this string. */
bool lks_json_says(const json_t *value, const char *string);

/* A value as a message shows it: its JSON, cut short if it is long, or "missing" for NULL. */
typedef struct {
    char text[80];
} lks_quoted;

lks_quoted lks_quote(const json_t *value);

/* Refuses with "`name` is VALUE, but must be `wanted`", and is false. */
bool lks_field_refuse(const lks_fields *fields, const char *name, const char *wanted);

bool lks_field_flag(const lks_fields *fields, const char *name, bool *value);

/* Both bounds are allowed. A `high` of INT_MAX is no bound, and larger values become it. */
bool lks_field_integer(const lks_fields *fields, const char *name, int low, int high, int *value);

/* A list of at most `limit` elements. Unlike the others it sets `*list` to NULL if it is absent. */
bool lks_field_list(const lks_fields *fields, const char *name, size_t limit, const json_t **list);

/* Appends the elements of `list`, which must be ids below `vocabulary`. */
bool lks_read_token_ids(const json_t *list, const char *name, int vocabulary, lks_tokens *tokens,
                        lks_refusal *refusal);

/* The sampling fields that a request shares with generation_config.json. */
bool lks_field_sampling(const lks_fields *fields, lks_sampling *sampling);

/* `frequency_penalty` and `presence_penalty`, which only a request has. */
bool lks_field_penalties(const lks_fields *fields, lks_sampling *sampling);
