/* Responses to token sequences that a real model could hardly be made to give. */
#include <math.h>
#include <string.h>

#include "launcher/api/json_text.h"
#include "launcher/api/reply.h"
#include "tests/launcher/api/byte_model.h"
#include "tests/testing.h"

#define TOKENS(...) ((const int32_t[]){__VA_ARGS__, LKS_NO_TOKEN})

/* Every token has this score. Its alternatives are two halves of characters, and then no more. */
static const lks_sample score = {
    .logprob = -INFINITY,
    .rank = 7,
    .top_tokens = {0xC3, 0xC4, LKS_NO_TOKEN},
    .top_logprobs = {-1, -2.5f},
};

/* Plays the engine's part for one choice, and checks that the body holds `expected`, which is
 * written with ' for ". */
static void assert_answer(const char *body, const int32_t *tokens, lks_finish finish,
                          const char *expected) {
    lks_api *api = byte_model();
    lks_request request = test_request(api, body);
    lks_generation generation = lks_request_generation(&request, 0);
    lks_response *response = lks_response_create(api, &request);
    for (int i = 1; i < generation.prompt_tokens && generation.prompt_logprobs >= 0; i++) {
        lks_response_add(response, 0, &(lks_event){.kind = LKS_EVENT_PROMPT_SCORE}, &score);
    }
    bool cancelled = false;
    for (; *tokens != LKS_NO_TOKEN; tokens++) {
        lks_event event = {.kind = LKS_EVENT_TOKEN, .token = *tokens};
        cancelled |= lks_response_add(response, 0, &event, &score) == LKS_RESPONSE_STOPPED;
    }
    assert_true(cancelled || finish != LKS_FINISH_CANCELLED);
    lks_event last = {.kind = LKS_EVENT_FINISH, .finish = finish};
    assert_int_equal(lks_response_add(response, 0, &last, NULL), LKS_RESPONSE_COMPLETE);

    lks_buffer json = {0};
    lks_response_reply(response, &json);
    for (char *quote = strchr(json.data, '"'); quote; quote = strchr(quote, '"')) {
        *quote = '\'';
    }
    if (!strstr(json.data, expected)) {
        fail_msg("%s\nlacks %s", json.data, expected);
    }
    lks_buffer_free(&json);
    lks_response_destroy(response);
    lks_request_free(&request);
    lks_api_destroy(api);
}

TEST(a_stop_string_ends_text_tokens_and_usage) {
    assert_answer("{'prompt': [1], 'stop': 'ahel', 'return_token_ids': true}",
                  TOKENS('x', 'a', TOKEN_HELLO, 'y', 'z'), LKS_FINISH_CANCELLED,
                  "'text':'x','logprobs':null,'token_ids':[120,97,256],'prompt_token_ids':[1],"
                  "'finish_reason':'stop','stop_reason':'ahel'}],"
                  "'usage':{'prompt_tokens':1,'completion_tokens':3,'total_tokens':4,");
    assert_answer("{'prompt': [1], 'stop': 'el', 'include_stop_str_in_output': true}",
                  TOKENS(TOKEN_HELLO), LKS_FINISH_LENGTH,
                  "'text':'hel','logprobs':null,'finish_reason':'stop'");
}

TEST(the_earliest_stop_string_wins) {
    assert_answer("{'prompt': [1], 'stop': ['lo', 'el', 'o']}", TOKENS(TOKEN_HELLO),
                  LKS_FINISH_CANCELLED,
                  "'text':'h','logprobs':null,'finish_reason':'stop','stop_reason':'el'");
}

TEST(a_stop_string_may_be_a_split_character_or_a_zero_byte) {
    assert_answer("{'prompt': [1], 'stop': 'é'}", TOKENS('a', 0xC3, 0xA9, 'b'),
                  LKS_FINISH_CANCELLED, "'text':'a',");
    assert_answer("{'prompt': [1], 'stop': '\\u0000b'}", TOKENS(0, 'a', 0, 'b'),
                  LKS_FINISH_CANCELLED, "'text':'\\u0000a',");
}

TEST(stop_strings_wait_for_min_tokens_and_spare_the_echo) {
    assert_answer("{'prompt': 'a.', 'echo': true, 'stop': '.', 'min_tokens': 2}",
                  TOKENS('b', '.', 'c', '.', 'd'), LKS_FINISH_CANCELLED, "'text':'a.b.c',");
}

TEST(a_stop_token_is_counted_but_not_shown) {
    assert_answer("{'prompt': [1], 'stop_token_ids': [98]}", TOKENS('a', 'b'), LKS_FINISH_STOP,
                  "'text':'a','logprobs':null,'finish_reason':'stop','stop_reason':98}],"
                  "'usage':{'prompt_tokens':1,'completion_tokens':2,");
    assert_answer("{'prompt': [1], 'skip_special_tokens': false}",
                  TOKENS(TOKEN_BEGIN, 0xC3, TOKEN_END), LKS_FINISH_STOP,
                  "'text':'<s>\uFFFD','logprobs':null,'finish_reason':'stop','stop_reason':null");
}

TEST(a_name_that_tokens_share_keeps_the_best_logprob) {
    assert_answer("{'prompt': [1], 'logprobs': 5}", TOKENS(0, 0xC5), LKS_FINISH_LENGTH,
                  "{'tokens':['\\u0000','\uFFFD'],'token_logprobs':[-9999.0,-9999.0],"
                  "'top_logprobs':[{'\uFFFD':-1.0,'\\u0000':-9999.0},{'\uFFFD':-1.0}],");
}

TEST(offsets_count_characters_of_the_returned_text) {
    assert_answer("{'prompt': 'éa', 'echo': true, 'logprobs': 0}",
                  TOKENS(TOKEN_HELLO, 'b', TOKEN_END), LKS_FINISH_STOP,
                  "'text_offset':[0,0,0,1,2,7,8]");
    assert_answer("{'prompt': [257, 97], 'echo': true, 'logprobs': 0}", TOKENS('b'),
                  LKS_FINISH_LENGTH, "'text_offset':[0,3,4]");
}

TEST(chat_logprobs_give_the_bytes) {
    assert_answer("{'messages': [{'role': 'user', 'content': ''}], 'logprobs': true,"
                  " 'top_logprobs': 1}",
                  TOKENS(0xE2), LKS_FINISH_LENGTH,
                  "{'content':[{'token':'\uFFFD','logprob':-9999.0,'bytes':[226],"
                  "'top_logprobs':[{'token':'\uFFFD','logprob':-1.0,'bytes':[195]}]}]}");
}

TEST(no_token_to_draw_is_an_error_unless_the_text_had_ended) {
    assert_answer("{'prompt': [1]}", TOKENS('a'), LKS_FINISH_NO_TOKEN,
                  "'type':'server_error','param':null,'code':'generation_failed'");
    assert_answer("{'prompt': [1], 'stop': 'b'}", TOKENS('a', 'b'), LKS_FINISH_NO_TOKEN,
                  "'text':'a',");
}

TEST(any_bytes_become_a_strict_json_string) {
    const char bytes[] = "\"\\\n\x01\0é\xE2\x80\xA8\xFF\xED\xA0\x80\xC3";
    lks_buffer json = {0};
    lks_json_write_string(&json, bytes, sizeof bytes - 1);
    assert_string_equal(json.data,
                        "\"\\\"\\\\\\n\\u0001\\u0000é\\u2028\\ufffd\\ufffd\\ufffd\\ufffd\\ufffd\"");
    lks_buffer_free(&json);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_stop_string_ends_text_tokens_and_usage),
        cmocka_unit_test(the_earliest_stop_string_wins),
        cmocka_unit_test(a_stop_string_may_be_a_split_character_or_a_zero_byte),
        cmocka_unit_test(stop_strings_wait_for_min_tokens_and_spare_the_echo),
        cmocka_unit_test(a_stop_token_is_counted_but_not_shown),
        cmocka_unit_test(a_name_that_tokens_share_keeps_the_best_logprob),
        cmocka_unit_test(offsets_count_characters_of_the_returned_text),
        cmocka_unit_test(chat_logprobs_give_the_bytes),
        cmocka_unit_test(no_token_to_draw_is_an_error_unless_the_text_had_ended),
        cmocka_unit_test(any_bytes_become_a_strict_json_string),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
