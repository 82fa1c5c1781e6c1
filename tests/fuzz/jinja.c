/* Compiles the input as a template and renders it, under limits small enough to keep runs short.
 * Whatever comes out, text or message, must be valid UTF-8. */
#include "launcher/text/jinja/jinja.h"
#include "base/array.h"
#include "tests/fuzz/fuzzing.h"

static const char MESSAGES[] =
    "[{\"role\": \"user\", \"content\": \" h\\u00e9llo \\ud83d\\ude42\\n\"},"
    " {\"role\": \"assistant\", \"content\": [{\"type\": \"text\", \"text\": \"a b\"}],"
    "  \"tool_calls\": [{\"function\": {\"name\": \"f\", \"arguments\": {\"x\": [1, 2.5, "
    "null]}}}]}]";

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    lks_error error = {0};
    lks_jinja_template *template = lks_jinja_compile((const char *)data, size, &error);
    if (template) {
        json_t *messages = json_loads(MESSAGES, 0, NULL);
        lks_jinja_variable variables[] = {{"messages", messages}, {"tools", NULL}};
        lks_jinja_input input = {
            .variables = variables,
            .variable_count = LKS_LENGTH(variables),
            .limits = {.steps = 20000, .text_bytes = 1 << 16, .memory_bytes = 1 << 20},
        };
        lks_buffer output = {0};
        if (lks_jinja_render(template, &input, &output, &error)) {
            require_utf8(output.data, output.length);
        }
        lks_jinja_loops_over(template, "content");
        lks_buffer_free(&output);
        json_decref(messages);
        lks_jinja_free(template);
    }
    require_utf8(error.message, strlen(error.message));
    return 0;
}
