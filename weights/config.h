/* Typed reading of a model's JSON settings.
 *
 * A setting that is absent or null gives the fallback. One of the wrong type or out of range gives
 * a harmless value and records the first such error, so that a caller reads all that it needs and
 * then asks lks_config_close whether any of it was bad. */
#pragma once

#include <jansson.h>

#include "base/buffer.h"

/* Parses a JSON object, after any byte order mark. All numbers are read as reals. */
json_t *lks_config_parse(const lks_buffer *text, const char *name, lks_error *error);

typedef struct lks_config_file lks_config_file;

/* One object of a file. It lives as long as the file, and so do the strings read from it. */
typedef struct {
    lks_config_file *file;
    json_t *object;  /* NULL for an absent section, which has no settings */
    const char *key; /* under which it lies; NULL at the top */
} lks_config;

bool lks_config_open(const lks_buffer *text, const char *name, lks_config *config,
                     lks_error *error);

/* Releases the file. Returns false, with the first error, if there was one. */
bool lks_config_close(lks_config config, lks_error *error);

/* Records an error, unless there is one already. The message follows the file's name. */
LKS_PRINTF(2) void lks_config_refuse(lks_config config, const char *format, ...);

bool lks_config_has(lks_config config, const char *key);     /* there, and not null */
bool lks_config_is_null(lks_config config, const char *key); /* there, and null */

lks_config lks_config_section(lks_config config, const char *key);
bool lks_config_flag(lks_config config, const char *key, bool fallback);
const char *lks_config_string(lks_config config, const char *key, const char *fallback);

/* The fallback must be in range too, so one that is not makes the setting required. */
int lks_config_integer(lks_config config, const char *key, int fallback, int least, int most);

/* A positive number that FP32 can hold. A fallback of 0 makes the setting required. */
double lks_config_positive(lks_config config, const char *key, double fallback);

/* Whether a list of numbers holds `value`. */
bool lks_config_lists(lks_config config, const char *key, int value);

/* Copies a list of at most `most` numbers, and returns how many it has. */
int lks_config_numbers(lks_config config, const char *key, double *numbers, int most);

/* The length of a list of strings, and one of its items. */
int lks_config_length(lks_config config, const char *key);
const char *lks_config_item(lks_config config, const char *key, int index);
