/* Writing JSON straight into a buffer. Responses are long runs of numbers and short strings, for
 * which building and dumping a tree would cost more than generating the tokens. */
#pragma once

#include <stdint.h>

#include "base/array.h"
#include "base/buffer.h"

/* Appends a quoted string. Any bytes will do: what is not UTF-8 becomes U+FFFD. Characters that
 * some readers take for the end of a line (U+0085, U+2028, U+2029) are escaped. */
void lks_json_write_string(lks_buffer *json, const char *bytes, size_t length);

void lks_json_write_integer(lks_buffer *json, int64_t value);

/* Appends a finite number so that it reads back as the same float, and not as an integer. */
void lks_json_write_float(lks_buffer *json, float value);

/* Appends a member that is a list of token ids. */
void lks_json_write_ids(lks_buffer *json, const char *name, const lks_tokens *tokens);

/* Appends the comma before an element or a member, unless it is the first. */
void lks_json_write_comma(lks_buffer *json);
