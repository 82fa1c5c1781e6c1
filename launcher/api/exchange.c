#include "launcher/api/exchange.h"

#include <stdlib.h>

size_t lks_exchange_bytes(const lks_exchange *exchange) {
    const lks_request *request = &exchange->request;
    size_t bytes = sizeof *exchange + exchange->arrival.call.key_length + request->language_bytes +
                   exchange->key.page_count * sizeof(uint64_t) +
                   request->prompts.capacity * sizeof(lks_prompt) +
                   request->biases.capacity * sizeof(lks_logit_edit) +
                   request->stop_tokens.capacity * sizeof(int32_t);
    for (size_t i = 0; i < request->prompts.count; i++) {
        const lks_prompt *prompt = &request->prompts.items[i];
        bytes += prompt->tokens.capacity * sizeof(int32_t) + prompt->text.capacity +
                 lks_prompt_images_bytes(&prompt->images);
    }
    for (size_t i = 0; i < request->stops.count; i++) {
        bytes += sizeof(lks_buffer) + request->stops.items[i].capacity;
    }
    return bytes;
}

void lks_exchange_destroy(lks_exchange *exchange) {
    json_decref(exchange->arrival.call.body);
    lks_chunks_destroy(exchange->chunks);
    lks_response_destroy(exchange->response);
    lks_request_free(&exchange->request);
    free(exchange->key.pages);
    free(exchange->tickets);
    free(exchange);
}

void lks_exchange_drop(lks_exchange *exchange, const lks_sink *sink) {
    sink->drop(sink->self, exchange->arrival.owner);
    lks_exchange_destroy(exchange);
}
