#include "launcher/batch/result_line.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "launcher/api/json_text.h"

#define ID_FAMILY "batch_req_v"
#define ID_PREFIX ID_FAMILY "1_"
#define DIGEST_FORMAT "%016" PRIx64 "%016" PRIx64

void lks_result_line_write(lks_buffer *line, const lks_stamp *stamp, const lks_buffer *custom_id,
                           int64_t input_line, const lks_reply *reply) {
    lks_buffer_format(
        line,
        "{\"id\":\"" ID_PREFIX "%016" PRIx64 "_%" PRIx64 "_" DIGEST_FORMAT "\",\"custom_id\":",
        stamp->model, (uint64_t)stamp->clock, stamp->request.high, stamp->request.low);
    lks_json_write_string(line, custom_id->data, custom_id->length);
    lks_buffer_format(line,
                      ",\"response\":{\"status_code\":%d,\"request_id\":\"req_" DIGEST_FORMAT
                      "\",\"body\":",
                      reply->status, stamp->request.high, stamp->request.low);
    lks_buffer_append(line, reply->body, reply->body_length);
    if (!reply->refusal) {
        lks_buffer_append_string(line, "},\"error\":null}\n");
        return;
    }
    const char *message = reply->refusal->error.message;
    lks_buffer_format(line, "},\"error\":{\"code\":\"%s\",\"message\":", reply->refusal->code);
    lks_json_write_string(line, message, strlen(message));
    lks_buffer_format(line, ",\"line\":%" PRId64 "}}\n", input_line);
}

static bool read_stamp(const char *id, lks_stamp *stamp) {
    uint64_t clock = 0;
    int used = 0;
    sscanf(id, ID_PREFIX "%16" SCNx64 "_%12" SCNx64 "_%16" SCNx64 "%16" SCNx64 "%n", &stamp->model,
           &clock, &stamp->request.high, &stamp->request.low, &used);
    stamp->clock = (int64_t)clock;
    return used > 0 && id[used] == '\0';
}

static bool was_cut_off(const json_t *body) {
    const json_t *generated = json_object_get(json_object_get(body, "usage"), "completion_tokens");
    const json_t *choices = json_object_get(body, "choices");
    for (size_t i = 0; json_number_value(generated) > 0 && i < json_array_size(choices); i++) {
        const json_t *reason = json_object_get(json_array_get(choices, i), "finish_reason");
        if (json_is_string(reason) && strcmp(json_string_value(reason), "length") == 0) {
            return true;
        }
    }
    return false;
}

/* jansson refuses U+0000 in a key, where `top_logprobs` may have it. Nothing that is read here
 * changes if that becomes U+0001. */
static json_t *parse_line(const char *text, size_t length) {
    static const char zero[] = "\\u0000";
    char *copy = lks_duplicate(text, length);
    for (char *found = strstr(copy, zero); found; found = strstr(found, zero)) {
        found[strlen(zero) - 1] = '1';
    }
    json_t *value = json_loadb(copy, length, 0, NULL);
    free(copy);
    return value;
}

lks_result_line lks_result_line_read(const char *text, size_t length) {
    json_t *object = parse_line(text, length);
    lks_result_line line = {.kind = json_is_object(object) ? LKS_LINE_FOREIGN : LKS_LINE_DAMAGED};
    const char *id = json_string_value(json_object_get(object, "id"));
    const json_t *response = json_object_get(object, "response");
    if (id && response && read_stamp(id, &line.stamp)) {
        bool answered = json_number_value(json_object_get(response, "status_code")) == 200;
        line.kind = answered ? LKS_LINE_ANSWER : LKS_LINE_ERROR;
        line.cut_off = was_cut_off(json_object_get(response, "body"));
    } else if (id && strncmp(id, ID_FAMILY, strlen(ID_FAMILY)) == 0 &&
               strncmp(id, ID_PREFIX, strlen(ID_PREFIX)) != 0) {
        line.kind = LKS_LINE_OTHER_VERSION;
    }
    json_decref(object);
    return line;
}
