/* One call on its way through the pipeline. It belongs to one stage at a time: the intake, then the
 * thread that submits it, then the writer. */
#pragma once

#include <sys/queue.h>

#include "launcher/api/order.h"
#include "launcher/api/pipeline.h"
#include "launcher/api/response.h"

typedef struct lks_exchange lks_exchange;

/* The owner of one prompt's generation. */
typedef struct {
    lks_exchange *exchange;
    size_t prompt;
    int64_t id;
} lks_ticket;

struct lks_exchange {
    lks_arrival arrival; /* its refusal also tells of a request that failed its checks */
    lks_request request; /* with no prompts if it was refused */
    bool parsed;
    lks_order_key key;
    size_t bytes;        /* what it counts against the look-ahead */
    lks_ticket *tickets; /* one for each prompt, once submitted */
    lks_response *response;
    lks_chunks *chunks;            /* NULL unless it is streamed */
    LIST_ENTRY(lks_exchange) link; /* among the writer's */
};

/* About the memory that it holds, once parsed. */
size_t lks_exchange_bytes(const lks_exchange *exchange);

void lks_exchange_destroy(lks_exchange *exchange);

/* Destroys an exchange that got no reply, and tells the sink. */
void lks_exchange_drop(lks_exchange *exchange, const lks_sink *sink);
