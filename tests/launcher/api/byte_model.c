#include "tests/launcher/api/byte_model.h"

#include <string.h>

#include "tests/testing.h"

static void append_requoted(lks_buffer *buffer, const char *text) {
    for (; *text; text++) {
        lks_buffer_append(buffer, *text == '\'' ? "\"" : text, 1);
    }
}

static void write_tokenizer(lks_buffer *file) {
    append_requoted(file, "{'model': {'type': 'BPE', 'merges': [], 'vocab': {");
    int unprintable = 0; /* byte-level BPE spells these from U+0100 on */
    for (int byte = 0; byte < 256; byte++) {
        bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
        lks_buffer_format(file, "\"\\u%04x\": %d,", printable ? byte : 256 + unprintable++, byte);
    }
    append_requoted(
        file, "'hello': 256}}, 'decoder': {'type': 'ByteLevel'},"
              "'pre_tokenizer': {'type': 'ByteLevel', 'add_prefix_space': false},"
              "'added_tokens': [{'id': 257, 'content': '<s>', 'special': true},"
              "                 {'id': 258, 'content': '</s>', 'special': true}],"
              "'post_processor': {'type': 'TemplateProcessing',"
              "    'single': [{'SpecialToken': {'id': '<s>'}}, {'Sequence': {'id': 'A'}}],"
              "    'special_tokens': {'<s>': {'id': '<s>', 'ids': [257], 'tokens': ['<s>']}}}}");
}

lks_assets byte_model_assets(void) {
    lks_assets assets = {0};
    write_tokenizer(&assets.files[LKS_ASSET_TOKENIZER]);
    append_requoted(&assets.files[LKS_ASSET_CONFIG], "{'eos_token_id': 258}");
    append_requoted(&assets.files[LKS_ASSET_CHAT_TEMPLATE], "{{ messages | tojson }}");
    return assets;
}

lks_api *byte_model_api(const lks_assets *assets, lks_error *error) {
    lks_architecture architecture = {.vocabulary = BYTE_MODEL_VOCABULARY,
                                     .max_positions = BYTE_MODEL_POSITIONS};
    lks_api_settings settings = {.model_name = "bytes", .clock = 1234, .temperature = -1};
    return lks_api_create(assets, &architecture, &settings, error);
}

lks_api *byte_model(void) {
    lks_assets assets = byte_model_assets();
    lks_error error;
    lks_api *api = byte_model_api(&assets, &error);
    lks_assets_free(&assets);
    if (!api) {
        fail_msg("%s", error.message);
    }
    return api;
}

json_t *test_json(const char *text) {
    lks_buffer requoted = {0};
    append_requoted(&requoted, text);
    json_t *value = json_loads(requoted.data, JSON_ALLOW_NUL | JSON_DECODE_ANY, NULL);
    lks_buffer_free(&requoted);
    if (!value) {
        fail_msg("not JSON: %s", text);
    }
    return value;
}

lks_request test_request(const lks_api *api, const char *body) {
    lks_call call = {.body = test_json(body), .key = "key", .key_length = strlen("key")};
    lks_request request;
    lks_refusal refusal;
    if (!lks_request_parse(api, &call, &request, &refusal)) {
        fail_msg("%s: %s", body, refusal.error.message);
    }
    json_decref(call.body);
    return request;
}
