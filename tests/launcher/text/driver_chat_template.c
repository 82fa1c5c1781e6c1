/* Renders chat templates for the Python tests: a JSON case a line in, a JSON result a line out.
 *
 * A case has "files" (the model's, by name), and optionally "override" and lks_chat's fields. It
 * is rendered by "threads" threads at once, and all their results must agree. */
#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "launcher/text/chat_template.h"

static lks_buffer contents(const json_t *text) {
    lks_buffer buffer = {0};
    if (text) {
        lks_buffer_append(&buffer, json_string_value(text), json_string_length(text));
    }
    return buffer;
}

static lks_chat_template *load(const json_t *test) {
    lks_assets assets = {0};
    for (lks_asset asset = 0; asset < LKS_ASSET_COUNT; asset++) {
        assets.files[asset] =
            contents(json_object_get(json_object_get(test, "files"), lks_asset_name(asset)));
    }
    lks_buffer override = contents(json_object_get(test, "override"));
    lks_chat_template *template = lks_chat_template_load(&assets, override.data ? &override : NULL);
    lks_buffer_free(&override);
    lks_assets_free(&assets);
    return template;
}

static json_t *render(const lks_chat_template *template, const json_t *test) {
    lks_chat chat = {
        .messages = json_object_get(test, "messages"),
        .tools = json_object_get(test, "tools"),
        .documents = json_object_get(test, "documents"),
        .variables = json_object_get(test, "variables"),
        .add_generation_prompt = json_is_true(json_object_get(test, "add_generation_prompt")),
        .continue_final_message = json_is_true(json_object_get(test, "continue_final_message")),
        .now = json_integer_value(json_object_get(test, "now")),
    };
    lks_buffer prompt = {0};
    lks_error error;
    json_t *result =
        lks_chat_template_render(template, &chat, &prompt, &error)
            ? json_pack("{s:s%}", "text", prompt.data, prompt.length)
            : json_pack("{s:s, s:I}", "error", error.message, "left", (json_int_t)prompt.length);
    lks_buffer_free(&prompt);
    return result;
}

static json_t *answer(const json_t *test) {
    lks_chat_template *template = load(test);
    json_t *result = render(template, test);
    int threads = (int)json_integer_value(json_object_get(test, "threads"));
    int disagreements = 0;
#pragma omp parallel for if (threads) num_threads(threads + 1) reduction(+ : disagreements)
    for (int i = 0; i < threads; i++) {
        json_t *again = render(template, test);
        disagreements += !json_equal(again, result);
        json_decref(again);
    }
    lks_error error;
    json_object_update_new(
        result, json_pack("{s:i, s:b, s:b, s:s, s:s?}", "disagreements", disagreements, "usable",
                          lks_chat_template_check(template, &error), "takes_parts",
                          lks_chat_template_takes_parts(template, json_object_get(test, "tools")),
                          "source", lks_chat_template_source(template), "eos_token",
                          lks_chat_template_eos_token(template)));
    lks_chat_template_free(template);
    return result;
}

int main(void) {
    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, stdin) > 0) {
        json_t *test = json_loads(line, JSON_ALLOW_NUL, NULL);
        json_t *result = answer(test);
        json_dumpf(result, stdout, JSON_ENSURE_ASCII);
        putchar('\n');
        json_decref(result);
        json_decref(test);
    }
    free(line);
    return 0;
}
