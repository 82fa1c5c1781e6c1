/* Scripted answers in each chat format. Every byte is a token, so headers arrive in pieces. */
#include <string.h>

#include "launcher/api/chunks.h"
#include "launcher/api/reply.h"
#include "launcher/text/detokenizer.h"
#include "tests/launcher/api/byte_model.h"
#include "tests/testing.h"

#define CHAT(fields) "{'messages': [{'role': 'user', 'content': 'Hi'}]" fields "}"
#define NEXT "<|end|><|start|>assistant"
#define THINK "<|channel|>analysis<|message|>"
#define FINAL "<|channel|>final<|message|>"

#define TOOLS "'tools': [{'function': {'name': 'f', 'parameters': {'properties': " TYPES "}}}]"
#define TYPES                                                                                      \
    "{'s': {'type': 'string'}, 'b': {'type': 'boolean'}, 'o': {'anyOf': [{'type': 'string'}, "     \
    "{'type': 'null'}]}}"
#define CALL(json) "<tool_call>\n" json "\n</tool_call>"

#define HARMONY_TEMPLATE                                                                           \
    "{% for m in messages %}<|start|>{{ m.role }}"                                                 \
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.thinking }}{{ m.content }}"  \
    "<|end|>{% endfor %}{{ 'TOOLS' if tools }}{{ '<|start|>assistant' if add_generation_prompt }}"
#define TAGS_TEMPLATE                                                                              \
    "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}<s>assistant{{ start }}"

typedef struct {
    const char *template;
    const char *marks[LKS_MAX_MARKS]; /* those with a bar are special */
} family;

static const family GPT_OSS = {HARMONY_TEMPLATE,
                               {"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>",
                                "<|end|>", "<|call|>", "<|return|>"}};
static const family QWEN = {TAGS_TEMPLATE, {"<think>", "</think>", "<tool_call>", "</tool_call>"}};
static const family QWEN_XML = {TAGS_TEMPLATE "{# <function= #}<think>{{ '\\n' }}",
                                {"<think>", "</think>", "<tool_call>", "</tool_call>"}};
static const family GEMMA = {TAGS_TEMPLATE,
                             {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>",
                              LKS_QUOTE_MARK, "<|tool_response>", "<turn|>"}};
static const family LLAMA = {TAGS_TEMPLATE, {"<|python_tag|>"}};

static lks_api *family_model(const family *model) {
    lks_assets assets = byte_model_assets();
    lks_buffer *file = &assets.files[LKS_ASSET_TOKENIZER];
    json_t *tokenizer = json_loads(file->data, 0, NULL);
    for (int mark = 0; model->marks[mark]; mark++) {
        json_array_append_new(json_object_get(tokenizer, "added_tokens"),
                              json_pack("{s:i, s:s, s:b}", "id", BYTE_MODEL_VOCABULARY + mark,
                                        "content", model->marks[mark], "special",
                                        strchr(model->marks[mark], '|') != NULL));
    }
    char *text = json_dumps(tokenizer, 0);
    lks_buffer_truncate(file, 0);
    lks_buffer_append_string(file, text);
    lks_buffer_truncate(&assets.files[LKS_ASSET_CHAT_TEMPLATE], 0);
    lks_buffer_append_string(&assets.files[LKS_ASSET_CHAT_TEMPLATE], model->template);
    lks_architecture architecture = {.vocabulary = BYTE_MODEL_VOCABULARY + LKS_MAX_MARKS,
                                     .max_positions = BYTE_MODEL_POSITIONS};
    lks_api_settings settings = {.model_name = "chat", .temperature = -1};
    lks_api *api = lks_api_create(&assets, &architecture, &settings, &(lks_error){{0}});
    assert_non_null(api);
    free(text);
    json_decref(tokenizer);
    lks_assets_free(&assets);
    return api;
}

/* Adds a delta to what came before, as a client does. Empty text counts as none. */
static void join(json_t *whole, json_t *delta) {
    const char *name;
    json_t *part;
    json_object_foreach(delta, name, part) {
        const char *before = json_string_value(json_object_get(whole, name));
        if (json_string_length(part) > 0) {
            json_object_set_new(
                whole, name, json_sprintf("%s%s", before ? before : "", json_string_value(part)));
        } else if (json_is_object(part) || json_is_array(part)) {
            if (!json_object_get(whole, name)) {
                json_object_set_new(whole, name,
                                    json_is_array(part) ? json_array() : json_object());
            }
            join(json_object_get(whole, name), part);
        }
    }
    for (size_t i = 0; i < json_array_size(delta); i++) {
        part = json_array_get(delta, i);
        const json_t *index = json_object_get(part, "index");
        size_t at = index ? (size_t)json_integer_value(index) : i;
        if (at == json_array_size(whole)) {
            json_array_append_new(whole, json_object());
        }
        join(json_array_get(whole, at), part);
    }
}

static void join_next_chunk(json_t *streamed, lks_chunks *chunks, bool last) {
    lks_buffer text = {0};
    assert_true(lks_chunks_next(chunks, 0, last, &text));
    json_t *chunk = json_loads(text.data, JSON_REJECT_DUPLICATES, NULL);
    join(streamed, json_object_get(json_array_get(json_object_get(chunk, "choices"), 0), "delta"));
    json_decref(chunk);
    lks_buffer_free(&text);
}

/* The only choice of the response, when the model writes `script` until something stops it. The
 * stream must add up to the same message. */
static json_t *answer(const family *model, const char *body, const char *script) {
    lks_api *api = family_model(model);
    lks_request request = test_request(api, body);
    lks_response *response = lks_response_create(api, &request);
    lks_tokens tokens = {0};
    assert_true(lks_tokenizer_encode(api->tokenizer, script, strlen(script), false, &tokens,
                                     &(lks_error){{0}}));
    lks_chunks *chunks = lks_chunks_create(response, (lks_streaming){.on = true});
    json_t *streamed = json_object();
    bool stopped = false;
    for (size_t i = 0; i < tokens.count && !stopped; i++) {
        lks_event event = {.kind = LKS_EVENT_TOKEN, .token = tokens.items[i]};
        lks_response_add(response, 0, &event, NULL);
        if (!response->choices[0].ended) {
            join_next_chunk(streamed, chunks, false);
        }
        stopped = lks_tokens_find(&request.stop_tokens, event.token) < request.stop_tokens.count;
    }
    lks_event last = {.kind = LKS_EVENT_FINISH,
                      .finish = stopped ? LKS_FINISH_STOP : LKS_FINISH_LENGTH};
    lks_response_add(response, 0, &last, NULL);
    join_next_chunk(streamed, chunks, true);
    lks_buffer text = {0};
    lks_response_reply(response, &text);
    json_t *reply = json_loads(text.data, JSON_REJECT_DUPLICATES, NULL);
    json_t *choice = json_incref(json_array_get(json_object_get(reply, "choices"), 0));
    assert_non_null(choice);
    json_t *whole = json_object();
    join(whole, json_object_get(choice, "message"));
    assert_true(json_equal(streamed, whole));
    json_decref(whole);
    json_decref(streamed);
    lks_chunks_destroy(chunks);
    json_decref(reply);
    lks_buffer_free(&text);
    free(tokens.items);
    lks_response_destroy(response);
    lks_request_free(&request);
    lks_api_destroy(api);
    return choice;
}

/* `expected` is [finish_reason, reasoning, content], and then each call's function. */
static void assert_message(const family *model, const char *body, const char *script,
                           const char *expected) {
    json_t *choice = answer(model, body, script);
    json_t *message = json_object_get(choice, "message");
    json_t *found =
        json_pack("[O, O, O]", json_object_get(choice, "finish_reason"),
                  json_object_get(message, "reasoning"), json_object_get(message, "content"));
    const json_t *calls = json_object_get(message, "tool_calls");
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const json_t *call = json_array_get(calls, i);
        assert_string_equal(json_string_value(json_object_get(call, "type")), "function");
        assert_false(i > 0 && json_equal(json_object_get(call, "id"),
                                         json_object_get(json_array_get(calls, 0), "id")));
        json_array_append(found, json_object_get(call, "function"));
    }
    json_t *wanted = test_json(expected);
    if (!json_equal(found, wanted)) {
        fail_msg("%s\nis not %s", json_dumps(message, 0), expected);
    }
    json_decref(wanted);
    json_decref(found);
    json_decref(choice);
}

TEST(channels_go_to_their_fields) {
    assert_message(&GPT_OSS, CHAT(""), THINK "Hm, é." NEXT FINAL "Yes.<|return|>more",
                   "['stop', 'Hm, é.', 'Yes.']");
    assert_message(&GPT_OSS, CHAT(""), FINAL "<|return|>", "['stop', null, '']");
    assert_message(
        &GPT_OSS, CHAT(", 'skip_special_tokens': false, 'include_stop_str_in_output': true"),
        THINK "a" NEXT THINK "b" NEXT "<|channel|>commentary<|message|>c" NEXT FINAL "d<|return|>",
        "['stop', 'a\\nb', 'c\\nd']");
    assert_message(&GPT_OSS, CHAT(", 'include_reasoning': false"),
                   THINK "a" NEXT FINAL "b<|return|>", "['stop', null, 'b']");
}

TEST(an_answer_that_is_cut_off_keeps_what_it_has) {
    assert_message(&GPT_OSS, CHAT(""), THINK "Hm", "['length', 'Hm', null]");
    assert_message(&GPT_OSS, CHAT(""), THINK "Hm" NEXT "<|channel|>fin", "['length', 'Hm', null]");
    assert_message(&GPT_OSS, CHAT(""), "<|channel|>", "['length', null, null]");
    assert_message(&GPT_OSS, CHAT(""), THINK "Hm" NEXT FINAL "Ye", "['length', 'Hm', 'Ye']");
    assert_message(&GPT_OSS, CHAT(""), "<|channel|>commentary to=functions.f<|message|>[1,",
                   "['length', null, null, {'name': 'f', 'arguments': '[1,'}]");
}

TEST(a_message_to_a_function_is_a_call) {
    const char *scripts[] = {
        THINK "a" NEXT
              "<|channel|>commentary to=functions.get.x <|constrain|>json<|message|>{}<|call|>b",
        THINK "a" NEXT
              "<|channel|>commentary to=functions.get.x<|constrain|>json<|message|>{}<|call|>",
        THINK "a" NEXT " to=functions.get.x<|channel|>commentary json<|message|>{}<|call|>",
        THINK "a" NEXT "<|channel|>analysis to=functions.get.x<|message|>{}<|call|>",
    };
    for (size_t i = 0; i < LKS_LENGTH(scripts); i++) {
        assert_message(&GPT_OSS, CHAT(""), scripts[i],
                       "['tool_calls', 'a', null, {'name': 'get.x', 'arguments': '{}'}]");
    }
    assert_message(&GPT_OSS, CHAT(""),
                   "<|channel|>commentary<|message|>Wait." NEXT " to=functions.f<|message|>1" NEXT
                   " to=functions.g<|message|><|call|>",
                   "['tool_calls', null, 'Wait.', {'name': 'f', 'arguments': '1'}, {'name': 'g', "
                   "'arguments': ''}]");
    assert_message(&GPT_OSS, CHAT(""), "<|channel|>commentary to=python<|message|>1+1<|call|>",
                   "['stop', '1+1', null]");
}

TEST(broken_markup_loses_no_text) {
    assert_message(&GPT_OSS, CHAT(""), "Plain.<|return|>", "['stop', null, 'Plain.']");
    assert_message(&GPT_OSS, CHAT(""), THINK "a" FINAL "b<|message|>c<|return|>",
                   "['stop', 'a', 'bc']");
    assert_message(&GPT_OSS, CHAT(""), "<|channel|>other<|message|>a", "['length', null, 'a']");
    assert_message(&GPT_OSS, CHAT(""), FINAL "to=functions.f channel=analysis",
                   "['length', null, 'to=functions.f channel=analysis']");
}

TEST(stop_strings_see_only_the_content) {
    assert_message(&GPT_OSS, CHAT(", 'stop': ['.', 'final']"), THINK "a.b" NEXT FINAL "c.d",
                   "['stop', 'a.b', 'c']");
}

TEST(a_continued_message_stays_on_its_channel) {
    assert_message(&GPT_OSS,
                   "{'messages': [{'role': 'assistant', 'content': 'One'}], 'echo': true, "
                   "'continue_final_message': true}",
                   ", two<|return|>", "['stop', null, 'One, two']");
}

TEST(a_completion_is_not_parsed) {
    json_t *choice =
        answer(&GPT_OSS, "{'prompt': 'a', 'skip_special_tokens': false}", THINK "b<|call|>c");
    assert_string_equal(json_string_value(json_object_get(choice, "text")), THINK "b");
    json_decref(choice);
}

static void assert_prompt(const char *body, const char *expected) {
    lks_api *api = family_model(&GPT_OSS);
    lks_request request = test_request(api, body);
    const lks_tokens *tokens = &request.prompts.items[0].tokens;
    lks_buffer text = {0};
    lks_detokenize(api->tokenizer, tokens->items, tokens->count, true, &text);
    assert_string_equal(text.data, expected);
    lks_buffer_free(&text);
    lks_request_free(&request);
    lks_api_destroy(api);
}

TEST(the_template_gets_reasoning_and_tools_as_the_format_needs) {
    assert_prompt("{'messages': [{'role': 'assistant', 'content': null, 'reasoning': 'Hm'}]}",
                  "assistantfinalHmassistant");
    assert_prompt("{'messages': [{'role': 'assistant', 'content': 'a', 'reasoning': 'Hm'}]}",
                  "assistantfinalaassistant");
    assert_prompt(CHAT(", 'tools': [{}]"), "userHiTOOLSassistant");
    assert_prompt(CHAT(", 'tools': [{}], 'tool_choice': 'none'"), "userHiassistant");
}

TEST(thinking_is_reasoning) {
    assert_message(&QWEN, CHAT(""), "<think>\na\n\né\n</think>\n\nYes.\n</s>",
                   "['stop', 'a\\n\\né', 'Yes.\\n']");
    assert_message(&QWEN, CHAT(""), "<think>\nHm", "['length', 'Hm', null]");
    assert_message(&QWEN, CHAT(""), "<think>\n\n</think>\n\n</s>", "['stop', null, '']");
    assert_message(&QWEN, CHAT(""), "\nUse <think>a</think>",
                   "['length', null, '\\nUse <think>a</think>']");
    assert_message(&QWEN, CHAT(", 'stop': '.'"), "<think>a.b</think>c.d", "['stop', 'a.b', 'c']");
}

TEST(the_prompt_may_open_and_close_the_thinking) {
    assert_message(&QWEN_XML, CHAT(""), "a\n</think>\n\nb</s>", "['stop', 'a', 'b']");
    assert_message(&QWEN,
                   CHAT(", 'chat_template_kwargs': {'start': '<think>\\n\\n</think>\\n\\n'}"),
                   "\nb</s>", "['stop', null, '\\nb']");
    assert_message(&QWEN, "{'messages': [{'role': 'user', 'content': '<think>'}]}", "b</s>",
                   "['stop', null, 'b']");
}

TEST(json_in_tags_is_a_call) {
    assert_message(&QWEN, CHAT(", " TOOLS),
                   "<think>\nUse <tool_call>\n</think>\n\nWait.\n<tool_call>\n"
                   "{\"name\": \"f\", \"arguments\": {\"\": [0.1,99999999999999999999]}}\n"
                   "</tool_call>\n<tool_call>{\"name\": \"g\"}</tool_call>\n</s>",
                   "['tool_calls', 'Use <tool_call>', 'Wait.', {'name': 'f', 'arguments': "
                   "'{\\'\\': [0.1,99999999999999999999]}'}, {'name': 'g', 'arguments': '{}'}]");
    assert_message(&QWEN, CHAT(", " TOOLS),
                   "<tool_call>{\"arguments\": \"{ }\", \"name\": \"f\"}</s>",
                   "['tool_calls', null, null, {'name': 'f', 'arguments': '{ }'}]");
}

TEST(what_is_no_call_stays_content) {
    assert_message(&QWEN, CHAT(", " TOOLS), "a\n" CALL("{\"name\": f}") "b</s>",
                   "['stop', null, 'a\\n<tool_call>\\n{\\'name\\': f}\\n</tool_call>b']");
    assert_message(&QWEN, CHAT(", " TOOLS), "<tool_call>{\"name\"",
                   "['length', null, '<tool_call>{\\'name\\'']");
    const char *text = "['stop', null, '<tool_call>\\n{\\'name\\': \\'f\\'}\\n</tool_call>']";
    assert_message(&QWEN, CHAT(""), CALL("{\"name\": \"f\"}") "</s>", text);
    assert_message(&QWEN, CHAT(", 'tool_choice': 'none', " TOOLS), CALL("{\"name\": \"f\"}") "</s>",
                   text);
    assert_message(&LLAMA, CHAT(", " TOOLS), "{\"name\": \"Al\"}</s>",
                   "['stop', null, '{\\'name\\': \\'Al\\'}']");
    assert_message(&LLAMA, CHAT(", " TOOLS), "<|python_tag|>print(1)</s>",
                   "['stop', null, 'print(1)']");
}

TEST(xml_parameters_take_their_types_from_the_tools) {
    assert_message(&QWEN_XML, CHAT(", " TOOLS),
                   "</think>\n\n<tool_call>\n<function=f>\n<parameter=s>\n1\n</parameter>\n"
                   "<parameter=b>\nTrue\n</parameter>\n<parameter=o>\nnull\n</parameter>\n"
                   "<parameter=x>\n[1]\n</parameter>\n<parameter=y>\na b\n</parameter>\n"
                   "</function>\n</tool_call></s>",
                   "['tool_calls', null, null, {'name': 'f', 'arguments': '{\\'s\\': \\'1\\', "
                   "\\'b\\': true, \\'o\\': null, \\'x\\': [1], \\'y\\': \\'a b\\'}'}]");
}

TEST(llama_calls_with_or_without_its_tag) {
    assert_message(&LLAMA, CHAT(", " TOOLS), "\n{\"name\": \"f\", \"parameters\": {}}</s>",
                   "['tool_calls', null, null, {'name': 'f', 'arguments': '{}'}]");
    assert_message(&LLAMA, CHAT(", " TOOLS),
                   "<|python_tag|>{\"name\": \"f\", \"parameters\": {}}; {\"name\": \"g\"}</s>",
                   "['tool_calls', null, null, {'name': 'f', 'arguments': '{}'}, {'name': 'g', "
                   "'arguments': '{}'}]");
}

TEST(gemma_thinks_on_a_channel) {
    assert_message(&GEMMA, CHAT(""), "<|channel>thought\nHm.\n\nYes.\n<channel|>Hi.\n<turn|>",
                   "['stop', 'Hm.\\n\\nYes.', 'Hi.\\n']");
    assert_message(&GEMMA, CHAT(", 'chat_template_kwargs': {'start': '<|channel>thought\\n'}"),
                   "Hm.<channel|>Hi.<turn|>", "['stop', 'Hm.', 'Hi.']");
    assert_message(&GEMMA, CHAT(""), "<|channel>thought\n<channel|>Hi.<turn|>",
                   "['stop', null, 'Hi.']");
}

#define QUOTED(text) LKS_QUOTE_MARK text LKS_QUOTE_MARK

TEST(gemma_calls_with_bare_keys) {
    assert_message(
        &GEMMA, CHAT(", " TOOLS),
        "<|tool_call>call:f{s:" QUOTED("a,b:}") ",n:[1.5,{" QUOTED(
            "k") ":null},[]],b:true}<tool_call|>"
                 "<|tool_call>call:g{}<tool_call|><|tool_response>",
        "['tool_calls', null, null, {'name': 'f', 'arguments': '{\\'s\\': \\'a,b:}\\', "
        "\\'n\\': [1.5, {\\'k\\': null}, []], \\'b\\': true}'}, {'name': 'g', 'arguments': '{}'}]");
    assert_message(&GEMMA, CHAT(", " TOOLS), "<|tool_call>call:f{s:oops}<tool_call|><turn|>",
                   "['stop', null, 'call:f{s:oops}']");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(channels_go_to_their_fields),
        cmocka_unit_test(an_answer_that_is_cut_off_keeps_what_it_has),
        cmocka_unit_test(a_message_to_a_function_is_a_call),
        cmocka_unit_test(broken_markup_loses_no_text),
        cmocka_unit_test(stop_strings_see_only_the_content),
        cmocka_unit_test(a_continued_message_stays_on_its_channel),
        cmocka_unit_test(a_completion_is_not_parsed),
        cmocka_unit_test(the_template_gets_reasoning_and_tools_as_the_format_needs),
        cmocka_unit_test(thinking_is_reasoning),
        cmocka_unit_test(the_prompt_may_open_and_close_the_thinking),
        cmocka_unit_test(json_in_tags_is_a_call),
        cmocka_unit_test(what_is_no_call_stays_content),
        cmocka_unit_test(xml_parameters_take_their_types_from_the_tools),
        cmocka_unit_test(gemma_thinks_on_a_channel),
        cmocka_unit_test(gemma_calls_with_bare_keys),
        cmocka_unit_test(llama_calls_with_or_without_its_tag),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
