/* What a record asks: OpenAI's batch envelope around a body, or a bare body. */
#pragma once

#include "launcher/api/call.h"
#include "launcher/batch/records.h"

typedef struct {
    lks_buffer custom_id; /* UTF-8; `data` is NULL if the record gives none */
    lks_route route;
    json_t *body;        /* NULL if it was refused */
    lks_refusal refusal; /* `code` is NULL if it was not */
} lks_envelope;

/* A record that is refused still gives its custom_id, if its brackets close. The caller releases
 * `custom_id` and `body`. */
void lks_envelope_open(const lks_record *record, lks_envelope *envelope);
