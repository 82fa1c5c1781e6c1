/* The fields of a chat request as prompt text. OpenAI's messages are not quite what templates are
 * written for: content may be a list of parts, and the arguments of a tool call are JSON text. */
#pragma once

#include "launcher/api/fields.h"

/* Appends the rendered conversation to `prompt`, and to `echo` the content of the last message if
 * that is the assistant's. On success the `data` of both is set, even if they are empty. */
bool lks_conversation_render(const lks_api *api, const lks_fields *fields, lks_buffer *prompt,
                             lks_buffer *echo);
