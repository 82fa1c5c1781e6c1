/* Reading the tool calls that a model has written as text. */
#pragma once

#include <jansson.h>

#include "base/array.h"
#include "base/buffer.h"

typedef struct {
    lks_buffer function, arguments;
} lks_tool_call;

typedef LKS_ARRAY(lks_tool_call) lks_tool_calls;

/* Appends the calls that `text` spells, in any of three ways:
 *
 *   {"name": "f", "arguments": {"x": 1}}       or "parameters"; several may follow, after a ";"
 *   <function=f><parameter=x>1</parameter></function>
 *   call:f{x:1,y:<|"|>text<|"|>}
 *
 * JSON arguments are kept as they were written. The second way has no types, so they come from the
 * request's `tools`, which may be NULL. A call may leave its arguments out only if it is `marked`
 * as a call. Returns false, having appended nothing, unless all of the text is calls. */
bool lks_tool_calls_read(const char *text, size_t length, bool marked, const json_t *tools,
                         lks_tool_calls *calls);

/* Frees all but the first `count`. */
void lks_tool_calls_truncate(lks_tool_calls *calls, size_t count);
