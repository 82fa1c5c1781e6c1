/* driver_tokenizer TOKENIZER.JSON answers each line of standard input with a line:
 *   {"text": T, "special": B}                  {"ids": [...], "seconds": CPU time}
 *   {"ids": [...], "prompt": [...], "skip": B} {"pieces": [one for each id, and the last]}
 *   {"name": N}                                {"id": I, "text": T, "bytes": [...]}
 * It exits with 2 if the tokenizer is refused. */
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "base/file.h"
#include "base/log.h"
#include "launcher/text/detokenizer.h"

static json_t *take_text(lks_buffer *text) {
    json_t *string = json_stringn(text->data ? text->data : "", text->length);
    lks_buffer_free(text);
    return string ? string : json_null(); /* jansson refuses what is not valid UTF-8 */
}

static lks_tokens read_ids(const json_t *list) {
    lks_tokens ids = {0};
    for (size_t i = 0; i < json_array_size(list); i++) {
        LKS_PUSH(&ids, (int32_t)json_integer_value(json_array_get(list, i)));
    }
    return ids;
}

static json_t *encode(const lks_tokenizer *tokenizer, const json_t *request) {
    const json_t *text = json_object_get(request, "text");
    bool special = json_is_true(json_object_get(request, "special"));
    lks_tokens tokens = {0};
    lks_error error;
    clock_t start = clock();
    bool ok = lks_tokenizer_encode(tokenizer, json_string_value(text), json_string_length(text),
                                   special, &tokens, &error);
    double seconds = (double)(clock() - start) / CLOCKS_PER_SEC;
    json_t *ids = json_array();
    for (size_t i = 0; i < tokens.count; i++) {
        json_array_append_new(ids, json_integer(tokens.items[i]));
    }
    free(tokens.items);
    return json_pack("{s:o, s:f, s:s*}", "ids", ids, "seconds", seconds, "error",
                     ok ? NULL : error.message);
}

static json_t *decode(const lks_tokenizer *tokenizer, const json_t *request) {
    lks_tokens prompt = read_ids(json_object_get(request, "prompt"));
    lks_tokens ids = read_ids(json_object_get(request, "ids"));
    lks_detokenizer detokenizer = lks_detokenizer_start(
        tokenizer, json_is_true(json_object_get(request, "skip")), prompt.items, prompt.count);
    json_t *pieces = json_array();
    lks_buffer text = {0};
    for (size_t i = 0; i < ids.count; i++) {
        lks_detokenizer_push(&detokenizer, ids.items[i], &text);
        json_array_append_new(pieces, take_text(&text));
    }
    lks_detokenizer_finish(&detokenizer, &text);
    json_array_append_new(pieces, take_text(&text));
    lks_detokenizer_free(&detokenizer);
    free(prompt.items);
    free(ids.items);
    return json_pack("{s:o}", "pieces", pieces);
}

static json_t *look_up(const lks_tokenizer *tokenizer, const json_t *request) {
    const json_t *name = json_object_get(request, "name");
    int32_t id = lks_tokenizer_find(tokenizer, json_string_value(name), json_string_length(name));
    size_t length;
    const char *bytes = lks_token_bytes(tokenizer, id, &length);
    json_t *values = json_array();
    for (size_t i = 0; i < length; i++) {
        json_array_append_new(values, json_integer((uint8_t)bytes[i]));
    }
    lks_buffer text = {0};
    lks_token_text(tokenizer, id, &text);
    return json_pack("{s:i, s:o, s:o}", "id", id, "text", take_text(&text), "bytes", values);
}

static json_t *answer(const lks_tokenizer *tokenizer, const json_t *request) {
    if (json_object_get(request, "text")) {
        return encode(tokenizer, request);
    }
    return json_object_get(request, "ids") ? decode(tokenizer, request)
                                           : look_up(tokenizer, request);
}

int main(int count, char **arguments) {
    lks_error error = {"usage: driver_tokenizer TOKENIZER.JSON"};
    lks_buffer file = {0};
    lks_tokenizer *tokenizer = NULL;
    if (count == 2 && lks_file_read(arguments[1], INT32_MAX, &file, &error)) {
        tokenizer = lks_tokenizer_load(file.data, file.length, &error);
    }
    lks_buffer_free(&file);
    if (!tokenizer) {
        lks_log("%s", error.message);
        return 2;
    }
    json_t *request;
    while ((request = json_loadf(stdin, JSON_DISABLE_EOF_CHECK | JSON_ALLOW_NUL, NULL))) {
        json_t *reply = answer(tokenizer, request);
        json_dumpf(reply, stdout, JSON_COMPACT | JSON_ENSURE_ASCII);
        putchar('\n');
        json_decref(reply);
        json_decref(request);
    }
    lks_tokenizer_free(tokenizer);
    return 0;
}
