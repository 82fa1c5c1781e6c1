#include "launcher/api/chunks.h"

#include <string.h>

#include "base/memory.h"
#include "launcher/api/fields.h"
#include "launcher/api/json_text.h"
#include "launcher/api/logprobs.h"
#include "launcher/api/reply.h"

/* How much of a choice has been sent. */
typedef struct {
    bool begun;
    size_t tokens, text, reasoning;
    size_t calls, arguments; /* of the last of those calls */
    lks_text_place offset;
} cursor;

struct lks_chunks {
    const lks_response *response;
    lks_streaming streaming;
    cursor *sent; /* by choice */
};

bool lks_streaming_take(json_t *body, lks_streaming *streaming, lks_refusal *refusal) {
    const lks_fields fields = {body, refusal};
    const lks_fields options = {lks_member(body, "stream_options"), refusal};
    if (options.object && !json_is_object(options.object)) {
        return lks_field_refuse(&fields, "stream_options", "an object");
    }
    bool valid = lks_field_flag(&fields, "stream", &streaming->on) &&
                 lks_field_flag(&options, "include_usage", &streaming->usage) &&
                 lks_field_flag(&options, "continuous_usage_stats", &streaming->running_usage);
    json_object_del(body, "stream");
    return valid;
}

lks_chunks *lks_chunks_create(const lks_response *response, lks_streaming streaming) {
    lks_chunks *chunks = LKS_NEW(lks_chunks, 1);
    *chunks = (lks_chunks){response, streaming, LKS_NEW(cursor, response->choice_count)};
    return chunks;
}

void lks_chunks_destroy(lks_chunks *chunks) {
    if (chunks) {
        free(chunks->sent);
        free(chunks);
    }
}

/* The length of the text without an end that may yet become a stop string, and be cut off. No such
 * end starts in what was `sent`. */
static size_t safe_length(const lks_request *request, const lks_buffer *text, size_t sent) {
    size_t safe = text->length;
    for (size_t i = 0; i < request->stops.count && !request->include_stop; i++) {
        const lks_buffer *stop = &request->stops.items[i];
        for (size_t at = sent; at < safe; at++) {
            size_t rest = text->length - at;
            if (rest < stop->length && memcmp(text->data + at, stop->data, rest) == 0) {
                safe = at;
            }
        }
    }
    return safe;
}

/* Bytes [*sent, end) of `text`, as a view. They then count as sent. */
static lks_buffer take_text(const lks_buffer *text, size_t *sent, size_t end) {
    lks_buffer piece = {.data = end > *sent ? text->data + *sent : NULL, .length = end - *sent};
    *sent = end;
    return piece;
}

/* The same for the tokens, of which there may be none. */
static lks_scored_tokens take_tokens(const lks_scored_tokens *tokens, size_t *sent) {
    lks_scored_tokens piece = {0};
    size_t count = tokens->ids.count - *sent;
    if (count > 0) {
        piece.ids = (lks_tokens){.items = tokens->ids.items + *sent, .count = count};
    }
    if (count > 0 && tokens->scores.count > 0) {
        piece.scores.items = tokens->scores.items + *sent;
        piece.starts.items = tokens->starts.items + *sent;
        piece.scores.count = piece.starts.count = count;
    }
    *sent += count;
    return piece;
}

static void write_call_deltas(lks_buffer *json, const lks_response *response, size_t index,
                              cursor *sent) {
    const lks_choice *choice = &response->choices[index];
    bool last_grew =
        sent->calls > 0 && choice->calls.items[sent->calls - 1].arguments.length > sent->arguments;
    if (!last_grew && sent->calls == choice->calls.count) {
        return;
    }
    lks_json_write_comma(json);
    lks_buffer_append_string(json, "\"tool_calls\":[");
    for (size_t i = sent->calls - last_grew; i < choice->calls.count; i++) {
        lks_json_write_comma(json);
        lks_buffer_format(json, "{\"index\":%zu,", i);
        if (i == sent->calls) {
            lks_reply_write_call_start(json, response, index, i);
            sent->calls++;
            sent->arguments = 0;
        } else {
            lks_buffer_append_string(json, "\"function\":{");
        }
        const lks_buffer *arguments = &choice->calls.items[i].arguments;
        lks_buffer piece = take_text(arguments, &sent->arguments, arguments->length);
        lks_buffer_append_string(json, "\"arguments\":");
        lks_json_write_string(json, piece.data, piece.length);
        lks_buffer_append_string(json, "}}");
    }
    lks_buffer_append_string(json, "]");
}

static void write_delta(lks_buffer *json, const lks_response *response, size_t index,
                        const lks_buffer *echo, const lks_buffer *content, cursor *sent) {
    const lks_buffer *reasoning = &response->choices[index].reasoning;
    lks_buffer_append_string(json,
                             sent->begun ? "\"delta\":{" : "\"delta\":{\"role\":\"assistant\"");
    if (content->length > 0 || !sent->begun) {
        lks_json_write_comma(json);
        lks_buffer_append_string(json, "\"content\":");
        lks_reply_write_text(json, echo, content);
    }
    if (reasoning->length > sent->reasoning && response->request->include_reasoning) {
        lks_buffer piece = take_text(reasoning, &sent->reasoning, reasoning->length);
        lks_json_write_comma(json);
        lks_buffer_append_string(json, "\"reasoning\":");
        lks_json_write_string(json, piece.data, piece.length);
    }
    write_call_deltas(json, response, index, sent);
    lks_buffer_append_string(json, "}");
}

static void write_choice(lks_buffer *json, const lks_response *response, size_t index, bool last,
                         cursor *sent) {
    const lks_request *request = response->request;
    const lks_choice *choice = &response->choices[index];
    size_t prompt = index / request->choices;
    const lks_buffer *echo = sent->begun ? &(lks_buffer){0} : &response->prompts[prompt].echo;
    size_t end = last ? choice->text.length : safe_length(request, &choice->text, sent->text);
    lks_buffer text = take_text(&choice->text, &sent->text, end);
    lks_buffer_format(json, "{\"index\":%zu,", index);
    if (request->chat) {
        write_delta(json, response, index, echo, &text, sent);
    } else {
        lks_buffer_append_string(json, "\"text\":");
        lks_reply_write_text(json, echo, &text);
    }
    lks_scored_tokens tokens = take_tokens(&choice->tokens, &sent->tokens);
    lks_reply_write_tokens(json, response, index, &tokens, !sent->begun, &sent->offset);
    if (last) {
        lks_reply_write_reasons(json, request, choice);
    } else {
        lks_buffer_append_string(json, ",\"finish_reason\":null");
    }
    lks_buffer_append_string(json, "}");
}

static lks_reply count_choice(const lks_response *response, size_t index) {
    size_t prompt = index / response->request->choices;
    return (lks_reply){
        .prompt_tokens = (int64_t)response->request->prompts.items[prompt].tokens.count,
        .cached_tokens = response->prompts[prompt].cached_tokens,
        .completion_tokens = (int64_t)response->choices[index].tokens.ids.count,
    };
}

bool lks_chunks_next(lks_chunks *chunks, size_t index, bool last, lks_buffer *json) {
    const lks_response *response = chunks->response;
    const lks_choice *choice = &response->choices[index];
    cursor *sent = &chunks->sent[index];
    if (response->failure ||
        (!last && (choice->ended || choice->tokens.ids.count == sent->tokens))) {
        return false;
    }
    lks_reply_write_heading(json, response, true);
    write_choice(json, response, index, last, sent);
    lks_buffer_append_string(json, "]");
    if (response->request->chat && !sent->begun) {
        lks_reply_write_chat_prompt(json, response);
    }
    if (chunks->streaming.usage && chunks->streaming.running_usage) {
        lks_reply usage = count_choice(response, index);
        lks_reply_write_usage(json, response, &usage);
    } else if (chunks->streaming.usage) {
        lks_buffer_append_string(json, ",\"usage\":null");
    }
    lks_buffer_append_string(json, "}");
    sent->begun = true;
    return true;
}

lks_reply lks_chunks_reply(const lks_chunks *chunks, lks_buffer *body) {
    const lks_response *response = chunks->response;
    if (response->failure) {
        return lks_response_reply(response, body);
    }
    lks_reply reply = lks_response_count(response);
    if (chunks->streaming.usage) {
        lks_reply_write_heading(body, response, true);
        lks_buffer_append_string(body, "]");
        lks_reply_write_usage(body, response, &reply);
        lks_buffer_append_string(body, "}");
        reply.body = body->data;
        reply.body_length = body->length;
    }
    return reply;
}
