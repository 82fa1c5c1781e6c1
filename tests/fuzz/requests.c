/* Reads the input as a batch file for the Qwen3 miniature, and checks each request. One that passes
 * must be what the engine is promised, and the line of one that does not must be strict JSON. */
#include "launcher/api/reply.h"
#include "launcher/batch/input.h"
#include "launcher/batch/result_line.h"
#include "tests/fuzz/fuzzing.h"

static const lks_api *miniature(void) {
    static lks_api *api; /* libFuzzer gives a target no other place for it */
    if (!api) {
        lks_assets assets = {0};
        lks_architecture architecture;
        lks_error error;
        require(lks_assets_read("tests/miniatures/qwen3", &assets, &error) &&
                lks_architecture_parse(&assets, &architecture, &error));
        lks_api_settings settings = {.model_name = "miniature", .temperature = -1};
        api = lks_api_create(&assets, &architecture, &settings, &error);
        lks_architecture_free(&architecture);
        lks_assets_free(&assets);
    }
    return api;
}

static void check_generation(const lks_api *api, lks_generation generation) {
    require(generation.prompt_tokens > 0 && generation.choices > 0 && generation.max_tokens >= 0);
    require(generation.prompt_tokens + generation.max_tokens <= api->settings.max_model_len);
    for (int i = 0; i < generation.prompt_tokens; i++) {
        require(generation.prompt[i] >= 0 && generation.prompt[i] < api->vocabulary);
    }
    for (int i = 0; i < generation.stop_token_count; i++) {
        require(generation.stop_tokens[i] >= 0 && generation.stop_tokens[i] < api->vocabulary);
    }
    for (int i = 0; i < generation.bias_count; i++) {
        require(generation.biases[i].token >= 0 && generation.biases[i].token < api->vocabulary);
    }
}

static void check_refusal(const lks_entry *entry, const lks_refusal *refusal) {
    lks_buffer body = {0};
    lks_buffer line = {0};
    lks_reply reply = lks_refusal_reply(refusal, 400, &body);
    lks_result_line_write(&line, &(lks_stamp){0}, &entry->envelope.custom_id, entry->line, &reply);
    json_t *parsed = json_loadb(line.data, line.length, JSON_ALLOW_NUL, NULL);
    require(parsed && memchr(line.data, '\n', line.length) == line.data + line.length - 1);
    json_decref(parsed);
    lks_buffer_free(&line);
    lks_buffer_free(&body);
}

static void check_entry(const lks_api *api, const lks_entry *entry) {
    lks_call call = lks_entry_call(entry);
    lks_refusal refusal = entry->envelope.refusal;
    lks_request request;
    if (!call.body || !lks_request_parse(api, &call, &request, &refusal)) {
        check_refusal(entry, &refusal);
        return;
    }
    lks_call_summarise(api, &call);
    for (size_t i = 0; i < request.prompts.count; i++) {
        check_generation(api, lks_request_generation(&request, i));
    }
    lks_request_free(&request);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    memory_file file = memory_file_of(data, size);
    lks_error error;
    lks_input *input = lks_input_open(file.path, (lks_batch_part){.count = 1}, &error);
    lks_entry entry;
    while (input && lks_input_next(input, &entry, &error) == LKS_READ_ONE) {
        check_entry(miniature(), &entry);
        lks_entry_free(&entry);
    }
    lks_input_close(input);
    close(file.descriptor);
    return 0;
}
