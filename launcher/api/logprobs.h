/* Log-probabilities in the three forms that responses have. Each call appends one JSON value. */
#pragma once

#include "launcher/api/choice.h"

/* Tokens with the text that they spell. The first token of a prompt has no score, so there the
 * scores are one fewer than the ids. */
typedef struct {
    const lks_scored_tokens *tokens;
    const lks_buffer *text;
} lks_passage;

/* How far offsets have been counted: the bytes of the last passage, and the characters of all. */
typedef struct {
    size_t bytes;
    int64_t characters;
} lks_text_place;

/* {"tokens", "token_logprobs", "top_logprobs", "text_offset"} for passages that follow each other:
 * the echoed prompt, if any, and the choice. Offsets go on from `place`, which moves. */
void lks_logprobs_write_completion(lks_buffer *json, const lks_api *api, const lks_request *request,
                                   const lks_passage *passages, int count, lks_text_place *place);

/* {"content": [{"token", "logprob", "bytes", "top_logprobs"}, ...]} */
void lks_logprobs_write_chat(lks_buffer *json, const lks_api *api, const lks_request *request,
                             const lks_scored_tokens *tokens);

/* [null, {"ID": {"logprob", "rank", "decoded_token"}, ...}, ...] */
void lks_logprobs_write_prompt(lks_buffer *json, const lks_api *api, const lks_request *request,
                               const lks_scored_tokens *tokens);
