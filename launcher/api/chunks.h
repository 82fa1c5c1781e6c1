/* A response as it is streamed: JSON chunks, each with what one choice has gained since its last.
 * Joined, they hold what the whole response would, however many tokens each one covers. */
#pragma once

#include "launcher/api/response.h"

/* What `stream` and `stream_options` ask for. */
typedef struct {
    bool on;
    bool usage;         /* in a last chunk of its own */
    bool running_usage; /* and in each chunk, for its choice */
} lks_streaming;

/* Reads those two fields of a body, which may be any JSON value, and takes `stream` out of it. */
bool lks_streaming_take(json_t *body, lks_streaming *streaming, lks_refusal *refusal);

typedef struct lks_chunks lks_chunks;

/* The response must outlive them. */
lks_chunks *lks_chunks_create(const lks_response *response, lks_streaming streaming);

/* Accepts NULL. */
void lks_chunks_destroy(lks_chunks *chunks);

/* Replaces the contents of `json` with a choice's next chunk, which is its `last` if it has had
 * its finish event. Returns false if there is nothing to say yet. */
bool lks_chunks_next(lks_chunks *chunks, size_t index, bool last, lks_buffer *json);

/* The reply that ends the stream. Its body is an error, the chunk with the usage, or empty. */
lks_reply lks_chunks_reply(const lks_chunks *chunks, lks_buffer *body);
