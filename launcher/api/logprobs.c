#include "launcher/api/logprobs.h"

#include <math.h>
#include <string.h>

#include "launcher/api/json_text.h"

/* JSON has no infinity. */
#define LOWEST_LOGPROB (-9999.0f)

typedef struct {
    lks_buffer *json;
    const lks_api *api;
    const lks_request *request;
    lks_buffer names; /* scratch */
} logprob_writer;

typedef struct {
    int32_t token, rank;
    float logprob;
} candidate;

typedef struct {
    candidate items[LKS_MAX_TOP_LOGPROBS + 1];
    int count;
} candidates;

/* The `wanted` likeliest tokens, best first. */
static candidates likeliest(const lks_sample *score, int wanted) {
    candidates list = {0};
    for (int i = 0; i < wanted && score->top_tokens[i] != LKS_NO_TOKEN; i++) {
        list.items[list.count++] = (candidate){
            .token = score->top_tokens[i], .rank = i + 1, .logprob = score->top_logprobs[i]};
    }
    return list;
}

/* The same, followed by the actual token if it is not among them. */
static candidates likeliest_and_actual(const lks_sample *score, int32_t actual, int wanted) {
    candidates list = likeliest(score, wanted);
    for (int i = 0; i < list.count; i++) {
        if (list.items[i].token == actual) {
            return list;
        }
    }
    list.items[list.count++] =
        (candidate){.token = actual, .rank = score->rank, .logprob = score->logprob};
    return list;
}

static void add_name(logprob_writer *writer, int32_t token) {
    lks_buffer_append_string(&writer->names, "");
    if (writer->request->tokens_as_ids) {
        lks_buffer_format(&writer->names, "token_id:%d", token);
    } else {
        lks_token_text(writer->api->tokenizer, token, &writer->names);
    }
}

static void write_name(logprob_writer *writer, int32_t token) {
    lks_buffer_truncate(&writer->names, 0);
    add_name(writer, token);
    lks_json_write_string(writer->json, writer->names.data, writer->names.length);
}

static void write_logprob(lks_buffer *json, float logprob) {
    lks_json_write_float(json, logprob >= LOWEST_LOGPROB ? fminf(logprob, 0) : LOWEST_LOGPROB);
}

/* Different tokens may have one name, such as U+FFFD. Only the likeliest of them gets a member:
 * readers keep the last of equal keys, and lm-eval tells a greedy token by the largest value. */
static void write_top_map(logprob_writer *writer, int32_t token, const lks_sample *score) {
    if (!score) {
        lks_buffer_append_string(writer->json, "null");
        return;
    }
    candidates list = likeliest_and_actual(score, token, writer->request->logprobs);
    size_t starts[LKS_LENGTH(list.items) + 1] = {0};
    lks_buffer_truncate(&writer->names, 0);
    lks_buffer_append_string(writer->json, "{");
    for (int i = 0; i < list.count; i++) {
        add_name(writer, list.items[i].token);
        starts[i + 1] = writer->names.length;
        const char *name = writer->names.data + starts[i];
        size_t length = starts[i + 1] - starts[i];
        bool taken = false;
        for (int before = 0; before < i && !taken; before++) {
            taken = starts[before + 1] - starts[before] == length &&
                    memcmp(writer->names.data + starts[before], name, length) == 0;
        }
        if (!taken) {
            lks_json_write_comma(writer->json);
            lks_json_write_string(writer->json, name, length);
            lks_buffer_append_string(writer->json, ":");
            write_logprob(writer->json, list.items[i].logprob);
        }
    }
    lks_buffer_append_string(writer->json, "}");
}

static void write_token(logprob_writer *writer, int32_t token, const lks_sample *score) {
    (void)score;
    write_name(writer, token);
}

static void write_token_logprob(logprob_writer *writer, int32_t token, const lks_sample *score) {
    (void)token;
    if (score) {
        write_logprob(writer->json, score->logprob);
    } else {
        lks_buffer_append_string(writer->json, "null");
    }
}

/* Writes one token's element of a list. `score` is NULL for the first token of a prompt. */
typedef void element_writer(logprob_writer *writer, int32_t token, const lks_sample *score);

static void write_elements(logprob_writer *writer, const lks_scored_tokens *tokens,
                           element_writer *write) {
    size_t unscored = tokens->ids.count - tokens->scores.count;
    for (size_t i = 0; i < tokens->ids.count; i++) {
        lks_json_write_comma(writer->json);
        write(writer, tokens->ids.items[i],
              i < unscored ? NULL : &tokens->scores.items[i - unscored]);
    }
}

static void count_characters(const lks_buffer *text, size_t to, lks_text_place *place) {
    for (; place->bytes < to && place->bytes < text->length; place->bytes++) {
        place->characters += (text->data[place->bytes] & 0xC0) != 0x80;
    }
}

static void write_offsets(lks_buffer *json, const lks_passage *passages, int count,
                          lks_text_place *place) {
    for (const lks_passage *passage = passages; passage < passages + count; passage++) {
        if (passage > passages) {
            count_characters(passage[-1].text, SIZE_MAX, place);
            place->bytes = 0;
        }
        for (size_t i = 0; i < passage->tokens->starts.count; i++) {
            count_characters(passage->text, passage->tokens->starts.items[i], place);
            lks_json_write_comma(json);
            lks_json_write_integer(json, place->characters);
        }
    }
}

void lks_logprobs_write_completion(lks_buffer *json, const lks_api *api, const lks_request *request,
                                   const lks_passage *passages, int count, lks_text_place *place) {
    static const struct {
        const char *name;
        element_writer *write;
    } lists[] = {
        {"tokens", write_token},
        {"token_logprobs", write_token_logprob},
        {"top_logprobs", write_top_map},
    };
    logprob_writer writer = {.json = json, .api = api, .request = request};
    lks_buffer_append_string(json, "{");
    for (size_t list = 0; list < LKS_LENGTH(lists); list++) {
        lks_buffer_format(json, "\"%s\":[", lists[list].name);
        for (int i = 0; i < count; i++) {
            write_elements(&writer, passages[i].tokens, lists[list].write);
        }
        lks_buffer_append_string(json, "],");
    }
    lks_buffer_append_string(json, "\"text_offset\":[");
    write_offsets(json, passages, count, place);
    lks_buffer_append_string(json, "]}");
    lks_buffer_free(&writer.names);
}

/* Leaves the object open. */
static void start_chat_entry(logprob_writer *writer, int32_t token, float logprob) {
    lks_buffer *json = writer->json;
    lks_buffer_append_string(json, "{\"token\":");
    write_name(writer, token);
    lks_buffer_append_string(json, ",\"logprob\":");
    write_logprob(json, logprob);
    lks_buffer_append_string(json, ",\"bytes\":[");
    size_t length = 0;
    const char *bytes = lks_token_bytes(writer->api->tokenizer, token, &length);
    for (size_t i = 0; i < length; i++) {
        lks_json_write_comma(json);
        lks_json_write_integer(json, (uint8_t)bytes[i]);
    }
    lks_buffer_append_string(json, "]");
}

void lks_logprobs_write_chat(lks_buffer *json, const lks_api *api, const lks_request *request,
                             const lks_scored_tokens *tokens) {
    logprob_writer writer = {.json = json, .api = api, .request = request};
    lks_buffer_append_string(json, "{\"content\":[");
    for (size_t i = 0; i < tokens->scores.count; i++) {
        const lks_sample *score = &tokens->scores.items[i];
        lks_json_write_comma(json);
        start_chat_entry(&writer, tokens->ids.items[i], score->logprob);
        lks_buffer_append_string(json, ",\"top_logprobs\":[");
        candidates list = likeliest(score, request->logprobs);
        for (int top = 0; top < list.count; top++) {
            lks_json_write_comma(json);
            start_chat_entry(&writer, list.items[top].token, list.items[top].logprob);
            lks_buffer_append_string(json, "}");
        }
        lks_buffer_append_string(json, "]}");
    }
    lks_buffer_append_string(json, "]}");
    lks_buffer_free(&writer.names);
}

static void write_id_map(logprob_writer *writer, int32_t token, const lks_sample *score) {
    lks_buffer *json = writer->json;
    if (!score) {
        lks_buffer_append_string(json, "null");
        return;
    }
    candidates list = likeliest_and_actual(score, token, writer->request->prompt_logprobs);
    lks_buffer_append_string(json, "{");
    for (const candidate *entry = list.items; entry < list.items + list.count; entry++) {
        lks_json_write_comma(json);
        lks_buffer_format(json, "\"%d\":{\"logprob\":", entry->token);
        write_logprob(json, entry->logprob);
        lks_buffer_format(json, ",\"rank\":%d,\"decoded_token\":", entry->rank);
        write_name(writer, entry->token);
        lks_buffer_append_string(json, "}");
    }
    lks_buffer_append_string(json, "}");
}

void lks_logprobs_write_prompt(lks_buffer *json, const lks_api *api, const lks_request *request,
                               const lks_scored_tokens *tokens) {
    logprob_writer writer = {.json = json, .api = api, .request = request};
    lks_buffer_append_string(json, "[");
    write_elements(&writer, tokens, write_id_map);
    lks_buffer_append_string(json, "]");
    lks_buffer_free(&writer.names);
}
