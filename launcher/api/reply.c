#include "launcher/api/reply.h"

#include <inttypes.h>
#include <string.h>

#include "launcher/api/json_text.h"

void lks_reply_write_text(lks_buffer *json, const lks_buffer *echo, const lks_buffer *text) {
    lks_buffer whole = {0};
    lks_buffer_append(&whole, echo->data, echo->length);
    lks_buffer_append(&whole, text->data, text->length);
    lks_json_write_string(json, whole.data, whole.length);
    lks_buffer_free(&whole);
}

void lks_reply_write_call_start(lks_buffer *json, const lks_response *response, size_t index,
                                size_t call) {
    const lks_buffer *function = &response->choices[index].calls.items[call].function;
    lks_buffer_format(json, "\"id\":\"call_%016" PRIx64 "_%zu_%zu\",", response->request->id, index,
                      call);
    lks_buffer_append_string(json, "\"type\":\"function\",\"function\":{\"name\":");
    lks_json_write_string(json, function->data, function->length);
    lks_buffer_append_string(json, ",");
}

static void write_calls(lks_buffer *json, const lks_response *response, size_t index) {
    const lks_tool_calls *calls = &response->choices[index].calls;
    lks_buffer_append_string(json, ",\"tool_calls\":[");
    for (size_t i = 0; i < calls->count; i++) {
        const lks_buffer *arguments = &calls->items[i].arguments;
        lks_json_write_comma(json);
        lks_buffer_append_string(json, "{");
        lks_reply_write_call_start(json, response, index, i);
        lks_buffer_append_string(json, "\"arguments\":");
        lks_json_write_string(json, arguments->data, arguments->length);
        lks_buffer_append_string(json, "}}");
    }
    lks_buffer_append_string(json, "]");
}

static void write_message(lks_buffer *json, const lks_response *response, size_t index,
                          const lks_buffer *echo) {
    const lks_request *request = response->request;
    const lks_choice *choice = &response->choices[index];
    lks_buffer_append_string(json, "\"message\":{\"role\":\"assistant\",\"content\":");
    if (!choice->format || choice->text.data || echo->length > 0) {
        lks_reply_write_text(json, echo, &choice->text);
    } else {
        lks_buffer_append_string(json, "null");
    }
    if (choice->reasoning.data && request->include_reasoning) {
        lks_buffer_append_string(json, ",\"reasoning\":");
        lks_json_write_string(json, choice->reasoning.data, choice->reasoning.length);
    } else if (choice->format) {
        lks_buffer_append_string(json, ",\"reasoning\":null");
    }
    if (choice->calls.count > 0) {
        write_calls(json, response, index);
    }
    lks_buffer_append_string(json, ",\"refusal\":null}");
}

static void write_logprobs(lks_buffer *json, const lks_response *response, size_t index,
                           const lks_scored_tokens *tokens, bool first, lks_text_place *offset) {
    const lks_request *request = response->request;
    const lks_prompt_record *record = &response->prompts[index / request->choices];
    lks_buffer_append_string(json, ",\"logprobs\":");
    if (request->logprobs < 0) {
        lks_buffer_append_string(json, "null");
    } else if (request->chat) {
        lks_logprobs_write_chat(json, response->api, request, tokens);
    } else {
        lks_passage passages[] = {{&record->tokens, &record->echo},
                                  {tokens, &response->choices[index].text}};
        int skipped = first && request->echo ? 0 : 1;
        lks_logprobs_write_completion(json, response->api, request, passages + skipped, 2 - skipped,
                                      offset);
    }
}

static const char *finish_reason(const lks_choice *choice) {
    if (!lks_choice_met_a_stop(choice)) {
        return "length";
    }
    return choice->calls.count > 0 ? "tool_calls" : "stop";
}

void lks_reply_write_reasons(lks_buffer *json, const lks_request *request,
                             const lks_choice *choice) {
    lks_buffer_format(json, ",\"finish_reason\":\"%s\",\"stop_reason\":", finish_reason(choice));
    if (choice->stop_string) {
        lks_json_write_string(json, choice->stop_string->data, choice->stop_string->length);
    } else if (choice->stop_token &&
               choice->stop_token < request->stop_tokens.items + request->own_stop_tokens) {
        lks_json_write_integer(json, *choice->stop_token);
    } else {
        lks_buffer_append_string(json, "null");
    }
}

static void write_prompt_ids(lks_buffer *json, const lks_request *request, size_t prompt) {
    if (request->return_token_ids) {
        lks_json_write_ids(json, "prompt_token_ids", &request->prompts.items[prompt].tokens);
    }
}

static void write_prompt_logprobs(lks_buffer *json, const lks_response *response, size_t prompt) {
    if (response->request->prompt_logprobs >= 0) {
        lks_buffer_append_string(json, ",\"prompt_logprobs\":");
        lks_logprobs_write_prompt(json, response->api, response->request,
                                  &response->prompts[prompt].tokens);
    }
}

void lks_reply_write_tokens(lks_buffer *json, const lks_response *response, size_t index,
                            const lks_scored_tokens *tokens, bool first, lks_text_place *offset) {
    const lks_request *request = response->request;
    write_logprobs(json, response, index, tokens, first, offset);
    if (request->return_token_ids) {
        lks_json_write_ids(json, "token_ids", &tokens->ids);
    }
    if (first) {
        write_prompt_ids(json, request, index / request->choices);
    }
    if (first && !request->chat) {
        write_prompt_logprobs(json, response, index / request->choices);
    }
}

void lks_reply_write_chat_prompt(lks_buffer *json, const lks_response *response) {
    write_prompt_ids(json, response->request, 0);
    write_prompt_logprobs(json, response, 0);
}

static void write_choice(lks_buffer *json, const lks_response *response, size_t index) {
    const lks_request *request = response->request;
    const lks_choice *choice = &response->choices[index];
    const lks_buffer *echo = &response->prompts[index / request->choices].echo;
    lks_json_write_comma(json);
    lks_buffer_format(json, "{\"index\":%zu,", index);
    if (request->chat) {
        write_message(json, response, index, echo);
    } else {
        lks_buffer_append_string(json, "\"text\":");
        lks_reply_write_text(json, echo, &choice->text);
    }
    lks_reply_write_tokens(json, response, index, &choice->tokens, true, &(lks_text_place){0});
    lks_reply_write_reasons(json, request, choice);
    lks_buffer_append_string(json, "}");
}

void lks_reply_write_heading(lks_buffer *json, const lks_response *response, bool chunk) {
    const lks_request *request = response->request;
    const char *model = lks_api_model_name(response->api, request->adapter);
    const char *chat_object = chunk ? "chat.completion.chunk" : "chat.completion";
    lks_buffer_truncate(json, 0);
    lks_buffer_format(
        json, "{\"id\":\"%s-%016" PRIx64 "\",\"object\":\"%s\",\"created\":%" PRId64 ",\"model\":",
        request->chat ? "chatcmpl" : "cmpl", request->id,
        request->chat ? chat_object : "text_completion", response->created);
    lks_json_write_string(json, model, strlen(model));
    lks_buffer_append_string(json, ",\"choices\":[");
}

void lks_reply_write_usage(lks_buffer *json, const lks_response *response,
                           const lks_reply *counts) {
    lks_buffer_format(json,
                      ",\"usage\":{\"prompt_tokens\":%" PRId64 ",\"completion_tokens\":%" PRId64
                      ",\"total_tokens\":%" PRId64
                      ",\"prompt_tokens_details\":{\"cached_tokens\":%" PRId64 "}}",
                      counts->prompt_tokens, counts->completion_tokens,
                      counts->prompt_tokens + counts->completion_tokens,
                      response->api->settings.deterministic ? 0 : counts->cached_tokens);
}

lks_reply lks_response_reply(const lks_response *response, lks_buffer *body) {
    if (response->failure) {
        return lks_refusal_reply(response->failure, 500, body);
    }
    lks_reply_write_heading(body, response, false);
    for (size_t i = 0; i < response->choice_count; i++) {
        write_choice(body, response, i);
    }
    lks_buffer_append_string(body, "]");
    if (response->request->chat) {
        lks_reply_write_chat_prompt(body, response);
    }
    lks_reply reply = lks_response_count(response);
    lks_reply_write_usage(body, response, &reply);
    lks_buffer_append_string(body, "}");
    reply.body = body->data;
    reply.body_length = body->length;
    return reply;
}

static const char *error_type(int status) {
    if (status == 429) {
        return "rate_limit_error";
    }
    return status >= 500 ? "server_error" : "invalid_request_error";
}

lks_reply lks_refusal_reply(const lks_refusal *refusal, int status, lks_buffer *body) {
    lks_buffer_truncate(body, 0);
    lks_buffer_append_string(body, "{\"error\":{\"message\":");
    lks_json_write_string(body, refusal->error.message, strlen(refusal->error.message));
    lks_buffer_format(body, ",\"type\":\"%s\",\"param\":null,\"code\":\"%s\"}}", error_type(status),
                      refusal->code);
    return (lks_reply){
        .status = status, .refusal = refusal, .body = body->data, .body_length = body->length};
}
