/* Writes responses and errors in OpenAI's shape. */
#pragma once

#include "launcher/api/logprobs.h"
#include "launcher/api/response.h"

/* These replace the contents of `body`. The reply points there and into the first argument. */

lks_reply lks_response_reply(const lks_response *response, lks_buffer *body);
lks_reply lks_refusal_reply(const lks_refusal *refusal, int status, lks_buffer *body);

/* The parts that a whole response shares with a stream's chunks. `index` is a choice's. */

/* Replaces the contents of `json`, and ends inside the list of choices. */
void lks_reply_write_heading(lks_buffer *json, const lks_response *response, bool chunk);

/* One string, of both. */
void lks_reply_write_text(lks_buffer *json, const lks_buffer *echo, const lks_buffer *text);

/* A tool call's members, up to where its function's "arguments" go. */
void lks_reply_write_call_start(lks_buffer *json, const lks_response *response, size_t index,
                                size_t call);

/* The rest append members, each after a comma. */

/* Log-probabilities and ids, as far as they were asked for: of some of the choice's tokens, and of
 * its prompt too if these are the `first`. */
void lks_reply_write_tokens(lks_buffer *json, const lks_response *response, size_t index,
                            const lks_scored_tokens *tokens, bool first, lks_text_place *offset);
void lks_reply_write_reasons(lks_buffer *json, const lks_request *request,
                             const lks_choice *choice);
void lks_reply_write_chat_prompt(lks_buffer *json, const lks_response *response);
void lks_reply_write_usage(lks_buffer *json, const lks_response *response, const lks_reply *counts);
