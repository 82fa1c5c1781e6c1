/* Defaults, digests and conversations. test_refusals.py has the errors. */
#include <string.h>

#include "launcher/text/detokenizer.h"
#include "tests/launcher/api/byte_model.h"
#include "tests/testing.h"

static lks_api *model_with(lks_asset asset, const char *contents, lks_error *error) {
    lks_assets assets = byte_model_assets();
    lks_buffer_truncate(&assets.files[asset], 0);
    lks_buffer_append_string(&assets.files[asset], contents);
    lks_api *api = byte_model_api(&assets, error);
    lks_assets_free(&assets);
    return api;
}

TEST(generation_config_gives_defaults_and_stop_tokens) {
    lks_error error;
    lks_api *api = model_with(LKS_ASSET_GENERATION_CONFIG,
                              "\xEF\xBB\xBF{\"temperature\": 0.5, \"top_k\": 20, \"top_p\": null, "
                              "\"eos_token_id\": [7, 9, 100000]}",
                              &error);
    lks_request request = test_request(api, "{'prompt': 'a', 'top_k': 3.0, 'temperature': null,"
                                            " 'stop_token_ids': [9, 1, 1]}");
    assert_true(request.sampling.temperature == 0.5f && request.sampling.top_p == 1);
    assert_int_equal(request.sampling.top_k, 3);
    assert_int_equal(request.stop_tokens.count, 3);
    assert_memory_equal(request.stop_tokens.items, ((int32_t[]){9, 1, 7}), 3 * sizeof(int32_t));
    lks_request_free(&request);
    lks_api_destroy(api);

    assert_null(model_with(LKS_ASSET_GENERATION_CONFIG, "{\"top_p\": 2}", &error));
    assert_non_null(strstr(error.message, "generation_config.json: `top_p` is 2"));
}

TEST(sampling_values_at_the_edges_are_made_safe) {
    lks_api *api = byte_model();
    lks_request request = test_request(api, "{'prompt': 'a', 'temperature': 1e-60, 'top_p': 1e-60,"
                                            " 'top_k': 10000000000, 'repetition_penalty': 1e60}");
    assert_true(request.sampling.temperature == 0.01f);
    assert_true(request.sampling.top_p > 0 && request.sampling.repetition_penalty < 1e39);
    assert_int_equal(request.sampling.top_k, 0);
    lks_request_free(&request);
    lks_api_destroy(api);
}

static void assert_lengths(const lks_api *api, const char *body, int prompt, int max_tokens) {
    lks_request request = test_request(api, body);
    lks_generation generation = lks_request_generation(&request, 0);
    assert_int_equal(generation.prompt_tokens, prompt);
    assert_int_equal(generation.max_tokens, max_tokens);
    lks_request_free(&request);
}

TEST(defaults_are_cut_to_the_room_that_is_left) {
    const char *chat = "{'messages': [{'role': 'user', 'content': ''}]}";
    const int chat_tokens = sizeof "[{'role': 'user', 'content': ''}]" - 1;
    lks_api *api = byte_model();
    assert_lengths(api, "{'prompt': 'abc'}", 4, 16);
    assert_lengths(api, chat, chat_tokens, BYTE_MODEL_POSITIONS - chat_tokens);
    api->settings.max_tokens = 5;
    assert_lengths(api, chat, chat_tokens, 5);
    api->settings.max_model_len = 8;
    assert_lengths(api, "{'prompt': 'abcde'}", 6, 2);
    assert_lengths(api, "{'prompt': 'abcdefg', 'max_tokens': 0, 'echo': true}", 8, 0);
    assert_lengths(api, "{'prompt': 'a', 'max_tokens': 1, 'max_completion_tokens': 6}", 2, 6);
    assert_lengths(api, "{'prompt': 'abcdefghijk', 'truncate_prompt_tokens': -1}", 3, 5);
    lks_api_destroy(api);
}

static void assert_prompt(const lks_api *api, const char *body, const char *expected) {
    lks_request request = test_request(api, body);
    const lks_tokens *tokens = &request.prompts.items[0].tokens;
    lks_buffer text = {0};
    lks_detokenize(api->tokenizer, tokens->items, tokens->count, false, &text);
    assert_string_equal(text.data, expected);
    lks_buffer_free(&text);
    lks_request_free(&request);
}

TEST(messages_are_adapted_for_the_template) {
    lks_api *api = byte_model();
    assert_prompt(api,
                  "{'messages': [{'role': 'user', 'name': null, 'tool_calls': [],"
                  " 'content': [{'type': 'text', 'text': 'a'}, 'b']}]}",
                  "[{\"role\": \"user\", \"content\": \"a\\nb\"}]");
    assert_prompt(api,
                  "{'messages': [{'role': 'assistant', 'tool_calls':"
                  " [{'function': {'name': 'f', 'arguments': '{\\'x\\': 1}'}}]}]}",
                  "[{\"role\": \"assistant\", \"tool_calls\": [{\"function\": {\"name\": \"f\", "
                  "\"arguments\": {\"x\": 1}}}], \"content\": \"\"}]");
    lks_api_destroy(api);
}

TEST(a_template_that_loops_over_parts_gets_them) {
    lks_error error;
    lks_api *api = model_with(LKS_ASSET_CHAT_TEMPLATE,
                              "{% for message in messages %}{% for part in message.content %}"
                              "({{ part.text }}){% endfor %}{% endfor %}{{ reasoning_effort }}",
                              &error);
    assert_prompt(
        api,
        "{'messages': [{'role': 'user', 'content': ['a', {'type': 'text', 'text': 'b'}]}],"
        " 'reasoning_effort': 'low'}",
        "(a)(b)low");
    lks_api_destroy(api);
}

static bool ask_alike(const lks_api *api, const char *body, const lks_api *other_api,
                      const char *other_body) {
    lks_call call = {.body = test_json(body)};
    lks_call other_call = {.body = test_json(other_body)};
    lks_call_digest digest = lks_call_summarise(api, &call);
    lks_call_digest other = lks_call_summarise(other_api, &other_call);
    json_decref(call.body);
    json_decref(other_call.body);
    return digest.low == other.low && digest.high == other.high;
}

TEST(a_digest_follows_meaning_and_not_spelling) {
    lks_api *api = byte_model();
    assert_true(
        ask_alike(api, "{'prompt': 'a', 'n': 2, 'logit_bias': {'1': 1, '2': 0.5}}", api,
                  "{'logit_bias':{'2':5e-1,'1':1.0},'n':2.0,'stop':null,'prompt':'\\u0061'}"));
    const char *bodies[] = {
        "{'prompt': [1, 2]}",
        "{'prompt': [2, 1]}",
        "{'prompt': [[1], [2]]}",
        "{'prompt': [[1, 2]]}",
        "{'prompt': ['1', '2']}",
        "{'prompt': 'a'}",
        "{'prompt': 'a\\u0000'}",
        "{'prompt': 'a', 'echo': true}",
        "{'prompt': 'a', 'echo': false}",
        "{'prompt': 'a', 'n': 2, 'seed': 3}",
        "{'prompt': 'a', 'n': 3, 'seed': 2}",
        "{'prompt': 'a', 'seed': 9007199254740992}",
        "{'prompt': 'a', 'seed': 9007199254740993}",
        "{'chat_template_kwargs': {}}",
        "{'chat_template_kwargs': {'x': null}}",
        "[]",
    };
    for (size_t i = 0; i < LKS_LENGTH(bodies); i++) {
        for (size_t j = 0; j < LKS_LENGTH(bodies); j++) {
            assert_int_equal(ask_alike(api, bodies[i], api, bodies[j]), i == j);
        }
    }
    lks_api_destroy(api);
}

TEST(a_digest_holds_only_the_defaults_relied_on) {
    static const struct {
        const char *body;
        bool seed, max_tokens, temperature;
    } cases[] = {
        {"{}", true, true, true},
        {"{'seed': -1, 'max_tokens': null}", true, true, true},
        {"{'seed': 1}", false, true, true},
        {"{'temperature': 0}", false, true, false},
        {"{'temperature': 1, 'max_tokens': 1}", true, false, false},
        {"{'max_completion_tokens': 1}", true, false, true},
    };
    lks_api *api = byte_model();
    lks_api seeded = *api;
    seeded.settings.seed = 5;
    lks_api longer = *api;
    longer.settings.max_tokens = 99;
    lks_api cooler = *api;
    cooler.sampling.temperature = 0.5f;
    for (size_t i = 0; i < LKS_LENGTH(cases); i++) {
        const char *body = cases[i].body;
        assert_int_equal(!ask_alike(api, body, &seeded, body), cases[i].seed);
        assert_int_equal(!ask_alike(api, body, &longer, body), cases[i].max_tokens);
        assert_int_equal(!ask_alike(api, body, &cooler, body), cases[i].temperature);
    }
    lks_api_destroy(api);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(generation_config_gives_defaults_and_stop_tokens),
        cmocka_unit_test(sampling_values_at_the_edges_are_made_safe),
        cmocka_unit_test(defaults_are_cut_to_the_room_that_is_left),
        cmocka_unit_test(messages_are_adapted_for_the_template),
        cmocka_unit_test(a_template_that_loops_over_parts_gets_them),
        cmocka_unit_test(a_digest_follows_meaning_and_not_spelling),
        cmocka_unit_test(a_digest_holds_only_the_defaults_relied_on),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
